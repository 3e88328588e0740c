"""What the commands share: parsing, flag types and printed tables."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from surefoot.base.checks import read_number, whole_number
from surefoot.base.config_file import parse_pairs, read_config_file
from surefoot.base.errors import InputError

Parsed = TypeVar("Parsed")


class Output(NamedTuple):
    data: dict[str, Any]
    """For --json."""
    text: str


@dataclass(frozen=True, kw_only=True)
class Command:
    json: bool = False
    """Print one JSON object on stdout, and nothing else there."""


def _count(words: list[str]) -> int:
    text = words[0]
    value = read_number(text)
    if not value.is_integer():
        raise ValueError(f"{text} must be a whole number, such as 100000, 1e5 or 100k")
    return int(value)


Count = Annotated[
    int | None,
    PrimitiveConstructorSpec(
        nargs=1,
        metavar="N",
        instance_from_str=_count,
        is_instance=lambda value: isinstance(value, int | None),
        str_from_instance=lambda value: [str(value)],
    ),
]
Amount = Annotated[
    float | None,
    PrimitiveConstructorSpec(
        nargs=1,
        metavar="AMOUNT",
        instance_from_str=lambda words: read_number(words[0]),
        is_instance=lambda value: isinstance(value, int | float | None),
        str_from_instance=lambda value: [str(value)],
    ),
]
Pairs = Annotated[
    tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="KEY=VALUE ...")
]
"""A flag that takes several pairs, and may be repeated."""


def keywords(flags: Pairs) -> dict[str, Any]:
    return parse_pairs(pair for flag in flags for pair in flag)


def read_settings(
    path: Path | None, names: Sequence[str], least: dict[str, int], *tables: str
) -> tuple[dict[str, Any], dict[str, int], dict[str, dict[str, Any]]]:
    """A config file's settings; its counts, each with its `least` value; and its `tables`."""
    file = read_config_file(path, [*names, *least, *tables]) if path else {}
    found = {name: file.pop(name, {}) for name in tables}
    for name, value in found.items():
        if not isinstance(value, dict):
            raise InputError(f"{name}={value!r} in {path} must be a table: [{name}].")
    counts = {k: whole_number(k, file.pop(k), least=n) for k, n in least.items() if k in file}
    return file, counts, found


def config_flag(arguments: Sequence[str]) -> Path | None:
    """The config file, for a command that needs its settings as defaults before parsing."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path, nargs="?")
    return parser.parse_known_args(arguments)[0].config


def parse_as(kind: type[Parsed], name: str, arguments: Sequence[str], **options: Any) -> Parsed:
    return tyro.cli(kind, prog=f"surefoot {name}", args=list(arguments), **options)
