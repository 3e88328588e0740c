"""A sweep: runs of one kind that differ in their seed and settings, trained together.

Every member's folder is made first, so starting a sweep and resuming one are the same thing.
"""

import contextlib
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from surefoot.base.checks import whole_number
from surefoot.base.console import log_message
from surefoot.base.errors import InputError, RunError
from surefoot.base.text import format_count
from surefoot.runs.algorithm import RunResult
from surefoot.runs.files import wrap_os_error
from surefoot.runs.folder import (
    RECORD,
    REPORT,
    RunFolder,
    require_empty_dir,
)
from surefoot.runs.grid import MemberRecord, Settings, SweepRecord, list_members
from surefoot.runs.launch import Method, warn_if_report_fails
from surefoot.runs.members import (
    Job,
    MemberResult,
    Status,
    fraction_done,
)
from surefoot.runs.progress import Progress
from surefoot.runs.ranking import SweepResult, build_page, rank
from surefoot.runs.spec import RunSpec
from surefoot.runs.trainer import SweepOptions, Trainer

MAX_REPORTS = 64
"""In a larger sweep, a member's own report is left to `surefoot report`."""


def start_sweep(
    method: Method,
    spec: RunSpec,
    combinations: Sequence[tuple[Settings, Any]],
    seeds: list[int],
    out: Path,
    inputs: Mapping[str, object],
    options: SweepOptions,
) -> RunResult[SweepResult]:
    """`combinations` are those of `expand_grid`, whose configs take the place of the spec's."""
    began = time.monotonic()
    method.load_callback(options.callback)
    require_empty_dir(out)
    members = list_members([settings for settings, _ in combinations], seeds)
    record = SweepRecord(spec.kind, members)
    configs = [config for _, config in combinations] * len(seeds)
    with contextlib.ExitStack() as resources:
        sweep = _Sweep(method, out, record, members, inputs, options, resources)
        with _new_sweep_folder(out, resources):
            record.write(out)
            for member, config in zip(members, configs, strict=True):
                sweep.trainer.prepare(member, spec.replace(config=config), inputs)
            sweep.trainer.choose_workers()
        return sweep.run(began)


def resume_sweep(
    method: Method,
    folder: Path,
    record: SweepRecord,
    overrides: Mapping[str, object],
    options: SweepOptions,
) -> RunResult[SweepResult]:
    began = time.monotonic()
    method.load_callback(options.callback)
    present = [each for each in record.members if (folder / each.folder / RECORD).exists()]
    if not present:
        raise InputError(f"{folder} holds none of its sweep's runs. Start the sweep again.")
    if missing := len(record.members) - len(present):
        log_message(f"warning: {missing} of the sweep's runs have no folder, and are left out.")
    with contextlib.ExitStack() as resources:
        resources.enter_context(RunFolder(folder))
        sweep = _Sweep(method, folder, record, present, overrides, options, resources)
        sweep.trainer.choose_workers()
        return sweep.run(began)


