"""Rows of text as people save them: any separator, decimal commas, comments, titles and headers."""

import contextlib
import csv
import json
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from surefoot.base.errors import InputError

_COMMENT = re.compile(r"\s*(?:#+|//|%)")
_TRAILING = re.compile(r"\s+(?:#|//).*")
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?", re.I)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d:\d\d")
_DATE_THEN_TIME = re.compile(r"(?<=\d{4}-\d\d-\d\d) (?=\d\d:)")
MAX_PREAMBLE = 100
"""Lines before the first row of numbers."""


class Table(NamedTuple):
    label: str
    header: list[str] | None
    rows: list[list[str]]
    lines: list[int]
    """Where each row stands in the file."""

    def error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.label}, line {self.lines[row]}: {message}")

    def texts(self, column: int) -> list[str]:
        return [row[column] if column < len(row) else "" for row in self.rows]

    def numbers(self, column: int) -> np.ndarray:
        texts = self.texts(column)
        with contextlib.suppress(ValueError):
            if np.isfinite(values := np.array(texts, float)).all():
                return values
        for row, text in enumerate(texts):
            if not _NUMBER.fullmatch(text) or not np.isfinite(float(text.replace(",", "."))):
                raise self.error(
                    row, f"column {column + 1} is {text[:40]!r}, which is not a number."
                )
        commas = [row for row, text in enumerate(texts) if "," in text]
        grouped = all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", texts[row]) for row in commas)
        if grouped and any(not re.search(r"[,.]", text) and len(text) == 3 for text in texts):
            raise self.error(
                commas[0], f"in {texts[commas[0]]} the comma may mark thousands. Remove it."
            )
        return np.array([text.replace(",", ".") for text in texts], float)

    def moments(self, column: int) -> np.ndarray | None:
        """Seconds after the first, for ISO times or times of day; None for plain numbers."""
        texts = self.texts(column)
        if not _MOMENT.match(texts[0]):
            return None
        moments = []
        for row, text in enumerate(texts):
            dated = text if text[4:5] == "-" else f"2000-01-01T{'0' * (text[1:2] == ':')}{text}"
            try:
                moment = datetime.fromisoformat(dated.upper().removesuffix("UTC").strip())
            except ValueError:
                raise self.error(
                    row, f"{text[:40]!r} is not a time, such as 2024-05-01T12:00:00."
                ) from None
            moments.append((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
        return np.round(moments, 6)


def read_table(label: str, text: str) -> Table | None:
    """None if the text has no rows of numbers."""
    numbered = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip(" \t,;|\x1a")]
    if "#" in text or "//" in text or "%" in text:
        data = [(n, _TRAILING.sub("", line)) for n, line in numbered if not _COMMENT.match(line)]
    else:
        data = numbered
    separator = _separator([line for _, line in data[MAX_PREAMBLE:][:50] or data[len(data) // 2 :]])
    first = next(
        (i for i, (_, line) in enumerate(data[:MAX_PREAMBLE]) if _is_row(_split(line, separator))),
        None,
    )
    if first is None:
        return None
    lines, texts = zip(*data[first:], strict=True)
    if separator is None and not re.search('[:"]', text):
        rows = list(map(str.split, texts))
    else:
        rows = [_split(line, separator) for line in texts]
    above = [line for number, line in numbered[: 20 * MAX_PREAMBLE] if number < lines[0]]
    return Table(label, _header(above, separator, len(rows[0])), rows, list(lines))


def read_json_table(label: str, text: str) -> Table | None:
    """From a list of objects, or from JSON Lines. None for any other JSON."""
    try:
        whole = json.loads(text)
        records = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
        label = f"{label} (counting entries as lines)"
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("["):
            raise InputError(f"{label} is not valid JSON: {error}.") from None
        lines = enumerate(text.split("\n"), 1)
        records = [
            (n, _json_line(label, n, x)) for n, x in lines if x.strip() and not _COMMENT.match(x)
        ]
    if not records or not all(isinstance(record, dict) for _, record in records):
        return None
    header = list(records[0][1])
    rows = [[str(record.get(key, "")) for key in header] for _, record in records]
    return Table(label, header, rows, [number for number, _ in records])


def _json_line(label: str, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{label}, line {number}: it is not valid JSON ({getattr(error, 'msg', 'too deep')})."
        ) from None


def _separator(lines: list[str]) -> str | None:
    """None for spaces. A comma counts only if they do not already part two numbers."""
    lines = [line.strip() for line in lines[:50]]
    for mark in "\t;|":
        if 2 * sum(mark in line for line in lines) > len(lines):
            return mark
    spaced = sum(
        len(words := _split(x, None)) > 1
        and all(map(_is_value, words))
        and not words[0].endswith(",")
        for x in lines
    )
    return "," if 2 * sum("," in line for line in lines) > len(lines) >= 2 * spaced else None


def _split(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return [word.strip("\"'") for word in _DATE_THEN_TIME.sub("T", line).split()]
    try:
        cells = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if '"' in line
            else line.split(separator)
        )
    except csv.Error:
        cells = [line]
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return (
        [cell for cell in cells if cell]
        if separator == "\t" and "\t\t" in line and len(cells) < 5
        else cells
    )


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _MOMENT.match(cell))


def _is_row(cells: list[str]) -> bool:
    """As opposed to a title, which may have a year in it."""
    values = sum(map(_is_value, cells))
    return values == len(cells) > 0 or (
        values >= 2 and 3 * values >= len(cells) and (len(cells) > 3 or _is_value(cells[0]))
    )


def _header(above: list[str], separator: str | None, width: int) -> list[str] | None:
    """The nearest line above the rows that has a name for each column. It may be a comment."""
    units: list[str] = []
    for line in reversed(above):
        line = _COMMENT.sub("", line, count=1) if _COMMENT.match(line) else line
        for mark in dict.fromkeys([separator, *"\t;,", None]):
            names = _split(re.sub(r"\s+(?=[(\[])", "", line) if mark is None else line, mark)
            if len(names) == width or (mark and len(names) > width > 1):
                if (
                    units
                    or not all(len(name.strip("()[]")) <= 7 for name in names)
                    or line == above[0]
                ):
                    return [
                        f"{name} {unit}" for name, unit in zip(names, units, strict=False)
                    ] or names
                units = names  # Perhaps a row of units, under the names.
                break
        else:
            if units:
                break
    return units or None
