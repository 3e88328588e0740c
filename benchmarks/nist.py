"""NIST's 27 certified nonlinear regressions, and a differential equation with rounded outputs."""

import contextlib
import re
import warnings
from collections.abc import Callable

import numpy as np
from numpy import exp, pi
from numpy.polynomial.polynomial import polyval
from scipy import integrate, optimize

import surefoot

from bbob import Done
from harness import DATA


def rational(b, x):
    split = len(b) // 2 + 1
    return polyval(x, b[:split]) / polyval(x, [1, *b[split:]])


def cycles(b, x):
    waves = zip((12, b[3], b[6]), (b[1:3], b[4:6], b[7:9]), strict=True)
    return b[0] + sum(
        c * np.cos(2 * pi * x / t) + s * np.sin(2 * pi * x / t) for t, (c, s) in waves
    )


def peaks(b, x):
    bells = (height * exp(-(((x - at) / width) ** 2)) for height, at, width in (b[2:5], b[5:8]))
    return b[0] * exp(-b[1] * x) + sum(bells)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1 Gauss2 Gauss3": peaks,
    "Hahn1 Kirby2 Thurber": rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: exp(-np.outer(x, b[1::2])) @ b[::2],
    "MGH09": lambda b, x: b[0] * x * (x + b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, time, heat: b[0] - b[1] * time * exp(-b[2] * heat),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - np.arctan(b[2] / (x - b[3])) / pi,
}
REGRESSIONS = {name: model for names, model in MODELS.items() for name in names.split()}


def regression(name: str) -> tuple[Callable, np.ndarray, float]:
    """The residuals; columns of two starts, the solution and its standard errors; and its cost."""
    lines = (DATA / "blackbox" / "nist" / f"{name}.dat").read_text().splitlines()
    table = np.loadtxt([line.partition("=")[2] for line in lines if re.match(r" +b\d += ", line)])
    (cost,) = (float(line.split()[-1]) for line in lines if line.startswith("Residual Sum"))
    y, *inputs = np.loadtxt(lines[60:], unpack=True)
    y = np.log(y) if name == "Nelson" else y
    return lambda b: REGRESSIONS[name](b, *inputs) - y, table, cost


def count(solve: Callable, residuals: Callable, goal: float, budget: int) -> float:
    """The evaluations that `solve` needs to bring the cost to `goal`; infinite past `budget`."""
    costs = []

    def counted(b: np.ndarray) -> np.ndarray:
        found = residuals(b)
        costs.append(found @ found)
        if costs[-1] <= goal or len(costs) == budget:
            raise Done
        return found

    with contextlib.suppress(Done, ValueError), warnings.catch_warnings(action="ignore"):
        solve(counted)
    return len(costs) if costs[-1] <= goal else np.inf


def certified(solver: str) -> list[float]:
    """From both starts, to within a millionth of the certified cost."""
    counts = []
    for name in REGRESSIONS:
        residuals, table, cost = regression(name)
        budget, tight = 500 * len(table), dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
        for x0 in table.T[:2]:
            for seed in range(3 if solver == "Surefoot" else 1):

                def solve(f: Callable, x0=x0, seed=seed, budget=budget, tight=tight) -> None:
                    if solver == "Surefoot":
                        surefoot.minimize(f, x0, budget=budget, seed=seed)
                    else:
                        optimize.least_squares(f, x0, method=solver, max_nfev=budget, **tight)

                counts.append(count(solve, residuals, cost * (1 + 1e-6) + 1e-20, budget))
    return counts


def rounded(solver: str) -> list[float]:
    """Four rates of a predator-prey model whose populations have four digits, to within 2%."""
    times, truth = np.linspace(0, 12, 25), np.array([1.1, 0.4, 0.1, 0.4])

    def populations(p: np.ndarray) -> np.ndarray:
        def growth(z, _):
            return z * (p[0] - p[1] * z[1], p[2] * z[0] - p[3])

        return integrate.odeint(growth, [10, 5], times, rtol=1e-8, atol=1e-8).ravel()

    def residuals(p: np.ndarray) -> np.ndarray:
        return np.char.mod("%.4g", populations(p)).astype(float) - data

    def solve(f: Callable) -> None:
        while True:
            x0 = truth * 4 ** rng.uniform(-1, 1, 4)
            if solver == "Surefoot":
                surefoot.minimize(f, x0, np.outer(truth, [1 / 4, 4]), 600, seed=seed, log=True)
            optimize.least_squares(f, x0, bounds=(truth / 4, truth * 4), method=solver)

    data = populations(truth) + np.random.default_rng(0).normal(0, 0.2, 50)
    goal, counts = (
        1.02 * 2 * optimize.least_squares(lambda p: populations(p) - data, truth).cost,
        [],
    )
    for seed in range(8):
        rng = np.random.default_rng(seed)
        counts.append(count(solve, residuals, goal, 600))
    return counts
