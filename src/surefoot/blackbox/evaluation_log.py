"""Writing a minimisation's logs, and reading evaluations back: to resume, or as a warm start."""

import contextlib
import json
import math
import time
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from surefoot.base.console import log_message, warn
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.blackbox.evaluation import Evaluation, one_for_each
from surefoot.blackbox.history import HistoryEntry
from surefoot.blackbox.scheduler import Trial
from surefoot.blackbox.space import Space
from surefoot.blackbox.spec import MinimizeSpec
from surefoot.blackbox.state import OptimizerState
from surefoot.runs.files import CorruptFileError
from surefoot.runs.folder import METRICS, read_record
from surefoot.runs.metrics import Metrics, MetricsLog, read_rows, whole_lines
from surefoot.runs.spec import read_spec
from surefoot.runs.tensorboard import TensorBoard

EVALUATIONS = "evaluations.jsonl"
_LOCAL_PHASES = ("descent", "scan")

WarmStart = tuple[ArrayLike, ArrayLike] | Mapping[str, Any] | StrPath
"""Points and their values, an `OptimizeResult`, or a run folder."""


class EvaluationLog:
    """Appends each evaluation as it arrives, and metrics whenever their count has grown by 1%."""

    def __init__(
        self, run: Path, state: OptimizerState, spec: MinimizeSpec, stack: contextlib.ExitStack
    ) -> None:
        self._state, self._sync_seconds = state, spec.checkpoint_seconds
        path = run / EVALUATIONS
        metrics = list(read_rows(run / METRICS))
        lost = max((row["step"] for row in metrics), default=0) - state.nfev
        if lost > 0:
            log_message(f"warning: {path} has lost {lost:,} rows or more. They are made again.")
        self._evaluations = MetricsLog(path, whole_lines(path), exact=True)
        self._metrics = MetricsLog(run / METRICS, whole_lines(run / METRICS), exact=True)
        stack.callback(self._evaluations.close)
        stack.callback(self._metrics.close)
        self._board = TensorBoard(run, metrics[-1] if metrics else {}) if spec.tensorboard else None
        if self._board is not None:
            stack.callback(self._board.close)
        self._synced_at = time.monotonic()
        self._started_at = self._synced_at - max((row["seconds"] for row in metrics), default=0)
        self._logged_nfev = self._next_log_nfev = state.nfev
        self._logged_restarts = state.shared.restarts

    def flush(self) -> None:
        if self._state.nfev > self._logged_nfev:
            self._log_metrics()
        self._evaluations.sync()

    def append(self, trial: Trial, evaluation: Evaluation) -> None:
        """Call this once the state has been told."""
        state = self._state
        value, residuals, g, h, note, outputs = evaluation
        row: Metrics = {"step": state.nfev, "x": state.space.choices.decode(trial.x).tolist()}
        row["value"] = value if value < math.inf else None
        if residuals is not None:
            row["residuals"] = residuals.tolist()
        if g is not None:
            row["constraints"] = (-g).tolist()  # With the sign that users know.
        if h is not None:
            row["equalities"] = h.tolist()
        if outputs is not None:
            row["outputs"] = outputs
        if note is not None:
            row["note"] = note
        row["order"] = [state.epoch, state.asked, trial.number]
        self._evaluations.append(row)
        if time.monotonic() - self._synced_at >= self._sync_seconds:
            self._evaluations.sync()
            self._synced_at = time.monotonic()
        if state.nfev > self._next_log_nfev or state.shared.restarts > self._logged_restarts:
            self._log_metrics()

    def _log_metrics(self) -> None:
        state, context = self._state, self._state.active.context
        self._logged_nfev = state.nfev
        self._logged_restarts = context.shared.restarts
        self._next_log_nfev = state.nfev + state.nfev // 100
        row: Metrics = {
            "step": state.nfev,
            "best": state.estimate().value,
            "restarts": context.shared.restarts,
            "phase": context.phase,
            "seconds": round(time.monotonic() - self._started_at, 3),
        }
        if state.best.inequalities is not None:
            row["maxcv"] = state.best.maxcv
        if context.status is not None:
            with np.errstate(all="ignore"):
                centre, step_size, gradient, metrics = context.status()
            row["local_step" if context.phase in _LOCAL_PHASES else "size"] = step_size
            row.update(metrics)
            is_drawn = len(centre) == state.space.dim <= 2
            if is_drawn and gradient is not None and np.isfinite(gradient).all():
                row.update(centre=centre.tolist(), gradient=gradient.tolist())
        self._metrics.append(row)
        if self._board is not None:
            self._board.write(row)


