"""Tables as people save them, with any separator, decimal commas, comments, titles and headers."""

import csv
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from surefoot.streaming.readers.tables import (
    CELL_SEPARATOR,
    NUMBER,
    Block,
    Table,
    text_blocks,
)
from surefoot.streaming.readers.timestamps import NUMERIC_DATE, TIMESTAMP

MAX_PREAMBLE_LINES = 100
"""The limit on the lines before the first row of numbers, not counting comments."""
COMMENT = re.compile(r"\s*(?:#+(?!N/A|DIV/0!|NAME\?|(?:VALUE|REF|NUM|NULL)!)|//|%)")
"""A spreadsheet's error, such as #N/A, is a cell."""
_HEAD_CHARACTERS = 1 << 20
_SAMPLE_LINES = 50
_FILLER = " \t,;|-=+\x1a"
"""A line of only these is blank, or a rule."""
_TRAILING_COMMENT = re.compile(r"\s(?:#|//).*")
_COMMENT_AFTER_NUMBER = re.compile(r'((?:^|[\t,;|])\s*"?[-+.,\de]+"?)\s+(?:#|//).*')
_SPACE_IN_TIMESTAMP = re.compile(rf"({NUMERIC_DATE}) (?=\d\d?:)")
_UNIT = re.compile(r"[(\[]?(|-|[mnuµ]?s(ec)?|[kmg]?i?b(it|yte)?s?(ps|/s)?)[)\]]?", re.I)
_MISSING = re.compile(r"|-|\?|#?n/?a|nan|null|none", re.I)
_SUMMARY = re.compile(r"(grand )?(totals?|sum|average|avg|mean|median|min|max|overall):?", re.I)
_SERIES_HEADER = ["", "0"]
"""What pandas writes above a series with no name."""
_FOOTER_LINES = 8


class Line(NamedTuple):
    number: int
    text: str


class Layout(NamedTuple):
    separator: str | None
    """None for spaces."""
    typical: list[str]
    """The cells of a row with as many values as any."""
    sample: list[list[str]]

    @property
    def value_columns(self) -> list[int]:
        return [column for column, cell in enumerate(self.typical) if _is_value(cell)]

    @property
    def width(self) -> int:
        """Between tabs, empty cells may only align the columns, and are not counted."""
        return sum(map(bool, self.typical)) if self.separator == "\t" else len(self.typical)

    def split(self, line: str) -> list[str]:
        return _split_row(line, self.separator)

    def is_row(self, line: str) -> bool:
        """As opposed to a title, which may have a year in it."""
        cells, columns = self.split(line), self.value_columns
        values, first = _count_values(cells), columns[0]
        if len(cells) <= first or len(cells) not in (len(self.typical), values):
            return len(columns) > 1 and self.has_every_value(cells)
        is_missing = bool(values and _MISSING.fullmatch(cells[first])) and cells != _SERIES_HEADER
        return _is_value(cells[first]) or values > 1 or is_missing

    def has_every_value(self, cells: list[str]) -> bool:
        return all(i < len(cells) and _is_value(cells[i]) for i in self.value_columns)

    def is_comment(self, line: str) -> bool:
        """Where rows start with a name, that may be such as #1."""
        if not (mark := COMMENT.match(line)):
            return False
        starts_with_name = self.separator and not _is_value(self.typical[0])
        is_name = starts_with_name and not line[mark.end() :].startswith(" ")
        return not (is_name and self.has_every_value(self.split(line)))


def parse_table(
    label: str, text: str, is_known_column: Callable[[str], bool] = bool
) -> Table | None:
    """None if there are no rows of numbers. The header is the line with the most known columns."""
    head = text[: text.find("\n", _HEAD_CHARACTERS) + 1 or None].split("\n", 5000)[:5000]
    lines = [Line(n, line) for n, line in enumerate(head, 1) if line.strip(_FILLER)]
    layout = _infer_layout([line.text for line in lines if not COMMENT.match(line.text)])
    layout = layout or _infer_layout([x.text for x in lines if not re.match(r"\W+ ", x.text)])
    if layout is None:
        return None
    opening = [line for line in lines if not layout.is_comment(line.text)][:MAX_PREAMBLE_LINES]
    first = next((line.number for line in opening if layout.is_row(line.text)), None)
    if first is None:
        return None

    preamble = [line for line in lines if line.number < first]
    header, header_lines = _find_header(preamble, layout, is_known_column)
    table = Table(label, header, [])
    if header_lines:  # Whatever follows the header is a row, however it is filled in.
        first = header_lines[-1].number + 1
    for line in opening:
        cells = layout.split(line.text) if line.number < first and not header else []
        if len(cells) == len(layout.typical) and _count_values(cells):
            table.notes.append(f"line {line.number} was taken for a title")

    reader = _RowReader(table, layout, {line.text.strip() for line in header_lines})
    start = sum(len(line) + 1 for line in head[: first - 1])
    footer = max(len(text) - len("\n".join(text[-2000:].split("\n")[-_FOOTER_LINES:])), start)
    footer = max(text.rfind("\n", 0, footer) + 1, start)
    for number, block in text_blocks(text[:footer], start, first):
        reader.add(block, number)
    reader.add_footer(text[footer:], first + text.count("\n", start, footer))
    return table if table.blocks else None


