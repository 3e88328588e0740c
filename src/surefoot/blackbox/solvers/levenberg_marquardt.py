"""Levenberg-Marquardt in trust-region form (Moré 1978), for an objective that returns residuals.

The Jacobian comes from finite differences. It then follows each step by Broyden's update, for as
long as the steps keep halving the value.
"""

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Search, Status, norm
from surefoot.blackbox.solvers.finite_differences import FiniteDifferences
from surefoot.blackbox.space import Space


def levenberg_marquardt(context: Context, point: Point) -> Search[tuple[Point, bool]]:
    """Returns where it ended, and whether it converged. It also ends at an infeasible step."""
    assert point.residuals is not None
    space, shared, start = context.space, context.shared, point
    residuals, radius, differences = point.residuals, 1.0, FiniteDifferences(context)
    max_nfev = context.nfev + 300 * (space.dim + 1)
    jacobian = np.zeros((len(residuals), space.dim))
    context.phase = "residuals"
    context.status = lambda: Status(point.z, radius, 2 * residuals @ jacobian)
    while True:
        jacobian = (yield from differences.jacobian(point))[: len(residuals)]
        context.keep_jacobian(point, jacobian)
        fresh = True  # The Jacobian has had no Broyden update.
        promised = 0.0
        while True:
            if context.nfev >= max_nfev:
                return point, False
            here, step = point, _bounded_step(space, point.z, jacobian, residuals, radius)
            linearized, length = residuals + jacobian @ step, norm(step)
            predicted = here.value - float(linearized @ linearized)
            promised = max(promised, predicted)
            moves = predicted > 1e-14 * here.value and np.any(np.abs(step) > space.resolution)
            within_tol = length < 0.9 * radius and shared.within_tol(predicted, length, start, here)
            if within_tol or not moves:
                if fresh:
                    return point, True
                break

            trial = yield from context.evaluate(here.z + step)
            gain_ratio = (here.value - trial.value) / predicted
            if gain_ratio > 0 and (shared.violation(trial) or trial.residuals is None):
                return point, False
            if gain_ratio > 0.75:
                radius = max(radius, 2 * length)
            elif fresh and not gain_ratio > 0.25:
                radius = length / 4
            if gain_ratio > 0:
                assert trial.residuals is not None
                point, residuals = trial, trial.residuals
                jacobian += np.outer(residuals - linearized, step / length**2)
            if trial.value < here.value / 2:
                fresh, promised = False, 0.0
            elif gain_ratio > 0 or not fresh:
                break
            elif length < differences.width / 10:  # So short a step fails only through noise.
                settled = promised < 1e-7 * here.value or here.value < 1e-20 * start.value
                if settled or not differences.widen():
                    return point, True
                radius = 100 * differences.width
                break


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