def read_evaluation_log(run: Path, space: Space) -> Iterator[HistoryEntry]:
    """Every entry has its point."""
    path = run / EVALUATIONS
    for number, row in enumerate(read_rows(path), 1):
        try:
            epoch, asked, trial = map(int, row["order"])
            x = space.choices.encode(row["x"]).reshape(len(space.x0))
            value = math.inf if row["value"] is None else float(row["value"])
            residuals, c, h = (
                None if row.get(name) is None else np.array(row[name], float)
                for name in ("residuals", "constraints", "equalities")
            )
            outputs = None if row.get("outputs") is None else dict(row["outputs"])
        except (KeyError, TypeError, ValueError):
            raise CorruptFileError(path, f"row {number} is {json.dumps(row):.200}") from None
        g = None if c is None else -c
        evaluation = Evaluation(value, residuals, g, h, row.get("note"), outputs)
        yield HistoryEntry(epoch, asked, trial, x, evaluation)


def read_warm_start(
    given: WarmStart, space: Space, names: list[str] | None
) -> tuple[np.ndarray, list[Any]]:
    """The points as rows, in the order of `names`; and what each gave, as `fun` might return it."""
    if isinstance(given, Mapping) and {"x", "fun"} <= given.keys():
        if "outputs" in given:
            warn("A result has only its best point's outputs. For all, warm start from its folder.")
            return space.read_points(given["x"])[0], [given["outputs"]]
        values = [*given.get("func_vals", []), given.get("residuals", given["fun"])]
        given = [*given.get("x_iters", []), given["x"]], values
    if isinstance(given, tuple | list) and len(given) == 2:
        points, is_single = space.read_points(given[0])
        return points, one_for_each("values", [given[1]] if is_single else given[1], len(points))
    if not isinstance(given, str | PathLike):
        raise InputError("warm_start must be (points, values), an earlier result or a run folder.")
    return _read_earlier_run(user_path(given), space, names)


def _read_earlier_run(
    path: Path, space: Space, names: list[str] | None
) -> tuple[np.ndarray, list[Evaluation]]:
    dim = len(space.x0)
    spec = read_spec(path, MinimizeSpec) if read_record(path)["kind"] == MinimizeSpec.kind else None
    if spec is None or len(spec.space["x0"]) != dim:
        raise InputError(f"{path} must be a minimisation over {dim} variables, and is not.")
    order = list(range(dim))
    if spec.names and names:
        if set(spec.names) != set(names):
            listed = ", ".join(spec.names)
            raise InputError(f"{path} has the variables {listed:.200}, which are not these.")
        order = [spec.names.index(name) for name in names]
    earlier = Space(**spec.space)
    entries = list(read_evaluation_log(path, earlier))
    points = earlier.choices.decode(np.array([entry.x for entry in entries]).reshape(-1, dim))
    evaluations = [entry.evaluation._replace(note=None) for entry in entries]
    rows = np.full((len(points), dim), np.nan)  # Those with a choice that is gone stay outside.
    for row, point in zip(rows, points[:, order], strict=True):
        with contextlib.suppress(ValueError):
            row[:] = space.choices.encode(point)
    return rows, evaluations
