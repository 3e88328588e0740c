"""Searching each variable's whole range on its own, for a function that is a sum over variables.

Each round gives every variable one new point: the vertex of a parabola through three of its
points if that promises a gain, and otherwise the middle of the gap most likely to hide one. This
follows Brent-STEP (Baudiš and Pošík 2015).
"""

import numpy as np

from surefoot.blackbox.auto.differences import vary_each
from surefoot.blackbox.auto.survey import Survey
from surefoot.blackbox.search import Context, Point, Search, Status, evaluate

ROUNDS = 400
MAX_NUMBERS = 300_000
"""In the table of all variables' points."""


class Scan:
    def __init__(self, context: Context, start: Point, survey: Survey) -> None:
        self.point, self._context, self._precision = start, context, survey.precision
        self._places = start.at[:, None]
        """For each variable, the values tried, in order."""
        self._heights = np.zeros_like(self._places)
        """What each adds to the value at `point`."""
        self._rows = np.arange(len(start.at))
        self._holds = True
        """Whether the function has kept behaving as a sum."""

    def run(self) -> Search[None]:
        context, space = self._context, self._context.space
        context.phase, context.status = "scan", self._status
        while self._places.shape[1] < 3:
            (here, *_), low, high = self.point, space.near_low, space.near_high
            end, other = (low, high) if self._places.shape[1] == 1 else (high, low)
            yield from self._try(np.where(np.abs(here - end) > 1e-3, end, (here + other) / 2))
        yield from self._gather()
        while self._holds and self._places.shape[1] < min(ROUNDS, MAX_NUMBERS / space.dim):
            yield from self._try(self._choose())
            yield from self._gather()

    def _try(self, places: np.ndarray) -> Search[None]:
        values, _ = yield from vary_each(self.point.at, self._rows, places)
        self._precision.observe(values[:3].tolist())
        places = np.column_stack([self._places, places])
        heights = np.column_stack([self._heights, np.minimum(values - self.point.value, 1e150)])
        order = self._rows[:, None], places.argsort(axis=1, kind="stable")
        self._places, self._heights = places[order], heights[order]

    def _gather(self) -> Search[None]:
        """Move to every variable's best value at once."""
        best = self._rows, self._heights.argmin(axis=1)
        gains, old = self._heights[best], self.point
        error = self._precision.error(old.value)
        if gains.min() < 0:
            new = yield from evaluate(np.where(gains < 0, self._places[best], old.at))
            surprise = abs(new.value - old.value - gains.sum())
            self._holds = surprise <= 8 * len(gains) * error - 1e-3 * gains.sum()
            self.point, self._heights = new, self._heights - gains[:, None]

    def _choose(self) -> np.ndarray:
        places, heights, rows = self._places, self._heights, self._rows
        gaps = places[:, 1:] - places[:, :-1]
        error = 4 * self._precision.error(self.point.value)
        roots = np.sqrt(heights + error + 1e-3 * np.median(heights, axis=1, keepdims=True))
        widest = (gaps / (roots[:, 1:] + roots[:, :-1])).argmax(axis=1)
        middle = places[rows, widest] + gaps[rows, widest] / 2

        slopes = (heights[:, 1:] - heights[:, :-1]) / gaps
        spans = gaps[:, 1:] + gaps[:, :-1]
        bends = (slopes[:, 1:] - slopes[:, :-1]) / spans
        shifts = -(slopes[:, :-1] / bends + gaps[:, :-1]) / 2
        lows = heights[:, 1:-1] - bends * shifts**2
        inside = (bends > 0) & (shifts > -gaps[:, :-1]) & (shifts < gaps[:, 1:])
        dips = (slopes[:, :-1] <= 0) & (slopes[:, 1:] >= 0)
        lows = np.where(inside & (dips | (places.shape[1] < 6)), lows, np.inf)
        lowest = rows, lows.argmin(axis=1)
        promising = lows[lowest] < -error
        # Parabolas creep up on a lopsided minimum from one side, unless the other is brought in.
        left, right, shift = gaps[:, :-1][lowest], gaps[:, 1:][lowest], shifts[lowest]
        if places.shape[1] % 2 == 0:
            balancing = np.sign(right - left) * np.sqrt(left * right)
            lopsided = np.maximum(left, right) > 4 * np.minimum(left, right)
            shift = np.where(lopsided & (np.abs(shift) < np.abs(balancing)), balancing, shift)
        return np.where(promising, places[:, 1:-1][lowest] + shift, middle)

    def _status(self) -> Status:
        gaps = np.abs(self._places - self.point.at[:, None])
        return Status(self.point.at, float(np.where(gaps > 0, gaps, 1.0).min(axis=1).mean()))
