"""What `blackbox.py` measures beside the bbob suite, each in a process of its own."""

import contextlib
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import optimize

import surefoot

import bbob

FOUR = {1: "sphere", 10: "ellipsoid", 8: "Rosenbrock", 15: "Rastrigin"}


def errors(
    solver: str, dim: int, marks: list[int], instance: int = 1, seed: int = 0
) -> list[list[float]]:
    """The lowest error on each of the four functions, after each number of evaluations."""
    problems = [bbob.solve(solver, function, dim, instance, max(marks), seed) for function in FOUR]
    return [[problem.errors[:mark][-1] for mark in marks] for problem in problems]


def noisy_errors(solver: str, evaluations: int, seeds: int) -> list[float]:
    """The true error of the point that the solver recommends; the median over seeds."""

    def error(function: int, seed: int) -> float:
        problem = bbob.Problem(function, 10, 1 + seed, evaluations, noise=0.1)
        if solver == "pycma":
            import cma

            options = {"verbose": -9, "verb_log": 0, "seed": 1 + seed, "maxfevals": evaluations}
            x = cma.fmin2(problem, np.zeros(10), 2, options, noise_handler=True)[1].result.xfavorite
        else:
            bounds = [(-5, 5)] * 10
            x = surefoot.minimize(problem, None, bounds, evaluations, solver, seed, noisy=True).x
        return problem.bare(x) - problem.optimum

    return [float(np.median([error(function, seed) for seed in range(seeds)])) for function in FOUR]


def own_time(
    seed: int, solver: str, dim: int, evaluations: int, every: int = 1
) -> dict[str, float]:
    """Microseconds an evaluation over the suite, less the objective's. Imports are not counted."""
    bbob.solve(solver, 15, dim, 15, 300)
    began = time.perf_counter()
    problems = [bbob.solve(solver, f, dim, 1 + seed, evaluations) for f in bbob.FUNCTIONS[::every]]
    seconds = time.perf_counter() - began - sum(problem.seconds for problem in problems)
    return {"time": 1e6 * seconds / sum(len(problem.errors) for problem in problems)}


def long_run(evaluations: int) -> float:
    """On a function that is not solved, so that the search never idles."""
    bbob.solve("auto", 24, 10, 15, 300)
    began = time.perf_counter()
    problem = bbob.solve("auto", 24, 10, 1, evaluations)
    return 1e6 * (time.perf_counter() - began - problem.seconds) / len(problem.errors)


CURVES = {
    "decay": (lambda t, a, k, c: a * np.exp(-k * t) + c, [2.5, 1.3, 0.5]),
    "saturation": (lambda t, top, half: top * t / (half + t), [200, 0.6]),
    "logistic": (lambda t, a, k, m: a / (1 + np.exp(-k * (t - m))), [1e4, 3, 2]),
    "two decays": (lambda t, a, k, b, m: a * np.exp(-k * t) + b * np.exp(-m * t), [3, 4, 1, 0.5]),
    "peak": (lambda t, a, m, s, c: a * np.exp(-(((t - m) / s) ** 2)) + c, [5, 1.8, 0.7, 0.01]),
    "ringing": (lambda t, a, k, w, p: a * np.exp(-k * t) * np.cos(w * t + p), [1, 0.6, 3, 0.4]),
}


def fit(curve: str, seed: int) -> list[int]:
    """The evaluations until each solver is within a millionth of `least_squares`' result."""
    (model, truth), rng = CURVES[curve], np.random.default_rng(seed)
    time_ = np.linspace(0.05, 4, 60)
    clean = model(time_, *truth)
    data = clean + 0.01 * np.ptp(clean) * rng.standard_normal(60)
    start, costs = truth * np.exp(rng.uniform(-0.7, 0.7, len(truth))), []

    def residuals(p: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            found = model(time_, *p) - data
            costs.append(found @ found)
        return found

    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
        optimize.least_squares(residuals, start)
    target = np.nanmin(costs) * (1 + 1e-6)
    theirs = 1 + int(np.argmax(np.less_equal(costs, target)))
    return [surefoot.minimize(residuals, start, budget=5000, target=target).nfev, theirs]


def utilization(seed: int, evaluations: int) -> float:
    """Sixteen threads, and waits that are log-normal around 20 ms with a sigma of 1."""
    waits, spans = iter(np.random.default_rng(seed).lognormal(np.log(0.02), 1, evaluations)), []

    def slow(x: np.ndarray) -> float:
        began = time.perf_counter()
        time.sleep(next(waits))
        spans.append(time.perf_counter() - began)
        return optimize.rosen(x)

    minimize = surefoot.minimize
    with ThreadPoolExecutor(16) as pool:
        began = time.perf_counter()
        minimize(slow, None, [(-5, 5)] * 10, evaluations, seed=seed, workers=pool)
        return sum(spans) / 16 / (time.perf_counter() - began)
