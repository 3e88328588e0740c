"""The COCO bbob suite (Hansen et al. 2009), and the peers that `blackbox.py` runs on it.

Every solver starts at the origin and never sees the optimum. Peers restart uniformly in
[-4, 4]^D until the budget is spent. A run's score is the fraction of 51 precisions that it reached.
"""

import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import cocoex
import numpy as np
from scipy.optimize import minimize as scipy_minimize
from scipy.optimize import rosen

PRECISIONS = np.logspace(2, -8, 51)
FUNCTIONS = range(1, 25)
BUDGETS = (30, 200, 2000)
"""Evaluations for each dimension."""


class Done(BaseException):
    """Ends a run from inside the objective; no solver catches a BaseException."""


class LargeFunction:
    """Four of the functions in their plain forms, as COCO's own stop at 40 variables."""

    def __init__(self, function: int, dim: int, instance: int):
        rng = np.random.default_rng([function, instance])
        self.function, self.centre = function, rng.uniform(-3, 3, dim)
        self.rotation, _ = np.linalg.qr(rng.normal(size=(dim, dim)))
        self.weights = np.logspace(0, 6, dim)

    def __call__(self, x: np.ndarray) -> float:
        if self.function == 8:
            return float(rosen(x - self.centre + 1))
        z = self.rotation @ (x - self.centre)
        oscillation = 10 * (1 - np.cos(2 * np.pi * z)).sum() if self.function == 15 else 0
        return float((self.weights * z if self.function == 10 else z) @ z + oscillation)

    def best_value(self) -> float:
        return 0.0


class Problem:
    """One function, which counts its calls and keeps the lowest true error after each."""

    def __init__(self, function: int, dim: int, instance: int, budget: int, noise: float = 0.0):
        if dim <= 40:
            self.bare = cocoex.BareProblem("bbob", function, dim, instance)
        else:
            self.bare = LargeFunction(function, dim, instance)
        self.dim, self.budget, self.optimum = dim, budget, self.bare.best_value()
        self.noise, self.rng = noise, np.random.default_rng([function, dim, instance])
        self.best = np.inf
        self.errors: list[float] = []
        self.seconds = 0.0

    def __call__(self, x: np.ndarray) -> float:
        began = time.perf_counter()
        value = self.bare(x)
        self.best = min(self.best, value - self.optimum)
        self.errors.append(self.best)
        if self.noise:  # In proportion to the error, and with a floor, as measurements have.
            value += self.noise * (value - self.optimum + 1) * self.rng.standard_normal()
        elif len(self.errors) == self.budget or self.best <= PRECISIONS[-1]:
            raise Done
        self.seconds += time.perf_counter() - began
        return value

    def score(self, evaluations: int) -> float:
        return float(np.mean(self.errors[:evaluations][-1] <= PRECISIONS))


def starts(dim: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    return itertools.chain([np.zeros(dim)], (rng.uniform(-4, 4, dim) for _ in itertools.count()))


def pycma(problem: Problem, rng: np.random.Generator, *, variant: str) -> None:
    import cma

    start = partial(next, starts(problem.dim, rng))
    minimize = cma.fmin_lq_surr2 if variant == "lq" else partial(cma.fmin2, bipop=variant == "bi")
    while True:
        quiet = {"verbose": -9, "verb_log": 0, "verb_disp": 0, "seed": int(rng.integers(1, 2**30))}
        minimize(problem, lambda: start(), 2, quiet, restarts=9)


def scipy_local(
    problem: Problem, rng: np.random.Generator, *, method: str, **options: object
) -> None:
    for x0 in starts(problem.dim, rng):
        if method == "Nelder-Mead":  # Its own first simplex is tiny at the origin.
            options["initial_simplex"] = x0 + np.eye(problem.dim + 1, problem.dim, -1)
        scipy_minimize(problem, x0, method=method, bounds=[(-5, 5)] * problem.dim, options=options)


def ours(problem: Problem, rng: np.random.Generator, *, method: str, moved: bool = False) -> None:
    """`moved` shifts and scales each variable and the values, which must change no score."""
    import surefoot

    dim, seed = problem.dim, int(rng.integers(2**30))
    scale = 10 ** rng.uniform(-3, 3, dim) if moved else np.ones(dim)
    centre = scale * rng.uniform(-100, 100, dim) if moved else np.zeros(dim)
    gain = 10 ** rng.uniform(-6, 6) if moved else 1.0

    def moved_problem(x: np.ndarray) -> float:
        return gain * (problem((x - centre) / scale) + 300)

    bounds = np.stack([centre - 5 * scale, centre + 5 * scale], axis=1)
    fun = moved_problem if moved else problem
    surefoot.minimize(fun, centre, bounds=bounds, budget=problem.budget, method=method, seed=seed)


SOLVERS: dict[str, Callable[[Problem, np.random.Generator], None]] = {
    "auto": partial(ours, method="auto"),
    "auto, moved": partial(ours, method="auto", moved=True),
    "egl": partial(ours, method="egl"),
    "igl": partial(ours, method="igl"),
    "IPOP": partial(pycma, variant="i"),
    "BIPOP": partial(pycma, variant="bi"),
    "lq-CMA": partial(pycma, variant="lq"),
    "SLSQP": partial(scipy_local, method="SLSQP", ftol=1e-11, maxiter=1000),
    "Nelder-Mead": partial(
        scipy_local, method="Nelder-Mead", xatol=1e-11, fatol=1e-11, adaptive=True, maxfev=10**9
    ),
    "COBYQA": partial(scipy_local, method="COBYQA", final_tr_radius=1e-10, maxfev=10**9),
}


def solve(
    solver: str, function: int, dim: int, instance: int, evaluations: int, seed: int = 0
) -> Problem:
    problem = Problem(function, dim, instance, evaluations)
    with contextlib.suppress(Done), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        SOLVERS[solver](problem, np.random.default_rng([dim, function, instance, seed]))
    return problem


def suite(solver: str, dim: int, instance: int, budget: int) -> dict[str, list[float]]:
    """For each of `BUDGETS` up to `budget`, the score on each function."""
    problems = [solve(solver, function, dim, instance, budget * dim) for function in FUNCTIONS]
    return {str(b): [p.score(b * dim) for p in problems] for b in BUDGETS if b <= budget}
