"""Named variables as users write them, in flags and in TOML."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from surefoot.base.checks import check_names
from surefoot.base.errors import InputError
from surefoot.blackbox.space import MAX_VARIABLES, Space

_FORMS = "Write each as NAME=LOW:HIGH, such as rate=1e-5:1:log, layers=1:8:int or -5:5."
_KINDS = {"int": "integer", "integer": "integer", "log": "log"}


class Variable(NamedTuple):
    low: float | None = None
    high: float | None = None
    integer: bool = False
    log: bool = False
    start: float | None = None


def parse_bounds(words: Sequence[str], dim: int | None) -> dict[str, Variable]:
    """Each word is `[NAME=]LOW:HIGH[:int][:log]`, `NAME=VALUE`, or one of a pair of numbers."""
    words = [part for word in words for part in word.replace("\N{MINUS SIGN}", "-").split()]
    if words and not any(mark in word for word in words for mark in "=:,"):
        if len(words) % 2:
            raise InputError(f"--bounds {' '.join(words)} has a low end with no high one. {_FORMS}")
        words = [f"{low}:{high}" for low, high in zip(words[::2], words[1::2], strict=True)]
    if dim is not None:
        if len(words) != 1 or "=" in words[0] or not 1 <= dim <= MAX_VARIABLES:
            raise InputError(f"--dim repeats one unnamed range, 1 to {MAX_VARIABLES:,} times.")
        words *= dim
    variables: dict[str, Variable] = {}
    for index, word in enumerate(words):
        name, _, text = word.rpartition("=")
        name = name or f"x{index}"
        if name in variables:
            raise InputError(f"--bounds gives {name} twice. Keep one.")
        variables[name] = _parse_range(name, text)
    return variables


def parse_bounds_table(table: Mapping[str, object]) -> dict[str, Variable]:
    """Each entry is `[low, high]`, a number, text as in a flag, or a table of `Variable`'s keys."""
    return {name: _parse_entry(name, entry) for name, entry in table.items()}


def to_space(variables: Mapping[str, Variable], x0: Sequence[float] | None) -> Space:
    if wrong := [name for name in variables if not (name.isidentifier() and name.isascii())]:
        raise InputError(
            f"The name {wrong[0]!r} must have only letters, digits and _, as in rate_1."
        )
    if x0 is not None and len(x0) != len(variables):
        raise InputError(f"--x0 has {len(x0)} numbers, and there are {len(variables)} variables.")
    starts = []
    for index, (name, variable) in enumerate(variables.items()):
        start = variable.start if x0 is None else x0[index]
        try:  # Each is checked alone, so that an error can give its name.
            alone = Space(start, [(variable.low, variable.high)], variable.integer, variable.log)
        except InputError as error:
            text = str(error).replace("Variable 0", name).replace("x0[0]", f"The start of {name}")
            raise InputError(text.replace("bounds[0]", name)) from None
        starts.append(alone.x0[0])
    return Space(
        starts,
        bounds=[(variable.low, variable.high) for variable in variables.values()],
        integer=[variable.integer for variable in variables.values()],
        log=[variable.log for variable in variables.values()],
    )


def named_values(names: list[str], x: np.ndarray, integer: np.ndarray) -> dict[str, float]:
    """A point by its variables' names. Those that are integers become ints."""
    variables = zip(names, x.tolist(), integer, strict=True)
    return {name: int(value) if is_integer else value for name, value, is_integer in variables}


def _parse_range(name: str, text: str) -> Variable:
    parts = text.strip("[]()").split(":" if ":" in text else ",")
    kinds = {_KINDS[part.lower()]: True for part in parts if part.lower() in _KINDS}
    ends = [_parse_number(name, part) for part in parts if part.lower() not in _KINDS]
    if len(ends) not in (1, 2) or ends == [None]:
        raise InputError(f"{name}={text} is not a range. {_FORMS}")
    return Variable(ends[0], ends[-1], **kinds)


def _parse_entry(name: str, entry: object) -> Variable:
    if isinstance(entry, list):
        return _parse_range(name, ":".join(map(str, entry)))
    if not isinstance(entry, dict):
        return _parse_range(name, str(entry))
    table = {key.lower(): value for key, value in entry.items()}
    check_names(table, Variable._fields, where=f"The variable {name}")
    integer, log = table.get("integer", False), table.get("log", False)
    if not (isinstance(integer, bool) and isinstance(log, bool)):
        raise InputError(f"In the variable {name}, integer and log must be true or false.")
    low, high, start = (_parse_number(name, table.get(key)) for key in ("low", "high", "start"))
    return Variable(low, high, integer, log, start)


def _parse_number(name: str, value: object) -> float | None:
    text = str(value).strip()
    if text.lower() in ("", "none"):
        return None
    try:
        if not math.isnan(number := float(text)):
            return number
    except ValueError:
        pass
    raise InputError(f"In {name}, {text!r} is not a number; decimals take a point. {_FORMS}")
