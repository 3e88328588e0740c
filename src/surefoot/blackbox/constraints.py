"""Constraints on the variables in all of SciPy's forms, and when a point counts as feasible."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from surefoot.base.checks import finite_number, require
from surefoot.base.errors import InputError
from surefoot.blackbox.evaluation import Evaluation, to_margins, to_numbers

RELATIVE_EQUALITY_TOL, MAX_EQUALITY_TOL = 1e-8, 1e-6
"""By default an equality holds within this fraction of its largest violation, up to this limit."""
NONE = np.empty(0)

ConstraintValues = tuple[np.ndarray, np.ndarray]
"""g and h."""


class Constraint(NamedTuple):
    """low <= fun(x, *args) <= high. Without `low`, it is at least 0, or True, where it holds."""

    fun: Any
    args: tuple[object, ...] = ()
    low: ArrayLike | None = None
    high: ArrayLike = math.inf

    def __call__(self, x: np.ndarray) -> ConstraintValues:
        returned = self.fun(x, *self.args)
        if self.low is None:
            return -to_margins(returned), NONE
        if np.ma.isMaskedArray(returned) and (np.size(self.low) > 1 or np.size(self.high) > 1):
            returned = np.ma.filled(returned.astype(float), np.nan)  # Each has its own limits.
        return between(to_numbers(returned, "A constraint"), self.low, self.high)


def between(value: np.ndarray, low: ArrayLike, high: ArrayLike) -> ConstraintValues:
    """low <= value <= high, which is an equality where the two limits are equal."""
    if not {np.size(low), np.size(high)} <= {1, len(value)}:
        count = max(np.size(low), np.size(high))
        raise InputError(f"A constraint gave {len(value)} values, and has limits for {count}.")
    value, low, high = np.broadcast_arrays(value, low, high)
    equal = low == high
    has_low, has_high = (low > -np.inf) & ~equal, (high < np.inf) & ~equal
    g = np.concatenate([low[has_low] - value[has_low], value[has_high] - high[has_high]])
    return g, value[equal] - low[equal]


def as_constraint_list(given: object) -> Sequence[object]:
    """Users may give None, one constraint or several."""
    if isinstance(given, Sequence | np.ndarray) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def read_constraint(given: Any) -> Constraint:
    """A function, or one of SciPy's dicts or constraint objects."""
    if isinstance(given, Mapping) and callable(given.get("fun")):
        kind, args = str(given.get("type")).lower(), tuple(given.get("args", ()))
        require(kind in ("ineq", "eq"), "type", given.get("type"), "be 'ineq' or 'eq'", "ineq")
        return Constraint(given["fun"], args, *((0.0, 0.0) if kind == "eq" else ()))
    if hasattr(given, "lb") and hasattr(given, "ub"):
        return _read_scipy_object(given)
    if callable(given):
        return Constraint(given)
    raise InputError(
        f"The constraint {given!r:.200} must be a function that is at least 0 where it holds, one "
        "of SciPy's constraints, or a comparison of outputs such as 'STRESS <= 250'."
    )


def _read_scipy_object(given: Any) -> Constraint:
    low, high = np.ravel(given.lb).astype(float), np.ravel(given.ub).astype(float)
    if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
        raise InputError(f"A constraint's lb={given.lb} and ub={given.ub} leave no finite value.")
    if np.any(getattr(given, "keep_feasible", False)):
        raise InputError(
            "keep_feasible is not supported for a constraint, as fun is also called where it does "
            "not hold. Leave it out, and let fun return NaN there. Bounds are always kept."
        )
    if hasattr(given, "fun"):
        return Constraint(given.fun, (), low, high)
    return Constraint(partial(_product, getattr(given, "A", None)), (), low, high)


def _product(matrix: Any, x: np.ndarray) -> np.ndarray:
    """SciPy's `Bounds` has no matrix."""
    if matrix is not None and matrix.shape[-1] != len(x):
        raise InputError(
            f"A LinearConstraint has {matrix.shape[-1]} columns, and there are {len(x)} variables."
        )
    if x.dtype == object:  # A categorical variable may only have coefficients of 0.
        used = np.ones(len(x)) if matrix is None else np.ravel(abs(matrix).sum(axis=0))
        x = to_numbers(np.where(used > 0, x, 0).tolist(), "A linear constraint's variables")
    return x if matrix is None else matrix @ x


class Feasibility:
    """Constraints hold within `tol`. Without one, inequalities must hold exactly."""

    def __init__(self, tol: float | None) -> None:
        self.tol = None if tol is None else finite_number("feasibility_tol", tol)
        require((self.tol or 0) >= 0, "feasibility_tol", tol, "be at least 0", 1e-6)
        self.tolerances: np.ndarray | float = self.tol or 0.0
        """For each of an evaluation's `inequalities`."""

    def observe(self, evaluation: Evaluation) -> None:
        if self.tol is None and evaluation.h is not None:
            own = np.minimum(RELATIVE_EQUALITY_TOL * np.abs(evaluation.h), MAX_EQUALITY_TOL)
            exact = np.zeros(0 if evaluation.g is None else len(evaluation.g))
            self.tolerances = np.maximum(self.tolerances, np.concatenate([exact, own, own]))

    def violation(self, evaluation: Evaluation) -> float:
        """How far beyond its tolerance the worst constraint is; 0 at a feasible point."""
        values = evaluation.inequalities
        return 0.0 if values is None else float((values - self.tolerances).max(initial=0))

    def rank(self, evaluation: Evaluation) -> tuple[bool, float, float]:
        """Lower is better: a value comes before a failure, and then feasible before infeasible."""
        return evaluation.value == math.inf, self.violation(evaluation), evaluation.value
