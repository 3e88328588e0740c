"""Categorical variables. The search sees each as an integer, the index of its choice."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from surefoot.base.errors import InputError

MAX_CHOICES = 1_000

Choice = str | int | float | bool | None
ChoicesLike = Mapping[int, Sequence[Choice]]


class Choices:
    """Translates between users' points and those with an index in place of each choice."""

    def __init__(self, given: Mapping[Any, Any] | None) -> None:
        if not isinstance(given, Mapping | None):
            raise InputError(
                f"choices={given!r:.200} must map positions to lists, as in {{2: ['adam', 'sgd']}}."
            )
        self.options = {_read_position(k): _read_options(k, v) for k, v in (given or {}).items()}
        every = [option for options in self.options.values() for option in options]
        self._dtype = float if all(map(_is_number, every)) else object

    def decode(self, points: np.ndarray) -> np.ndarray:
        """A copy that holds the choices. It has the dtype object, unless they are all numbers."""
        if not self.options:
            return points.copy()
        decoded = points.astype(self._dtype)
        for position, options in self.options.items():
            decoded[..., position] = np.array(options, object)[points[..., position].astype(int)]
        return decoded

    def encode(self, points: Any) -> np.ndarray:
        """Raises a `TypeError` or a `ValueError` if the other entries are not numbers."""
        if not self.options:
            is_masked = np.ma.isMaskedArray(points)
            return points.astype(float).filled(np.nan) if is_masked else np.array(points, float)
        encoded = np.array(points, object, ndmin=1)
        for position in self.options.keys() & range(encoded.shape[-1]):
            for row in encoded.reshape(-1, encoded.shape[-1]):
                row[position] = self.index(position, row[position])
        return encoded.astype(float)

    def index(self, position: int, value: object) -> int:
        options = self.options[position]
        with contextlib.suppress(ValueError):
            return [_key(option) for option in options].index(_key(value))
        with contextlib.suppress(ValueError):  # NumPy makes an array with any text all text.
            return [str(option) for option in options].index(value)  # type: ignore[arg-type]
        raise InputError(
            f"Variable {position} is {value!r:.100}, which is not among {list(options)!r:.200}."
        )


def are_ordered(options: Sequence[Any]) -> bool:
    """Whether they are rising or falling numbers, so that neighbours are alike."""
    return all(map(_is_number, options)) and len(set(np.sign(np.diff(options)))) <= 1


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _key(value: object) -> tuple[bool, object]:
    """True is not the choice 1."""
    return isinstance(value, bool | np.bool_), value


def _read_position(key: object) -> int:
    if not str(key).isdecimal():
        raise InputError(f"choices has the key {key!r}. It must be a variable's position, from 0.")
    return int(str(key))


def _read_options(key: object, given: Any) -> tuple[Any, ...]:
    is_list = isinstance(given, Sequence | np.ndarray) and not isinstance(given, str)
    if not (is_list and 1 <= len(given) <= MAX_CHOICES):
        raise InputError(f"choices[{key}]={given!r:.200} must list 1 to {MAX_CHOICES:,} values.")
    options = tuple(each.item() if isinstance(each, np.generic) else each for each in given)
    for option in options:
        is_finite = isinstance(option, int | float) and abs(option) < math.inf
        if not (is_finite or isinstance(option, str | None)):
            raise InputError(
                f"choices[{key}] holds {option!r:.100}. Each must be text, a finite number, True, "
                "False or None, so that it can be saved. List names, and look the objects up."
            )
    if len(set(map(_key, options))) < len(options):
        raise InputError(f"choices[{key}]={given!r:.200} must hold each value once.")
    return options
