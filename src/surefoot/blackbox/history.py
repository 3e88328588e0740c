"""Every evaluation in memory, in the order in which it was told."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from surefoot.blackbox.evaluation import Evaluation

MAX_NUMBERS = 1_000_000
"""Solvers' points are kept up to this many numbers. Later ones can be found again by replay."""


class HistoryEntry(NamedTuple):
    epoch: int
    """How many times a replay had failed, so that the search began again from the evaluations."""
    asked: int
    """How many points had been handed out in this epoch."""
    trial: int
    x: np.ndarray | None
    """None if the point was not kept."""
    evaluation: Evaluation


class History:
    """Flat arrays, since a million small objects would slow Python's garbage collector."""

    def __init__(self, dim: int, *, replayable: bool) -> None:
        self._dim, self._replayable = dim, replayable
        self._rows = array("d")
        """Epoch, asked, trial, value, and the sizes of the point, the residuals, g and h."""
        self._numbers = array("d")
        """Each entry's point, residuals, g and h, end to end."""

    def append(
        self, epoch: int, asked: int, trial: int, x: np.ndarray | None, evaluation: Evaluation
    ) -> None:
        full = len(self._numbers) >= MAX_NUMBERS
        if full and not self._replayable:
            return
        value, residuals, g, h, _, _ = evaluation
        row = [epoch, asked, trial, value]
        for vector in (None if full and trial >= 0 else x, residuals, g, h):
            row.append(0 if vector is None else len(vector))
            if vector is not None:
                self._numbers.frombytes(vector.tobytes())
        self._rows.fromlist(row)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"rows": np.array(self._rows).reshape(-1, 8), "numbers": np.array(self._numbers)}

    def points_and_values(self) -> tuple[np.ndarray, np.ndarray]:
        """The points that were kept, and their values. A failure's value is NaN."""
        rows, numbers = self.to_arrays().values()
        values, sizes, kept = rows[:, 3], rows[:, 4:].sum(axis=1), rows[:, 4] > 0
        starts = (np.cumsum(sizes) - sizes)[kept].astype(int)
        points = numbers[starts[:, None] + np.arange(self._dim)]
        return points, np.where(values < np.inf, values, np.nan)[kept]


def read_history(arrays: dict[str, np.ndarray]) -> Iterator[HistoryEntry]:
    """The entries in what `History.to_arrays` returned. Format 1 has no column for h."""
    numbers, start = arrays["numbers"], 0
    for row in arrays["rows"]:
        epoch, asked, trial, value, *sizes = row.tolist()
        parts = []
        for size in map(int, sizes):
            parts.append(numbers[start : start + size] if size else None)
            start += size
        x, residuals, g, h = [*parts, None][:4]
        evaluation = Evaluation(value, residuals, g, h)
        yield HistoryEntry(int(epoch), int(asked), int(trial), x, evaluation)
