"""Levenberg-Marquardt on a learned Jacobian, for an objective that returns residuals.

The Jacobian comes from finite differences, and then follows each step by Broyden's update for as
long as its steps keep paying well.
"""

import math

import numpy as np

from surefoot.blackbox.auto.differences import vary_each
from surefoot.blackbox.auto.precision import Precision
from surefoot.blackbox.search import Context, Point, Search, Status, evaluate, length


class LeastSquares:
    def __init__(self, context: Context, start: Point) -> None:
        self.point = start
        self._context, self._space, self._radius = context, context.space, 1.0
        self._jacobian = np.zeros((len(self._residuals), self._space.dim))
        self._width = 0.0

    def run(self, evaluations: float) -> Search[None]:
        context, space = self._context, self._space
        context.phase, context.status, end = "residuals", self._status, context.spent + evaluations
        fresh = yield from self._differentiate()
        while context.spent < end and self.point.value > 0:
            here, residuals = self.point, self._residuals
            step = self._step()
            expected = residuals + self._jacobian @ step
            promised, distance = here.value - float(expected @ expected), length(step)
            if not (promised > 1e-14 * here.value and np.any(np.abs(step) > space.grain)):
                if fresh:
                    return
                fresh = yield from self._differentiate()
                continue

            there = yield from evaluate(space.clip(here.at + step))
            ratio = (here.value - there.value) / promised
            if ratio > 0.75:
                self._radius = max(self._radius, 2 * distance)
            elif fresh and not ratio > 0.25:
                self._radius = distance / 4
            if ratio > 0:
                self.point = there
                self._jacobian += np.outer(self._residuals - expected, step / distance**2)
            if there.value < here.value / 2:
                fresh = False
            elif ratio > 0 or not fresh:
                fresh = yield from self._differentiate()

    @property
    def _residuals(self) -> np.ndarray:
        assert self.point.residuals is not None
        return self.point.residuals

    def _differentiate(self) -> Search[bool]:
        space, at = self._space, self.point.at
        if not self._width:
            self._width = math.sqrt(Precision(self._residuals[:20].tolist()).relative)
        width = np.maximum(min(self._width, 0.01), 1e4 * space.grain)
        ahead = np.where(at + width <= space.high, at + width, at - width)
        _, found = yield from vary_each(at, np.arange(space.dim), ahead)
        rows = [self._residuals if row is None else row for row in found]
        self._jacobian = (np.array(rows) - self._residuals).T / (ahead - at)
        if not self._jacobian.any(axis=0).all() and self._width < 1e-3:
            self._width *= 100  # Too short to see through rounding, or a variable that is idle.
            yield from self._differentiate()
        return True

    def _step(self) -> np.ndarray:
        """The best within the radius. A variable that would leave its bounds is held on them."""
        space, at, jacobian = self._space, self.point.at, self._jacobian
        downhill = -self._residuals @ jacobian
        free = np.where(downhill > 0, at < space.high, at > space.low)
        step = np.zeros(space.dim)
        if not np.isfinite(downhill).all():
            return step
        for _ in range(3):
            if not free.any():
                break
            held = self._residuals + jacobian @ (step * ~free)
            step[free] = _damped(jacobian[:, free], held, self._radius)
            inside = space.clip(at + step) - at
            blocked, step = np.abs(inside - step) > 1e-9 * np.abs(step) + space.grain, inside
            if not blocked.any():
                break
            free &= ~blocked
        return step

    def _status(self) -> Status:
        return Status(self.point.at, self._radius, 2 * self._residuals @ self._jacobian)


def _damped(jacobian: np.ndarray, residuals: np.ndarray, radius: float) -> np.ndarray:
    """Newton's method on 1 / ‖step‖ finds the damping at which the step is `radius` long."""
    left, singular, right = np.linalg.svd(jacobian, full_matrices=False)
    if not singular[0] > 0:
        return np.zeros(jacobian.shape[1])
    pull = -(residuals @ left) * singular / singular[0] ** 2
    squares, damping = (singular / singular[0]) ** 2, 1e-26
    for _ in range(30):
        step = pull / (squares + damping)
        if not (size := length(step)) > 1.05 * radius:
            break
        damping += (size / radius - 1) * size**2 / (step**2 / (squares + damping)).sum()
    return step @ right
