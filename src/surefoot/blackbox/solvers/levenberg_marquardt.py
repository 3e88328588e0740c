"""Levenberg-Marquardt in trust-region form (Moré 1978), for an objective that returns residuals.

The Jacobian comes from finite differences. It then follows each step by Broyden's update, for as
long as the steps keep halving the value.
"""

import math

import numpy as np

from surefoot.blackbox.solvers.base import (
    Context,
    Point,
    Search,
    Status,
    evaluate,
    evaluate_along_axes,
    norm,
)
from surefoot.blackbox.solvers.probe import Precision


class LevenbergMarquardt:
    def __init__(self, context: Context, start: Point) -> None:
        self.point = start
        self._context, self._space = context, context.space
        self._radius = 1.0
        self._jacobian = np.zeros((len(self._residuals), self._space.dim))
        self._width = math.sqrt(Precision(self._residuals[:20].tolist()).relative_error)
        """The width of the finite differences."""

    def run(self) -> Search[None]:
        context, space = self._context, self._space
        context.phase, context.status = "residuals", self._status
        max_nfev = context.nfev + 300 * (space.dim + 1)
        yield from self._finite_differences()
        fresh = True  # The Jacobian has had no Broyden update since the last differences.
        while context.nfev < max_nfev and self.point.value > 0:
            here, step = self.point, self._step()
            linearized = self._residuals + self._jacobian @ step
            predicted = here.value - float(linearized @ linearized)
            if not (predicted > 1e-14 * here.value and np.any(np.abs(step) > space.resolution)):
                if fresh:
                    return
                yield from self._finite_differences()
                fresh = True
                continue

            trial = yield from evaluate(space.clip(here.z + step))
            gain_ratio, length = (here.value - trial.value) / predicted, norm(step)
            if gain_ratio > 0.75:
                self._radius = max(self._radius, 2 * length)
            elif fresh and not gain_ratio > 0.25:
                self._radius = length / 4
            if gain_ratio > 0:
                self.point = trial
                self._jacobian += np.outer(self._residuals - linearized, step / length**2)
            if trial.value < here.value / 2:
                fresh = False
            elif gain_ratio > 0 or not fresh:
                yield from self._finite_differences()
                fresh = True

    @property
    def _residuals(self) -> np.ndarray:
        assert self.point.residuals is not None
        return self.point.residuals

    def _finite_differences(self) -> Search[None]:
        space, z = self._space, self.point.z
        width = np.maximum(min(self._width, 0.01), 1e4 * space.resolution)
        ahead = np.where(z + width <= space.high, z + width, z - width)
        _, residuals = yield from evaluate_along_axes(z, np.arange(space.dim), ahead)
        rows = [self._residuals if row is None else row for row in residuals]
        self._jacobian = (np.array(rows) - self._residuals).T / (ahead - z)
        if not self._jacobian.any(axis=0).all() and self._width < 1e-3:
            self._width *= 100  # A column of zeros may be due to rounding.
            yield from self._finite_differences()

    def _step(self) -> np.ndarray:
        """The best step in the trust region. A variable that would cross a bound is held on it."""
        space, z, jacobian = self._space, self.point.z, self._jacobian
        downhill = -self._residuals @ jacobian
        free = np.where(downhill > 0, z < space.high, z > space.low)
        step = np.zeros(space.dim)
        if not np.isfinite(downhill).all():
            return step
        for _ in range(3):
            if not free.any():
                break
            residuals = self._residuals + jacobian @ (step * ~free)
            step[free] = _damped_step(jacobian[:, free], residuals, self._radius)
            clipped = space.clip(z + step) - z
            blocked = np.abs(clipped - step) > 1e-9 * np.abs(step) + space.resolution
            step = clipped
            if not blocked.any():
                break
            free &= ~blocked
        return step

    def _status(self) -> Status:
        return Status(self.point.z, self._radius, 2 * self._residuals @ self._jacobian)


def _damped_step(jacobian: np.ndarray, residuals: np.ndarray, radius: float) -> np.ndarray:
    """Newton's method on 1 / ‖step‖ finds the damping at which the step is `radius` long."""
    u, singular, vt = np.linalg.svd(jacobian, full_matrices=False)
    if not singular[0] > 0:
        return np.zeros(jacobian.shape[1])
    downhill = -(residuals @ u) * singular / singular[0] ** 2
    eigenvalues = (singular / singular[0]) ** 2
    damping = 1e-26
    for _ in range(30):
        step = downhill / (eigenvalues + damping)
        length = norm(step)
        if not length > 1.05 * radius:
            break
        damping += (length / radius - 1) * length**2 / (step**2 / (eigenvalues + damping)).sum()
    return step @ vt
