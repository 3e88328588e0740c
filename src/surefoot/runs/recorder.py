"""What a training loop writes to its run folder as it goes."""

import contextlib
import math
import shlex
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from surefoot.base.console import log_message
from surefoot.base.errors import InputError, StorageError
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from surefoot.runs.files import CorruptFileError
from surefoot.runs.folder import BEST, CHECKPOINT, METRICS, REPORT, Record, RunFolder
from surefoot.runs.interrupts import Interrupts
from surefoot.runs.kinds import kind_of, write_report
from surefoot.runs.metrics import Metrics, MetricsLog, read_rows
from surefoot.runs.tensorboard import TensorBoard

_WAY_OUT = "Move that file away to go on without it."


class Recorder:
    """Goes on from the checkpoint `last`. Each checkpoint notes how far the metrics had got."""

    def __init__(
        self, folder: RunFolder, last: Checkpoint, *, checkpoint_seconds: float, tensorboard: bool
    ) -> None:
        self.path, self._interval = folder.path, checkpoint_seconds
        self._best_score = self._read_best_score()
        metrics, size = self.path / METRICS, last.metadata.get("metrics_bytes", 0)
        removed = size and not metrics.exists()
        self.earlier = _latest_values(metrics, size)
        """The last value of each metric, before this recorder."""
        self._log = MetricsLog(metrics, 0 if removed else size)
        self._board = TensorBoard(self.path, last.metadata["steps"]) if tensorboard else None
        self._saved_at = time.monotonic()
        self._began = self._saved_at - last.metadata.get("seconds", 0.0)
        folder.sweep()
        if removed:
            log_message(f"{metrics} is missing, so it starts again from here.")
            self.save(last)

    @property
    def checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval

    @property
    def has_best(self) -> bool:
        return self._best_score > -math.inf

    def log(self, row: Metrics) -> None:
        self._log.append(row | {"seconds": self._seconds()})
        if self._board is not None:
            self._board.write(row)

    def save(self, checkpoint: Checkpoint) -> None:
        self._log.sync()  # The rows must be on the disk before a checkpoint that counts on them.
        notes = checkpoint.metadata | {"metrics_bytes": self._log.size, "seconds": self._seconds()}
        write_checkpoint(self.path / CHECKPOINT, checkpoint._replace(metadata=notes))
        self._saved_at = time.monotonic()

    def offer_best(self, policy: Checkpoint, score: float, step: int) -> None:
        """Keep `policy` unless an earlier one scored higher."""
        if score >= self._best_score:
            notes = policy.metadata | {"score": score, "steps": step}
            write_checkpoint(self.path / BEST, policy._replace(metadata=notes))
            self._best_score = score

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._log.close()
        if self._board is not None:
            self._board.close()

    def _seconds(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def _read_best_score(self) -> float:
        if not (self.path / BEST).exists():
            return -math.inf
        try:
            return float(read_checkpoint(self.path / BEST).metadata["score"])
        except InputError as error:
            raise InputError(f"{error} {_WAY_OUT}") from None


def _latest_values(metrics: Path, size: int) -> Metrics:
    try:
        if metrics.exists() and (found := metrics.stat().st_size) < size:
            raise CorruptFileError(
                metrics, f"it has {found} bytes, and had {size} at the last checkpoint"
            )
        return {name: value for row in read_rows(metrics, size) for name, value in row.items()}
    except InputError as error:
        raise InputError(f"{error} {_WAY_OUT}") from None


@contextlib.contextmanager
def recording(
    folder: RunFolder,
    last: Checkpoint,
    checkpoint_seconds: float = 0,
    tensorboard: bool = False,
    changed: Record | None = None,
) -> Iterator[Recorder]:
    """A recorder for `folder`, which is left with a report. `changed` replaces its record."""
    with (
        reporting(folder.path),
        Recorder(
            folder, last, checkpoint_seconds=checkpoint_seconds, tensorboard=tensorboard
        ) as recorder,
    ):
        if changed is not None:  # Only now is every file in the folder known to be sound.
            folder.write_record(changed)
        yield recorder


@contextlib.contextmanager
def saving(recorder: Recorder | None, checkpoint: Callable[[], Checkpoint]) -> Iterator[Interrupts]:
    """Around a loop: signals wait for an `allowed()` stretch, and it is saved as it ends."""
    with Interrupts() as interrupts:
        try:
            yield interrupts
        except StorageError:  # A row may be missing, and the last checkpoint has all of its own.
            recorder = None
            raise
        finally:
            if recorder is not None:
                recorder.save(checkpoint())


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Write the run's report when its work ends, or is interrupted."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        way_on = f" To go on: surefoot resume {shlex.quote(str(path))}" * bool(kind_of(path).resume)
        log_message(f"Stopped and saved.{way_on}")
        if isinstance(stop, KeyboardInterrupt):  # Whoever sends SIGTERM may not wait.
            _report(path)
        raise
    _report(path)


def _report(path: Path) -> None:
    """The result matters more than a report, which can be written later."""
    try:
        write_report([path], path / REPORT)
    except StorageError as error:
        log_message(f"warning: {error} To try again: surefoot report {shlex.quote(str(path))}")
