"""The state of an optimiser: its solvers, what is pending, what was told, and the result so far.

What is asked depends only on the seed and on the order of asks and tells. So an optimiser is
restored by replaying those, and its file needs to know nothing about any solver.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from surefoot.base.checks import require, whole_number
from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.history import History, HistoryEntry
from surefoot.blackbox.objective import FAILED, Evaluation
from surefoot.blackbox.scheduler import WARM_START, Scheduler, SolverTrial, Trial
from surefoot.blackbox.solvers.auto import local_solvers
from surefoot.blackbox.solvers.base import Context, Point, Request, Search, SharedState, Solver
from surefoot.blackbox.solvers.ipop import ipop_cmaes, noisy_cmaes
from surefoot.blackbox.space import Space

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

METHODS = ("auto", "egl", "igl")
CACHE_SIZE = 100_000
"""A point among this many recent ones is not evaluated again, unless the objective is noisy."""
MAX_CACHE_HITS = 5_000
"""After this many known points in a row, the search space counts as exhausted."""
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

    def __init__(
        self,
        space: Space,
        method: str,
        seed: int,
        noisy: bool,
        config: EGLConfig | None,
        replayable: bool,
    ) -> None:
        self.space, self.method, self.noisy = space, str(method).lower(), bool(noisy)
        require(self.method in METHODS, "method", method, f"be one of {', '.join(METHODS)}", "auto")
        if config is not None and (self.method == "auto" or not isinstance(config, EGLConfig)):
            raise InputError("config must be a surefoot.EGLConfig, and is for egl and igl only.")
        self.config = None if self.method == "auto" else config or EGLConfig()
        self.seed, self._replayable = whole_number("seed", seed, least=0), replayable
        self._start(epoch=0)

    def _start(self, epoch: int) -> None:
        """Start the solvers, with nothing asked or told."""
        self.epoch, origin = epoch, np.zeros(self.space.dim)
        self.shared = shared = SharedState(self.noisy, best=Point(origin, math.inf), start=origin)
        self._schedulers = [
            Scheduler(solver, Context(self.space, shared, rng_for(self.seed, "search", epoch, i)))
            for i, solver in enumerate(self._solvers())
        ]
        self.active = self._schedulers[0]
        """The scheduler whose point was handed out last."""
        self.history = History(len(self.space.x0), replayable=self._replayable)
        self.pending: dict[int, SolverTrial] = {}
        self.asked = self.nfev = self.failures = 0
        self.exhausted = False
        self.best_x, self.best = self.space.x0, FAILED
        self._cache: dict[int, Evaluation] = {}
        self._reevaluated_x = b""
        self._reevaluations: list[Evaluation] = []
        self._sizes: tuple[int, int] | None = None
        """How many residuals and constraint values evaluations have."""

    def _solvers(self) -> list[Solver]:
        """In order of priority. The last never ends, and its first request has a sampler."""
        if not self.space.dim:
            return [_repeat_only_point]
        if self.config is None:
            return [noisy_cmaes] if self.noisy else [local_solvers, ipop_cmaes]
        from surefoot.blackbox.solvers.egl import gradient_learning  # This imports JAX.

        return [partial(gradient_learning, config=self.config, explicit=self.method == "egl")]

    def replay(self, entries: Callable[[], Iterable[HistoryEntry]]) -> bool:
        """Restore the state after `entries`, and return whether that was exact.

        Another release or processor may ask for other points. The search then starts a new epoch
        from those evaluations, so none is lost.
        """
        self._start(max((entry.epoch for entry in entries()), default=0))
        if all(map(self._replay_entry, entries())):
            return True
        self._start(self.epoch + 1)
        for entry in entries():
            self._replay_entry(entry)
        return False

    def ask(self) -> SolverTrial:
        trial, hits = self._next_trial(), 0
        while not self.exhausted and (cached := self._cache.get(hash(trial.x.tobytes()))):
            trial.scheduler.receive(trial, cached)
            trial = self._next_trial()
            hits += 1
            self.exhausted = hits == MAX_CACHE_HITS
        trial.number, self.active = self.asked, trial.scheduler
        self.asked += 1
        self.pending[trial.number] = trial
        return trial

    def tell(self, trial: Trial, evaluation: Evaluation) -> None:
        self.check_sizes(evaluation)
        x = trial.x
        if isinstance(trial, SolverTrial):
            del self.pending[trial.number]
            self._remember(x, trial.z, evaluation)
            trial.scheduler.receive(trial, evaluation)
        else:
            if self.noisy and x.tobytes() == self.recommendation.tobytes():
                if self._reevaluated_x != x.tobytes():
                    self._reevaluated_x, self._reevaluations = x.tobytes(), []
                if evaluation.value < math.inf:
                    self._reevaluations.append(evaluation)
            self._remember(x, None, evaluation)
        self._record(self.epoch, self.asked, trial.number, x, evaluation)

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
        if self.shared.recommendation is None or not self.noisy:
            return self.best_x
        return self.space.to_x(self.shared.recommendation.z[None])[0]

    def summary(self) -> dict[str, float | np.ndarray]:
        """The fields of a result that describe the recommended point."""
        x, best = self.recommendation, self.best
        fields: dict[str, float | np.ndarray] = {"x": x.copy(), "nfev": self.nfev}
        if self.noisy:
            repeats = self._reevaluations if self._reevaluated_x == x.tobytes() else []
            values = [evaluation.value for evaluation in repeats]
            error = np.std(values, ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
            fields |= {"fun_error": float(error), "reevaluations": len(values)}
            if repeats:
                _, residuals, gs, _ = zip(*repeats, strict=True)
                best = Evaluation(float(np.mean(values)), _mean(residuals), _mean(gs))
            elif self.shared.recommendation is not None:
                best = Evaluation(self.shared.recommendation.value)
        fields["fun"] = best.value if best.value < math.inf else math.nan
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
        if not self.space.dim:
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
            restarts=self.shared.restarts,
            x_iters=points,
            func_vals=values,
        )
        return result

    def _next_trial(self) -> SolverTrial:
        for scheduler in self._schedulers:
            if (trial := scheduler.next_trial()) is not None:
                return trial
        return self._schedulers[-1].speculative_sample()

    def _remember(self, x: np.ndarray, z: np.ndarray | None, evaluation: Evaluation) -> None:
        """Update the cache and the best point. `z` is None if no solver asked for `x`."""
        shared = self.shared
        if not self.noisy:
            capacity = CACHE_SIZE if evaluation.residuals is None else CACHE_SIZE // 100
            if len(self._cache) >= capacity:
                self._cache.clear()
            self._cache[hash(x.tobytes())] = evaluation
        if evaluation.g is None:
            is_best = evaluation.value < self.best.value
        else:
            shared.constrained = True
            is_best = evaluation.rank < self.best.rank
        if is_best:
            self.best_x, self.best = x, evaluation
            clipped = self.space.clip(self.space.to_unit(x) if z is None else z)
            shared.best = Point(clipped, evaluation.value, evaluation.residuals)
            if z is None:
                shared.seed_point = shared.best

    def _record(
        self, epoch: int, asked: int, trial: int, x: np.ndarray | None, evaluation: Evaluation
    ) -> None:
        if trial != WARM_START:
            self.nfev += 1
            if evaluation.value == math.inf:
                self.failures += 1
        self.history.append(epoch, asked, trial, x, evaluation)

    def _replay_entry(self, entry: HistoryEntry) -> bool:
        """Tell an entry again, and return whether the solver asked for the same point."""
        if entry.epoch < self.epoch:
            if entry.x is not None:
                self._remember(entry.x, None, entry.evaluation)
            self._record(*entry)
            return True
        while self.asked < entry.asked:
            self.ask()
        if entry.trial < 0:
            assert entry.x is not None  # Only solvers' points are ever left out.
            self.tell(Trial(entry.x, entry.trial), entry.evaluation)
            return True
        trial = self.pending.get(entry.trial)
        if trial is None:
            return False
        if entry.x is not None and entry.x.tobytes() != trial.x.tobytes():
            if self.space.rounding_distance(trial.x, entry.x) > 1:
                return False
            trial.x = entry.x
        self.tell(trial, entry.evaluation)
        return True


def _repeat_only_point(context: Context) -> Search[None]:
    """The solver for a space whose variables are all fixed."""
    point = context.shared.best.z[None]
    while True:
        yield Request(point, point.copy)


def _mean(vectors: tuple[np.ndarray | None, ...]) -> np.ndarray | None:
    return None if vectors[0] is None else np.array(vectors).mean(axis=0)
