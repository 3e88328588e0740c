"""Problems for budgets of 30 to 100 evaluations: test functions, and models to tune.

The formulas are those collected by Surjanovic and Bingham, Virtual Library of Simulation
Experiments. Boxes are off centre wherever the optimum would be in the middle.
"""

from functools import cache

import cocoex
import numpy as np
from numpy import cos, exp, pi, sin
from scipy.optimize import rosen

from counted import Problem, Run, solve

MARKS = (30, 60)
HARTMANN_WEIGHTS = np.array([1, 1.2, 3, 3.2])
HARTMANN_WIDTHS = {
    3: [[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]],
    6: [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ],
}
HARTMANN_CENTRES = {
    3: [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]],
    6: [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ],
}


def hartmann(x):
    offsets = x - np.array(HARTMANN_CENTRES[len(x)]) / 1e4
    return -HARTMANN_WEIGHTS @ exp(-np.sum(HARTMANN_WIDTHS[len(x)] * offsets**2, axis=1))


def branin(x):
    valley = x[1] - 5.1 * (x[0] / (2 * pi)) ** 2 + 5 * x[0] / pi - 6
    return valley**2 + (10 - 10 / (8 * pi)) * cos(x[0]) + 10


def ackley(x):
    return 20 * (1 - exp(-np.sqrt(np.mean(x**2)) / 5)) + np.e - exp(np.mean(cos(2 * pi * x)))


def beale(x):
    return np.sum(([1.5, 2.25, 2.625] - x[0] * (1 - x[1] ** np.arange(1, 4))) ** 2)


def michalewicz(x):
    return -sin(x) @ sin(np.arange(1, len(x) + 1) * x**2 / pi) ** 20


def dixon_price(x):
    return (x[0] - 1) ** 2 + np.arange(2, len(x) + 1) @ (2 * x[1:] ** 2 - x[:-1]) ** 2


def griewank(x):
    return 1 + x @ x / 4000 - np.prod(cos(x / np.sqrt(np.arange(1, len(x) + 1))))


def schwefel(x):
    return 418.9829 * len(x) - x @ sin(np.sqrt(np.abs(x)))


def camel(x):
    a, b = x
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + 4 * (b**2 - 1) * b**2


def levy(x):
    w = 1 + (x - 1) / 4
    ripples = np.append(10 * sin(pi * w[:-1] + 1) ** 2, sin(2 * pi * w[-1]) ** 2)
    return sin(pi * w[0]) ** 2 + (w - 1) ** 2 @ (1 + ripples)


def styblinski_tang(x):
    return np.sum(x**4 - 16 * x**2 + 5 * x) / 2


@cache
def split(name: str, train: int, test: int, shuffle: bool) -> tuple[np.ndarray, ...]:
    from sklearn import datasets

    inputs, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels)) if shuffle else np.arange(len(labels))
    first, second = order[:train], order[train : train + test]
    return inputs[first], labels[first], inputs[second], labels[second]


def tuned(model: str, data: tuple, fixed: dict, **exponents: tuple[float, float]) -> Problem:
    """One minus a scikit-learn model's held-out score, over the logarithms of its settings."""

    def error(x):
        import importlib

        module, name = model.split(".")
        kind = getattr(importlib.import_module(f"sklearn.{module}"), name)
        estimator = kind(**fixed, **dict(zip(exponents, 10**x, strict=True)))
        arrays = split(*data)
        return 1 - estimator.fit(*arrays[:2]).score(*arrays[2:])

    return Problem(error, *np.transpose(list(exponents.values())))


def cube(f, dim: int, low: float, high: float, optimum: float = 0.0) -> Problem:
    return Problem(f, [low] * dim, [high] * dim, optimum)


def from_bbob(function: int, dim: int) -> Problem:
    bare = cocoex.BareProblem("bbob", function, dim, 7)
    return cube(bare, dim, -5, 5, bare.best_value())


