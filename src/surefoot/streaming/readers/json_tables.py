"""Tables from JSON: a list of objects, or JSON Lines."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from surefoot.base.errors import InputError
from surefoot.streaming.readers.delimited import COMMENT
from surefoot.streaming.readers.tables import (
    BLOCK_CHARACTERS,
    CELL_SEPARATOR,
    Block,
    Table,
    text_blocks,
)

MAX_KEYS = 1000
JSON_START = re.compile(r"(\s*(#|//).*\n)*\s*(?P<opening>\[\s*[{\]]|\{)")
_BETWEEN_OBJECTS = re.compile(r"(?<=\})\s*,\s*(?=\{)")
_Records = Iterator[tuple[Sequence[int], list[object]]]
"""Blocks of line numbers and their values."""


def parse_json_table(label: str, text: str, start: int) -> Table | None:
    """From the JSON that begins at `start`. None if it is neither of these."""
    if text[start] == "[":
        blocks, label = _list_blocks(label, text, start), f"{label} (counting entries as lines)"
    else:
        try:
            json.loads(text[start:])
            return None
        except (ValueError, RecursionError):
            blocks = _line_blocks(label, text)
    table = Table(label, [], [])
    for numbers, values in blocks:
        records = [value for value in values if isinstance(value, dict)]
        if len(records) < len(values):
            return None
        keys = table.header = list(dict.fromkeys(chain(table.header, *records)))
        if len(keys) > MAX_KEYS:
            raise InputError(f"{label} has over {MAX_KEYS:,} different keys, the limit.")
        if records and keys:
            is_uniform = all(list(record) == keys for record in records)
            rows = (
                map(dict.values, records)
                if is_uniform
                else ([x.get(key, "") for key in keys] for x in records)
            )
            cells = list(map(str, chain.from_iterable(rows)))
            joined = CELL_SEPARATOR.join(cells)
            if joined.count(CELL_SEPARATOR) >= len(cells):
                joined = CELL_SEPARATOR.join(cell.replace(CELL_SEPARATOR, " ") for cell in cells)
            table.blocks.append(Block.regular(joined, len(keys), len(keys), numbers))
    return table if table.blocks else None


def _list_blocks(label: str, text: str, start: int) -> _Records:
    """The list is cut between objects. A cut inside one does not parse, and the next is tried."""
    start = search_from = start + 1
    count = 0
    while True:
        cut = _BETWEEN_OBJECTS.search(text, search_from + BLOCK_CHARACTERS)
        try:
            values = json.loads(f"[{text[start : cut.start()]}]" if cut else f"[{text[start:]}")
        except (ValueError, RecursionError) as error:
            if cut is None:
                line = text.count("\n", 0, start + getattr(error, "pos", 0)) + 1
                raise _invalid(label, line, error) from None
            search_from = cut.end() + (search_from - start)
            continue
        yield range(count + 1, count + 1 + len(values)), values
        if cut is None:
            return
        count, start, search_from = count + len(values), cut.end(), cut.end()


def _line_blocks(label: str, text: str) -> _Records:
    for first, block in text_blocks(text):
        try:  # With a value on every line, they can be parsed at once.
            values = json.loads("[" + block[:-1].replace("\n", ",") + "]")
        except (ValueError, RecursionError):
            values = []
        if len(values) == block.count("\n"):
            yield range(first, first + len(values)), values
            continue
        lines = enumerate(block.split("\n"), first)
        kept = {number: line for number, line in lines if line.strip() and not COMMENT.match(line)}
        yield list(kept), [_parse_line(label, number, line) for number, line in kept.items()]


def _parse_line(label: str, number: int, line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise _invalid(label, number, error) from None


def _invalid(label: str, line: int, error: Exception) -> InputError:
    reason = getattr(error, "msg", "too deep")
    return InputError(f"{label}, line {line}: it is not valid JSON ({reason}).")
