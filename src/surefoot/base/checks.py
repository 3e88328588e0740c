"""Checks on arguments and settings. Every error gives the value, the rule and a way out."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np

from surefoot.base.errors import InputError, did_you_mean

ConfigType = TypeVar("ConfigType", bound="Config")


@dataclass(frozen=True, kw_only=True)
class Range:
    """Bounds on a setting, or on each item of a list: `Annotated[float, Range(above=0)]`."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    example: float = 1
    """What an error suggests for a setting whose default is None."""
    may_be_empty: bool = False
    """For a list. Otherwise it may be empty only if its default is."""

    def __contains__(self, value: float) -> bool:
        return (
            (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        if self.at_least is not None and self.at_most is not None:
            return f"from {self.at_least:,} to {self.at_most:,}"
        bounds = {
            "at least": self.at_least,
            "above": self.above,
            "at most": self.at_most,
            "below": self.below,
        }
        return " and ".join(f"{word} {x:,}" for word, x in bounds.items() if x is not None)


Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]
PositiveInt = Annotated[int, Range(at_least=1)]
NonNegativeInt = Annotated[int, Range(at_least=0)]
Seconds = Annotated[float, Range(above=0, example=60)]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The base of the dataclasses that hold settings. Each field is checked by its annotation."""

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def __post_init__(self) -> None:
        convert_fields(self)
        for name, field in _fields(type(self)).items():
            field.check_range(getattr(self, name))


class _Field(NamedTuple):
    name: str
    default: Any
    hint: Any
    allowed: Range | None

    def convert(self, value: object) -> Any:
        if self.name.endswith(("seconds", "timeout")) and str(value).lower().endswith("m"):
            # As a count, "5m" would be five million.
            require(False, self.name, value, "be a plain number of seconds", 300)
        if (converted := _convert(value, self.hint)) is _INVALID:
            require(False, self.name, value, f"be {_describe(self.hint)}", self.default)
        return converted

    def check_range(self, value: Any) -> None:
        name, default, _, allowed = self
        if allowed is None or value is None:
            return
        fix = allowed.example if default is None else default
        if isinstance(value, tuple):
            is_filled = bool(value or not default) or allowed.may_be_empty
            holds = is_filled and all(item in allowed for item in value)
            require(holds, name, value, f"hold one or more numbers {allowed}", fix)
        elif value not in allowed:
            require(False, name, value, f"be {allowed}", fix)


def _read_fields(kind: type) -> dict[str, _Field]:
    hints, annotated = get_type_hints(kind), get_type_hints(kind, include_extras=True)
    return {
        f.name: _Field(f.name, f.default, hints[f.name], _find_range(annotated[f.name]))
        for f in dataclasses.fields(kind)
    }


_fields: Callable[[type], dict[str, _Field]] = cache(_read_fields)


def require(holds: bool, name: str, value: object, rule: str, fix: object) -> None:
    """Unless `holds`, raise "`name`=`value` must `rule`. Try `name`=`fix`."."""
    if not holds:
        raise InputError(f"{name}={value!r} must {rule}. Try {name}={fix!r}.")


def read_number(text: str) -> float:
    """A number written as 1000000, 1_000_000, 1e6, 1000k or 1M; or a fraction as 50%."""
    scale = {"k": 1e3, "m": 1e6, "g": 1e9, "%": 0.01}.get(text[-1:].lower())
    return round(float(text[:-1]) * scale, 6) if scale else float(text)


def whole_number(name: str, value: object, *, least: int) -> int:
    """`value` as an int, accepting 1e6."""
    number = _convert(value, int)
    require(number is not _INVALID, name, value, "be a whole number", least)
    require(number >= least, name, value, f"be at least {least}", least)
    return int(number)


def finite_number(name: str, value: object) -> float:
    number = _convert(value, float)
    require(number is not _INVALID, name, value, "be a finite number", 1.0)
    return float(number)


def check_total(name: str, total: float, done: float) -> None:
    """Refuse a new length for a resumed run that has already passed it."""
    if total < done:
        raise InputError(
            f"{name}={total} is the new total, and must be at least the {done} already taken. "
            f"Try {name}={done + total}."
        )


def apply_settings(
    kind: type[ConfigType],
    config: ConfigType | None,
    settings: Mapping[str, Any],
    *,
    where: str,
    preset: Mapping[str, Any] | None = None,
) -> ConfigType:
    """A function's `config`, or else `preset`, with the `settings` that it got as keywords."""
    check_names(settings, kind.names(), where=where)
    if config is None:
        return kind(**{**(preset or {}), **settings})
    if not isinstance(config, kind):
        name = kind.__name__
        raise InputError(f"config={config!r:.200} must be a {name}. Try {name}(**settings).")
    return dataclasses.replace(config, **settings) if settings else config


def check_names(names: Iterable[str], known: Iterable[str], *, where: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" The settings are: {', '.join(known)}."
            raise InputError(f"{where} has no setting {name!r}.{hint}")


def convert_fields(config: Config) -> None:
    """Give each field its declared type; 1e5 will do for an int."""
    for name, field in _fields(type(config)).items():
        object.__setattr__(config, name, field.convert(getattr(config, name)))


def convert_setting(kind: type[Config], name: str, value: object) -> Any:
    """One setting with its declared type, checked without regard to the others."""
    field = _fields(kind)[name]
    field.check_range(converted := field.convert(value))
    return converted


_INVALID = object()


def _find_range(hint: object) -> Range | None:
    if isinstance(hint, Range):
        return hint
    return next(filter(None, map(_find_range, get_args(hint))), None)


def _convert(value: object, hint: Any) -> Any:
    """`value` as the type `hint`, or `_INVALID`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        # TOML has no null, so "none" stands for it.
        absent = value is None or (isinstance(value, str) and value.lower() == "none")
        return None if absent else _convert(value, arguments[0])
    if origin is Literal:
        return value.lower() if isinstance(value, str) and value.lower() in arguments else _INVALID
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        converted = tuple(_convert(item, arguments[0]) for item in items)
        return _INVALID if any(item is _INVALID for item in converted) else converted
    if isinstance(value, bool | np.bool_):
        return bool(value) if hint is bool else _INVALID
    if hint in (int, float):
        if isinstance(value, str):  # Quoted in a file, or 3e-4 as YAML reads it.
            with contextlib.suppress(ValueError):
                value = read_number(value)
        fits = (
            isinstance(value, Real)
            and abs(cast(float, value)) < 1e300
            and (hint is float or value % 1 == 0)
        )
        return hint(value) if fits else _INVALID
    return value if isinstance(value, hint) else _INVALID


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
