"""The state of an optimiser: its solvers, what is pending, and what was told.

What is asked depends only on the seed and on the order of asks and tells. So an optimiser is
restored by replaying those, and its file needs to know nothing about any solver.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from surefoot.base.checks import finite_number, require, whole_number
from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.constraints import Feasibility
from surefoot.blackbox.evaluation import FAILED, Evaluation
from surefoot.blackbox.history import History, HistoryEntry
from surefoot.blackbox.scheduler import WARM_START, Scheduler, SolverTrial, Trial
from surefoot.blackbox.solvers import bayes
from surefoot.blackbox.solvers.auto import first_descent, local_solvers
from surefoot.blackbox.solvers.base import Context, Point, Request, Search, SharedState, Solver
from surefoot.blackbox.solvers.ipop import ipop_cmaes, noisy_cmaes
from surefoot.blackbox.space import Space

METHODS = ("auto", "bayes", "egl", "igl")
NEURAL_METHODS = ("egl", "igl")
CACHE_SIZE = 100_000
"""A point among this many recent ones is not evaluated again, unless the objective is noisy."""
MAX_CACHED_NUMBERS = 10_000_000
"""Fewer are kept if they would hold more residuals and constraint values than this."""
MAX_CACHE_HITS = 5_000
"""After this many known points in a row, the search space counts as exhausted."""


class SearchOptions(NamedTuple):
    """With the space and the order of asks and tells, these decide every point."""

    method: str = "auto"
    seed: int = 0
    noisy: bool = False
    config: EGLConfig | None = None
    feasibility_tol: float | None = None
    tol: float | None = None
    initial_method: str | None = None
    """"bayes" if the method is "auto", and was given a small budget."""

    def checked(self, space: Space) -> "SearchOptions":
        method, config = str(self.method).lower(), self.config
        require(method in METHODS, "method", self.method, f"be one of {', '.join(METHODS)}", "auto")
        is_neural = method in NEURAL_METHODS
        if config is not None and not (is_neural and isinstance(config, EGLConfig)):
            raise InputError("config must be a surefoot.EGLConfig, and is for egl and igl only.")
        rule = f"be another for over {bayes.MAX_DIM} variables"
        require(method != "bayes" or space.dim <= bayes.MAX_DIM, "method", method, rule, "auto")
        tol = None if self.tol is None else finite_number("tol", self.tol)
        require((tol or 0) >= 0, "tol", tol, "be at least 0", 1e-6)
        return self._replace(
            method=method,
            seed=whole_number("seed", self.seed, least=0),
            noisy=bool(self.noisy),
            config=config or EGLConfig() if is_neural else None,
            feasibility_tol=Feasibility(self.feasibility_tol).tol,
            tol=tol,
        )


class OptimizerState:
    """If `replayable`, its history keeps all that is needed to restore it, however long."""

    def __init__(self, space: Space, options: SearchOptions, *, replayable: bool) -> None:
        self.space, self.options, self._replayable = space, options.checked(space), replayable
        self.noisy = self.options.noisy
        self._start(epoch=0)

    def _start(self, epoch: int) -> None:
        """Start the solvers, with nothing asked or told."""
        self.epoch, origin, options = epoch, np.zeros(self.space.dim), self.options
        self.pending: dict[int, SolverTrial] = {}
        self.shared = shared = SharedState(
            self.noisy,
            best=Point(origin, math.inf),
            start=origin,
            tol=options.tol,
            observations=[] if "bayes" in (options.method, options.initial_method) else None,
            pending=lambda: [trial.z for trial in self.pending.values()],
        )
        rngs = partial(rng_for, options.seed, "search", epoch)
        self._schedulers = [
            Scheduler(solver, Context(self.space, shared, rngs(index)))
            for index, solver in enumerate(self._solvers())
        ]
        self.active = self._schedulers[0]
        """The scheduler whose point was handed out last."""
        self.history = History(len(self.space.x0), replayable=self._replayable)
        self.feasibility = Feasibility(options.feasibility_tol)
        self.asked = self.nfev = self.failures = 0
        self.exhausted = False
        self.best_x, self.best = self.space.x0, FAILED
        self._cache: OrderedDict[int, Evaluation] = OrderedDict()
        self._reevaluated_x = b""
        self._reevaluations: list[Evaluation] = []
        self._sizes: tuple[int, int, int] | None = None
        """How many residuals, inequalities and equalities evaluations have."""

    def _solvers(self) -> list[Solver]:
        """In order of priority. The last never ends, and its first request has a sampler."""
        options = self.options
        if not self.space.dim:
            return [_repeat_only_point]
        if options.config is not None:
            from surefoot.blackbox.solvers.egl import gradient_learning  # This imports JAX.

            explicit = options.method == "egl"
            return [partial(gradient_learning, config=options.config, explicit=explicit)]
        solvers: list[Solver] = [noisy_cmaes] if self.noisy else [local_solvers, ipop_cmaes]
        if "bayes" in (options.method, options.initial_method):
            solvers.insert(0, bayes.bayesian_optimization)
        if options.initial_method and not self.noisy:
            solvers.insert(0, first_descent)
        return solvers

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
        value, residuals, g, h, _, _ = evaluation
        is_plain = residuals is None and g is None and h is None
        if (is_plain and self._sizes is None) or value == math.inf:
            return
        new = [0 if part is None else len(part) for part in (residuals, g, h)]
        old = self._sizes or new
        # A plain value may stand among residuals, as those of a warm start do.
        if (new[0] != old[0] and new[0] and old[0]) or new[1] != old[1] or new[2] != old[2]:
            raise InputError(
                f"An evaluation gave {new[0]} residuals, {new[1]} inequalities and {new[2]} "
                f"equalities, and an earlier one {old[0]}, {old[1]} and {old[2]}. Their numbers "
                "must not change. Masked entries do not count, so neither must a mask."
            )
        self._sizes = new[0] or old[0], new[1], new[2]

    @property
    def recommendation(self) -> np.ndarray:
        """The best point evaluated; or with noise, the solver's estimate of the minimum."""
        if self.shared.recommendation is None or not self.noisy:
            return self.best_x
        return self.space.to_x(self.shared.recommendation.z[None])[0]

    @property
    def reevaluations(self) -> list[Evaluation]:
        """Those of the recommendation, which had no part in its choice."""
        return self._reevaluations if self._reevaluated_x == self.recommendation.tobytes() else []

    def estimate(self) -> Evaluation:
        """The best evaluation; or with noise, what is known about the recommendation."""
        if not self.noisy:
            return self.best
        if repeats := self.reevaluations:
            values, *vectors, _, outputs = zip(*repeats, strict=True)
            residuals, g, h = map(_mean, vectors)
            return Evaluation(float(np.mean(values)), residuals, g, h, outputs=outputs[-1])
        recommended = self.shared.recommendation
        return self.best if recommended is None else Evaluation(recommended.value)

    @property
    def is_feasible(self) -> bool:
        """Whether any evaluation has given a value and met the constraints."""
        return self.best.value < math.inf and not self.feasibility.violation(self.best)

    def _next_trial(self) -> SolverTrial:
        for scheduler in self._schedulers:
            if (trial := scheduler.next_trial()) is not None:
                return trial
        return self._schedulers[-1].speculative_sample()

    def _remember(self, x: np.ndarray, z: np.ndarray | None, evaluation: Evaluation) -> None:
        """Update the cache and the best point. `z` is None if no solver asked for `x`."""
        shared = self.shared
        value, residuals, g = evaluation.value, evaluation.residuals, evaluation.inequalities
        if not self.noisy:
            self._cache[hash(x.tobytes())] = (
                evaluation if evaluation.outputs is None else evaluation._replace(outputs=None)
            )
            numbers = sum(self._sizes or ()) * len(self._cache)
            if len(self._cache) > CACHE_SIZE or numbers > MAX_CACHED_NUMBERS:
                self._cache.popitem(last=False)
        if g is None:
            is_best = value < self.best.value
        else:
            self.feasibility.observe(evaluation)
            shared.constrained, shared.has_equalities = True, evaluation.h is not None
            shared.tolerances = self.feasibility.tolerances
            is_best = self.feasibility.rank(evaluation) < self.feasibility.rank(self.best)
        if is_best or shared.observations is not None:
            point = Point(
                self.space.clip(self.space.to_unit(x) if z is None else z), value, residuals, g
            )
            if shared.observations is not None:
                shared.observations.append(point)
            if is_best:
                self.best_x, self.best, shared.best = x, evaluation, point
                if z is None:
                    shared.seed_point = point

    def _record(
        self, epoch: int, asked: int, trial: int, x: np.ndarray | None, evaluation: Evaluation
    ) -> None:
        if trial != WARM_START:
            self.nfev = self.shared.told = self.nfev + 1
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
