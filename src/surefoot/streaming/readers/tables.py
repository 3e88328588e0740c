"""Rows of text as people save them: any separator, decimal commas, comments, titles and headers."""

import contextlib
import csv
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from surefoot.base.errors import InputError

_COMMENT = re.compile(r"\s*(?:#+|//|%)")
_TRAILING = re.compile(r"\s(?:#|//).*")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?", re.I)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d:\d\d")
_DATE_THEN_TIME = re.compile(r"(?<=\d{4}-\d\d-\d\d) (?=\d\d:)")
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_UNIT = re.compile(r"[(\[]?(|-|[mnuµ]?s(ec)?|[kmg]?i?b(it|yte)?s?(ps|/s)?)[)\]]?", re.I)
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

    def numbers(self, column: int, *, large: bool = False) -> np.ndarray:
        """`large` is for a small unit, such as bytes, whose numbers run into the thousands."""
        texts = self.texts(column)
        if large or any("," in text for text in texts[:1000]):
            self._refuse_thousands(texts, large)
        with contextlib.suppress(ValueError):
            if np.isfinite(values := np.array(texts, float)).all():
                return values
        for row, text in enumerate(texts):
            if not _NUMBER.fullmatch(text) or not np.isfinite(float(text.replace(",", "."))):
                raise self.error(
                    row, f"column {column + 1} is {text[:40]!r}, which is not a number."
                )
        return np.array([text.replace(",", ".") for text in texts], float)

    def _refuse_thousands(self, texts: list[str], large: bool) -> None:
        marked = [row for row, text in enumerate(texts) if "," in text or "." in text]
        if marked and all(_GROUPED.fullmatch(texts[row]) for row in marked):
            bare = [text for text in texts if text.isdecimal()]
            if ("," in texts[marked[0]] or bare) if large else any(len(text) == 3 for text in bare):
                raise self.error(
                    marked[0],
                    f"{texts[marked[0]]} may mark thousands. Save it with no separator.",
                )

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


def read_table(label: str, text: str, familiar: Callable[[str], bool] = bool) -> Table | None:
    """None if the text has no rows of numbers. The header is the line most `familiar`."""
    numbered = [(n, x) for n, x in enumerate(text.split("\n"), 1) if x.strip(" \t,;|-=+\x1a")]
    if "#" in text or "//" in text or "%" in text:
        data = [(n, _TRAILING.sub("", line)) for n, line in numbered if not _COMMENT.match(line)]
    else:
        data = numbered
    sample = [line for _, line in data[MAX_PREAMBLE:][:50] or data[len(data) // 2 :][:50]]
    separator = _separator(sample)
    body = [_split(line, separator) for line in sample]
    model = max(body, key=lambda cells: sum(map(_is_value, cells)), default=[])
    key = next((column for column, cell in enumerate(model) if _is_value(cell)), None)
    alike = sum(len(cells) == len(model) for cells in body)
    tabular = 2 * alike > len(body) and len(data) > (2 if separator is None else 1)
    if key is None or not (tabular or all(map(_is_value, model))):
        return None

    def is_row(cells: list[str]) -> bool:
        """As opposed to a title, which may have a year in it."""
        fits = len(cells) == len(model) or len(cells) == sum(map(_is_value, cells))
        return (
            fits and len(cells) > key and (_is_value(cells[key]) or sum(map(_is_value, cells)) > 1)
        )

    first = next(
        (i for i, (_, x) in enumerate(data[:MAX_PREAMBLE]) if is_row(_split(x, separator))), None
    )
    if first is None:
        return None
    lines, texts = zip(*data[first:], strict=True)
    if separator is None and not re.search('[:"]', text):
        rows = list(map(str.split, texts))
    else:
        rows = [_split(line, separator) for line in texts]
    above = [line for number, line in numbered[: 20 * MAX_PREAMBLE] if number < lines[0]]
    width = sum(map(bool, model)) if separator == "\t" else len(model)
    header = _header(above, separator, width, familiar)
    if separator == "\t" and all(len(row) > len(header or [0] * width) for row in body):
        rows = [[cell for cell in row if cell] for row in rows]  # The tabs only line them up.
    return Table(label, header, rows, list(lines))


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
    header = list(dict.fromkeys(key for _, record in records for key in record))[:1000]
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
    return cells


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _MOMENT.match(cell))


def _header(
    above: list[str], separator: str | None, width: int, familiar: Callable[[str], bool]
) -> list[str] | None:
    """A line above the rows with a name for each column. It may be a comment, or over units."""
    found = []
    for line in above:
        comment = _COMMENT.match(line)
        line = line[comment.end() :] if comment else line
        for mark in dict.fromkeys([separator, *"\t;,", None]):
            names = _split(re.sub(r"\s(?=[(\[])", "", line) if mark is None else line, mark)
            names = [name for name in names if name] if mark == "\t" else names
            if len(names) == width or (mark and len(names) > max(width, 1)):
                found.append((names, not comment))
                break
    units: list[str] = []
    if len(found) > 1 and all(map(_UNIT.fullmatch, found[-1][0])):
        units = found.pop()[0]
    names, plain = max(
        reversed(found), key=lambda each: (sum(map(familiar, each[0])), each[1]), default=([], True)
    )
    if not (plain or any(map(familiar, names))):
        return None
    return [
        f"{name} {unit}".strip()
        for name, unit in zip(names, units + [""] * len(names), strict=False)
    ] or None
