"""From what users' functions return to outcomes."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.blackbox.dispatch import Outcome

Constraint = Callable[[np.ndarray], Any]
"""It holds where all that it returns is at least 0, as in SciPy."""


def outcome_of(value: Any, slack: Any = None) -> Outcome:
    """From a number or a vector of residuals, and the values of any constraints."""
    if isinstance(value, float) and slack is None:
        return Outcome(float(value) if math.isfinite(value) else math.inf)
    residuals = None
    if not isinstance(value, float):
        numbers = _numbers(value, "The objective")
        residuals = None if numbers.size == 1 else numbers
        with np.errstate(over="ignore"):
            value = numbers.item() if residuals is None else numbers @ numbers
    excess = None if slack is None else -_slack(slack)
    if not math.isfinite(value) or (excess is not None and np.isnan(excess).any()):
        return Outcome(math.inf)
    return Outcome(
        float(value), residuals, None if excess is None else np.clip(excess, -1e150, 1e150)
    )


def _slack(value: Any) -> np.ndarray:
    """False stands for a constraint that does not hold."""
    numbers = _numbers(value, "A constraint")
    return numbers - 1 if np.asarray(value).dtype == bool else numbers


def _numbers(value: Any, source: str) -> np.ndarray:
    try:
        real = value is not None and not isinstance(value, str | bytes) and np.isrealobj(value)
        if real and (numbers := np.array(value, float).ravel()).size:
            return numbers
    except OverflowError:
        return np.array([np.inf])
    except (TypeError, ValueError):
        pass
    raise InputError(f"{source} gave {value!r:.200}. It must give a real number or a list of them.")


@dataclass(frozen=True)
class Objective:
    """A user's function and constraints, in a form that can be sent to a worker."""

    fun: Callable[..., Any]
    args: tuple[Any, ...]
    constraints: list[Constraint]
    forgiving: bool
    """Whether an exception counts as a failed evaluation."""

    def __call__(self, x: np.ndarray) -> Outcome:
        try:
            slack = self.slack(x) if self.constraints else None
            value = self.fun(x.copy(), *self.args)
        except Exception:
            if not self.forgiving:
                raise
            return Outcome(math.inf, note=traceback.format_exc(-3))
        if isinstance(value, Noted):
            return outcome_of(value.value, slack)._replace(note=value.note)
        return outcome_of(value, slack)

    def of_rows(self, rows: np.ndarray) -> list[Outcome]:
        """For a function that takes many points at once."""
        try:
            slacks = list(map(self.slack, rows))
            values = self.fun(rows.copy(), *self.args)
        except Exception:
            if not self.forgiving:
                raise
            return [Outcome(math.inf, note=traceback.format_exc(-3))] + [Outcome(math.inf)] * (
                len(rows) - 1
            )
        if np.ndim(values) == 0 or len(values) != len(rows):
            raise InputError(
                f"The objective was given {len(rows)} points, one a row, and gave the shape "
                f"{np.shape(values)}. With vectorized it must give a value or a row for each."
            )
        return list(map(outcome_of, np.asarray(values), slacks))

    def slack(self, x: np.ndarray) -> np.ndarray | None:
        found = [_slack(each(x.copy())) for each in self.constraints]
        return np.concatenate(found) if found else None


@dataclass(frozen=True)
class Noted:
    """A value, with words for the run's log."""

    value: Any
    note: str


def read_constraints(given: Any) -> list[Constraint]:
    """Functions, or SciPy's dicts and constraint objects."""
    listed = given if isinstance(given, Sequence) else [] if given is None else [given]
    return [_constraint(each) for each in listed]


def _constraint(given: Any) -> Constraint:
    if isinstance(given, Mapping) and given.get("type") == "ineq" and callable(given.get("fun")):
        return partial(_with_arguments, given["fun"], tuple(given.get("args", ())))
    if hasattr(given, "lb") and not np.any(np.asarray(given.lb) >= given.ub):
        fun = given.fun if hasattr(given, "fun") else given.A.dot
        return partial(_between, fun, given.lb, given.ub)
    if callable(given):
        return given
    raise InputError(
        f"The constraint {given!r:.200} must be a function that is at least 0 where it holds, or "
        "one of SciPy's inequalities. For an equality, eliminate a variable or allow a tolerance."
    )


def _with_arguments(fun: Any, args: tuple[Any, ...], x: np.ndarray) -> Any:
    return fun(x, *args)


def _between(fun: Any, low: Any, high: Any, x: np.ndarray) -> np.ndarray:
    value, low, high = np.broadcast_arrays(np.ravel(fun(x)), low, high)
    return np.concatenate([(value - low)[low > -np.inf], (high - value)[high < np.inf]])


def read_told(
    points: Any, values: Any, constraints: Any, width: int
) -> tuple[np.ndarray, list[Outcome]]:
    """One point or several, as rows, and the outcome of each."""
    try:
        rows = np.array(points, float)
    except (TypeError, ValueError):
        raise InputError(f"points={points!r:.200} must be rows of {width} numbers.") from None
    if rows.ndim <= 1 and rows.size == width:
        rows, values, constraints = rows.reshape(1, -1), [values], [constraints]
    elif rows.ndim == 1 and (width == 1 or not rows.size):
        rows = rows.reshape(-1, width)
    if rows.ndim != 2 or rows.shape[1] != width:
        raise InputError(f"points has shape {rows.shape}. It must have rows of {width} numbers.")
    columns = []
    for name, column in (("values", values), ("constraints", constraints)):
        if column is None and name == "constraints":
            column = [None] * len(rows)
        column = list(column) if np.iterable(column) else [column]
        if len(column) != len(rows):
            raise InputError(
                f"There are {len(rows)} points and {len(column)} {name}. Give one each."
            )
        columns.append(column)
    return rows, list(map(outcome_of, *columns))