class _Sweep:
    def __init__(
        self,
        method: Method,
        folder: Path,
        record: SweepRecord,
        members: list[MemberRecord],
        overrides: Mapping[str, object],
        options: SweepOptions,
        resources: contextlib.ExitStack,
    ) -> None:
        self._folder, self._record, self.members = folder, record, members
        self._report, self._progress = method.report, options.progress
        given = (name for name in method.report.spec.lengths if overrides.get(name) is not None)
        self._lengths = {k: whole_number(k, overrides[k], least=1) for k in given} or record.lengths
        reports = len(record.members) <= MAX_REPORTS
        job = Job(method, {**overrides, **self._lengths}, options.callback, reports)
        self.trainer = Trainer(job, folder, members, options, resources)
        self._statuses: dict[int, Status] = {}
        self._done = 0.0

    def run(self, began: float) -> RunResult[SweepResult]:
        shown, folder = self._progress, self._folder
        self._bar = Progress(str(folder), 0, len(self.members), shown=shown, unit="runs")
        if self._lengths != self._record.lengths:
            msgspec.structs.replace(self._record, lengths=self._lengths).write(folder)
        try:
            with self._bar:
                self.trainer.train(self._on_status)
        except InputError:
            if not self._statuses:  # The new length was refused.
                self._lengths = self._record.lengths
            raise
        except (KeyboardInterrupt, SystemExit):
            log_message(f"Stopped and saved. To resume: surefoot resume {shlex.quote(str(folder))}")
            raise
        finally:
            with self.trainer.interrupts.deferred():
                record = self._record_errors()
        report = self._report
        result = rank(folder, record, report)
        for caveat in result.caveats:
            self.trainer.notify(f"warning: {caveat}")
        with warn_if_report_fails(folder):
            build_page(result, report).write(folder / REPORT)
        return RunResult(result, self._summary(result, time.monotonic() - began))

    def _on_status(self, index: int, status: Status) -> None:
        self._done += fraction_done(status) - fraction_done(self._statuses.get(index, 0.0))
        self._statuses[index] = status
        if isinstance(status, MemberResult) and status.error:
            reason = status.error.splitlines()[-1]
            log_message(f"warning: {self.members[index].folder} failed. {reason}")
        self._bar.advance(float(f"{self._done:.1f}"), "")

    def _outcomes(self) -> dict[str, MemberResult]:
        ended = sorted(self._statuses.items())
        return {self.members[i].folder: each for i, each in ended if isinstance(each, MemberResult)}

    def _record_errors(self) -> SweepRecord:
        outcomes = self._outcomes()
        members = [
            msgspec.structs.replace(m, error=outcomes[m.folder].error)
            if m.folder in outcomes
            else m
            for m in self._record.members
        ]
        lengths = self._lengths if len(outcomes) < len(self.members) else {}
        record = SweepRecord(self._record.kind, members, lengths)
        if record != SweepRecord.find(self._folder):
            record.write(self._folder)
        return record

    def _summary(self, result: SweepResult, seconds: float) -> dict[str, Any]:
        """Divergence is a finding about a setting. Any other failure is an error."""
        outcomes, folder = self._outcomes(), self._folder
        failed = {name: each for name, each in outcomes.items() if each.error}
        faults = {name: each for name, each in failed.items() if not each.diverged}
        if faults or len(failed) == len(outcomes):
            name, first = next(iter((faults or failed).items()))
            raise RunError(
                f"{len(failed)} of {format_count(len(outcomes), 'run')} failed; see "
                f"{folder / REPORT}. In {name}:\n{first.error}"
            )
        runs: list[dict[str, Any]] = [
            summary | {"path": str(folder / member.folder), "settings": member.settings}
            for member in self.members
            if (summary := outcomes[member.folder].summary)
        ]
        totals = {key: sum(run[key] for run in runs) for key in ("steps", "compile_seconds")}
        ranking = [
            {"settings": each.settings, "mean": each.mean, "interval": each.interval}
            | {"failures": each.failures}
            for each in result.ranking
        ]
        return totals | {
            "seconds": seconds,
            "backend": runs[0]["backend"],
            "path": str(folder),
            "runs": runs,
            "failed": [{"path": str(folder / k), "error": v.error} for k, v in failed.items()],
            "metric": result.metric,
            "ranking": ranking,
        }


@contextlib.contextmanager
def _new_sweep_folder(folder: Path, resources: contextlib.ExitStack) -> Iterator[None]:
    """Make it, and lock it until `resources` close. If the block raises, it is left as it was."""
    existed = folder.exists()
    with wrap_os_error(folder):
        folder.mkdir(parents=True, exist_ok=True)
    resources.enter_context(RunFolder(folder))
    require_empty_dir(folder)  # Again, now that nobody else can be part of the way in.
    try:
        yield
    except BaseException:
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if not existed:
            folder.rmdir()
        raise
