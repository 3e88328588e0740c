"""BFGS and L-BFGS on finite differences, whose width follows the precision of the values.

The symbols are those of Nocedal and Wright, Numerical Optimization, chapters 6 and 7: s is a step,
and y is the change of the gradient over it.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from surefoot.blackbox.solvers.base import Context, GradientModel, Point, Search, Status, norm
from surefoot.blackbox.solvers.probe import ProblemProbe

MAX_BFGS_DIM = 100
"""With more variables, L-BFGS takes over."""
FIRST_STEP = 0.4
"""The root mean square of the first step's components."""


class BFGS:
    """A dense estimate of the inverse Hessian.

    Along directions that no step has explored, it assumes the lowest curvature met so far. A step
    that is too long costs one evaluation to correct, and one that is too short many gradients.
    """

    def __init__(self, dim: int) -> None:
        self.updates = 0
        self._initial_scale = 0.0
        self._terms = np.stack([np.eye(dim), np.zeros((dim, dim))])
        """What is left of the initial identity, and what the steps have added."""
        self.matrix = self._terms[0]

    def dot(self, vector: np.ndarray) -> np.ndarray:
        return self.matrix @ vector

    def update(self, s: np.ndarray, y: np.ndarray) -> None:
        """`s @ y` must be above 0."""
        sy = s @ y
        hy, rho_s = self._terms @ y, s / sy
        weight = hy @ y / 2
        weight[1] += sy / 2
        cross = (weight[:, None] * rho_s - hy)[:, :, None] * rho_s
        self._terms = self._terms + cross + cross.transpose(0, 2, 1)
        self._initial_scale = max(self._initial_scale, (s @ s) / sy)
        self.matrix = self._initial_scale * self._terms[0] + self._terms[1]
        self.updates += 1


class LBFGS:
    """An estimate of the inverse Hessian from the last 30 steps (Nocedal 1980)."""

    def __init__(self) -> None:
        self.updates = 0
        self._pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=30)

    def dot(self, vector: np.ndarray) -> np.ndarray:
        """The two-loop recursion."""
        alphas = []
        for s, y in reversed(self._pairs):
            alphas.append(s @ vector / (s @ y))
            vector = vector - alphas[-1] * y
        if self._pairs:
            s, y = self._pairs[-1]
            vector = vector * (s @ y) / (y @ y)
        for s, y in self._pairs:
            vector = vector + s * (alphas.pop() - y @ vector / (s @ y))
        return vector

    def update(self, s: np.ndarray, y: np.ndarray) -> None:
        self._pairs.append((s, y))
        self.updates += 1