REPORTED = {
    "Branin 2": Problem(branin, [-5, 0], [10, 15], 5 / (4 * pi)),
    "Beale 2": cube(beale, 2, -4.5, 4.5),
    "Schwefel 3": cube(schwefel, 3, -500, 500),
    "Ackley 4": cube(ackley, 4, -15, 30),
    "Michalewicz 5": cube(michalewicz, 5, 0, pi, -4.687658),
    "Dixon-Price 5": cube(dixon_price, 5, -10, 10),
    "Hartmann 6": cube(hartmann, 6, 0, 1, -3.32236802),
    "Griewank 8": cube(griewank, 8, -300, 600),
    "SVC 2": tuned("svm.SVC", ("digits", 150, 300, False), {}, C=(-3, 4), gamma=(-7, 1)),
    "SVR 3": tuned(
        "svm.SVR",
        ("diabetes", 200, 242, False),
        {"max_iter": 20_000},
        C=(-2, 4),
        gamma=(-4, 3),
        epsilon=(-2, 2.5),
    ),
    "Boosting 4": tuned(
        "ensemble.GradientBoostingRegressor",
        ("diabetes", 200, 242, True),
        {"n_estimators": 20, "random_state": 0},
        learning_rate=(-2.5, 0),
        subsample=(-1, 0),
        min_samples_leaf=(-2.3, -0.4),
        max_features=(-1, 0),
    ),
}
TUNING = {
    "Camel 2": Problem(camel, [-3, -2], [2.5, 3], -1.0316284535),
    "Hartmann 3": cube(hartmann, 3, 0, 1, -3.86277979),
    "Rosenbrock 4": cube(rosen, 4, -2, 3),
    "Styblinski-Tang 4": cube(styblinski_tang, 4, -5, 5, -156.664663),
    "Levy 6": cube(levy, 6, -10, 7),
    "Attractive sector 3": from_bbob(6, 3),
    "Different powers 8": from_bbob(14, 8),
    "Schaffer 3": from_bbob(17, 3),
    "Gallagher 5": from_bbob(21, 5),
    "Kernel ridge 3": tuned(
        "kernel_ridge.KernelRidge",
        ("diabetes", 100, 300, True),
        {"kernel": "sigmoid"},
        alpha=(-6, 2),
        gamma=(-3, 2),
        coef0=(-2, 1),
    ),
    "Cancer SVC 2": tuned(
        "svm.SVC", ("breast_cancer", 150, 400, True), {"max_iter": 5000}, C=(-2, 6), gamma=(-10, 0)
    ),
}


def regrets(solver: str, problem: str, seeds: list[int]) -> dict[str, list]:
    """For each seed, the regret at each of `MARKS`; and the longest time for one proposal."""
    chosen = (REPORTED | TUNING)[problem]
    runs = [solve(solver, Run(chosen, MARKS[-1], seed)) for seed in seeds]
    found = [[run.after(mark) - chosen.optimum for mark in MARKS] for run in runs]
    return {"regrets": found, "seconds": [run.longest_wait for run in runs]}


NOISY = {
    "Branin 2": (REPORTED["Branin 2"], 1.0),
    "Rosenbrock 4": (cube(rosen, 4, -2, 2), 0.1),
    "Hartmann 6": (REPORTED["Hartmann 6"], 0.1),
}
NOISY_TUNING = {
    name: (TUNING[name], sigma)
    for name, sigma in {
        "Camel 2": 0.3,
        "Hartmann 3": 0.3,
        "Styblinski-Tang 4": 0.3,
        "Levy 6": 1,
    }.items()
}


def noisy_regrets(problem: str, noisy: bool, seeds: list[int]) -> list[float]:
    """The true regret of the point that 100 evaluations with Gaussian noise recommend."""
    import surefoot

    chosen, sigma = (NOISY | NOISY_TUNING)[problem]

    def regret(seed: int) -> float:
        rng, x0 = np.random.default_rng(seed), next(chosen.starts(seed))
        arguments = {"bounds": chosen.bounds, "budget": 100, "seed": seed, "noisy": noisy}
        result = surefoot.minimize(lambda x: chosen.f(x) + sigma * rng.normal(), x0, **arguments)
        return chosen.f(result.x) - chosen.optimum

    return list(map(regret, seeds))
