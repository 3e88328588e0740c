"""Problems whose evaluations are counted alike for every solver, and the solvers that run on them.

An evaluation is a distinct point, as one simulation gives the objective and all constraints.
"""

import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import optimize

from bbob import Done

INEQUALITY_TOL, EQUALITY_TOL = 1e-6, 1e-4
"""A point counts as feasible within these. The second is that of CEC 2006."""


def nothing(x: np.ndarray) -> tuple[()]:
    return ()


@dataclass
class Problem:
    """Minimise `f` subject to g(x) <= 0 and h(x) = 0."""

    f: Callable
    low: np.ndarray
    high: np.ndarray
    optimum: float = 0.0
    g: Callable = nothing
    h: Callable = nothing
    x0: np.ndarray | None = None
    integer: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.low, self.high = np.array(self.low, float), np.array(self.high, float)
        self.dim, self.bounds = len(self.low), np.column_stack([self.low, self.high])
        self.boxed = bool(np.isfinite(self.bounds).all())

    def starts(self, seed: int) -> Iterator[np.ndarray]:
        """The first is the problem's own, if it has one. All solvers get the same."""
        if self.x0 is not None:
            yield self.snap(self.x0)
        rng = np.random.default_rng(1000 + seed)
        while self.boxed:
            yield self.snap(rng.uniform(self.low, self.high))

    def snap(self, x: np.ndarray) -> np.ndarray:
        x = np.clip(np.array(x, float), self.low, self.high)
        x[list(self.integer)] = np.rint(x[list(self.integer)])
        return x


class Run:
    """`best` has the lowest feasible value after each evaluation."""

    def __init__(self, problem: Problem, budget: int, seed: int, goal: float = -np.inf):
        self.problem, self.budget, self.seed, self._goal = problem, budget, seed, goal
        self.x0 = next(problem.starts(seed))
        self.best: list[float] = []
        self.longest_wait = 0.0
        """The most seconds that the solver took to propose a point."""
        self._known: dict[bytes, tuple[float, np.ndarray, np.ndarray]] = {}
        self._calls, self._returned_at = 0, np.inf

    def simulate(self, x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        problem, x = self.problem, self.problem.snap(x)
        self._calls += 1
        if self._calls > 100 * self.budget or self.after(self.budget) <= self._goal:
            raise Done
        if x.tobytes() not in self._known:
            if len(self.best) == self.budget:
                raise Done
            self.longest_wait = max(self.longest_wait, time.perf_counter() - self._returned_at)
            f, g, h = float(problem.f(x)), np.ravel(problem.g(x)), np.ravel(problem.h(x))
            feasible = all(g <= INEQUALITY_TOL) and all(abs(h) <= EQUALITY_TOL) and np.isfinite(f)
            self.best.append(min(self.after(self.budget), f if feasible else np.inf))
            self._known[x.tobytes()] = f, g, h
            self._returned_at = time.perf_counter()
        return self._known[x.tobytes()]

    def f(self, x: np.ndarray) -> float:
        return self.simulate(x)[0]

    def constraints(self, to_x: Callable = np.asarray) -> list[optimize.NonlinearConstraint]:
        sides = [(1, self.problem.g, -np.inf), (2, self.problem.h, 0)]
        return [
            optimize.NonlinearConstraint(lambda u, part=part: self.simulate(to_x(u))[part], low, 0)
            for part, function, low in sides
            if function is not nothing
        ]

    def after(self, evaluations: int) -> float:
        return self.best[min(evaluations, len(self.best)) - 1] if self.best else np.inf


def ours(run: Run, **options: object) -> None:
    import surefoot

    problem = run.problem
    options |= {"constraints": run.constraints(), "integer": list(problem.integer)}
    surefoot.minimize(run.f, run.x0, problem.bounds, run.budget, seed=run.seed, **options)


def slsqp(run: Run, restarts: int | None = None) -> None:
    options = {"maxiter": run.budget, "ftol": 1e-12}
    given = {"bounds": run.problem.bounds, "constraints": run.constraints(), "options": options}
    for x0 in itertools.islice(run.problem.starts(run.seed), restarts):
        optimize.minimize(run.f, x0, method="SLSQP", **given)


def cobyqa(run: Run, restarts: int | None = None) -> None:
    """A box is mapped to [-1, 1], where its first radius is a fifth of each range."""
    problem, centre, unit, options = run.problem, 0.0, 1.0, {"maxfev": run.budget}
    if problem.boxed:
        centre, unit = (problem.high + problem.low) / 2, (problem.high - problem.low) / 2
        options |= {"initial_tr_radius": 0.4, "final_tr_radius": 1e-7}
    for x0 in itertools.islice(problem.starts(run.seed), restarts):
        optimize.minimize(
            lambda u: run.f(centre + unit * u),
            (x0 - centre) / unit,
            method="COBYQA",
            bounds=((problem.bounds.T - centre) / unit).T,
            constraints=run.constraints(lambda u: centre + unit * u),
            options=options,
        )


def pycma(run: Run) -> None:
    """IPOP with pycma's handling of integers, for a box without other constraints."""
    import cma

    problem = run.problem
    for restart, x0 in enumerate(problem.starts(run.seed)):
        options = {
            "bounds": problem.bounds.T.tolist(),
            "CMA_stds": (problem.high - problem.low) / 2,
            "integer_variables": list(problem.integer),
            "popsize": (4 + int(3 * np.log(problem.dim))) * 2**restart,
            "seed": 100 * run.seed + restart + 1,
            "tolstagnation": 0,
            "verbose": -9,
        }
        strategy = cma.CMAEvolutionStrategy(x0, 0.4, options)
        while not strategy.stop():
            points = strategy.ask()
            strategy.tell(points, [run.f(x) for x in points])


def optuna_sampler(run: Run, name: str, **options: object) -> None:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=getattr(optuna.samplers, name)(seed=run.seed, **options))
    study.enqueue_trial({str(index): value for index, value in enumerate(run.x0)})
    ranges = list(enumerate(run.problem.bounds))
    study.optimize(lambda trial: run.f([trial.suggest_float(str(i), *ends) for i, ends in ranges]))


def random_search(run: Run) -> None:
    for x in run.problem.starts(run.seed):
        run.f(x)


SOLVERS: dict[str, Callable[..., None]] = {
    "Surefoot": ours,
    "SLSQP": slsqp,
    "COBYQA": cobyqa,
    "pycma": pycma,
    "GPSampler": partial(optuna_sampler, name="GPSampler", deterministic_objective=True),
    "TPE": partial(optuna_sampler, name="TPESampler"),
    "Random": random_search,
}


def solve(solver: str, run: Run, **options: object) -> Run:
    with contextlib.suppress(Done), warnings.catch_warnings(action="ignore"):
        SOLVERS[solver](run, **options)
    return run