class QuasiNewton:
    """One descent from `start`. Differences are forward until those stall, and then central."""

    def __init__(self, context: Context, start: Point, probe: ProblemProbe) -> None:
        space = context.space
        self.point = start
        self.inverse_hessian = BFGS(space.dim) if space.dim <= MAX_BFGS_DIM else LBFGS()
        self.recent_steps: deque[np.ndarray] = deque(maxlen=5)
        self.converged = False
        self._context, self._space, self._precision = context, space, probe.precision
        self._curvature = probe.value_range or 1.0
        """The curvature met on recent steps, which sets the width of the differences."""
        self._central = False
        self._min_width = 1e4 * space.resolution
        self._gradient = np.zeros(space.dim)

    def run(self) -> Search[None]:
        """Descend until convergence, or until it is clear that more steps will not pay."""
        context, space, shared = self._context, self._space, self._context.shared
        context.phase, context.status = "descent", self._status
        # A curved valley takes several steps for each variable.
        max_nfev = context.nfev + max(100, 10 * space.dim) * space.dim
        start, dominated_steps, steps_within_tol, miss_rate = self.point, 0, 0, 0.0
        gradient = yield from self._finite_differences()
        while context.nfev < max_nfev:
            here, self._gradient = self.point, gradient
            has_curvature = self.inverse_hessian.updates > 0
            free = np.where(gradient > 0, here.z > space.low, here.z < space.high)
            direction = -self.inverse_hessian.dot(gradient * free) * free
            predicted = -float(gradient @ direction)
            error = self._precision.error(here.value)
            # It may have all but reached a local minimum that is worse than the best point.
            dominated = has_curvature and predicted < 0.01 * (here.value - shared.best.value)
            dominated_steps = dominated_steps + 1 if dominated else 0
            at_minimum = has_curvature and self._central and predicted <= error
            # One prediction is not enough, as the curvature along a valley is learned late.
            within_tol = has_curvature and shared.within_tol(
                predicted, norm(direction), start, here
            )
            steps_within_tol = steps_within_tol + 1 if within_tol else 0
            settled = max(dominated_steps, steps_within_tol) >= 2
            if settled or at_minimum or not 0 < predicted < math.inf:
                self.converged = predicted >= 0
                return

            first_alpha = FIRST_STEP * math.sqrt(space.dim) / (norm(direction) or 1.0)
            alpha = min(1.0, 2 * first_alpha) if has_curvature else first_alpha
            self.point = yield from self._line_search(alpha * direction, -alpha * predicted)
            s, decrease = self.point.z - here.z, here.value - self.point.value
            miss_rate = 0.7 * miss_rate + (0.3 if decrease < 0.01 * predicted else 0.0)
            if miss_rate > 0.6 and self.inverse_hessian.updates > 3:
                return  # The function is multimodal at a fine scale, so gradients mislead.
            if decrease > 2 * error and norm(s) > 1e-9:
                gradient = yield from self._finite_differences()
                self._update(s, (gradient - self._gradient) * free)
            elif self._central:
                self.converged = predicted <= 100 * error
                return
            else:
                self._central = True
                gradient = yield from self._finite_differences()

    def _update(self, s: np.ndarray, y: np.ndarray) -> None:
        self.recent_steps.append(s)
        sy = float(s @ y)
        if sy > 1e-12 * norm(s) * norm(y):
            self.inverse_hessian.update(s, y)
            self._curvature = max(float(y @ y) / sy, self._curvature / 2)
            self._context.keep_gradient_model(self._gradient_model)

    def _finite_differences(self) -> Search[np.ndarray]:
        """The gradient, from differences whose width balances rounding and truncation errors."""
        context, space, z, value = self._context, self._space, self.point.z, self.point.value
        self._precision.observe([value])
        balanced = 2 * math.sqrt(self._precision.error(value) / self._curvature)
        width = np.maximum(min(10 * balanced if self._central else balanced, 0.05), self._min_width)
        if self._central:
            ahead, behind = space.clip(z + width), space.clip(z - width)
            _, values, *_ = yield from context.evaluate_along_axes(z, np.append(ahead, behind))
            gradient = (values[: space.dim] - values[space.dim :]) / (ahead - behind)
        else:
            ahead = np.where(z + width <= space.high, z + width, z - width)
            _, values, *_ = yield from context.evaluate_along_axes(z, ahead)
            gradient = (values - value) / (ahead - z)
        return np.where(np.isfinite(gradient), gradient, 0.0)

    def _line_search(self, step: np.ndarray, slope: float) -> Search[Point]:
        """The best point found at z + alpha * step. `slope` is the derivative in alpha at 0."""
        start = best_point = self.point
        error = self._precision.error(start.value)
        left = best = _LinePoint(0.0, start.value)
        right = _LinePoint(math.inf, math.inf)
        alpha, refinements = 1.0, 0
        for _ in range(20):
            point = yield from self._context.evaluate(start.z + alpha * step)
            trial = _LinePoint(alpha, point.value)
            if trial.value < best.value:
                if alpha > best.alpha:
                    left = best
                else:
                    right = best
                best, best_point = trial, point
            elif alpha > best.alpha:
                right = trial
            else:
                left = trial

            if best_point is start:  # Nothing is lower yet, so backtrack.
                if -slope * alpha <= error:
                    break
                ratio = _vertex_from_slope(slope * alpha, trial.value - start.value)
                alpha *= min(max(ratio, 0.05), 0.5)
                continue
            refinements += 1
            if refinements > 1 and math.isfinite(right.value):
                alpha = _vertex_from_bracket(left, best, right)
            else:
                ratio = _vertex_from_slope(slope * best.alpha, best.value - start.value)
                alpha = min(best.alpha * min(ratio, 10), (best.alpha + right.alpha) / 2)
            if refinements >= 6 or not abs(alpha - best.alpha) > 0.3 * best.alpha:
                break
        return best_point

    def _status(self) -> Status:
        step_size = norm(self.recent_steps[-1]) if self.recent_steps else 1.0
        return Status(self.point.z, step_size, self._gradient)

    def _gradient_model(self) -> GradientModel:
        assert isinstance(self.inverse_hessian, BFGS)  # Only one or two variables are drawn.
        z, gradient = self.point.z, self._gradient
        hessian = np.linalg.pinv(self.inverse_hessian.matrix)
        reach = max(map(norm, self.recent_steps))
        return GradientModel(z - reach, z + reach, lambda points: gradient + (points - z) @ hessian)


class _LinePoint(NamedTuple):
    alpha: float
    value: float


def _vertex_from_slope(slope: float, change: float) -> float:
    """The minimiser of the parabola that has this `slope` at 0 and changes by `change` up to 1."""
    return -slope / (2 * (change - slope)) if change > slope else math.inf


def _vertex_from_bracket(left: _LinePoint, middle: _LinePoint, right: _LinePoint) -> float:
    """The minimiser of the parabola through three points, of which the middle one is lowest."""
    (a, fa), (b, fb), (c, fc) = left, middle, right
    p, q = (b - a) * (fc - fb), (c - b) * (fa - fb)
    return b + ((c - b) * q - (b - a) * p) / (2 * (p + q)) if p + q > 0 else b
