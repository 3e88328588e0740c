"""One region for a noisy objective. When its progress drowns in noise, it takes more samples."""

import math

import numpy as np

from surefoot.blackbox.auto.guide import guide_for
from surefoot.blackbox.auto.quadratic import agreement
from surefoot.blackbox.auto.region import Region, default_population
from surefoot.blackbox.auto.regions import FIRST_SIZE, largest_population, sample
from surefoot.blackbox.auto.shapes import sphere
from surefoot.blackbox.search import Context, Point, Search

SIGNAL = 0.35
"""In noise, the region is held at the size where distance and value correlate this much."""


def noisy_region(context: Context) -> Search[None]:
    shared, space, dim = context.shared, context.space, context.space.dim
    first = 2 * default_population(dim)
    region = Region(space, context.rng, shared.best.at, FIRST_SIZE, sphere(dim), first)
    average, weight = region.centre, 0.0
    while True:
        guide, seen = guide_for(context, region), []
        for _ in range(8 + int(4 * math.sqrt(dim))):
            centre, size = region.centre, region.size
            points, values, _ = yield from sample(context, region)
            seen.append(values)
            if weight:  # The centre only wanders about the minimum, so its average is nearer.
                weight += len(values)
                average = average + (region.centre - average) * len(values) / weight
                distances = np.linalg.norm(region.shape.whiten(points - centre), axis=1)
                size *= math.exp(0.3 * (SIGNAL - agreement(distances, values)))
                region.size = min(size, FIRST_SIZE / math.sqrt(region.shape.variances.mean()))
            elif guide is not None:
                yield from guide.steer(points, values)
            at = space.clip(average if weight else region.centre)
            shared.pick = Point(at, float(np.median(values)))

        if _fell(np.concatenate(seen)):
            weight = 0.0
        else:
            average, weight = average if weight else region.centre, 0.6 * weight + region.population
            region.population = min(2 * region.population, largest_population(dim), 16 * first)
        if region.is_degenerate:
            size = max(region.size * region.shape.shortest, 1e-9)
            region = Region(space, context.rng, region.centre, size, sphere(dim), region.population)


def _fell(values: np.ndarray) -> bool:
    """Whether the later half ranks clearly below the earlier (Mann and Whitney's test)."""
    count = len(values)
    later = values.argsort(kind="stable").argsort()[count // 2 :].mean()
    return bool(((count - 1) / 2 - later) / math.sqrt(count / 12) > 2)
