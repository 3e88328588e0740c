"""COCO's bbob-mixint suite (Tušar et al. 2019), in which most variables are integers."""

import cocoex
import numpy as np

from bbob import PRECISIONS
from counted import Problem, Run, solve

BUDGETS = (30, 200)
"""Evaluations for each dimension."""
EXPONENTS = (0, -3, -1, -1, 0, -2, 0, -2, -2, -3, -2, -4, -1, 0, -1, 0, 1, 0, 1, -1, 0, 0, 1, -1)
"""Each function is its bbob parent times 10 to this power."""


def suite(solver: str, dim: int, instance: int) -> list[list[float]]:
    """For each function, the fraction of the targets that it reached within each of `BUDGETS`."""
    scores = []
    for function in cocoex.Suite("bbob-mixint", f"instances:{instance}", f"dimensions:{dim}"):
        parent = cocoex.BareProblem("bbob", function.id_function, dim, instance)
        optimum = 10.0 ** EXPONENTS[function.id_function - 1] * parent.best_value()
        integer = tuple(range(function.number_of_integer_variables))
        problem = Problem(function, function.lower_bounds, function.upper_bounds, integer=integer)
        run = solve(solver, Run(problem, BUDGETS[-1] * dim, instance, optimum + PRECISIONS[-1]))
        scores.append([np.mean(run.after(b * dim) - optimum <= PRECISIONS) for b in BUDGETS])
    return scores
