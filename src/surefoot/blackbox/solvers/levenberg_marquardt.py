"""Levenberg-Marquardt in trust-region form (Moré 1978), for an objective that returns residuals.

The Jacobian comes from finite differences. It then follows each step by Broyden's update, for as
long as the steps keep halving the value.
"""

import math

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Search, Status, norm
from surefoot.blackbox.solvers.probe import Precision
from surefoot.blackbox.space import Space


def levenberg_marquardt(context: Context, point: Point) -> Search[None]:
    assert point.residuals is not None
    space, residuals, radius = context.space, point.residuals, 1.0
    max_nfev = context.nfev + 300 * (space.dim + 1)
    width = math.sqrt(Precision(residuals[:20].tolist()).relative_error)
    jacobian = np.zeros((len(residuals), space.dim))
    context.phase = "residuals"
    context.status = lambda: Status(point.z, radius, 2 * residuals @ jacobian)
    while True:
        jacobian, width = yield from _finite_differences(context, point.z, residuals, width)
        fresh = True  # The Jacobian has had no Broyden update.
        while True:
            if context.nfev >= max_nfev or point.value <= 0:
                return
            here, step = point, _bounded_step(space, point.z, jacobian, residuals, radius)
            linearized = residuals + jacobian @ step
            predicted = here.value - float(linearized @ linearized)
            if not (predicted > 1e-14 * here.value and np.any(np.abs(step) > space.resolution)):
                if fresh:
                    return
                break

            trial = yield from context.evaluate(here.z + step)
            gain_ratio, length = (here.value - trial.value) / predicted, norm(step)
            if gain_ratio > 0.75:
                radius = max(radius, 2 * length)
            elif fresh and not gain_ratio > 0.25:
                radius = length / 4
            if gain_ratio > 0:
                assert trial.residuals is not None
                point, residuals = trial, trial.residuals
                jacobian += np.outer(residuals - linearized, step / length**2)
            if trial.value < here.value / 2:
                fresh = False
            elif gain_ratio > 0 or not fresh:
                break


def _finite_differences(
    context: Context, z: np.ndarray, residuals: np.ndarray, width: float
) -> Search[tuple[np.ndarray, float]]:
    """The Jacobian at `z`, and the width of the differences that gave it."""
    while True:
        step = np.maximum(min(width, 0.01), 1e4 * context.space.resolution)
        ahead = np.where(z + step <= context.space.high, z + step, z - step)
        _, found = yield from context.evaluate_along_axes(z, ahead)
        rows = [residuals if row is None else row for row in found]
        jacobian = (np.array(rows) - residuals).T / (ahead - z)
        if jacobian.any(axis=0).all() or width >= 1e-3:
            return jacobian, width
        width *= 100  # A column of zeros may be due to rounding.


def _bounded_step(
    space: Space, z: np.ndarray, jacobian: np.ndarray, residuals: np.ndarray, radius: float
) -> np.ndarray:
    """The best step in the trust region. A variable that would cross a bound is held on it."""
    downhill = -residuals @ jacobian
    free = np.where(downhill > 0, z < space.high, z > space.low) & np.isfinite(downhill).all()
    step = np.zeros(space.dim)
    for _ in range(3):
        if not free.any():
            break
        step[free] = _damped_step(jacobian[:, free], residuals + jacobian @ (step * ~free), radius)
        clipped = space.clip(z + step) - z
        blocked = np.abs(clipped - step) > 1e-9 * np.abs(step) + space.resolution
        step = clipped
        if not blocked.any():
            break
        free &= ~blocked
    return step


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
