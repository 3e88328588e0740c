"""A simulation's named outputs: which is the objective, and comparisons such as STRESS <= 250.

A comparison is split at its operators into names and numbers. It is never run as code.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from surefoot.base.errors import InputError, did_you_mean
from surefoot.blackbox.constraints import NONE, ConstraintValues
from surefoot.blackbox.evaluation import Evaluation, to_evaluation, to_numbers

MAX_NAMES_SHOWN = 20
MAX_DEPTH = 20
_OPERATOR = re.compile(r"(<=|>=|==|[<>=≤≥])")
_NAME = re.compile(r"[^\W\d]\w*(?:[-./: ]\w+)*(?: ?[(\[][\w ,/^]+[)\]])?")


class UnusableOutputError(InputError):
    """An output that the objective or a constraint names is missing, or is not a number."""


def is_comparison(constraint: object) -> bool:
    """As opposed to a function, or the name of one."""
    if not isinstance(constraint, str):
        return False
    return bool(_OPERATOR.search(constraint)) and not re.search(r"\.py:[\w.]+$", constraint)


class Comparison(NamedTuple):
    """`smaller <= larger`, or their equality. Each side is a name or a number."""

    smaller: str | float
    larger: str | float
    is_equality: bool

    def __str__(self) -> str:
        left, right = (side if isinstance(side, str) else f"{side:.10g}" for side in self[:2])
        if self.is_equality:
            return f"{left} == {right}"
        return f"{left} <= {right}" if isinstance(self.smaller, str) else f"{right} >= {left}"

    @property
    def names(self) -> set[str]:
        return {side for side in self[:2] if isinstance(side, str)}

    def excess(self, outputs: Mapping[str, object], variables: Mapping[str, object]) -> np.ndarray:
        """By how much the smaller side exceeds the larger, for each of its entries."""

        def numbers(side: str | float) -> np.ndarray:
            if not isinstance(side, str):
                return np.array([side])
            is_variable = side in variables and side not in outputs  # Only by its exact name.
            return numbers_in(variables if is_variable else outputs, side)

        smaller, larger = numbers(self.smaller), numbers(self.larger)
        if len({1, len(smaller), len(larger)}) > 2:
            raise UnusableOutputError(f"The two sides of {self} differ in length.")
        with np.errstate(invalid="ignore"):
            return smaller - larger


def parse_comparison(text: str) -> list[Comparison]:
    """One for each operator, so that `0 <= GAP <= 5` gives two. `<` is read as `<=`."""
    parts = [part.strip() for part in _OPERATOR.split(text.replace("\N{MINUS SIGN}", "-"))]
    pairs = list(itertools.pairwise(map(_parse_side, parts[::2])))
    comparisons = []
    for (left, right), operator in zip(pairs, parts[1::2], strict=True):
        if left is None or right is None or not any(isinstance(s, str) for s in (left, right)):
            raise InputError(
                f"The constraint {text!r:.200} must compare a name with a number or another name, "
                "by <=, >= or ==, such as 'STRESS <= 250'. Arithmetic and units are not read, and "
                "decimals take a point."
            )
        sides = (right, left) if operator in (">=", ">", "≥") else (left, right)
        comparisons.append(Comparison(*sides, is_equality=operator in ("=", "==")))
    return comparisons


class OutputReader(NamedTuple):
    """Turns named outputs into an evaluation."""

    objective: str
    """An output's name, after a minus sign if it is to be maximised."""
    comparisons: list[Comparison]

    @classmethod
    def of(cls, objective: object, constraints: list[str]) -> Self | None:
        comparisons = [each for text in constraints for each in parse_comparison(text)]
        if objective is None and not constraints:
            return None
        if objective is None:
            raise InputError(
                f"The constraint {constraints[0]!r} is on named outputs, so also name the one to "
                "minimise, as in objective='MASS' or --objective MASS."
            )
        if isinstance(objective, list | tuple) or "," in str(objective):
            raise InputError(
                f"objective={objective!r:.200} must be one name. Several objectives are not "
                "supported: minimise one with constraints on the others, or a weighted sum."
            )
        if not (isinstance(objective, str) and objective.strip(" -")):
            raise InputError(f"objective={objective!r:.200} must be a name, such as 'MASS'.")
        return cls(objective.strip(), comparisons)

    def evaluation(self, outputs: dict[str, Any]) -> Evaluation:
        """Without constraint values."""
        numbers = numbers_in(outputs, self.objective.removeprefix("-").strip())
        if self.objective.startswith("-"):
            if len(numbers) > 1:
                raise InputError(f"objective={self.objective!r} has residuals. Leave out the -.")
            numbers = -numbers
        return to_evaluation(numbers)._replace(outputs=outputs)

    def constraint_values(
        self, outputs: Mapping[str, object], variables: Mapping[str, object]
    ) -> ConstraintValues:
        g, h = [NONE], [NONE]
        for comparison in self.comparisons:
            (h if comparison.is_equality else g).append(comparison.excess(outputs, variables))
        return np.concatenate(g), np.concatenate(h)


def flatten_outputs(returned: Mapping[Any, object]) -> dict[str, Any]:
    """JSON values by name. Those of a nested table are named as in `results.mass`."""
    return dict(_flattened(returned, ()))


def numbers_in(outputs: Mapping[str, object], name: str) -> np.ndarray:
    """A missing value, such as JSON's null, is NaN."""
    value = outputs[find_name(outputs, name)]
    try:
        return to_numbers(np.array(value, float), name)
    except (TypeError, ValueError, OverflowError):
        raise UnusableOutputError(f"The output {name} is {value!r:.100}, not a number.") from None


def find_name(outputs: Mapping[str, object], name: str) -> str:
    """The name itself; or else the only one that is it, or ends in it, in any letter case.

    A unit or an index in brackets may follow.
    """
    if name in outputs:
        return name
    stem = re.escape(name)
    for pattern in (stem, rf"(.*[. ])?{stem} ?([(\[].*)?"):
        found = [key for key in outputs if re.fullmatch(pattern, key, re.I)]
        if len(found) == 1:
            return found[0]
        if found:
            raise UnusableOutputError(f"{name} could be {' or '.join(found):.200}. Name one.")
    listed = ", ".join(itertools.islice(outputs, MAX_NAMES_SHOWN)) or "none"
    hint = did_you_mean(name, outputs) or f" The names are: {listed}."
    raise UnusableOutputError(f"There is no output {name}.{hint}")


def _parse_side(text: str) -> str | float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return text if _NAME.fullmatch(text) else None


def _flattened(table: Mapping[Any, object], path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping) and len(path) < MAX_DEPTH:
            yield from _flattened(value, (*path, str(key)))
        else:
            yield ".".join((*path, str(key))), _to_json(value)


def _to_json(value: Any) -> Any:
    """NaN becomes None; infinity, and whatever else has no JSON form, becomes text."""
    if value is None or isinstance(value, str | bool | int):
        return value
    try:
        numbers = to_numbers(value, "An output")
    except InputError:
        return f"{value!r:.1000}"
    listed = [
        x if math.isfinite(x) else str(x) if math.isinf(x) else None for x in numbers.tolist()
    ]
    return listed[0] if len(listed) == 1 else listed
