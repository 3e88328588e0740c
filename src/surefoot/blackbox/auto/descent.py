"""Quasi-Newton descent on finite differences, whose step follows the precision of the values."""

import math

import numpy as np

from surefoot.blackbox.auto.curvature import curvature
from surefoot.blackbox.auto.differences import vary_each
from surefoot.blackbox.auto.survey import Survey
from surefoot.blackbox.auto.tune import T
from surefoot.blackbox.search import Context, Field, Point, Search, Status, evaluate, length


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

    def run(self, evaluations: float) -> Search[None]:
        context, space = self._context, self._space
        context.phase, context.status, end = "descent", self._status, context.spent + evaluations
        gradient, hopeless, misses = (yield from self._differentiate()), 0, 0.0
        while context.spent < end:
            here, self._gradient = self.point, gradient
            free = np.where(gradient > 0, here.at > space.low, here.at < space.high)
            direction = -self.curvature.times(gradient * free) * free
            size, slope = length(direction), float(gradient @ direction)
            error = self._precision.error(here.value)
            if (self.curvature.steps and -slope <= error and self._central) or not slope < 0:
                self.converged = slope <= 0
                return
            lag = here.value - context.shared.best.value
            hopeless = hopeless + 1 if self.curvature.steps and -slope < T.quit * lag else 0
            if hopeless >= 2:  # It has all but reached a minimum that is not the best.
                self.converged = True
                return
            reach = T.first * math.sqrt(space.dim)
            share = min(1.0, 2 * reach / size) if self.curvature.steps else reach / size
            there = yield from self._line_search(share * direction, share * slope)
            step = there.at - here.at
            distance = length(step)
            misses = 0.7 * misses + 0.3 * (here.value - there.value < -T.miss * slope)
            if misses > T.rough and self.curvature.steps > 3:
                self.point = there
                return
            if here.value - there.value <= 2 * error or distance < T.tiny:
                if self._central:
                    self.point, self.converged = there, -slope <= 100 * error
                    return
                self.point, self._central = there, True
                gradient = yield from self._differentiate()
                continue

            self.point, self.steps = there, [*self.steps[-4:], step]
            gradient = yield from self._differentiate()
            change = (gradient - self._gradient) * free
            if (product := float(step @ change)) > 1e-12 * distance * length(change):
                self.curvature.update(step, change)
                context.shared.field = self._field
                self._bend = max(float(change @ change) / product, self._bend / 2)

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
                share = vertex_of(short, (best_share, best.value), long)
            else:
                ratio = _vertex(slope * best_share, best.value - start.value)
                share = min(best_share * min(ratio, T.reach), (best_share + long[0]) / 2)
            if gains >= T.tries or not abs(share - best_share) > T.accurate * best_share:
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


def vertex_of(*points: tuple[float, float]) -> float:
    """The same for the parabola through three points, of which the middle one is lowest."""
    (a, fa), (b, fb), (c, fc) = points
    left, right = (b - a) * (fc - fb), (c - b) * (fa - fb)
    return b + ((c - b) * right - (b - a) * left) / (2 * (left + right)) if left + right > 0 else b
