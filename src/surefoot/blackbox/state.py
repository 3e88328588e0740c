"""The state of an optimiser: what is pending, what was told, and the result so far."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

import numpy as np

from surefoot.base.errors import InputError
from surefoot.blackbox.history import History, HistoryEntry
from surefoot.blackbox.objective import Evaluation
from surefoot.blackbox.problem import Problem
from surefoot.blackbox.scheduler import WARM_START, Scheduler, SolverTrial, Trial

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

STOP_MESSAGES = {
    "budget": "The budget is spent.",
    "target": "The target is reached.",
    "max_seconds": "Time ran out.",
    "callback": "The callback stopped the search.",
    "exhausted": "The search finds no point that it has not evaluated.",
    "error": "An exception stopped the search.",
    "so_far": "This is the answer so far.",
}


class OptimizerState:
    """If `replayable`, its history keeps all that is needed to restore it, however long."""

    def __init__(self, problem: Problem, *, replayable: bool, epoch: int = 0) -> None:
        self.problem, self.epoch = problem, epoch
        self.scheduler = Scheduler(
            problem.space, problem.solvers(), seed=problem.seed, epoch=epoch, noisy=problem.noisy
        )
        self.history = History(len(problem.space.x0), replayable=replayable)
        self.pending: dict[int, SolverTrial] = {}
        self.nfev = self.failures = 0
        self.on_tell: Callable[[Trial, Evaluation], None] | None = None
        self._reevaluated_x = b""
        self._reevaluations: list[Evaluation] = []
        self._sizes: tuple[int, int] | None = None
        """How many residuals and constraint values evaluations have."""

    @classmethod
    def restore(
        cls, problem: Problem, entries: Callable[[], Iterable[HistoryEntry]], *, replayable: bool
    ) -> tuple[Self, bool]:
        """The state after `entries`, and whether they were replayed exactly.

        Another release or processor may ask for other points. The search then starts a new epoch
        from those evaluations, so none is lost.
        """
        epoch = max((entry.epoch for entry in entries()), default=0)
        state = cls(problem, replayable=replayable, epoch=epoch)
        if all(map(state._replay, entries())):
            return state, True
        state = cls(problem, replayable=replayable, epoch=epoch + 1)
        for entry in entries():
            state._replay(entry)
        return state, False

    def ask(self) -> SolverTrial:
        trial = self.scheduler.ask()
        self.pending[trial.number] = trial
        return trial

    def tell(self, trial: Trial, evaluation: Evaluation) -> None:
        self.check_sizes(evaluation)
        if isinstance(trial, SolverTrial):
            del self.pending[trial.number]
            self.scheduler.tell(trial, evaluation)
        else:
            self._tell_external(trial.x, evaluation)
        self._record(self.epoch, self.scheduler.asked, trial.number, trial.x, evaluation)
        if self.on_tell is not None:
            self.on_tell(trial, evaluation)

    def check_sizes(self, evaluation: Evaluation) -> None:
        """Refuse an evaluation with another number of residuals or constraints than before."""
        value, residuals, g, _ = evaluation
        if (residuals is None and g is None and self._sizes is None) or value == math.inf:
            return
        residual_count = 0 if residuals is None else len(residuals)
        constraint_count = 0 if g is None else len(g)
        old_residuals, old_constraints = self._sizes or (residual_count, constraint_count)
        # A plain value may stand among residuals, as those of a warm start do.
        residuals_differ = residual_count != old_residuals and residual_count and old_residuals
        if residuals_differ or constraint_count != old_constraints:
            raise InputError(
                f"An evaluation gave {residual_count} residuals and {constraint_count} constraint "
                f"values, and an earlier one {old_residuals} and {old_constraints}. Their numbers "
                "must not change."
            )
        self._sizes = residual_count or old_residuals, constraint_count

    @property
    def recommendation(self) -> np.ndarray:
        """The best point evaluated; or with noise, the solver's estimate of the minimum."""
        point = self.scheduler.shared.recommendation
        if point is None or not self.problem.noisy:
            return self.scheduler.best_x
        return self.problem.space.to_x(point.z[None])[0]

    def summary(self) -> dict[str, float | np.ndarray]:
        """The fields of a result that describe the recommended point."""
        x, best = self.recommendation, self.scheduler.best
        noise_fields: dict[str, float] = {}
        if self.problem.noisy:
            repeats = self._reevaluations if self._reevaluated_x == x.tobytes() else []
            values = [evaluation.value for evaluation in repeats]
            error = np.std(values, ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
            noise_fields = {"fun_error": float(error), "reevaluations": len(values)}
            if repeats:
                best = Evaluation(
                    float(np.mean(values)),
                    residuals=_mean([evaluation.residuals for evaluation in repeats]),
                    g=_mean([evaluation.g for evaluation in repeats]),
                )
            elif (point := self.scheduler.shared.recommendation) is not None:
                best = Evaluation(point.value)
        fields: dict[str, float | np.ndarray] = {
            "x": x.copy(),
            "fun": best.value if best.value < math.inf else math.nan,
            "nfev": self.nfev,
            **noise_fields,
        }
        if best.residuals is not None:
            fields["residuals"] = best.residuals.copy()
        if best.g is not None:
            fields["maxcv"] = best.violation
        return fields

    def intermediate_result(self) -> "OptimizeResult":
        from scipy.optimize import OptimizeResult  # It is slow to import, and needed only late.

        return OptimizeResult(self.summary())

    def result(self, stopped_by: str) -> "OptimizeResult":
        result = self.intermediate_result()
        message, success = STOP_MESSAGES[stopped_by], False
        if math.isnan(result.fun):
            message += " No evaluation gave a finite value."
        elif result.get("maxcv", 0) > 0:
            message += " The point does not meet every constraint."
        else:
            success = True
        if not self.problem.space.dim:
            message += " Every variable is fixed."
        if result.get("reevaluations") == 0:
            message += " The value is estimated from nearby points."
        points, values = self.history.points_and_values()
        result.update(
            stopped_by=stopped_by,
            nit=self.nfev,
            failures=self.failures,
            success=success,
            status=0 if success else 1,
            message=message,
            restarts=self.scheduler.shared.restarts,
            x_iters=points,
            func_vals=values,
        )
        return result

    def _tell_external(self, x: np.ndarray, evaluation: Evaluation) -> None:
        if self.problem.noisy and x.tobytes() == self.recommendation.tobytes():
            if self._reevaluated_x != x.tobytes():
                self._reevaluated_x = x.tobytes()
                self._reevaluations = []
            if evaluation.value < math.inf:
                self._reevaluations.append(evaluation)
        self.scheduler.tell_external(x, evaluation)

    def _record(
        self, epoch: int, asked: int, trial: int, x: np.ndarray | None, evaluation: Evaluation
    ) -> None:
        if trial != WARM_START:
            self.nfev += 1
            if evaluation.value == math.inf:
                self.failures += 1
        self.history.append(epoch, asked, trial, x, evaluation)

    def _replay(self, entry: HistoryEntry) -> bool:
        """Tell an entry again, and return whether the solver asked for the same point."""
        if entry.epoch < self.epoch:
            if entry.x is not None:
                self.scheduler.tell_external(entry.x, entry.evaluation)
            self._record(*entry)
            return True
        while self.scheduler.asked < entry.asked:
            self.ask()
        if entry.trial < 0:
            assert entry.x is not None  # Only solvers' points are ever left out.
            self.tell(Trial(entry.x, entry.trial), entry.evaluation)
            return True
        trial = self.pending.get(entry.trial)
        if trial is None:
            return False
        if entry.x is not None and entry.x.tobytes() != trial.x.tobytes():
            if self.problem.space.rounding_distance(trial.x, entry.x) > 1:
                return False
            trial.x = entry.x
        self.tell(trial, entry.evaluation)
        return True


def _mean(vectors: list[np.ndarray | None]) -> np.ndarray | None:
    return None if vectors[0] is None else np.array(vectors).mean(axis=0)
