"""The run loop of `minimize`: asking for points while there is budget, and deciding to stop."""

import time
from pathlib import Path

import numpy as np

from surefoot.base.errors import RunError
from surefoot.base.text import format_number
from surefoot.blackbox.evaluators import Evaluator
from surefoot.blackbox.objective import Evaluation, Objective
from surefoot.blackbox.scheduler import SolverTrial, Trial
from surefoot.blackbox.spec import MinimizeSpec
from surefoot.blackbox.state import OptimizerState
from surefoot.runs.algorithm import Callback
from surefoot.runs.progress import Progress

MAX_INITIAL_FAILURES = 10
"""The run stops if this many commands or exceptions fail before anything has given a value."""


class SearchDriver:
    def __init__(
        self,
        spec: MinimizeSpec,
        state: OptimizerState,
        objective: Objective,
        callback: Callback | None,
        run: Path | None,
    ) -> None:
        self._spec, self._state, self._objective = spec, state, objective
        self._callback, self._run = callback, run
        self._interrupted = list(state.pending.values())
        """The trials that were being evaluated when the run last stopped."""
        self._started_at = time.monotonic()
        self._initial_nfev = self._submitted = state.nfev
        self._max_nfev, self._max_seconds = spec.budget, spec.max_seconds
        self._time_reserve = 0
        """The search ends early enough to leave time for this many more evaluations."""
        self._initial_failures = 0
        self._stopped_by: str | None = None
        self._bar: Progress | None = None
        self._next_progress_at = 0.0

    def run(self, evaluator: Evaluator, progress: bool) -> str:
        """Search, and return the reason for stopping."""
        spec, state = self._spec, self._state
        reserve = min(max(spec.budget // 20, 3), 100, spec.budget // 2) if spec.noisy else 0
        if reserve:
            self._max_nfev = spec.budget - reserve
            self._time_reserve = 4 * spec.workers
            if spec.max_seconds is not None:
                self._max_seconds = 0.95 * spec.max_seconds
        self._check_target()
        with Progress(
            spec.label, state.nfev, spec.budget, shown=progress, unit="evaluations"
        ) as bar:
            self._bar = bar if progress else None
            evaluator(self._ask, self._tell)
            stopped_by = self._stopped_by or "budget"
            if reserve and stopped_by != "callback":
                self._reevaluate(evaluator, reserve)
            self._show_progress()
        return stopped_by

    def _reevaluate(self, evaluator: Evaluator, count: int) -> None:
        """Estimate a noisy result's value from new evaluations, which had no part in its choice."""
        self._max_nfev = min(self._spec.budget, self._state.nfev + count)
        self._max_seconds = self._spec.max_seconds
        self._time_reserve = 0
        self._stopped_by = None
        self._make_recommendation_feasible()
        x = self._state.recommendation
        evaluator(lambda _: Trial(x) if self._spend_evaluation() else None, self._tell)

    def _make_recommendation_feasible(self) -> None:
        """An average of samples may be just infeasible, so move it towards the best point."""
        scheduler, shared = self._state.scheduler, self._state.scheduler.shared
        point = shared.recommendation
        if point is None or not shared.constrained or scheduler.best.violation:
            return
        for fraction in (0, *np.logspace(-4, 0, 13)):
            shared.recommendation = point._replace(z=point.z + fraction * (shared.best.z - point.z))
            g = self._objective.constraint_values(self._state.recommendation)
            if g is None or np.all(g <= 0):
                return

    def _spend_evaluation(self) -> bool:
        """Count one more evaluation against the budget, or return False if the run must stop."""
        if self._max_seconds and not self._stopped_by:
            evaluations = max(self._submitted - self._initial_nfev, 1)
            margin = 1 + min(self._time_reserve / evaluations, 1)
            if margin * (time.monotonic() - self._started_at) >= self._max_seconds:
                self._stopped_by = "max_seconds"
        if self._stopped_by or self._submitted >= self._max_nfev:
            return False
        self._submitted += 1
        return True

    def _ask(self, same_batch: bool) -> Trial | None:
        state = self._state
        if same_batch and not (self._interrupted or state.scheduler.active.queue):
            return None
        if not self._spend_evaluation():
            return None
        if self._interrupted:
            return self._interrupted.pop(0)
        trial = state.ask()
        if state.scheduler.exhausted:
            self._stopped_by = "exhausted"
            return None
        return trial

    def _tell(self, trial: Trial, evaluation: Evaluation) -> None:
        state = self._state
        state.tell(trial, evaluation)
        if evaluation.note is not None and state.failures == state.nfev:
            self._count_initial_failure(evaluation.note)
        if self._spec.target is not None and isinstance(trial, SolverTrial):
            self._check_target()
        if self._callback is not None:
            result = state.intermediate_result()
            metrics = {"step": state.nfev, "value": evaluation.value, "best": result.fun}
            try:
                stop = self._callback(metrics, result)
            except StopIteration:
                stop = True
            if isinstance(stop, bool | np.bool_) and stop:
                self._stopped_by = self._stopped_by or "callback"
        if self._bar is not None and time.monotonic() > self._next_progress_at:
            self._show_progress()

    def _check_target(self) -> None:
        scheduler, target = self._state.scheduler, self._spec.target
        best = scheduler.shared.recommendation if self._spec.noisy else scheduler.best
        if target is None or best is None:
            return
        if best.value <= target and not scheduler.best.violation:
            self._stopped_by = self._stopped_by or "target"

    def _count_initial_failure(self, note: str) -> None:
        self._initial_failures += 1
        if self._initial_failures == MAX_INITIAL_FAILURES or self._state.nfev == self._spec.budget:
            where = "" if self._run is None else f" They are logged in {self._run}."
            raise RunError(
                f"The first {self._initial_failures} evaluations all failed.{where} If only some "
                "points can work, start from one, or give NaN for the others. The last "
                f"failure:\n{note}"
            )

    def _show_progress(self) -> None:
        if self._bar is not None:
            self._next_progress_at = time.monotonic() + 0.1
            best = float(self._state.summary()["fun"])
            self._bar.advance(self._state.nfev, f"best {format_number(best)}")
