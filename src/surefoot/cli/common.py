"""What the commands share: parsing, flag types and printed tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from surefoot.base.checks import read_number
from surefoot.base.config_file import parse_pairs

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
Pairs = Annotated[
    tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="KEY=VALUE ...")
]
"""A flag that takes several pairs, and may be repeated."""


def keywords(flags: Pairs) -> dict[str, Any]:
    return parse_pairs(pair for flag in flags for pair in flag)


def parse_as(kind: type[Parsed], name: str, arguments: Sequence[str], **options: Any) -> Parsed:
    return tyro.cli(kind, prog=f"surefoot {name}", args=list(arguments), **options)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns lined up: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
