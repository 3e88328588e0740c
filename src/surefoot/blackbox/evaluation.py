"""An evaluation, and how one is read from what a user's function returns.

Users write inequalities as SciPy does, c(x) >= 0. Inside Surefoot they are g(x) = -c(x) <= 0, and
equalities are h(x) = 0.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from surefoot.base.errors import InputError

MAX_CONSTRAINT_VALUE = 1e150


class Evaluation(NamedTuple):
    value: float
    """A failure's value is infinite."""
    residuals: np.ndarray | None = None
    g: np.ndarray | None = None
    h: np.ndarray | None = None
    note: str | None = None
    """Where a command ran, or why the evaluation failed."""
    outputs: dict[str, Any] | None = None
    """All that the simulation reported by name, as JSON values."""

    @property
    def inequalities(self) -> np.ndarray | None:
        """g, h and -h, which are all at most 0 where the constraints hold exactly."""
        if self.h is None:
            return self.g
        return np.concatenate([() if self.g is None else self.g, self.h, -self.h])

    @property
    def maxcv(self) -> float:
        """The largest constraint violation."""
        inequalities = self.inequalities
        return 0.0 if inequalities is None else float(inequalities.max(initial=0)) + 0.0


FAILED = Evaluation(math.inf)


def to_evaluation(
    returned: object, g: np.ndarray | None = None, h: np.ndarray | None = None
) -> Evaluation:
    """`returned` is a number, residuals, or an evaluation that is to get new constraint values."""
    residuals = note = outputs = None
    if isinstance(returned, float):
        value = float(returned)
    elif isinstance(returned, Evaluation):
        value, residuals, _, _, note, outputs = returned
    else:
        numbers = to_numbers(returned, "The objective")
        if numbers.size == 1 == np.size(returned):  # type: ignore[arg-type]
            value = numbers.item()
        else:
            residuals = numbers
            with np.errstate(over="ignore"):
                value = float(residuals @ residuals)
    if g is not None or h is not None:
        g, h = _clipped(g), _clipped(h)
        if any(part is not None and np.isnan(part).any() for part in (g, h)):
            value = math.nan
    if not math.isfinite(value):
        return Evaluation(math.inf, note=note, outputs=outputs)
    return Evaluation(value, residuals, g, h, note, outputs)


def read_evaluations(
    count: int, values: object, constraints: object = None, equalities: object = None
) -> list[Evaluation]:
    """The arguments of `tell`, which each hold something for `count` points."""
    gs = [
        None if c is None else -to_margins(c)
        for c in one_for_each("constraints", constraints, count)
    ]
    hs = [
        None if h is None else to_numbers(h, "An equality")
        for h in one_for_each("equalities", equalities, count)
    ]
    return list(map(to_evaluation, one_for_each("values", values, count), gs, hs))


def to_margins(returned: object) -> np.ndarray:
    """What a user's inequality returned, as c(x). False means that it does not hold."""
    numbers = to_numbers(returned, "A constraint")
    return numbers - 1 if np.asarray(returned).dtype == bool else numbers


def to_numbers(value: Any, source: str) -> np.ndarray:
    """A flat array, less the entries of a masked array that are masked. If all are, it is NaN."""
    if isinstance(value, Mapping):
        names = ", ".join(map(str, value))
        raise InputError(
            f"{source} gave the outputs {names:.200}. Name the one to minimise, as in "
            f"objective={next(iter(value), 'MASS')!r}."
        )
    try:
        if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
            value = np.ma.concatenate([np.ma.ravel(part) for part in value])
        if np.ma.isMaskedArray(value):
            value = value.compressed() if value.count() else math.nan
        real = value is not None and not isinstance(value, str | bytes) and np.isrealobj(value)
        if real and (numbers := np.array(value, float).ravel()).size:
            return numbers
    except OverflowError:
        return np.array([np.inf])
    except (TypeError, ValueError):
        pass
    raise InputError(f"{source} gave {value!r:.200}. It must give a real number or a list of them.")


def _clipped(values: np.ndarray | None) -> np.ndarray | None:
    if values is None or not len(values):
        return None
    return np.minimum(np.maximum(values, -MAX_CONSTRAINT_VALUE), MAX_CONSTRAINT_VALUE)


def one_for_each(name: str, given: object, count: int) -> list[object]:
    if given is None and name != "values":
        return [None] * count
    items = list(given) if np.iterable(given) else [given]
    if len(items) != count:
        raise InputError(f"There are {count} points and {len(items)} {name}. Give one each.")
    return items
