"""Running a region until it has nothing more to find, and restarting it with more samples."""

import math
from collections import deque
from functools import partial

import numpy as np

from surefoot.blackbox.auto.guide import guide_for
from surefoot.blackbox.auto.region import Region, default_population
from surefoot.blackbox.auto.shapes import sphere
from surefoot.blackbox.search import Answer, Context, Request, Search, Status

FIRST_SIZE = 0.4


def largest_population(dim: int) -> int:
    return max(min(512 * default_population(dim), 200_000 // dim), default_population(dim))


def restarting_regions(context: Context) -> Search[None]:
    """Each has twice the samples of the last, and so sees past finer ripples (IPOP-CMA-ES)."""
    space, shared = context.space, context.shared
    population = default_population(space.dim)
    centre = shared.start
    while True:
        region = Region(space, context.rng, centre, FIRST_SIZE, sphere(space.dim), population)
        yield from explore(context, region)
        shared.restarts += 1
        centre = space.anywhere(context.rng) if shared.hint is None else shared.hint.at
        shared.hint, population = None, min(2 * population, largest_population(space.dim))


def explore(context: Context, region: Region) -> Search[None]:
    guide, watch = guide_for(context, region), _Watch(context, region)
    while True:
        points, values, _ = yield from sample(context, region)
        if watch.is_over(float(values.min())):
            return
        if guide is not None:
            yield from guide.steer(points, values)


def sample(context: Context, region: Region) -> Search[Answer]:
    """One batch, and the region's update from it."""
    context.phase = "region"
    answer = yield Request(region.sample(), region.sample)
    context.status = partial(_status, region, answer)
    if answer.values.min() < math.inf:
        region.update(answer.points, answer.values)
    else:  # Nothing here works, so look further.
        region.size = min(1.5 * region.size, max(region.size, 1.0))
    return answer


class _Watch:
    """Decides when a region has converged or stalled. No rule depends on the values' scale."""

    def __init__(self, context: Context, region: Region) -> None:
        self._shared, self._region = context.shared, region
        dim, population = context.space.dim, region.population
        self._lows: deque[float] = deque(maxlen=10 + 30 * dim // population)
        self._patience = 100 + 100 * dim**1.5 / population
        self._lowest, self._idle = math.inf, 0

    def is_over(self, lowest: float) -> bool:
        region, lows = self._region, self._lows
        lows.append(lowest)
        self._idle = 0 if lowest < self._lowest else self._idle + 1
        self._lowest = min(lowest, self._lowest)
        if region.is_degenerate:
            return True
        if len(lows) < (lows.maxlen or 0) or region.batches % 4:
            return False
        span, behind = max(lows) - min(lows), self._lowest - self._shared.best.value
        return self._idle > self._patience or not span > 1e-14 * abs(lowest) + 0.003 * behind


def _status(region: Region, last: Answer) -> Status:
    gradient = None
    if len(region.centre) <= 2 and np.isfinite(last.values).all():
        offsets = last.points - last.points.mean(axis=0)
        gradient = np.linalg.lstsq(offsets, last.values - last.values.mean())[0]
    size = region.size * math.sqrt(region.shape.variances.mean())
    return Status(region.centre, size, gradient, {"population": region.population})
