"""A first look, in four evaluations: is the function noisy, rounded, or a sum over variables?"""

import math
from typing import NamedTuple

import numpy as np

from surefoot.blackbox.auto.precision import Precision
from surefoot.blackbox.search import Context, Point, Request, Search


class Survey(NamedTuple):
    precision: Precision
    spread: float
    """Of the values across the box."""
    smooth: bool
    """Whether differences between nearby points mean anything."""
    separable: bool


def survey(context: Context, start: Point) -> Search[Survey]:
    """If f is a sum over variables, swapping some between two points keeps their total."""
    space, rng, here = context.space, context.rng, start.at
    context.phase = "survey"
    there, swapped = space.anywhere(rng), rng.permutation(space.dim) < space.dim / 2
    beside = here + 64 * space.grain * np.where(there > here, 1, -1)
    points = [beside, there, np.where(swapped, there, here), np.where(swapped, here, there)]
    again, far, *mixed = (yield Request(np.array(points))).values.tolist()

    seen = [value for value in (start.value, again, far, *mixed) if math.isfinite(value)]
    spread = max(seen) - min(seen)
    precision = Precision(value for value in seen if value != start.value)
    jitter = abs(again - start.value)
    if jitter > 1e-10 * spread:
        precision.noise = jitter
    interaction = abs(start.value + far - sum(mixed))
    separable = interaction <= 8 * precision.error(max(map(abs, seen))) + 1e-12 * spread
    return Survey(precision, spread, jitter <= 1e-6 * spread, separable and spread > 0)
