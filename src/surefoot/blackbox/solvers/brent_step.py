"""Brent-STEP (Baudiš and Pošík 2015): global coordinate search for a separable function.

Each round gives every variable one new point. That is the vertex of a parabola through three of
its points if this predicts an improvement (Brent), and otherwise the middle of the interval that
is most likely to hide one (STEP).
"""

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Search, Status
from surefoot.blackbox.solvers.probe import Precision

MAX_ROUNDS = 400
MAX_POINTS = 300_000
"""The most points that are kept, over all variables."""


def brent_step(context: Context, point: Point, precision: Precision) -> Search[None]:
    """Search until the rounds are used up, or the function proves not to be separable."""
    space, z, rows = context.space, point.z, np.arange(context.space.dim)
    xs = z[:, None]  # A row for each variable: the coordinates tried, in ascending order.
    ys = np.zeros_like(xs)  # What each of those coordinates adds to the value at `point`.
    context.phase, context.status = "scan", lambda: _status(xs, point.z)
    sides = (space.near_low, space.near_high), (space.near_high, space.near_low)
    ends = [np.where(np.abs(z - end) > 1e-3, end, (z + other) / 2) for end, other in sides]
    while ends or xs.shape[1] < min(MAX_ROUNDS, MAX_POINTS / space.dim):
        new_xs = ends.pop(0) if ends else _next_round(xs, ys, 4 * precision.error(point.value))
        values = (yield from context.evaluate_along_axes(point.z, new_xs)).values
        precision.observe(values[:3].tolist())
        xs = np.column_stack([xs, new_xs])
        ys = np.column_stack([ys, np.minimum(values - point.value, 1e150)])
        order = rows[:, None], xs.argsort(axis=1, kind="stable")
        xs, ys = xs[order], ys[order]

        # Move to every variable's best coordinate at once, and check that the changes add up.
        best = rows, ys.argmin(axis=1)
        changes, old = ys[best], point
        if changes.min() < 0 and not ends:
            point = yield from context.evaluate(np.where(changes < 0, xs[best], old.z))
            interaction = abs(point.value - old.value - changes.sum())
            if not interaction <= 8 * space.dim * precision.error(old.value) - 1e-3 * changes.sum():
                return
            ys = ys - changes[:, None]


def _next_round(xs: np.ndarray, ys: np.ndarray, error: float) -> np.ndarray:
    """A new coordinate for each variable. An improvement below `error` does not count."""
    rows, widths = np.arange(len(xs)), xs[:, 1:] - xs[:, :-1]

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


def _status(xs: np.ndarray, z: np.ndarray) -> Status:
    distances = np.abs(xs - z[:, None])
    return Status(z, float(np.where(distances > 0, distances, 1.0).min(axis=1).mean()))
