"""What the commands share: parsing, flag types and printed tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import tyro
from tyro.constructors import PrimitiveConstructorSpec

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
    """A whole number, which may be written 1000000, 1_000_000, 1e6, 1000k or 1M."""
    text = words[0]
    scale = {"k": 1e3, "m": 1e6}.get(text[-1:].lower())
    value = round(float(text[:-1]) * scale, 6) if scale else float(text)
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
Pairs = Annotated[tuple[str, ...], tyro.conf.arg(metavar="KEY=VALUE ...")]


def parse_as(kind: type[Parsed], name: str, arguments: Sequence[str], **options: Any) -> Parsed:
    return tyro.cli(kind, prog=f"surefoot {name}", args=list(arguments), **options)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Columns lined up: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
