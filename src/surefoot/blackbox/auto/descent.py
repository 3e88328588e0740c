"""Quasi-Newton descent on finite differences, whose step follows the precision of the values."""

import math

import numpy as np

from surefoot.blackbox.auto.curvature import curvature
from surefoot.blackbox.auto.differences import vary_each
from surefoot.blackbox.auto.survey import Survey
from surefoot.blackbox.search import Context, Field, Point, Search, Status, evaluate, length

FIRST_STEP = 0.4


def allowance(dim: int) -> int:
    """The most evaluations for one descent. A curved valley takes several steps a variable."""
    return max(100, 10 * dim) * dim


class Descent:
    def __init__(self, context: Context, start: Point, survey: Survey) -> None:
        self.point, self.curvature = start, curvature(context.space.dim)
        self.steps: list[np.ndarray] = []
        """The last few."""
        self.converged = False
        self._context, self._space, self._precision = context, context.space, survey.precision
        self._bend = survey.spread or 1.0
        """The curvature met on recent steps."""
        self._central = False
        self._each, self._least_width = np.arange(context.space.dim), 1e4 * context.space.grain
        self._gradient = np.zeros(context.space.dim)

    def run(self) -> Search[None]:
        """Until it converges, proves hopeless or rough, or has spent its evaluations."""
        context, space = self._context, self._space
        context.phase, context.status = "descent", self._status
        end, hopeless, misses = context.spent + allowance(space.dim), 0, 0.0
        gradient = yield from self._differentiate()
        while context.spent < end:
            here, self._gradient, informed = self.point, gradient, self.curvature.steps > 0
            free = np.where(gradient > 0, here.at > space.low, here.at < space.high)
            direction = -self.curvature.times(gradient * free) * free
            promise, error = -float(gradient @ direction), self._precision.error(here.value)
            # It may have all but reached a minimum that is not the best one.
            lags = informed and promise < 0.01 * (here.value - context.shared.best.value)
            hopeless = hopeless + 1 if lags else 0
            settled = informed and self._central and promise <= error
            if hopeless >= 2 or settled or not 0 < promise < math.inf:
                self.converged = promise >= 0
                return

            reach = FIRST_STEP * math.sqrt(space.dim) / (length(direction) or 1.0)
            share = min(1.0, 2 * reach) if informed else reach
            self.point = yield from self._line_search(share * direction, -share * promise)
            step, gain = self.point.at - here.at, here.value - self.point.value
            misses = 0.7 * misses + 0.3 * (gain < 0.01 * promise)
            if misses > 0.6 and self.curvature.steps > 3:  # The slopes are those of ripples.
                return
            if gain > 2 * error and length(step) > 1e-9:
                gradient = yield from self._differentiate()
                self._learn(step, (gradient - self._gradient) * free)
            elif self._central:
                self.converged = promise <= 100 * error
                return
            else:
                self._central = True
                gradient = yield from self._differentiate()

    def _learn(self, step: np.ndarray, change: np.ndarray) -> None:
        self.steps = [*self.steps[-4:], step]
        if (product := float(step @ change)) > 1e-12 * length(step) * length(change):
            self.curvature.update(step, change)
            self._bend = max(float(change @ change) / product, self._bend / 2)
            self._context.shared.field = self._field

    def _differentiate(self) -> Search[np.ndarray]:
        space, (at, value, _) = self._space, self.point
        self._precision.observe([value])
        balanced = 2 * math.sqrt(self._precision.error(value) / self._bend)
        width = np.maximum(min(balanced * (10 if self._central else 1), 0.05), self._least_width)
        each = self._each
        if self._central:
            ahead, behind = space.clip(at + width), space.clip(at - width)
            both, _ = yield from vary_each(at, np.tile(each, 2), np.concatenate([ahead, behind]))
            slopes = (both[: space.dim] - both[space.dim :]) / (ahead - behind)
        else:
            ahead = np.where(at + width <= space.high, at + width, at - width)
            slopes = ((yield from vary_each(at, each, ahead))[0] - value) / (ahead - at)
        return np.where(np.isfinite(slopes), slopes, 0.0)

    def _line_search(self, step: np.ndarray, slope: float) -> Search[Point]:
        """The best point found along `step`, by parabolas. `slope` is for the whole step."""
        start = best = self.point
        error, clip = self._precision.error(start.value), self._space.clip
        share, best_share, short, long = 1.0, 0.0, (0.0, start.value), (math.inf, math.inf)
        gains = 0
        for _ in range(20):
            trial = yield from evaluate(clip(start.at + share * step))
            if trial.value < best.value:
                if share > best_share:
                    short = best_share, best.value
                else:
                    long = best_share, best.value
                best, best_share = trial, share
            elif share > best_share:
                long = share, trial.value
            else:
                short = share, trial.value

            if best is start:
                if -slope * share <= error:
                    break
                share *= min(max(_vertex(slope * share, trial.value - start.value), 0.05), 0.5)
                continue
            gains += 1
            if gains > 1 and math.isfinite(long[1]):
                share = _vertex_of(short, (best_share, best.value), long)
            else:
                ratio = _vertex(slope * best_share, best.value - start.value)
                share = min(best_share * min(ratio, 10), (best_share + long[0]) / 2)
            if gains >= 6 or not abs(share - best_share) > 0.3 * best_share:
                break
        return best

    def _status(self) -> Status:
        return Status(self.point.at, length(self.steps[-1]) if self.steps else 1.0, self._gradient)

    def _field(self) -> Field:
        at, gradient, reach = self.point.at, self._gradient, max(map(length, self.steps))
        hessian = np.linalg.pinv(self.curvature.matrix)  # type: ignore[arg-type]
        return Field(at - reach, at + reach, lambda points: gradient + (points - at) @ hessian)


def _vertex(slope: float, change: float) -> float:
    """Where the parabola with this `slope` at 0 and this `change` at 1 is lowest."""
    return -slope / (2 * (change - slope)) if change > slope else math.inf


def _vertex_of(*points: tuple[float, float]) -> float:
    """The same for the parabola through three points, of which the middle one is lowest."""
    (a, fa), (b, fb), (c, fc) = points
    left, right = (b - a) * (fc - fb), (c - b) * (fa - fb)
    return b + ((c - b) * right - (b - a) * left) / (2 * (left + right)) if left + right > 0 else b
