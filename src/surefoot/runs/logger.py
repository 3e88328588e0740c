"""What the training loop writes to its run folder as it goes."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from surefoot.runs.config import RunConfig
from surefoot.runs.files import CorruptFileError
from surefoot.runs.folder import BEST, CHECKPOINT, METRICS
from surefoot.runs.metrics import Metrics, MetricsLog, read_rows
from surefoot.runs.tensorboard import TensorBoard


class RunLogger:
    """Continues from the checkpoint `last`. Each checkpoint records how long the metrics were."""

    def __init__(self, path: Path, last: Checkpoint, config: RunConfig) -> None:
        self._path, self._interval = path, config.checkpoint_seconds
        metrics, size = path / METRICS, last.metadata.get("metrics_bytes", 0)
        with _can_be_moved_away():
            self.best = read_checkpoint(path / BEST) if (path / BEST).exists() else None
            """The best model so far, with its `score`."""
            self.last_metrics = _last_values(metrics, size)
            """The last value of each metric in the earlier part of the run."""
        removed = size > 0 and not metrics.exists()
        self._log = MetricsLog(metrics, 0 if removed else size)
        self._board = TensorBoard(path, self.last_metrics) if config.tensorboard else None
        self._saved_at = time.monotonic()
        self._began = self._saved_at - last.metadata.get("seconds", 0.0)
        if removed:
            log_message(f"{metrics} is missing, so it starts again from here.")
            self.save(last)

    @property
    def checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval

    def log(self, metrics: Metrics) -> None:
        self._log.append(metrics | {"seconds": self._seconds()})
        if self._board is not None:
            self._board.write(metrics)

    def save(self, checkpoint: Checkpoint) -> None:
        self._log.sync()  # The rows must be on the disk before a checkpoint that counts on them.
        position = {"metrics_bytes": self._log.size, "seconds": self._seconds()}
        write_checkpoint(self._path / CHECKPOINT, checkpoint | Checkpoint({}, position))
        self._saved_at = time.monotonic()

    def save_best(self, model: Checkpoint) -> None:
        write_checkpoint(self._path / BEST, model)

    def close(self) -> None:
        self._log.close()
        if self._board is not None:
            self._board.close()

    def _seconds(self) -> float:
        return round(time.monotonic() - self._began, 3)


def _last_values(metrics: Path, size: int) -> Metrics:
    if metrics.exists() and (found := metrics.stat().st_size) < size:
        raise CorruptFileError(metrics, f"it has {found} bytes, and had {size} at the checkpoint")
    rows = read_rows(metrics, size)
    return {name: value for row in rows for name, value in row.items() if value is not None}


@contextlib.contextmanager
def _can_be_moved_away() -> Iterator[None]:
    try:
        yield
    except CorruptFileError as error:
        raise InputError(f"{error} Move that file away to resume without it.") from None
