"""Jacobians by forward differences, whose width follows the precision of the outputs."""

import math

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Search
from surefoot.blackbox.solvers.probe import Precision

MIN_WIDTH = math.pi * 1e-8
"""About the root of float64's precision. It has many digits, so that unrounded outputs do too."""
MAX_WIDTH = 0.03


def outputs_of(point: Point) -> np.ndarray:
    """The residuals, or else the value; and then the constraints."""
    first = [point.value] if point.residuals is None else point.residuals
    return np.concatenate([first, () if point.g is None else point.g])


class FiniteDifferences:
    def __init__(self, context: Context) -> None:
        self.width = MIN_WIDTH
        self._context, self._is_calibrated = context, False

    def jacobian(self, point: Point) -> Search[np.ndarray]:
        """That of `outputs_of`, with a row for each output."""
        changes, steps = yield from self._differences(point)
        if not self._is_calibrated:
            self._is_calibrated = True
            width = yield from self._width_for_rounding(point, changes)
            if width > 10 * self.width:
                self.width = min(width, MAX_WIDTH)
                changes, steps = yield from self._differences(point)
        return changes.T / steps

    def widen(self) -> bool:
        """Call this when steps fail that are no longer than the width. False if it is no use."""
        old, self.width = self.width, min(100 * self.width, MAX_WIDTH)
        return self.width > 3 * old

    def _differences(self, point: Point) -> Search[tuple[np.ndarray, np.ndarray]]:
        """A row of changes for each variable, and its step. After a failure it steps backwards."""
        context, space, z = self._context, self._context.space, point.z
        base, width = outputs_of(point), np.maximum(self.width, 1e4 * space.resolution)
        ahead = space.clip(
            np.where(space.high - z >= np.minimum(width, z - space.low), z + width, z - width)
        )
        changes, axes = np.zeros((space.dim, len(base))), np.arange(space.dim)
        for _ in range(2):
            response = yield from context.evaluate_along_axes(z, ahead[axes], axes)
            for axis, value, residuals, g in zip(axes, *response[1:], strict=True):
                changes[axis] = _change(Point(z, value, residuals, g), base)
            behind = space.clip(2 * z - ahead)
            axes = axes[(response.values == math.inf) & (behind != z)[axes]]
            if not len(axes):
                break
            ahead[axes] = behind[axes]
        return changes, ahead - z

    def _width_for_rounding(self, point: Point, changes: np.ndarray) -> Search[float]:
        """Rounding shows in the outputs' digits; or, after arithmetic, in outputs that stay put."""
        base, moved = outputs_of(point), changes.any(axis=0)
        shown = (base + changes)[changes != 0][:20]
        width = math.sqrt(Precision(shown.tolist()).relative_error)
        still = np.flatnonzero(~moved)
        if not len(still) or (point.residuals is not None and 2 * len(still) < len(base)):
            return width
        # Some outputs depend on no variable here, so first find those that move at all.
        direction = np.where(point.z + 0.01 <= self._context.space.high, 1.0, -1.0)
        direction *= self._context.rng.uniform(0.5, 1, len(direction))
        far = yield from self._context.evaluate(point.z + 0.01 * direction)
        still = still[_change(far, base)[still] != 0]
        if not len(still):
            return width
        for distance in (1e-6, 1e-5, 1e-4, 1e-3):
            near = yield from self._context.evaluate(point.z + distance * direction)
            jumps = np.abs(_change(near, base)[still])
            if 2 * np.count_nonzero(jumps) >= len(still):
                is_stationary = np.all(jumps <= 1e-10 * np.abs(base[still]))
                return width if is_stationary else math.sqrt(distance)
        return MAX_WIDTH


def _change(point: Point, base: np.ndarray) -> np.ndarray:
    """Nothing changes at a point that failed, or at one that was told without its residuals."""
    outputs = outputs_of(point)
    return outputs - base if point.value < math.inf and len(outputs) == len(base) else 0 * base
