"""Every evaluation, in the order in which it was told."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from surefoot.blackbox.dispatch import Outcome

MAX_NUMBERS = 1_000_000
"""Points that were asked for are kept up to this many numbers. Later ones can be asked again."""
UNASKED, EARLIER = -1, -2
"""In place of a trial's number: a point of the user's own, and one from a warm start."""


class Entry(NamedTuple):
    epoch: int
    """How many times the search had started afresh from the evaluations so far."""
    asked: int
    """How many points it had handed out by then."""
    trial: int
    x: np.ndarray | None
    outcome: Outcome


class Journal:
    """Flat arrays, since a million small objects would slow Python's garbage collector."""

    def __init__(self, width: int, *, replayable: bool) -> None:
        self._width, self._replayable = width, replayable
        self._rows = array("d")
        """Epoch, asked, trial, value, and the lengths of the point, residuals and excess."""
        self._numbers = array("d")

    def add(
        self, epoch: int, asked: int, trial: int, x: np.ndarray | None, outcome: Outcome
    ) -> None:
        value, residuals, excess, _ = outcome
        full = len(self._numbers) >= MAX_NUMBERS
        if full and not self._replayable:
            return
        row = [epoch, asked, trial, value, 0, 0, 0]
        if x is not None and not (full and trial >= 0):
            row[4] = self._width
            self._numbers.frombytes(x.tobytes())
        if residuals is not None or excess is not None:
            for column, part in ((5, residuals), (6, excess)):
                if part is not None:
                    row[column] = len(part)
                    self._numbers.frombytes(part.tobytes())
        self._rows.fromlist(row)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"rows": np.array(self._rows).reshape(-1, 7), "numbers": np.array(self._numbers)}

    def points_and_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the entries whose point was kept. A failure's value is NaN."""
        rows, numbers = self.to_arrays().values()
        sizes, kept = rows[:, 4:].sum(axis=1), rows[:, 4] > 0
        starts = (np.cumsum(sizes) - sizes)[kept].astype(int)
        values = rows[kept, 3]
        return numbers[starts[:, None] + np.arange(self._width)], np.where(
            values < np.inf, values, np.nan
        )


def read_entries(arrays: dict[str, np.ndarray]) -> Iterator[Entry]:
    numbers, end = arrays["numbers"], 0
    for row in arrays["rows"]:
        epoch, asked, trial, value, *lengths = row.tolist()
        parts = []
        for size in map(int, lengths):
            parts.append(numbers[end : end + size] if size else None)
            end += size
        yield Entry(
            int(epoch), int(asked), int(trial), parts[0], Outcome(value, parts[1], parts[2])
        )
