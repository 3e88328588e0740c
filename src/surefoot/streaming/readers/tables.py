"""A table of text cells. It is kept in blocks of text, as a string for each cell would be large."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surefoot.base.errors import InputError

Column = NDArray[np.float64]
Rows = NDArray[np.intp]

CELL_SEPARATOR = "\x1f"
BLOCK_CHARACTERS = 1 << 16
"""Small enough for a block's cells to stay in the cache."""
NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?", re.I)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class Block(NamedTuple):
    """Consecutive rows."""

    text: str
    """Every cell, with each row padded to `stride` cells."""
    stride: int
    line_numbers: NDArray[np.int32]
    widths: NDArray[np.int32]
    """The number of cells in each row before padding."""

    @classmethod
    def of(cls, rows: Sequence[list[str]], line_numbers: ArrayLike, max_width: int) -> Self:
        padded = ((row + [""] * (max_width - len(row)))[:max_width] for row in rows)
        text = CELL_SEPARATOR.join(
            cell.replace(CELL_SEPARATOR, " ") for row in padded for cell in row
        )
        widths = np.array([len(row) for row in rows], np.int32)
        return cls(text, max_width, np.asarray(line_numbers, np.int32), widths)

    @classmethod
    def regular(cls, text: str, width: int, stride: int, line_numbers: ArrayLike) -> Self:
        lines = np.asarray(line_numbers, np.int32)
        return cls(text, stride, lines, np.broadcast_to(np.int32(width), lines.shape))

    def cells(self, column: int) -> list[str]:
        if column >= self.stride:
            return [""] * len(self.widths)
        cells = self.text.split(CELL_SEPARATOR)
        cells = cells[column :: self.stride] if self.stride > 1 else cells
        return list(map(str.strip, cells)) if " " in self.text else cells


@dataclass(eq=False)
class Table:
    label: str
    header: list[str]
    """Empty if the file has none."""
    blocks: list[Block]
    restarts: list[int] = field(default_factory=list)
    """The numbers of the lines at which the header is repeated."""
    notes: list[str] = field(default_factory=list)
    """What was left out or assumed, for the user to be told."""
    date_columns: list[int] = field(default_factory=list)
    """Those that were read together with a time of day."""

    def __len__(self) -> int:
        return sum(len(block.widths) for block in self.blocks)

    @property
    def width(self) -> int:
        return len(self.header) or int(self.blocks[0].widths[0])

    @cached_property
    def line_numbers(self) -> NDArray[np.int32]:
        return np.concatenate([block.line_numbers for block in self.blocks])

    @cached_property
    def first_row(self) -> list[str]:
        block = self.blocks[0]
        cells = block.text.split(CELL_SEPARATOR, block.stride)[: block.stride]
        return [cell.strip() for cell in cells] + [""] * (self.width - len(cells))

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

    def reject_ragged_rows(self) -> None:
        """Under a header, a row may leave out its last cells."""
        widths = np.concatenate([block.widths for block in self.blocks])
        ragged = widths > self.width if self.header else widths != self.width
        row = ragged.argmax()
        self.reject_rows(ragged, f"it has {widths[row]} columns, and the table {self.width}.")

    def cell_blocks(self, column: int) -> Iterator[tuple[int, list[str]]]:
        """For each block, the index of its first row and its cells in `column`."""
        start = 0
        for block in self.blocks:
            yield start, block.cells(column)
            start += len(block.widths)

    def groups(self, column: int) -> dict[str, Rows]:
        """For each distinct cell of the column, the rows that hold it."""
        code_of: dict[str, int] = {}
        codes = np.empty(len(self), np.int32)
        for start, cells in self.cell_blocks(column):
            for cell in dict.fromkeys(cells):
                code_of.setdefault(cell, len(code_of))
            codes[start : start + len(cells)] = list(map(code_of.__getitem__, cells))
        rows = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
        return dict(zip(code_of, rows, strict=True))

    def numbers(self, column: int, *, small_unit: bool = False) -> Column:
        """In a `small_unit`, such as bytes, 1,500 is more likely to mean thousands."""
        values, may_mark_thousands = np.empty(len(self)), False
        for block, (start, cells) in zip(self.blocks, self.cell_blocks(column), strict=True):
            may_have_mark = "," in block.text or (small_unit and "." in block.text)
            text = CELL_SEPARATOR.join(cells) if may_have_mark else ""
            may_mark_thousands |= "," in text or (small_unit and "." in text)
            pointed = text.replace(",", ".").split(CELL_SEPARATOR) if "," in text else cells
            part = values[start : start + len(cells)]
            try:
                part[:] = np.fromiter(map(float, pointed), float, len(cells))
            except ValueError:
                part[:] = [float(cell) if NUMBER.fullmatch(cell) else np.nan for cell in pointed]
            if not np.isfinite(part).all():
                row = int(np.isfinite(part).argmin())
                message = f"column {column + 1} is {cells[row][:40]!r}, which is not a number."
                raise self.error(start + row, message)
        if may_mark_thousands:
            self._reject_thousands_separators(column, small_unit)
        return values

    def _reject_thousands_separators(self, column: int, small_unit: bool) -> None:
        marked: tuple[int, str] | None = None
        integer_lengths = set()
        for start, cells in self.cell_blocks(column):
            for row, cell in enumerate(cells, start):
                if cell.isdecimal():
                    integer_lengths.add(len(cell))
                elif _THOUSANDS.fullmatch(cell):
                    marked = marked or (row, cell)
                elif "," in cell or "." in cell:
                    return
        assert marked is not None
        row, example = marked
        if 3 in integer_lengths or (small_unit and ("," in example or integer_lengths)):
            raise self.error(row, f"{example} may mark thousands. Save it with no separator.")


def text_blocks(text: str, start: int = 0, line_number: int = 1) -> Iterator[tuple[int, str]]:
    """Whole lines from `start` on, about a block at a time, each with its first line's number."""
    while start < len(text):
        end = text.find("\n", start + BLOCK_CHARACTERS) + 1 or len(text)
        lines = text[start:end]
        yield line_number, lines if lines.endswith("\n") else f"{lines}\n"
        start, line_number = end, line_number + lines.count("\n")
