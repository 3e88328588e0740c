"""`evaluations.jsonl` and `metrics.jsonl`, which a minimisation writes as it runs."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from surefoot.base.console import log_message
from surefoot.blackbox.history import HistoryEntry
from surefoot.blackbox.objective import Evaluation
from surefoot.blackbox.scheduler import Trial
from surefoot.blackbox.state import OptimizerState
from surefoot.runs.files import CorruptFileError
from surefoot.runs.folder import METRICS
from surefoot.runs.metrics import Metrics, MetricsLog, read_rows, whole_lines
from surefoot.runs.tensorboard import TensorBoard

EVALUATIONS = "evaluations.jsonl"


class EvaluationLog:
    """Appends each evaluation as it arrives, and metrics whenever their count has grown by 1%."""

    def __init__(
        self, run: Path, state: OptimizerState, sync_seconds: float, tensorboard: bool
    ) -> None:
        self._state, self._sync_seconds = state, sync_seconds
        path = run / EVALUATIONS
        metrics = list(read_rows(run / METRICS))
        lost = max((row["step"] for row in metrics), default=0) - state.nfev
        if lost > 0:
            log_message(f"warning: {path} has lost {lost:,} rows or more. They are made again.")
        self._evaluations = MetricsLog(path, whole_lines(path), exact=True)
        self._metrics = MetricsLog(run / METRICS, whole_lines(run / METRICS), exact=True)
        self._board = TensorBoard(run, metrics[-1] if metrics else {}) if tensorboard else None
        self._synced_at = time.monotonic()
        self._started_at = self._synced_at - max((row["seconds"] for row in metrics), default=0)
        self._logged_nfev = self._next_log_nfev = state.nfev
        self._logged_restarts = state.scheduler.shared.restarts
        state.on_tell = self._log_evaluation

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._state.on_tell = None
        try:
            if self._state.nfev > self._logged_nfev:
                self._log_metrics()
            self._evaluations.sync()
        finally:
            self._evaluations.close()
            self._metrics.close()
            if self._board is not None:
                self._board.close()

    def _log_evaluation(self, trial: Trial, evaluation: Evaluation) -> None:
        state, scheduler = self._state, self._state.scheduler
        value, residuals, g, note = evaluation
        row: Metrics = {"step": state.nfev, "x": trial.x.tolist()}
        row["value"] = value if value < math.inf else None
        if residuals is not None:
            row["residuals"] = residuals.tolist()
        if g is not None:
            row["constraints"] = (-g).tolist()  # With the sign that users know.
        if note is not None:
            row["note"] = note
        row["order"] = [state.epoch, scheduler.asked, trial.number]
        self._evaluations.append(row)
        if time.monotonic() - self._synced_at >= self._sync_seconds:
            self._evaluations.sync()
            self._synced_at = time.monotonic()
        if state.nfev > self._next_log_nfev or scheduler.shared.restarts > self._logged_restarts:
            self._log_metrics()

    def _log_metrics(self) -> None:
        state, context = self._state, self._state.scheduler.active.context
        self._logged_nfev = state.nfev
        self._logged_restarts = context.shared.restarts
        self._next_log_nfev = state.nfev + state.nfev // 100
        row: Metrics = {
            "step": state.nfev,
            "best": state.summary()["fun"],
            "restarts": context.shared.restarts,
            "phase": context.phase,
            "seconds": round(time.monotonic() - self._started_at, 3),
        }
        if context.status is not None:
            with np.errstate(all="ignore"):
                centre, step_size, gradient, metrics = context.status()
            row["local_step" if context.phase in ("descent", "scan") else "size"] = step_size
            row.update(metrics)
            if len(centre) <= 2 and gradient is not None and np.isfinite(gradient).all():
                row.update(centre=centre.tolist(), gradient=gradient.tolist())
        self._metrics.append(row)
        if self._board is not None:
            self._board.write(row)


def read_evaluation_log(run: Path, dim: int) -> Iterator[HistoryEntry]:
    """Every entry has its point."""
    path = run / EVALUATIONS
    for number, row in enumerate(read_rows(path), 1):
        try:
            entry = _to_entry(row, dim)
        except (KeyError, TypeError, ValueError):
            raise CorruptFileError(path, f"row {number} is {json.dumps(row):.200}") from None
        yield entry


def _to_entry(row: Metrics, dim: int) -> HistoryEntry:
    epoch, asked, trial = map(int, row["order"])
    evaluation = Evaluation(
        value=math.inf if row["value"] is None else float(row["value"]),
        residuals=None if row.get("residuals") is None else np.array(row["residuals"], float),
        g=None if row.get("constraints") is None else -np.array(row["constraints"], float),
        note=row.get("note"),
    )
    return HistoryEntry(epoch, asked, trial, np.array(row["x"], float).reshape(dim), evaluation)
