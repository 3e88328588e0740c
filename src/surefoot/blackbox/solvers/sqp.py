"""Sequential quadratic programming in a trust region, on finite differences.

It follows Nocedal and Wright, Numerical Optimization, chapter 18: a damped BFGS Hessian of the
Lagrangian, an l1 merit function and second-order corrections. A Jacobian costs an evaluation for
each variable and a correction only one, so corrections are repeated for as long as they pay.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Search, Status, norm
from surefoot.blackbox.solvers.finite_differences import FiniteDifferences
from surefoot.blackbox.solvers.quadratic_program import inverse_root, solve_qp

MAX_DIM = 300
MAX_JACOBIAN_SIZE = 1_000_000
"""Larger problems are left to CMA-ES, as every matrix here is dense."""
MEMORY = 40
"""The Hessian rests on this many steps."""
MAX_CORRECTIONS = 4


class Step(NamedTuple):
    """The solution of one quadratic subproblem."""

    vector: np.ndarray
    multipliers: np.ndarray
    """Those of the constraints."""
    bound_multipliers: np.ndarray
    """Positive at an upper bound and negative at a lower one; 0 at the trust region's edge."""
    is_relaxed: bool
    """Whether the linearised constraints had no solution within the trust region."""


class SQP:
    """One descent from `start`, which need not be feasible."""

    def __init__(self, context: Context, start: Point) -> None:
        self.point = self._start = start
        self.converged = False
        self._context, self._space, self._shared = context, context.space, context.shared
        self._differences = FiniteDifferences(context)
        self._radius = 1.0
        self._multipliers, self._penalties = np.zeros((2, len(_g(start))))
        self._secants: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=MEMORY)
        """Each step, and the change over it in the Jacobian of the objective and constraints."""
        self._gradient = np.zeros(context.space.dim)
        self._scale = 1.0
        """The curvature that is assumed along directions that no step has explored."""
        self._dominated_steps = 0

    def run(self) -> Search[None]:
        context = self._context
        context.phase = "sqp"
        context.status = lambda: Status(self.point.z, self._radius, self._gradient)
        previous = None
        for _ in range(100 + 10 * self._space.dim):
            here = self.point
            jacobian = yield from self._differences.jacobian(here)
            if previous is not None and previous[0] is not here:
                self._secants.append((here.z - previous[0].z, jacobian - previous[1]))
            previous = here, jacobian
            if not (self._build_model(jacobian) and (yield from self._advance())):
                return

    def _build_model(self, jacobian: np.ndarray) -> bool:
        """False if it is not finite.

        The Hessian is built anew from the kept steps, as early multipliers are often far off. For
        residuals it starts from Gauss-Newton's.
        """
        residuals, dim = self.point.residuals, self._space.dim
        weights = np.ones(1) if residuals is None else 2 * residuals
        objective, self._matrix = jacobian[: len(weights)], jacobian[len(weights) :]
        self._gradient, self._norms = weights @ objective, np.linalg.norm(self._matrix, axis=1)
        known = np.zeros((dim, dim))
        if residuals is not None:
            self._context.keep_jacobian(self.point, objective)
            known = 2 * objective.T @ objective
        weights = np.append(weights, self._multipliers)
        pairs = [(s, weights @ change + known @ s) for s, change in self._secants]
        if not pairs:
            self._scale = (norm(self._gradient) or 1.0) / math.sqrt(dim)
        elif curvatures := [s @ y / (s @ s) for s, y in pairs[-dim:] if s @ y > 0]:
            self._scale = float(np.exp(np.mean(np.log(curvatures))))
        else:
            self._scale /= 5
        floor = 1e-6 * norm(self._gradient) / max(self._radius, 1) + 1e-300
        hessian = known + (1e-12 * known.trace() or max(self._scale, floor)) * np.eye(dim)
        for s, y in pairs:
            hessian = _damped_bfgs(hessian, s, y)
        if not np.isfinite(hessian.sum() + self._norms.sum()):
            return False
        self._hessian, self._root = hessian, inverse_root(hessian)
        return True

    def _advance(self) -> Search[bool]:
        """Move to a point of lower merit, and return whether to go on from there."""
        here, shared = self.point, self._shared
        first_radius = self._radius
        for attempt in range(20):
            step = self._subproblem(here, self._matrix, self._gradient, self._radius, 0)
            if step is None:
                return False
            length = float(np.abs(step.vector).max())
            predicted = self._predicted_decrease(step, is_first=not attempt)
            at_edge = length > 0.99 * self._radius
            if not attempt and self._is_done(step, predicted, length, at_edge):
                return False
            trial = yield from self._context.evaluate(here.z + step.vector)
            trial = yield from self._correct(trial, step, predicted)
            ratio = (self._merit(here) - self._merit(trial)) / predicted if predicted > 0 else -1.0
            restored = shared.violation(here) and shared.rank(trial)[:2] == (False, 0)
            if ratio > 0.01 or (restored and length < 1e-6):
                if ratio > 0.6:
                    self._radius = max(self._radius, 3 * length)
                elif ratio < 0.2:
                    self._radius = 0.7 * length
                self.point, self._multipliers = trial, step.multipliers
                return True
            self._radius = length * min(max(0.5 / (1 - ratio), 0.15), 0.5)
            if self._radius < self._differences.width:
                break
        self.converged = self._is_negligible(predicted, 1e-7) and not shared.violation(here)
        self._radius = max(first_radius, 1e3 * self._differences.width)
        self._secants.clear()
        return not self.converged and self._differences.widen()

    def _is_done(self, step: Step, predicted: float, length: float, at_edge: bool) -> bool:
        here, shared = self.point, self._shared
        if step.is_relaxed:  # It may be at a local minimum of the infeasibility.
            linearized = _g(here) + self._matrix @ step.vector
            before, after = (self._distances(g).sum() for g in (_g(here), linearized))
            return not after < (1 - 1e-3 * min(self._radius, 1)) * before
        gap = 0.0 if shared.violation(shared.best) else self._merit(here) - shared.best.value
        dominated = predicted < 0.01 * gap and not at_edge
        self._dominated_steps = self._dominated_steps + 1 if dominated else 0
        at_minimum = not shared.violation(here) and (
            self._is_negligible(predicted, 1e-13)
            or length < 1e-10
            or (not at_edge and shared.within_tol(predicted, length, self._start, here))
        )
        self.converged = at_minimum or self._dominated_steps >= 2 or (dominated and length < 1e-4)
        return self.converged

    def _is_negligible(self, decrease: float, fraction: float) -> bool:
        return decrease <= fraction * max(abs(self.point.value), 1e-6 * abs(self._start.value))

    def _correct(self, trial: Point, step: Step, predicted: float) -> Search[Point]:
        """Step back onto the constraints, whose curvature the linearisation missed."""
        here, shared, d = self.point, self._shared, step.vector
        if trial.value == math.inf or not d.any():
            return trial
        linearized = _g(here) + self._matrix @ d
        matrix = self._matrix + np.outer(_g(trial) - linearized, 2 * d / (d @ d))
        for _ in range(MAX_CORRECTIONS):
            expected = trial.value + step.multipliers @ (_g(trial) - linearized)
            expected += self._penalty(linearized)
            excess = self._merit(trial) - expected
            hopeless = expected > self._merit(here) + predicted
            # Near the end only a feasible point is worth anything.
            finishing = self._is_negligible(predicted, 0.1) and not step.is_relaxed
            finishing = finishing and shared.violation(trial) > 0
            if hopeless or not (excess > 0.2 * predicted or finishing):
                break
            violations = np.maximum(_g(trial) - shared.tolerances, 0)
            force = -step.multipliers @ matrix - step.bound_multipliers
            reach = float(np.abs(d).max())
            correction = self._subproblem(trial, matrix, force, reach, 0.1 * violations)
            if correction is None or not (c := correction.vector).any():
                break
            corrected = yield from self._context.evaluate(trial.z + c)
            if corrected.value == math.inf:
                break
            gain = self._merit(trial) - self._merit(corrected)
            finishes = finishing and not shared.violation(corrected)
            if not (gain > 0 or (finishes and self._merit(corrected) < self._merit(here))):
                break
            matrix = matrix + np.outer(_g(corrected) - _g(trial) - matrix @ c, c / (c @ c))
            trial = corrected
            if gain < 0.3 * excess:
                break
        return trial

    def _subproblem(
        self,
        point: Point,
        matrix: np.ndarray,
        gradient: np.ndarray,
        radius: float,
        margins: np.ndarray | float,
    ) -> Step | None:
        """It aims a little inside the constraints, so that rounding leaves the result feasible."""
        space, tolerances, count = self._space, self._shared.tolerances, len(matrix)
        high, low = (
            np.minimum(space.high - point.z, radius),
            np.maximum(space.low - point.z, -radius),
        )
        rows = np.vstack([matrix, np.eye(space.dim), -np.eye(space.dim)])
        slack = tolerances - _g(point)
        last = np.abs(self._secants[-1][0]).max() if self._secants else radius
        margins = margins + self._norms * (1e-7 * min(last, radius) + 100 * space.resolution.max())
        margins = np.where(
            np.greater(tolerances, 0), np.minimum(margins, 0.9 * tolerances), margins
        )
        for is_relaxed, limits in ((False, slack - margins), (False, slack), (True, None)):
            if limits is None:
                limits = _reachable_limits(matrix, slack, low, high)
            solution = solve_qp(self._root, gradient, rows, np.concatenate([limits, high, -low]))
            if solution is not None:
                upper, lower = solution.multipliers[count:].reshape(2, -1)
                at_bounds = upper * (high < radius) - lower * (low > -radius)
                vector = np.clip(solution.step, low, high)
                return Step(vector, solution.multipliers[:count], at_bounds, is_relaxed)
        return None

    def _predicted_decrease(self, step: Step, *, is_first: bool) -> float:
        """Of the merit. The penalties are first raised until nearing feasibility is a gain."""
        d, g = step.vector, _g(self.point)
        wanted = 1.5 * step.multipliers
        kept = (wanted + self._penalties) / 2 if is_first else self._penalties
        self._penalties = np.maximum(wanted, kept)
        linearized = g + self._matrix @ d
        change = self._gradient @ d + d @ self._hessian @ d / 2
        progress = self._distances(g).sum() - self._distances(linearized).sum()
        shortfall = 1.2 * change - (self._penalty(g) - self._penalty(linearized))
        if progress > 0 and shortfall > 0:
            self._penalties = self._penalties + shortfall / progress * self._inverse_norms
        return float(self._penalty(g) - self._penalty(linearized) - change)

    @property
    def _inverse_norms(self) -> np.ndarray:
        return np.divide(1, self._norms, out=np.zeros(len(self._norms)), where=self._norms > 0)

    def _distances(self, g: np.ndarray) -> np.ndarray:
        """To each violated constraint, by its linearisation."""
        return np.maximum(g - self._shared.tolerances, 0) * self._inverse_norms

    def _penalty(self, g: np.ndarray) -> float:
        weights = np.maximum(self._penalties, norm(self._gradient) * self._inverse_norms)
        return float(weights @ np.maximum(g - self._shared.tolerances, 0))

    def _merit(self, point: Point) -> float:
        return math.inf if point.value == math.inf else point.value + self._penalty(_g(point))


