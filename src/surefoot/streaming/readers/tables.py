"""Tables as people save them, with any separator, decimal commas, comments, titles and headers."""

import contextlib
import csv
import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot.base.errors import InputError

Column = NDArray[np.float64]

MAX_PREAMBLE_LINES = 100
"""The limit on the lines before the first row of numbers."""
_SAMPLE_LINES = 50
_COMMENT = re.compile(r"\s*(?:#+|//|%)")
_TRAILING_COMMENT = re.compile(r"\s(?:#|//).*")
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?", re.I)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d:\d\d")
_SPACE_IN_TIMESTAMP = re.compile(r"(?<=\d{4}-\d\d-\d\d) (?=\d\d:)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_UNIT = re.compile(r"[(\[]?(|-|[mnuµ]?s(ec)?|[kmg]?i?b(it|yte)?s?(ps|/s)?)[)\]]?", re.I)


class Table(NamedTuple):
    label: str
    header: list[str]
    """Empty if the file has none."""
    rows: list[list[str]]
    line_numbers: list[int]

    @property
    def lowercase_header(self) -> list[str]:
        return [name.lower() for name in self.header]

    def column_name(self, column: int) -> str:
        return self.header[column] if self.header else ""

    def error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.label}, line {self.line_numbers[row]}: {message}")

    def reject_rows(self, is_invalid: ArrayLike, message: str) -> None:
        """Raise an error at the first invalid row, if there is one."""
        if np.any(is_invalid):
            raise self.error(int(np.argmax(is_invalid)), message)

    def cells(self, column: int) -> list[str]:
        return [row[column] if column < len(row) else "" for row in self.rows]

    def numbers(self, column: int, *, small_unit: bool = False) -> Column:
        """In a `small_unit`, such as bytes, 1,500 is more likely to mean thousands."""
        cells = self.cells(column)
        if small_unit or any("," in cell for cell in cells[:1000]):
            self._reject_thousands_separators(cells, small_unit)
        with contextlib.suppress(ValueError):
            if np.isfinite(values := np.array(cells, float)).all():
                return values
        for row, cell in enumerate(cells):
            if not _NUMBER.fullmatch(cell) or not np.isfinite(float(cell.replace(",", "."))):
                message = f"column {column + 1} is {cell[:40]!r}, which is not a number."
                raise self.error(row, message)
        return np.array([cell.replace(",", ".") for cell in cells], float)

    def _reject_thousands_separators(self, cells: list[str], small_unit: bool) -> None:
        marked = [row for row, cell in enumerate(cells) if "," in cell or "." in cell]
        if not marked or not all(_THOUSANDS.fullmatch(cells[row]) for row in marked):
            return
        example, integers = cells[marked[0]], [cell for cell in cells if cell.isdecimal()]
        has_hundreds = any(len(cell) == 3 for cell in integers)
        if has_hundreds or (small_unit and ("," in example or integers)):
            raise self.error(marked[0], f"{example} may mark thousands. Save it with no separator.")

    def timestamps(self, column: int) -> Column | None:
        """Unix times, for a column of ISO times or times of day; None for plain numbers."""
        cells = self.cells(column)
        if not _TIMESTAMP.match(cells[0]):
            return None
        seconds = []
        for row, cell in enumerate(cells):
            padded = f"0{cell}" if cell[1:2] == ":" else cell
            dated = cell if cell[4:5] == "-" else f"2000-01-01T{padded}"
            try:
                time = datetime.fromisoformat(dated.upper().removesuffix("UTC").strip())
            except ValueError:
                message = f"{cell[:40]!r} is not a time, such as 2024-05-01T12:00:00."
                raise self.error(row, message) from None
            seconds.append((time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp())
        return np.round(seconds, 6)


def parse_table(
    label: str, text: str, is_known_column: Callable[[str], bool] = bool
) -> Table | None:
    """None if there are no rows of numbers. The header is the line with the most known columns."""
    lines = text.split("\n")
    nonblank = [(n, line) for n, line in enumerate(lines, 1) if line.strip(" \t,;|-=+\x1a")]
    data = nonblank
    if "#" in text or "//" in text or "%" in text:
        data = [
            (n, _TRAILING_COMMENT.sub("", line)) for n, line in data if not _COMMENT.match(line)
        ]

    # Infer the layout from a sample that lies past any preamble.
    start = MAX_PREAMBLE_LINES if len(data) > MAX_PREAMBLE_LINES else len(data) // 2
    sample_lines = [line for _, line in data[start : start + _SAMPLE_LINES]]
    separator = _detect_separator(sample_lines)
    sample = [_split(line, separator) for line in sample_lines]
    typical = max(sample, key=_count_values, default=[])
    value_column = next((column for column, cell in enumerate(typical) if _is_value(cell)), None)
    same_width = sum(len(cells) == len(typical) for cells in sample)
    is_tabular = 2 * same_width > len(sample) and len(data) > (2 if separator is None else 1)
    if value_column is None or not (is_tabular or all(map(_is_value, typical))):
        return None

    def is_row(line: str) -> bool:
        """As opposed to a title, which may have a year in it."""
        cells = _split(line, separator)
        values = _count_values(cells)
        fits = len(cells) in (len(typical), values) and len(cells) > value_column
        return fits and (_is_value(cells[value_column]) or values > 1)

    first = next((i for i, (_, line) in enumerate(data[:MAX_PREAMBLE_LINES]) if is_row(line)), None)
    if first is None:
        return None
    line_numbers, row_lines = zip(*data[first:], strict=True)
    if separator is None and ":" not in text and '"' not in text:  # The fast path.
        rows = list(map(str.split, row_lines))
    else:
        rows = [_split(line, separator) for line in row_lines]
    preamble = [line for n, line in nonblank[: 20 * MAX_PREAMBLE_LINES] if n < line_numbers[0]]
    width = sum(map(bool, typical)) if separator == "\t" else len(typical)
    header = _find_header(preamble, separator, width, is_known_column)
    if separator == "\t" and all(len(row) > (len(header) or width) for row in sample):
        rows = [[cell for cell in row if cell] for row in rows]  # The tabs only align the columns.
    return Table(label, header, rows, list(line_numbers))


def parse_json_table(label: str, text: str) -> Table | None:
    """A table from a list of objects, or from JSON Lines. None for any other JSON."""
    try:
        document = json.loads(text)
        records = dict(enumerate(document if isinstance(document, list) else [document], 1))
        label = f"{label} (counting entries as lines)"
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("["):
            raise InputError(f"{label} is not valid JSON: {error}.") from None
        records = {
            number: _parse_json_line(label, number, line)
            for number, line in enumerate(text.split("\n"), 1)
            if line.strip() and not _COMMENT.match(line)
        }
    if not records or not all(isinstance(record, dict) for record in records.values()):
        return None
    header = list(dict.fromkeys(key for record in records.values() for key in record))[:1000]
    rows = [[str(record.get(key, "")) for key in header] for record in records.values()]
    return Table(label, header, rows, list(records))


def _parse_json_line(label: str, number: int, line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep")
        raise InputError(f"{label}, line {number}: it is not valid JSON ({reason}).") from None


def _detect_separator(lines: list[str]) -> str | None:
    """None for spaces. Where spaces already separate the numbers, a comma is a decimal comma."""
    lines = [line.strip() for line in lines]
    for separator in "\t;|":
        if 2 * sum(separator in line for line in lines) > len(lines):
            return separator
    spaced = sum(
        len(cells) > 1 and all(map(_is_value, cells)) and not cells[0].endswith(",")
        for cells in (_split(line, None) for line in lines)
    )
    return "," if 2 * sum("," in line for line in lines) > len(lines) >= 2 * spaced else None


def _split(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return [word.strip("\"'") for word in _SPACE_IN_TIMESTAMP.sub("T", line).split()]
    if '"' not in line:
        cells = line.split(separator)
    else:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            cells = [line]
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _TIMESTAMP.match(cell))


def _count_values(cells: list[str]) -> int:
    return sum(map(_is_value, cells))


def _find_header(
    preamble: list[str], separator: str | None, width: int, is_known_column: Callable[[str], bool]
) -> list[str]:
    """The line that names each column. It may be a comment, or have a row of units below it."""
    candidates = []
    for line in preamble:
        comment = _COMMENT.match(line)
        line = line[comment.end() :] if comment else line
        for mark in dict.fromkeys([separator, "\t", ";", ",", None]):
            # Between spaces, a unit in brackets belongs to the name before it.
            names = _split(re.sub(r"\s(?=[(\[])", "", line) if mark is None else line, mark)
            names = [name for name in names if name] if mark == "\t" else names
            if len(names) == width or (mark and len(names) > max(width, 1)):
                candidates.append((names, comment is not None))
                break
    units: list[str] = []
    if len(candidates) > 1 and all(map(_UNIT.fullmatch, candidates[-1][0])):
        units, _ = candidates.pop()
    header: list[str] = []
    best_rank = (0, True)  # So a comment needs a known column, and the last of equals wins.
    for names, is_comment in candidates:
        if (rank := (sum(map(is_known_column, names)), not is_comment)) >= best_rank:
            header, best_rank = names, rank
    return [f"{name} {units[i] if i < len(units) else ''}".strip() for i, name in enumerate(header)]
