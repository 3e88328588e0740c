"""CMA-ES with an increasing population: IPOP (Auger and Hansen 2005), and a variant for noise.

A larger population averages over more local minima or more noise, and so sees the global trend.
"""

import math
from collections import deque
from functools import partial

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Request, Response, Search, Status
from surefoot.blackbox.solvers.cmaes import CMAES, default_popsize, max_popsize
from surefoot.blackbox.solvers.surrogate import spearman, surrogate_for

INITIAL_SIGMA = 0.4
TARGET_CORRELATION = 0.35
"""While averaging, sigma is held where distance from the mean and value correlate this much."""


def ipop_cmaes(context: Context) -> Search[None]:
    """Each restart of CMA-ES doubles the population."""
    space, shared, rng = context.space, context.shared, context.rng
    mean, popsize = shared.start, default_popsize(space.dim)
    while True:
        stalled = yield from run_cmaes(context, CMAES(space, rng, mean, INITIAL_SIGMA, popsize))
        is_feasible = shared.best.value < math.inf and not shared.violation(shared.best)
        shared.converged |= shared.tol is not None and is_feasible and not stalled
        shared.restarts += 1
        mean = space.sample_uniform(rng) if shared.seed_point is None else shared.seed_point.z
        shared.seed_point = None
        popsize = min(2 * popsize, max_popsize(space.dim))


def noisy_cmaes(context: Context) -> Search[None]:
    """Double the population whenever noise hides the progress.

    The mean then only wanders about the minimum, so the average of the means is recommended.
    """
    shared, space, dim = context.shared, context.space, context.space.dim
    start, sigma = shared.best.z, INITIAL_SIGMA
    if shared.recommendation is not None:  # Bayesian optimisation has narrowed it down.
        start, sigma = shared.recommendation.z, INITIAL_SIGMA / 4
    cma = CMAES(space, context.rng, start, sigma, 2 * default_popsize(dim))
    popsize_limit = min(max_popsize(dim), 16 * cma.popsize)
    average_mean = cma.mean
    weight = 0.0  # The samples behind the average; 0 while the search still makes progress.
    while True:
        surrogate = surrogate_for(context, cma)
        recent_values = []
        for _ in range(8 + int(4 * math.sqrt(dim))):
            mean, sigma = cma.mean, cma.sigma
            points, values, *_ = yield from _run_generation(context, cma)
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


def run_cmaes(context: Context, cma: CMAES) -> Search[bool]:
    """Run CMA-ES until it converges or stalls, and return whether it stalled.

    No criterion depends on the scale of the values.
    """
    dim, shared, surrogate = context.space.dim, context.shared, surrogate_for(context, cma)
    recent: deque[float] = deque(maxlen=10 + 30 * dim // cma.popsize)
    patience = 100 + 100 * dim**1.5 / cma.popsize
    best, stagnation = math.inf, 0
    while True:
        points, values, *_ = yield from _run_generation(context, cma)
        recent.append(float(values.min()))
        stagnation = 0 if recent[-1] < best else stagnation + 1
        best = min(recent[-1], best)
        if cma.is_degenerate:
            return False
        if shared.tol is not None and cma.sigma * cma.covariance.max_std <= shared.tol:
            return False
        if len(recent) == recent.maxlen and cma.generation % 4 == 0:
            # A run that is behind the best point so far need not converge to the last digit.
            tolerance = (shared.tol or 1e-14) * abs(recent[-1]) + 0.003 * (best - shared.best.value)
            has_converged = not max(recent) - min(recent) > tolerance
            if has_converged or stagnation > patience:
                return not has_converged
        if surrogate is not None:
            yield from surrogate.step(points, values)


def _run_generation(context: Context, cma: CMAES) -> Search[Response]:
    """Sample a population, evaluate it, and update the distribution."""
    context.phase = "region"
    response = yield Request(cma.sample(), cma.sample)
    context.status = partial(_status, cma, response)
    if response.values.min() < math.inf:
        cma.update(response.points, response.values)
    else:  # Every evaluation failed, so look further away.
        cma.sigma = min(1.5 * cma.sigma, max(cma.sigma, 1.0))
    return response


def _is_improving(values: np.ndarray) -> bool:
    """Whether the later half ranks clearly below the earlier one (the Mann-Whitney test)."""
    count = len(values)
    later_rank = values.argsort(kind="stable").argsort()[count // 2 :].mean()
    return bool(((count - 1) / 2 - later_rank) / math.sqrt(count / 12) > 2)


def _status(cma: CMAES, last: Response) -> Status:
    gradient = None
    if len(cma.mean) <= 2 and np.isfinite(last.values).all():
        offsets = last.points - last.points.mean(axis=0)
        gradient = np.linalg.lstsq(offsets, last.values - last.values.mean())[0]
    step_size = cma.sigma * math.sqrt(cma.covariance.variances.mean())
    return Status(cma.mean, step_size, gradient, {"population": cma.popsize})
