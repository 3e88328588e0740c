"""Training the members of a sweep in this process, which may be a worker of another."""

import contextlib
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.base.console import Notify
from surefoot.base.errors import (
    InputError,
    NonFiniteError,
    StorageError,
    SurefootError,
    explain_out_of_memory,
)
from surefoot.runs.algorithm import CallbackLike, RunContext
from surefoot.runs.files import replace_file
from surefoot.runs.folder import CHECKPOINT, REPORT
from surefoot.runs.grid import MemberRecord
from surefoot.runs.interrupts import Interrupts
from surefoot.runs.launch import Method
from surefoot.runs.loop import TrainingLoop
from surefoot.runs.metrics import Metrics

Files = dict[str, bytes]
"""The contents of a run folder, by relative path."""


@dataclass(frozen=True)
class Job:
    """What every member is trained with."""

    method: Method
    overrides: Mapping[str, object]
    callback: CallbackLike | None
    reports: bool
    """Whether each member gets a report of its own."""


class MemberResult(NamedTuple):
    """How a member ended: with a summary, or else with an error."""

    summary: dict[str, Any] | None = None
    error: str | None = None
    diverged: bool = False


Status = float | MemberResult
"""The fraction of a member that is done, until it ends."""


def fraction_done(status: Status) -> float:
    return 1.0 if isinstance(status, MemberResult) else status


class MemberRun:
    """An error ends this member alone, unless it is of a kind that all of them would meet."""

    def __init__(
        self, job: Job, member: MemberRecord, path: Path, interrupts: Interrupts, notify: Notify
    ) -> None:
        self._job, self._member, self._path = job, member, path
        self._context = RunContext(
            path=path,
            resumed=True,
            interrupts=interrupts,
            listener=notify,
            callback=job.callback,
        )
        self.status: Status = 0.0
        self.loop: TrainingLoop[Any] | None = None
        self._updates: Iterator[float] | None = None
        with self._isolated(), interrupts.allowed():
            loop = job.method.reopen(self._context, job.overrides)
            assert isinstance(loop, TrainingLoop)
            self.loop, self._first = loop, loop.state

    def advance(self) -> Status:
        """Make one update. Signals must be deferred."""
        if self.loop is not None:
            with self._isolated():
                if self._updates is None:
                    updates = contextlib.closing(self.loop.updates(self._callback()))
                    self._updates = self._context.resources.enter_context(updates)
                fraction = next(self._updates, None)
                self.status = self._finish(self.loop) if fraction is None else fraction
        return self.status

    def close(self) -> None:
        """Save it where it is."""
        self.loop = None
        self._context.resources.close()

    def _callback(self) -> Callable[..., object] | None:
        member, callback = self._member, self._job.method.load_callback(self._job.callback)
        if callback is None and not member.stop_below:
            return None
        about = {"seed": member.seed, "member": member.folder}
        metric = self._job.method.report.scores[0].metric
        ahead = dict(member.stop_below)

        def should_stop(metrics: Metrics, model: object) -> bool:
            due = [steps for steps in ahead if steps <= metrics["step"] and metric in metrics]
            thresholds = [ahead.pop(steps) for steps in sorted(due)]
            is_poor = bool(thresholds) and metrics[metric] < thresholds[-1]
            return bool(callback is not None and callback(metrics | about, model)) or is_poor

        return should_stop

    def _finish(self, loop: TrainingLoop[Any]) -> MemberResult:
        summary = {"kind": loop.spec.kind, "seed": loop.spec.seed} | loop.result().summary
        has_report = loop.state is self._first and (self._path / REPORT).exists()
        if self._job.reports and not has_report:
            self._job.method.write_report(self._path)
        self.close()
        return MemberResult(summary)

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        try:
            with explain_out_of_memory():
                yield
        except BaseException as error:
            self.close()
            if isinstance(error, InputError | StorageError) or not isinstance(error, Exception):
                raise
            text = str(error) if isinstance(error, SurefootError) else traceback.format_exc()
            self.status = MemberResult(
                error=text.strip(), diverged=isinstance(error, NonFiniteError)
            )


def train_together(
    job: Job, runs: Sequence[MemberRun], on_status: Callable[[int, Status], None]
) -> None:
    """One update of each in turn, which lets the method compute them all at once."""
    loops = [run.loop for run in runs if run.loop is not None]
    if len(loops) > 1 and job.method.vectorize is not None:
        job.method.vectorize([(loop.algorithm, loop.state) for loop in loops])
    running = dict(enumerate(runs))
    while running:
        for index, run in list(running.items()):
            on_status(index, status := run.advance())
            if isinstance(status, MemberResult):
                del running[index]


class Reply(NamedTuple):
    status: Status
    notices: list[str]
    files: Files


class MemberWorker:
    """Trains one member at a time, a slice of time in each call.

    On another machine it works on a copy of the member's folder, and sends back what has changed
    whenever there is a new checkpoint.
    """

    def __init__(self, job: Job, handles_signals: bool) -> None:
        self._job, self._interrupts = job, Interrupts()
        if handles_signals:
            self._interrupts.__enter__()  # For as long as the process lives.
        self._run: MemberRun | None = None
        self._copy: Path | None = None
        self._notices: list[str] = []
        self._sent: dict[str, tuple[int, int, int]] = {}

    def open(self, member: MemberRecord, path: Path, files: Files | None) -> Reply:
        self.close()
        if files is not None:
            self._copy = path = Path(tempfile.mkdtemp(prefix="surefoot-"), path.name)
            write_files(path, files)
            self._sent = _stamps(path)
        self._run = MemberRun(self._job, member, path, self._interrupts, self._notices.append)
        return self._reply(self._run.status)

    def advance(self, seconds: float) -> Reply:
        assert self._run is not None
        deadline = time.monotonic() + seconds
        with self._interrupts.deferred():
            while isinstance(self._run.advance(), float) and time.monotonic() < deadline:
                pass
        return self._reply(self._run.status)

    def pause(self) -> Reply:
        assert self._run is not None
        self._run.close()
        return self._reply(self._run.status)

    def close(self) -> None:
        if self._run is not None:
            with self._interrupts.deferred():
                self._run.close()
        if self._copy is not None:
            shutil.rmtree(self._copy.parent, ignore_errors=True)

    def _reply(self, status: Status) -> Reply:
        notices, files = self._notices[:], {}
        self._notices.clear()
        if self._copy is not None:
            stamps = _stamps(self._copy)
            if isinstance(status, MemberResult) or stamps[CHECKPOINT] != self._sent[CHECKPOINT]:
                changed = [name for name in stamps if stamps[name] != self._sent.get(name)]
                files = {name: (self._copy / name).read_bytes() for name in changed}
                self._sent = stamps
        return Reply(status, notices, files)


def read_files(folder: Path) -> Files:
    return {name: (folder / name).read_bytes() for name in _stamps(folder)}


def write_files(folder: Path, files: Files) -> None:
    """The checkpoint comes last, as it counts on the metrics."""
    for name in sorted(files, key=CHECKPOINT.__eq__):
        replace_file(folder / name, files[name])


def _stamps(folder: Path) -> dict[str, tuple[int, int, int]]:
    found = {path: path.stat() for path in folder.rglob("[!.]*") if path.is_file()}
    return {
        path.relative_to(folder).as_posix(): (stat.st_ino, stat.st_size, stat.st_mtime_ns)
        for path, stat in found.items()
    }
