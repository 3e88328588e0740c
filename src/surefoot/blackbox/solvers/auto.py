"""The local solvers of the default method, which runs them beside IPOP-CMA-ES.

They need each value before they can choose their next point. They open the run, and then restart
from random points for a fraction of the evaluations. CMA-ES gets the rest, and any worker that
would otherwise be idle.
"""

import math
from collections import deque

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Search, Skip
from surefoot.blackbox.solvers.brent_step import brent_step
from surefoot.blackbox.solvers.cmaes import CMAES, FullCovariance, default_popsize
from surefoot.blackbox.solvers.ipop import run_cmaes
from surefoot.blackbox.solvers.levenberg_marquardt import levenberg_marquardt
from surefoot.blackbox.solvers.probe import probe_problem
from surefoot.blackbox.solvers.quasi_newton import BFGS, QuasiNewton


def local_solvers(context: Context) -> Search[None]:
    shared, space = context.shared, context.space
    start = yield from _first_start(context)
    if shared.constrained or space.has_integers:
        return
    while start.value == math.inf:
        yield Skip(space.dim)
        start = shared.best
    if start.residuals is not None:
        while True:
            if start.residuals is not None:
                yield from levenberg_marquardt(context, start)
            start = yield from _next_start(context, fraction=0.7)
    probe = yield from probe_problem(context, start)
    if not probe.smooth:
        return
    if probe.separable and space.boxed:
        yield from brent_step(context, shared.best, probe.precision)
        start = shared.best

    descent = QuasiNewton(context, start, probe)
    yield from descent.run()
    if not descent.converged:
        yield from _continue_with_cmaes(context, descent)
    best_value = descent.point.value
    converged = deque([descent.converged], maxlen=100)
    while True:
        holds_best = best_value <= shared.best.value + 1e3 * probe.precision.error(best_value)
        mostly_converges = 2 * sum(converged) >= len(converged)
        fraction = 0.5 if holds_best and mostly_converges else 0.15
        start = yield from _next_start(context, fraction)
        descent = QuasiNewton(context, start, probe)
        yield from descent.run()
        best_value = min(best_value, descent.point.value)
        converged.append(descent.converged)


def _first_start(context: Context) -> Search[Point]:
    """Evaluate x0, and return it or any better point that the user has told."""
    shared = context.shared
    x0 = yield from context.evaluate(np.zeros(context.space.dim))
    told, shared.seed_point = shared.seed_point, None
    if told is None or told.value > shared.best.value:
        return x0
    shared.start = told.z
    return x0 if told.residuals is None and x0.residuals is not None else told


def _next_start(context: Context, fraction: float) -> Search[Point]:
    """The seed point; or a random one, once local solvers are down to `fraction` of evaluations."""
    shared, space = context.shared, context.space
    while shared.seed_point is None:
        surplus = context.nfev / fraction - shared.nfev
        if surplus > 0:
            yield Skip(min(math.ceil(surplus), 20 * space.dim))
            continue
        start = yield from context.evaluate(space.sample_uniform(context.rng))
        if start.value < math.inf:
            return start
    start, shared.seed_point = shared.seed_point, None
    return start


def _continue_with_cmaes(context: Context, descent: QuasiNewton) -> Search[None]:
    """Start CMA-ES where the descent stalled, with BFGS's inverse Hessian as its covariance."""
    bfgs, space = descent.inverse_hessian, context.space
    if not isinstance(bfgs, BFGS) or bfgs.updates < 4:
        return
    eigenvalues, vectors = np.linalg.eigh(bfgs.matrix)
    eigenvalues = np.maximum(eigenvalues / eigenvalues[-1], 1e-6)
    covariance = FullCovariance((vectors * eigenvalues) @ vectors.T)
    sigma = math.sqrt(np.mean(covariance.whiten(np.array(descent.recent_steps)) ** 2))
    cma = CMAES(space, context.rng, descent.point.z, sigma, default_popsize(space.dim), covariance)
    yield from run_cmaes(context, cma)
