"""Named variables as users write them, in flags and in TOML."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from surefoot.base.checks import check_names
from surefoot.base.config_file import parse_value
from surefoot.base.errors import InputError
from surefoot.blackbox.choices import Choice
from surefoot.blackbox.space import MAX_VARIABLES, Space

_FORMS = (
    "Write each as NAME=LOW:HIGH, such as rate=1e-5:1:log, layers=1:8:int or -5:5; or list "
    "choices, as in solver=adam,sgd or size=16,32:choice."
)
_KINDS = {"int": "integer", "integer": "integer", "log": "log"}


class Variable(NamedTuple):
    low: float | None = None
    high: float | None = None
    integer: bool = False
    log: bool = False
    start: Choice = None
    choices: tuple[Choice, ...] | None = None


def parse_bounds(
    words: Sequence[str], dim: int | None, *, as_text: bool = False
) -> dict[str, Variable]:
    """Each word is `[NAME=]LOW:HIGH[:int][:log]`, `NAME=VALUE`, `NAME=A,B`, or one of a pair.

    With `as_text`, as for a command, each choice keeps its spelling.
    """
    words = [re.sub(r",\s+", ",", word.replace("\N{MINUS SIGN}", "-")) for word in words]
    words = [part for word in words for part in word.split()]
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
        name, _, text = word.partition("=") if "=" in word else ("", "", word)
        name = name or f"x{index}"
        if name in variables:
            raise InputError(f"--bounds gives {name} twice. Keep one.")
        variables[name] = _parse_choices(text, as_text) or _parse_range(name, text)
    return variables


def parse_bounds_table(
    table: Mapping[str, object], *, as_text: bool = False
) -> dict[str, Variable]:
    """Each entry is `[low, high]`, choices, a number, text as in a flag, or a `Variable`'s keys."""
    return {name: _parse_entry(name, entry, as_text) for name, entry in table.items()}


def to_space(variables: Mapping[str, Variable], x0: Sequence[str | float] | None) -> Space:
    if wrong := [name for name in variables if not (name.isidentifier() and name.isascii())]:
        raise InputError(
            f"The name {wrong[0]!r} must have only letters, digits and _, as in rate_1."
        )
    if x0 is not None and len(x0) != len(variables):
        raise InputError(f"--x0 has {len(x0)} values, and there are {len(variables)} variables.")
    starts = []
    for index, (name, variable) in enumerate(variables.items()):
        start = variable.start if x0 is None else _parse_start(name, x0[index], variable)
        try:  # Each is checked alone, so that an error can give its name.
            alone = _space([variable], None if start is None and x0 is None else [start])
        except InputError as error:
            text = str(error).replace("In x0: Variable 0", "x0[0]").replace("Variable 0", name)
            text = re.sub(r"(bounds|choices)\[0\]", name, text)
            raise InputError(text.replace("x0[0]", f"The start of {name}")) from None
        starts += alone.values(alone.x0)
    return _space(list(variables.values()), starts)


def _space(variables: list[Variable], x0: Any) -> Space:
    return Space(
        x0,
        bounds=[(variable.low, variable.high) for variable in variables],
        integer=[variable.integer for variable in variables],
        log=[variable.log for variable in variables],
        choices={i: each.choices for i, each in enumerate(variables) if each.choices is not None},
    )


def _parse_start(name: str, start: str | float, variable: Variable) -> Choice:
    if variable.choices is None:
        return _parse_number(f"the start of {name}", start)
    text = str(start).strip()
    return text if text in variable.choices else _parse_choice(text, as_text=False)


def _parse_choices(text: str, as_text: bool) -> Variable | None:
    """None for what may be a range: two numbers, or numbers among words."""
    listed, is_marked = re.subn(r"(?i):choices?$", "", text)
    items = [item.strip() for item in listed.strip("[](){}").split(",")]
    if is_marked or (":" not in text and _are_choices(items)):
        return Variable(choices=tuple(_parse_choice(item, as_text) for item in items if item))
    return None


def _are_choices(items: Sequence[object]) -> bool:
    numbers = sum(map(_is_number, items))
    words = [item for item in items if str(item).lower() not in ("", "none", *_KINDS)]
    return numbers == len(items) > 2 or (not numbers and len(items) > 1 and bool(words))


def _is_number(item: object) -> bool:
    with contextlib.suppress(ValueError):
        return not math.isnan(float(str(item)))
    return False


def _parse_choice(text: str, as_text: bool) -> Choice:
    value = parse_value(text)
    is_scalar = value is None or (isinstance(value, int | float) and abs(value) < math.inf)
    return value if is_scalar and not (as_text and str(value) != text) else text


def _parse_range(name: str, text: str) -> Variable:
    parts = text.strip("[]()").split(":" if ":" in text else ",")
    kinds = {_KINDS[part.lower()] for part in parts if part.lower() in _KINDS}
    ends = [_parse_number(name, part) for part in parts if part.lower() not in _KINDS]
    if len(ends) not in (1, 2) or ends == [None]:
        raise InputError(f"{name}={text} is not a range. {_FORMS}")
    return Variable(ends[0], ends[-1], "integer" in kinds, "log" in kinds)


def _parse_entry(name: str, entry: object, as_text: bool) -> Variable:
    if isinstance(entry, list | tuple):
        if _are_choices(entry):
            return Variable(choices=tuple(entry))
        return _parse_range(name, ":".join(map(str, entry)))
    if not isinstance(entry, Mapping):
        return _parse_choices(str(entry), as_text) or _parse_range(name, str(entry))
    table = {key.lower(): value for key, value in entry.items()}
    check_names(table, Variable._fields, where=f"The variable {name}")
    if "choices" in table:
        if table.keys() - {"choices", "start"} or not isinstance(table["choices"], list | tuple):
            raise InputError(f"In the variable {name}, choices must be a list, with only a start.")
        return Variable(start=table.get("start"), choices=tuple(table["choices"]))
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
