"""Checks on settings. Every error gives the value, the rule and a way out."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

import numpy as np

from surefoot.base.errors import InputError, did_you_mean


class Config:
    """The base of the frozen dataclasses that hold settings."""

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cast(Any, cls))]


def require(holds: bool, name: str, value: object, rule: str, fix: object) -> None:
    """Unless `holds`, raise "`name`=`value` must `rule`. Try `name`=`fix`."."""
    if not holds:
        raise InputError(f"{name}={value!r} must {rule}. Try {name}={fix!r}.")


def read_number(text: str) -> float:
    """A number written as 1000000, 1_000_000, 1e6, 1000k or 1M; or a share as 50%."""
    scale = {"k": 1e3, "m": 1e6, "g": 1e9, "%": 0.01}.get(text[-1:].lower())
    return round(float(text[:-1]) * scale, 6) if scale else float(text)


def whole_number(name: str, value: Any, *, least: int) -> int:
    """`value` as an int, accepting 1e6."""
    number = _convert(value, int)
    require(number is not _WRONG, name, value, "be a whole number", least)
    require(number >= least, name, value, f"be at least {least}", least)
    return int(number)


def check_total(name: str, total: int, done: int) -> None:
    """Of a run that is resumed."""
    if total < done:
        raise InputError(
            f"{name}={total} is the new total, and must be at least the {done} already taken. "
            f"Try {name}={done + total}."
        )


def check_names(names: Iterable[str], known: Iterable[str], *, where: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" The settings are: {', '.join(known)}."
            raise InputError(f"{where} has no setting {name!r}.{hint}")


Range = tuple[str, Callable[[float], bool], str, float]
"""Names, their rule as a test and in words, and a fix for those whose default is None."""


def check_ranges(config: Any, ranges: Iterable[Range]) -> None:
    for names, holds, rule, fallback in ranges:
        for name in names.split():
            value, default = getattr(config, name), getattr(type(config), name)
            fix = fallback if default is None else default
            require(value is None or holds(value), name, value, rule, fix)


def check_widths(config: Any, name: str, most: int) -> None:
    """Of a network's hidden layers."""
    widths, rule = getattr(config, name), f"hold one or more widths from 1 to {most:,}"
    holds = bool(widths) and 1 <= min(widths) <= max(widths) <= most
    require(holds, name, widths, rule, getattr(type(config), name) or (64, 64))


def finite_number(name: str, value: Any) -> float:
    number = _convert(value, float)
    require(number is not _WRONG, name, value, "be a finite number", 1.0)
    return float(number)


def convert_fields(config: Any) -> None:
    """Give each field of a frozen dataclass its declared type; 1e5 will do for an int."""
    hints = get_type_hints(type(config))
    for field in dataclasses.fields(config):
        value, hint = getattr(config, field.name), hints[field.name]
        converted = _convert(value, hint)
        require(converted is not _WRONG, field.name, value, f"be {_describe(hint)}", field.default)
        object.__setattr__(config, field.name, converted)


_WRONG: Any = object()


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        # TOML has no null, so "none" stands for it.
        absent = value is None or (isinstance(value, str) and value.lower() == "none")
        return None if absent else _convert(value, arguments[0])
    if origin is Literal:
        return value.lower() if isinstance(value, str) and value.lower() in arguments else _WRONG
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        converted = tuple(_convert(item, arguments[0]) for item in items)
        return _WRONG if any(item is _WRONG for item in converted) else converted
    if isinstance(value, bool | np.bool_):
        return bool(value) if hint is bool else _WRONG
    if hint in (int, float):
        if isinstance(value, str):  # Quoted in a file, or 3e-4 as YAML reads it.
            with contextlib.suppress(ValueError):
                value = read_number(value)
        fits = (
            isinstance(value, Real)
            and abs(cast(float, value)) < 1e300
            and (hint is float or value % 1 == 0)
        )
        return hint(value) if fits else _WRONG
    return value if isinstance(value, hint) else _WRONG


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if origin is tuple:
        return f"a list, each item {_describe(arguments[0])}"
    names = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
    return "None" if hint is NoneType else names[hint]
