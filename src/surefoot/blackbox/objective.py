"""Users' objectives and constraints, and the evaluations that are read from what they return.

Users write constraints as SciPy does, c(x) >= 0. Inside Surefoot they are g(x) = -c(x) <= 0.
"""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from surefoot.base.errors import InputError

Function = Callable[..., Any]
"""A user's objective or constraint. What it returns is checked here."""


class Evaluation(NamedTuple):
    value: float
    """A failure's value is infinite."""
    residuals: np.ndarray | None = None
    g: np.ndarray | None = None
    """The value of each constraint, which holds where it is at most 0."""
    note: str | None = None
    """Where a command ran, or why the evaluation failed."""

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Lower is better: a value comes before a failure, and then feasible before infeasible."""
        return self.value == math.inf, self.violation, self.value

    @property
    def violation(self) -> float:
        return 0.0 if self.g is None else float(self.g.max(initial=0))


FAILED = Evaluation(math.inf)


@dataclass(frozen=True)
class Objective:
    """A user's function and constraints, in a form that can be sent to a worker."""

    fun: Function
    args: tuple[object, ...]
    constraints: list[Function]
    catch_errors: bool
    """Whether an exception counts as a failed evaluation."""

    def __call__(self, x: np.ndarray) -> Evaluation:
        try:
            g = self.constraint_values(x) if self.constraints else None
            value = self.fun(x.copy(), *self.args)
        except Exception:
            if not self.catch_errors:
                raise
            return Evaluation(math.inf, note=traceback.format_exc(-3))
        return to_evaluation(value, g)

    def evaluate_batch(self, points: np.ndarray) -> list[Evaluation]:
        """Call a vectorised function, which takes points as rows."""
        try:
            gs = [self.constraint_values(x) for x in points]
            values = self.fun(points.copy(), *self.args)
        except Exception:
            if not self.catch_errors:
                raise
            first = Evaluation(math.inf, note=traceback.format_exc(-3))
            return [first] + [FAILED] * (len(points) - 1)
        if np.ndim(values) == 0 or len(values) != len(points):
            raise InputError(
                f"The objective was given {len(points)} points, one a row, and gave the shape "
                f"{np.shape(values)}. With vectorized it must give a value or a row for each."
            )
        return list(map(to_evaluation, np.asarray(values), gs))

    def constraint_values(self, x: np.ndarray) -> np.ndarray | None:
        """g(x), or None if there are no constraints."""
        parts = [_to_g(constraint(x.copy())) for constraint in self.constraints]
        return np.concatenate(parts) if parts else None


def to_evaluation(returned: object, g: np.ndarray | None = None) -> Evaluation:
    """`returned` is a number, a vector of residuals, or an evaluation that is to get a new `g`."""
    residuals = note = None
    if isinstance(returned, float):
        value = float(returned)
    elif isinstance(returned, Evaluation):
        value, residuals, _, note = returned
    elif (numbers := _to_numbers(returned, "The objective")).size == 1:
        value = numbers.item()
    else:
        residuals = numbers
        with np.errstate(over="ignore"):
            value = float(residuals @ residuals)
    if not math.isfinite(value) or (g is not None and np.isnan(g).any()):
        return Evaluation(math.inf, note=note)
    return Evaluation(value, residuals, None if g is None else np.clip(g, -1e150, 1e150), note)


def read_evaluations(
    points: ArrayLike, values: object, constraints: object, dim: int
) -> tuple[np.ndarray, list[Evaluation]]:
    """The arguments of `tell`, for one point or several, as rows and their evaluations."""
    try:
        rows = np.array(points, float)
    except (TypeError, ValueError):
        raise InputError(f"points={points!r:.200} must be rows of {dim} numbers.") from None
    if rows.ndim <= 1 and rows.size == dim:
        rows, values, constraints = rows.reshape(1, -1), [values], [constraints]
    elif rows.ndim == 1 and (dim == 1 or not rows.size):
        rows = rows.reshape(-1, dim)
    if rows.ndim != 2 or rows.shape[1] != dim:
        raise InputError(f"points has shape {rows.shape}. It must have rows of {dim} numbers.")
    values = _one_for_each_point("values", values, len(rows))
    constraints = [None] * len(rows) if constraints is None else constraints
    constraints = _one_for_each_point("constraints", constraints, len(rows))
    gs = [None if each is None else _to_g(each) for each in constraints]
    return rows, list(map(to_evaluation, values, gs))


def as_constraint_list(given: object) -> Sequence[object]:
    """Users may give None, one constraint or several."""
    if isinstance(given, Sequence) and not isinstance(given, str):
        return given
    return [] if given is None else [given]


def read_constraint(given: Any) -> Function:
    """A function, or one of SciPy's dicts or constraint objects, as a function c(x) >= 0."""
    if isinstance(given, Mapping) and given.get("type") == "ineq" and callable(given.get("fun")):
        return partial(_call_with_args, given["fun"], tuple(given.get("args", ())))
    if hasattr(given, "lb") and not np.any(np.asarray(given.lb) >= given.ub):
        fun = given.fun if hasattr(given, "fun") else given.A.dot
        return partial(_margins, fun, given.lb, given.ub)
    if callable(given):
        return given
    raise InputError(
        f"The constraint {given!r:.200} must be a function that is at least 0 where it holds, or "
        "one of SciPy's inequalities. For an equality, eliminate a variable or allow a tolerance."
    )


def _call_with_args(fun: Function, args: tuple[object, ...], x: np.ndarray) -> object:
    return fun(x, *args)


def _margins(fun: Function, low: ArrayLike, high: ArrayLike, x: np.ndarray) -> np.ndarray:
    value, low, high = np.broadcast_arrays(np.ravel(fun(x)), low, high)
    return np.concatenate([(value - low)[low > -np.inf], (high - value)[high < np.inf]])


def _one_for_each_point(name: str, given: object, count: int) -> list[object]:
    items = list(given) if np.iterable(given) else [given]
    if len(items) != count:
        raise InputError(f"There are {count} points and {len(items)} {name}. Give one each.")
    return items


def _to_g(returned: object) -> np.ndarray:
    """What a user's constraint returned, as g(x). False means that it does not hold."""
    numbers = _to_numbers(returned, "A constraint")
    return -(numbers - 1 if np.asarray(returned).dtype == bool else numbers)


def _to_numbers(value: Any, source: str) -> np.ndarray:
    try:
        real = value is not None and not isinstance(value, str | bytes) and np.isrealobj(value)
        if real and (numbers := np.array(value, float).ravel()).size:
            return numbers
    except OverflowError:
        return np.array([np.inf])
    except (TypeError, ValueError):
        pass
    raise InputError(f"{source} gave {value!r:.200}. It must give a real number or a list of them.")
