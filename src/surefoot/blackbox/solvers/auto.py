"""The local solvers of the default method, which runs them beside IPOP-CMA-ES.

They need each value before they can choose their next point. They open the run, and then restart
from random points for a fraction of the evaluations. CMA-ES gets the rest, and any worker that
would otherwise be idle. With a small budget, Bayesian optimisation comes before them all.
"""

import math
from collections import deque

import numpy as np

from surefoot.blackbox.solvers import sqp
from surefoot.blackbox.solvers.base import Context, Point, Search, Skip
from surefoot.blackbox.solvers.brent_step import brent_step
from surefoot.blackbox.solvers.cmaes import CMAES, FullCovariance, default_popsize
from surefoot.blackbox.solvers.ipop import run_cmaes
from surefoot.blackbox.solvers.levenberg_marquardt import levenberg_marquardt
from surefoot.blackbox.solvers.probe import ProblemProbe, probe_problem
from surefoot.blackbox.solvers.quasi_newton import BFGS, QuasiNewton
from surefoot.blackbox.solvers.unit_moves import mixed_descent
from surefoot.blackbox.space import Space


def is_small_budget(space: Space, budget: int, *, noisy: bool) -> bool:
    """Whether `auto` should open with Bayesian optimisation, which needs a box to search."""
    limit = min(max(100, 15 * space.dim), 150) * (2 if noisy else 1)
    return space.boxed and not space.is_wide and 0 < space.dim <= 30 and budget <= limit


def first_descent(context: Context) -> Search[None]:
    """Before Bayesian optimisation: residuals and constraints tell a local solver far more."""
    shared = context.shared
    start = yield from _first_start(context)
    if start.residuals is not None:
        shared.observations = None
    elif start.g is not None and not context.space.has_integers:
        point, converged = yield from _descend(context, start)
        if converged:
            shared.converge_at(point)


def local_solvers(context: Context) -> Search[None]:
    shared, space = context.shared, context.space
    start = yield from _first_start(context)
    while start.value == math.inf:
        yield Skip(space.dim)
        start = shared.best
    if space.has_integers:
        yield from _with_integers(context, start)
    elif start.g is not None or start.residuals is not None:
        yield from _with_jacobians(context, start)
    else:
        yield from _with_gradients(context, start)


def _with_gradients(context: Context, start: Point) -> Search[None]:
    shared, space = context.shared, context.space
    probe = yield from probe_problem(context, start)
    if not probe.smooth:
        return
    if probe.separable and space.boxed and shared.tol is None:
        yield from brent_step(context, shared.best, probe.precision)
        start = shared.best

    descent = QuasiNewton(context, start, probe)
    yield from descent.run()
    if not descent.converged:
        yield from _continue_with_cmaes(context, descent)
    best_value = descent.point.value
    converged = deque([descent.converged], maxlen=100)
    while True:
        if _has_descended(descent, start):
            shared.converge_at(descent.point)
        holds_best = best_value <= shared.best.value + 1e3 * probe.precision.error(best_value)
        mostly_converges = 2 * sum(converged) >= len(converged)
        fraction = 0.5 if holds_best and mostly_converges else 0.15
        start = yield from _next_start(context, fraction)
        descent = QuasiNewton(context, start, probe)
        yield from descent.run()
        best_value = min(best_value, descent.point.value)
        converged.append(descent.converged)


def _has_descended(descent: QuasiNewton, start: Point) -> bool:
    """To a minimum. Differences also vanish at a start on a ridge, such as that of a `max`."""
    return descent.converged and descent.point.value < start.value


def _with_jacobians(context: Context, start: Point) -> Search[None]:
    shared, own_best = context.shared, start
    while True:
        point, converged = yield from _descend(context, start)
        if converged:
            shared.converge_at(point)
        own_best = min(own_best, point, key=shared.rank)
        slack = 1e-6 * abs(own_best.value)
        is_beaten = not shared.violation(shared.best) and (
            shared.violation(own_best) or shared.best.value < own_best.value - slack
        )
        fraction = 0.7 if start.g is None else 0.3 if is_beaten else 0.85
        if is_beaten and not np.array_equal(shared.best.z, start.z):
            shared.seed_point = shared.best
        start = yield from _next_start(context, fraction)


def _with_integers(context: Context, start: Point) -> Search[None]:
    """Descend from each new best point of CMA-ES that has other integers, and from random ones."""
    shared, space = context.shared, context.space
    probe: ProblemProbe | None = None
    minima: set[float] = set()
    """The values at which the real variables have converged."""

    def descend(context: Context, point: Point) -> Search[Point]:
        nonlocal probe
        converged = False
        if point.g is not None or point.residuals is not None:
            point, converged = yield from _descend(context, point)
        elif (probe := probe or (yield from probe_problem(context, point))).smooth:
            descent = QuasiNewton(context, point, probe)
            yield from descent.run()
            point, converged = descent.point, _has_descended(descent, point)
        minima.update([point.value] if converged else [])
        return point

    while True:
        minima.clear()
        point = yield from mixed_descent(context, start, descend)
        if point.value in minima or space.discrete.all():
            shared.converge_at(point)
        known = shared.best
        while context.nfev > 0.4 * shared.nfev and shared.seed_point is None:
            yield Skip(space.dim)
            integers = space.project(np.array([known.z, shared.best.z]))[:, space.discrete]
            if np.any(integers[0] != integers[1]) and context.nfev < 0.6 * shared.nfev:
                shared.seed_point = shared.best
        start = yield from _next_start(context, 1.0)


def _descend(context: Context, start: Point) -> Search[tuple[Point, bool]]:
    """Levenberg-Marquardt for residuals until a constraint stops it; SQP with constraints.

    Returns where it ended, and whether it converged.
    """
    shared, dim, point = context.shared, context.space.dim, start
    if point.residuals is not None and not (shared.violation(point) or shared.has_equalities):
        point, converged = yield from levenberg_marquardt(context, point)
        if converged:
            return point, True
    if point.g is None or dim > sqp.MAX_DIM or dim * len(point.g) > sqp.MAX_JACOBIAN_SIZE:
        return point, False
    descent = sqp.SQP(context, point)
    yield from descent.run()
    return descent.point, descent.converged


def _first_start(context: Context) -> Search[Point]:
    """Evaluate x0, and return it or any better point that the user has told."""
    shared = context.shared
    x0 = yield from context.evaluate(np.zeros(context.space.dim))
    told, shared.seed_point = shared.seed_point, None
    if told is None or shared.rank(told) > shared.rank(shared.best):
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
