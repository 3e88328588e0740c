"""CMA-ES for a noisy objective. When noise hides its progress, it doubles the population.

Its mean then only wanders about the minimum, so the average of the means is recommended.
"""

import math

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Search
from surefoot.blackbox.solvers.cmaes import CMAES, default_popsize
from surefoot.blackbox.solvers.ipop import INITIAL_SIGMA, max_popsize, run_generation
from surefoot.blackbox.solvers.surrogate import spearman, surrogate_for

TARGET_CORRELATION = 0.35
"""While averaging, sigma is held where distance from the mean and value correlate this much."""


def noisy_cmaes(context: Context) -> Search[None]:
    shared, space, dim = context.shared, context.space, context.space.dim
    cma = CMAES(space, context.rng, shared.best.z, INITIAL_SIGMA, 2 * default_popsize(dim))
    popsize_limit = min(max_popsize(dim), 16 * cma.popsize)
    average_mean = cma.mean
    weight = 0.0  # The samples behind the average; 0 while the search still makes progress.
    while True:
        surrogate = surrogate_for(context, cma)
        recent_values = []
        for _ in range(8 + int(4 * math.sqrt(dim))):
            mean, sigma = cma.mean, cma.sigma
            points, values, _ = yield from run_generation(context, cma)
            recent_values.append(values)
            if weight:
                weight += len(values)
                average_mean = average_mean + (cma.mean - average_mean) * len(values) / weight
                distances = np.linalg.norm(cma.covariance.whiten(points - mean), axis=1)
                sigma *= math.exp(0.3 * (TARGET_CORRELATION - spearman(distances, values)))
                cma.sigma = min(sigma, INITIAL_SIGMA / math.sqrt(cma.covariance.variances.mean()))
            elif surrogate is not None:
                yield from surrogate.step(points, values)
            z = space.clip(average_mean if weight else cma.mean)
            shared.recommendation = Point(z, float(np.median(values)))

        if _is_improving(np.concatenate(recent_values)):
            weight = 0.0
        else:
            if not weight:
                average_mean = cma.mean
            weight = 0.6 * weight + cma.popsize
            cma.popsize = min(2 * cma.popsize, popsize_limit)
        if cma.is_degenerate:
            sigma = max(cma.sigma * cma.covariance.min_std, 1e-9)
            cma = CMAES(space, context.rng, cma.mean, sigma, cma.popsize)


def _is_improving(values: np.ndarray) -> bool:
    """Whether the later half ranks clearly below the earlier one (the Mann-Whitney test)."""
    count = len(values)
    later_rank = values.argsort(kind="stable").argsort()[count // 2 :].mean()
    return bool(((count - 1) / 2 - later_rank) / math.sqrt(count / 12) > 2)