class _RowReader:
    """Adds the lines below the header to a table."""

    def __init__(self, table: Table, layout: Layout, header_lines: set[str]) -> None:
        self._table, self._layout, self._header_lines = table, layout, header_lines
        self._tabs_only_align = layout.separator == "\t" and all(
            len(row) > (len(table.header) or layout.width) for row in layout.sample
        )
        self._width = len(table.header) or (
            layout.width if self._tabs_only_align else len(layout.typical)
        )

    def add(self, text: str, first_number: int) -> None:
        if (block := self._regular_block(text, first_number)) is not None:
            self._table.blocks.append(block)
        else:
            self._append(self._rows(text, first_number))

    def add_footer(self, text: str, first_number: int) -> None:
        """The last lines, where a spreadsheet has its totals."""
        rows = self._rows(text, first_number)
        labels = [next(filter(None, cells), "") for cells in rows.values()]
        while labels and _SUMMARY.fullmatch(label := labels.pop()) and label not in labels:
            self._table.notes.append(f"line {rows.popitem()[0]}, {label!r}, was left out")
        self._append(rows)

    def _append(self, rows: dict[int, list[str]]) -> None:
        if rows:
            width = max(self._width, len(self._layout.typical))
            self._table.blocks.append(Block.of(list(rows.values()), list(rows), width))

    def _rows(self, text: str, first_number: int) -> dict[int, list[str]]:
        """The cells of each line that is a row, by its number."""
        layout, notes = self._layout, self._table.notes
        rows: dict[int, list[str]] = {}
        for number, line in enumerate(text.split("\n"), first_number):
            if not line.strip(_FILLER):
                continue
            if line.strip() in self._header_lines:
                self._table.restarts.append(number)
                while rows and _is_title(next(reversed(rows.values())), layout):
                    rows.popitem()
            elif layout.is_comment(line):
                is_row = layout.has_every_value(layout.split(COMMENT.sub("", line, count=1)))
                if is_row and not any("commented" in note for note in notes):
                    notes.append(f"rows that are commented out, from line {number}, were left out")
            else:
                cells = layout.split(line)
                cells = [cell for cell in cells if cell] if self._tabs_only_align else cells
                ends_in_comment = len(cells) > self._width and COMMENT.match(cells[self._width])
                rows[number] = cells[: self._width] if ends_in_comment else cells
        return rows

    def _regular_block(self, text: str, first_number: int) -> Block | None:
        """The same as `_rows` gives, many times sooner, if the lines are plain and all alike."""
        if self._tabs_only_align or any(mark in text for mark in ("#", " //", CELL_SEPARATOR)):
            return None
        if any(line in text for line in self._header_lines):
            return None
        numbers = first_number + np.arange(text.count("\n"))
        if "\n\n" in text or text.startswith("\n"):
            lines = text.split("\n")[:-1]
            numbers = numbers[np.fromiter(map(bool, lines), bool, len(lines))]
            text = "\n".join(filter(None, lines)) + "\n"
        separator, width = self._layout.separator, self._width
        if (cells := _plain_numbers(text, separator or " ", width)) is not None:
            return Block.regular(cells, width, width, numbers)
        if separator is None:
            text = _SPACE_IN_TIMESTAMP.sub(r"\1T", text) if ":" in text else text
            stride, cell = width, r"""[^\s"']++"""
            row = rf"[ \t]*+{cell}(?:[ \t]++{cell}){{{width - 1}}}[ \t]*+"
        else:
            stride = text[: text.index("\n")].count(separator) + 1
            width, mark = min(width, stride), re.escape(separator)
            cell = rf'[^{mark}\n"]*+'
            cell = rf'(?> *"{cell}"|{cell})' if '"' in text else cell
            row = rf"{cell}(?:{mark}{cell}){{{width - 1}}}{mark}{{{stride - width}}}"
        if not re.fullmatch(rf'(?:(?=[ "]*+[-+.]?\w){row}\n)++', text):
            return None
        if separator is None:
            return Block.regular(CELL_SEPARATOR.join(text.split()), width, stride, numbers)
        text = text[:-1].replace('"', "").replace(separator, CELL_SEPARATOR)
        return Block.regular(text.replace("\n", CELL_SEPARATOR), width, stride, numbers)


