"""Brent-STEP (Baudiš and Pošík 2015): global coordinate search for a separable function.

Each round gives every variable one new point. That is the vertex of a parabola through three of
its points if this predicts an improvement (Brent), and otherwise the middle of the interval that
is most likely to hide one (STEP).
"""

import numpy as np

from surefoot.blackbox.solvers.base import (
    Context,
    Point,
    Search,
    Status,
    evaluate,
    evaluate_along_axes,
)
from surefoot.blackbox.solvers.probe import Precision

MAX_ROUNDS = 400
MAX_POINTS = 300_000
"""The most points that are kept, over all variables."""


class BrentSTEP:
    def __init__(self, context: Context, start: Point, precision: Precision) -> None:
        self.point = start
        self._context, self._precision = context, precision
        self._xs = start.z[:, None]
        """A row for each variable: the coordinates tried, in ascending order."""
        self._ys = np.zeros_like(self._xs)
        """What each of those coordinates adds to the value at `point`."""
        self._rows = np.arange(len(start.z))
        self._separable = True

    def run(self) -> Search[None]:
        """Search until the rounds are used up, or the function proves not to be separable."""
        context, space, z = self._context, self._context.space, self.point.z
        context.phase, context.status = "scan", self._status
        for end, other in ((space.near_low, space.near_high), (space.near_high, space.near_low)):
            yield from self._evaluate(np.where(np.abs(z - end) > 1e-3, end, (z + other) / 2))
        yield from self._move_to_best()
        while self._separable and self._xs.shape[1] < min(MAX_ROUNDS, MAX_POINTS / space.dim):
            yield from self._evaluate(self._next_coordinates())
            yield from self._move_to_best()

    def _evaluate(self, coordinates: np.ndarray) -> Search[None]:
        values, _ = yield from evaluate_along_axes(self.point.z, self._rows, coordinates)
        self._precision.observe(values[:3].tolist())
        xs = np.column_stack([self._xs, coordinates])
        ys = np.column_stack([self._ys, np.minimum(values - self.point.value, 1e150)])
        order = self._rows[:, None], xs.argsort(axis=1, kind="stable")
        self._xs, self._ys = xs[order], ys[order]

    def _move_to_best(self) -> Search[None]:
        """Move to every variable's best coordinate at once, and check that the changes add up."""
        best = self._rows, self._ys.argmin(axis=1)
        changes, old = self._ys[best], self.point
        error = self._precision.error(old.value)
        if changes.min() < 0:
            self.point = yield from evaluate(np.where(changes < 0, self._xs[best], old.z))
            interaction = abs(self.point.value - old.value - changes.sum())
            self._separable = interaction <= 8 * len(changes) * error - 1e-3 * changes.sum()
            self._ys = self._ys - changes[:, None]

    def _next_coordinates(self) -> np.ndarray:
        xs, ys, rows = self._xs, self._ys, self._rows
        widths = xs[:, 1:] - xs[:, :-1]
        error = 4 * self._precision.error(self.point.value)

        # STEP: bisect the interval in which the least curvature would give an improvement.
        roots = np.sqrt(ys + error + 1e-3 * np.median(ys, axis=1, keepdims=True))
        easiest = (widths / (roots[:, 1:] + roots[:, :-1])).argmax(axis=1)
        midpoints = xs[rows, easiest] + widths[rows, easiest] / 2

        # Brent: fit a parabola to every three neighbouring points, and take the lowest vertex.
        slopes = (ys[:, 1:] - ys[:, :-1]) / widths
        curvatures = (slopes[:, 1:] - slopes[:, :-1]) / (widths[:, 1:] + widths[:, :-1])
        shifts = -(slopes[:, :-1] / curvatures + widths[:, :-1]) / 2
        minima = ys[:, 1:-1] - curvatures * shifts**2
        inside = (curvatures > 0) & (shifts > -widths[:, :-1]) & (shifts < widths[:, 1:])
        brackets = (slopes[:, :-1] <= 0) & (slopes[:, 1:] >= 0)
        minima = np.where(inside & (brackets | (xs.shape[1] < 6)), minima, np.inf)
        lowest = rows, minima.argmin(axis=1)
        shift = shifts[lowest]
        # Parabolas creep up on a lopsided minimum from one side, unless the other is brought in.
        if xs.shape[1] % 2 == 0:
            left, right = widths[:, :-1][lowest], widths[:, 1:][lowest]
            balancing = np.sign(right - left) * np.sqrt(left * right)
            lopsided = np.maximum(left, right) > 4 * np.minimum(left, right)
            shift = np.where(lopsided & (np.abs(shift) < np.abs(balancing)), balancing, shift)
        return np.where(minima[lowest] < -error, xs[:, 1:-1][lowest] + shift, midpoints)

    def _status(self) -> Status:
        distances = np.abs(self._xs - self.point.z[:, None])
        nearest = np.where(distances > 0, distances, 1.0).min(axis=1)
        return Status(self.point.z, float(nearest.mean()))
