"""Named variables as users write them, in flags and in TOML."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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


def from_words(words: Sequence[str], dim: int | None) -> dict[str, Variable]:
    """`[NAME=]LOW:HIGH[:int][:log]`, `NAME=VALUE`, or bare numbers in pairs."""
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
        if (name := name or f"x{index}") in variables:
            raise InputError(f"--bounds gives {name} twice. Keep one.")
        variables[name] = _from_text(name, text)
    return variables


def from_table(table: Mapping[str, Any]) -> dict[str, Variable]:
    """Each entry is `[low, high]`, a number, text as in a flag, or a table of `Variable`'s keys."""
    return {name: _from_entry(name, entry) for name, entry in table.items()}


def to_space(variables: Mapping[str, Variable], x0: Sequence[float] | None) -> Space:
    if wrong := [name for name in variables if not (name.isidentifier() and name.isascii())]:
        raise InputError(
            f"The name {wrong[0]!r} must have only letters, digits and _, as in rate_1."
        )
    if x0 is not None and len(x0) != len(variables):
        raise InputError(f"--x0 has {len(x0)} numbers, and there are {len(variables)} variables.")
    starts = []
    for index, (name, (low, high, integer, log, start)) in enumerate(variables.items()):
        start = start if x0 is None else x0[index]
        try:
            starts.append(Space(start, [(low, high)], bool(integer), bool(log)).x0[0])
        except InputError as error:
            words = str(error).replace("Variable 0", name).replace("x0[0]", f"The start of {name}")
            raise InputError(words.replace("bounds[0]", name)) from None
    _, _, integers, logs, _ = zip(*variables.values(), strict=True)
    return Space(starts, [variable[:2] for variable in variables.values()], integers, logs)


def _from_text(name: str, text: str) -> Variable:
    parts = text.strip("[]()").split(":" if ":" in text else ",")
    kinds = {_KINDS[part.lower()]: True for part in parts if part.lower() in _KINDS}
    ends = [_number(name, part) for part in parts if part.lower() not in _KINDS]
    if len(ends) not in (1, 2) or ends == [None]:
        raise InputError(f"{name}={text} is not a range. {_FORMS}")
    return Variable(ends[0], ends[-1], **kinds)


def _from_entry(name: str, entry: Any) -> Variable:
    if isinstance(entry, dict):
        entry = {key.lower(): value for key, value in entry.items()}
        check_names(entry, Variable._fields, where=f"The variable {name}")
        flags = {key: entry.pop(key, False) for key in ("integer", "log")}
        if not all(isinstance(flag, bool) for flag in flags.values()):
            raise InputError(f"In the variable {name}, integer and log must be true or false.")
        return Variable(**{key: _number(name, value) for key, value in entry.items()}, **flags)  # type: ignore[arg-type]
    return _from_text(name, ":".join(map(str, entry)) if isinstance(entry, list) else str(entry))


def _number(name: str, value: Any) -> float | None:
    text = str(value).strip()
    if text.lower() in ("", "none"):
        return None
    try:
        if not math.isnan(number := float(text)):
            return number
    except ValueError:
        pass
    raise InputError(f"In {name}, {text!r} is not a number; decimals take a point. {_FORMS}")