def _plain_numbers(text: str, separator: str, width: int) -> str | None:
    """The cells, if each line has just `width` unsigned numbers, with one separator between."""
    cells = text.replace(separator, CELL_SEPARATOR)
    layout = cells.encode().translate(None, b"0123456789.").decode()
    if layout != (CELL_SEPARATOR * (width - 1) + "\n") * text.count("\n"):
        return None
    cells = cells[:-1].replace("\n", CELL_SEPARATOR)
    return None if CELL_SEPARATOR * 2 in CELL_SEPARATOR + cells + CELL_SEPARATOR else cells


def _is_title(cells: list[str], layout: Layout) -> bool:
    first = layout.value_columns[0]
    return _count_values(cells) < 2 and not (first < len(cells) and _is_value(cells[first]))


def _infer_layout(lines: list[str]) -> Layout | None:
    """From a sample that lies past any preamble. None if that is no table of numbers."""
    start = MAX_PREAMBLE_LINES if len(lines) > 2 * MAX_PREAMBLE_LINES else len(lines) // 2
    sampled = lines[start : start + _SAMPLE_LINES]
    separator = _detect_separator([_COMMENT_AFTER_NUMBER.sub(r"\1", x).strip() for x in sampled])
    sample = [_split_row(line, separator) for line in sampled]
    typical = max(sample, key=_count_values, default=[])
    values = _count_values(typical)
    # Between separators, a last column of notes may be filled in only some rows.
    alike = sum(
        len(cells) == len(typical) or bool(separator and 1 < _count_values(cells) == values)
        for cells in sample
    )
    is_tabular = 2 * alike > len(sample) and len(lines) > (2 if separator is None else 1)
    if not values or not (is_tabular or values == len(typical)):
        return None
    return Layout(separator, typical, sample)


def _detect_separator(lines: list[str]) -> str | None:
    """None for spaces. Where spaces already separate the numbers, a comma is a decimal comma."""
    for separator in "\t;|":
        if 2 * sum(separator in line for line in lines) > len(lines):
            return separator
    spaced = sum(
        len(cells) > 1
        and all(map(_is_value, cells))
        and not cells[0].endswith(",")
        and ":" not in cells[-1]
        for cells in (_split_row(line, None) for line in lines)
    )
    return "," if 2 * sum("," in line for line in lines) > len(lines) >= 2 * spaced else None


def _split_row(line: str, separator: str | None) -> list[str]:
    """Between separators a # may be part of a name, so it starts a comment only after a number."""
    if "#" in line or "//" in line:
        is_spaced = separator is None
        line = (
            _TRAILING_COMMENT.sub("", line) if is_spaced else _COMMENT_AFTER_NUMBER.sub(r"\1", line)
        )
    return _split(line, separator)


def _split(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return [word.strip("\"'") for word in _SPACE_IN_TIMESTAMP.sub(r"\1T", line).split()]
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
    return bool(NUMBER.fullmatch(cell) or TIMESTAMP.fullmatch(cell))


def _count_values(cells: list[str]) -> int:
    return sum(map(_is_value, cells))


def _find_header(
    preamble: list[Line], layout: Layout, is_known_column: Callable[[str], bool]
) -> tuple[list[str], list[Line]]:
    """The names of the columns, and their line: it may be a comment, or have units below it."""
    separator, width = layout.separator, layout.width
    candidates = []
    for line in preamble:
        text = COMMENT.sub("", line.text, count=1) if COMMENT.match(line.text) else line.text
        for mark in dict.fromkeys([separator, "\t", ";", ",", None]):
            if mark is None:  # A unit belongs to the name before it, and a date to its time.
                text = re.sub(r"\s(?=[(\[])", "", text)
                if len(text.split()) == width + 1:
                    text = re.sub(r"(?i)\bdate\s+(?=time\b)", "", text)
            names = _split(text, mark)
            if mark == "\t" and len(names) != width:  # Some of its tabs only align the names.
                names = [name for name in names if name]
            if len(names) == width or (mark and len(names) > max(width, 1)):
                if not _count_values(names) or sum(map(is_known_column, names)) > 1:
                    candidates.append((names, line))
                break
    units: list[str] = []
    unit_lines = []
    if len(candidates) > 1 and all(map(_UNIT.fullmatch, candidates[-1][0])):
        units, line = candidates.pop()
        unit_lines = [line]
    header: list[str] = []
    lines: list[Line] = []
    best_rank = (0, True)  # So a comment needs a known column, and the last of equals wins.
    for names, line in candidates:
        rank = (sum(map(is_known_column, names)), not COMMENT.match(line.text))
        if rank >= best_rank:
            header, lines, best_rank = names, [line, *unit_lines], rank
    units += [""] * (len(header) - len(units))
    header = [f"{name} {unit}".strip() for name, unit in zip(header, units, strict=False)]
    # Lines of text may still stand between the header and the rows.
    below = [line for line in preamble if lines and line.number > lines[-1].number]
    for line in below:
        cells = layout.split(line.text)
        if not layout.is_comment(line.text) and len(cells) > 1 and _count_values(cells):
            break
        lines.append(line)
    return header, lines