def _g(point: Point) -> np.ndarray:
    assert point.g is not None  # Only a failure has none.
    return point.g


def _damped_bfgs(hessian: np.ndarray, s: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Powell's damping keeps it positive definite where the Lagrangian is not."""
    bs = hessian @ s
    sbs, sy = s @ bs, s @ y
    if not sbs > 0:
        return hessian
    if sy < 0.2 * sbs:
        y = bs + 0.8 * sbs / (sbs - sy) * (y - bs)
    return hessian + np.outer(y, y / (s @ y)) - np.outer(bs, bs / sbs)


def _reachable_limits(
    matrix: np.ndarray, slack: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Relax the constraints to most of what a step in the box can reach (Byrd and Omojokun).

    That step minimises the squared distances to the violated ones, and keeps to the others.
    """
    dim, norms = len(low), np.linalg.norm(matrix, axis=1)
    violated = (slack < 0) & (norms > 0)
    distances = -slack[violated] / norms[violated]
    step = np.zeros(dim)
    if violated.any():
        # Each violated constraint may exceed its limit by its share of one more variable.
        reach = max(float(high.max()), float(-low.min()))
        count = len(distances)
        elastic = np.zeros((len(matrix), count))
        elastic[violated, np.arange(count)] = -norms[violated]
        box = np.eye(dim, dim + count)
        limits = np.concatenate([np.where(violated, slack, np.maximum(slack, 0)), high, -low])
        damping = 0.1 * math.sqrt(min(norm(distances) / reach, 1e6))
        root = np.diag(np.append(np.full(dim, 1 / damping), np.ones(count)))
        system = np.vstack([np.hstack([matrix, elastic]), box, -box])
        if (solution := solve_qp(root, np.zeros(dim + count), system, limits)) is not None:
            step = solution.step[:dim]
    return np.maximum(slack, 0.9 * matrix @ step) + 1e-9 * norms * np.abs(step).max()
