"""IPOP-CMA-ES (Auger and Hansen 2005): each restart of CMA-ES doubles the population.

A larger population averages over more local minima, and so sees the function's global trend.
"""

import math
from collections import deque
from functools import partial

import numpy as np

from surefoot.blackbox.solvers.base import (
    MAX_REQUEST_SIZE,
    Context,
    Request,
    Response,
    Search,
    Status,
)
from surefoot.blackbox.solvers.cmaes import CMAES, default_popsize
from surefoot.blackbox.solvers.surrogate import surrogate_for

INITIAL_SIGMA = 0.4


def max_popsize(dim: int) -> int:
    return max(min(512 * default_popsize(dim), MAX_REQUEST_SIZE // dim), default_popsize(dim))


def ipop_cmaes(context: Context) -> Search[None]:
    space, shared, rng = context.space, context.shared, context.rng
    mean, popsize = shared.start, default_popsize(space.dim)
    while True:
        yield from run_cmaes(context, CMAES(space, rng, mean, INITIAL_SIGMA, popsize))
        shared.restarts += 1
        mean = space.sample_uniform(rng) if shared.seed_point is None else shared.seed_point.z
        shared.seed_point = None
        popsize = min(2 * popsize, max_popsize(space.dim))


def run_cmaes(context: Context, cma: CMAES) -> Search[None]:
    """Run CMA-ES until it converges or stalls."""
    surrogate, termination = surrogate_for(context, cma), Termination(context, cma)
    while True:
        points, values, _ = yield from run_generation(context, cma)
        if termination.should_stop(float(values.min())):
            return
        if surrogate is not None:
            yield from surrogate.step(points, values)


def run_generation(context: Context, cma: CMAES) -> Search[Response]:
    """Sample a population, evaluate it, and update the distribution."""
    context.phase = "region"
    response = yield Request(cma.sample(), cma.sample)
    context.status = partial(_status, cma, response)
    if response.values.min() < math.inf:
        cma.update(response.points, response.values)
    else:  # Every evaluation failed, so look further away.
        cma.sigma = min(1.5 * cma.sigma, max(cma.sigma, 1.0))
    return response


class Termination:
    """The criteria for ending one run of CMA-ES. None depends on the scale of the values."""

    def __init__(self, context: Context, cma: CMAES) -> None:
        dim = context.space.dim
        self._shared, self._cma = context.shared, cma
        self._window = 10 + 30 * dim // cma.popsize
        self._recent: deque[float] = deque(maxlen=self._window)
        self._patience = 100 + 100 * dim**1.5 / cma.popsize
        self._best = math.inf
        self._stagnation = 0

    def should_stop(self, generation_best: float) -> bool:
        recent = self._recent
        recent.append(generation_best)
        self._stagnation = 0 if generation_best < self._best else self._stagnation + 1
        self._best = min(generation_best, self._best)
        if self._cma.is_degenerate:
            return True
        if len(recent) < self._window or self._cma.generation % 4:
            return False
        # A run that is behind the best point so far need not converge to the last digit.
        tolerance = 1e-14 * abs(generation_best) + 0.003 * (self._best - self._shared.best.value)
        return self._stagnation > self._patience or not max(recent) - min(recent) > tolerance


def _status(cma: CMAES, last: Response) -> Status:
    gradient = None
    if len(cma.mean) <= 2 and np.isfinite(last.values).all():
        offsets = last.points - last.points.mean(axis=0)
        gradient = np.linalg.lstsq(offsets, last.values - last.values.mean())[0]
    step_size = cma.sigma * math.sqrt(cma.covariance.variances.mean())
    return Status(cma.mean, step_size, gradient, {"population": cma.popsize})
