"""The searches that need one answer before the next question. They open a run, and then take
turns with the regions."""

import math

import numpy as np

from surefoot.blackbox.auto.descent import Descent
from surefoot.blackbox.auto.least_squares import LeastSquares
from surefoot.blackbox.auto.region import Region, default_population
from surefoot.blackbox.auto.regions import explore
from surefoot.blackbox.auto.scan import Scan
from surefoot.blackbox.auto.shapes import Full
from surefoot.blackbox.auto.survey import Survey, survey
from surefoot.blackbox.search import Context, Point, Rest, Search, begin, evaluate


def local_searches(context: Context) -> Search[None]:
    shared, space = context.shared, context.space
    start = yield from begin(context)
    if shared.constrained or space.has_integers:
        return
    while start.value == math.inf:
        yield Rest(space.dim)
        start = shared.best
    if start.residuals is not None:
        yield from _fit_residuals(context, start)
    found = yield from survey(context, start)
    if not found.smooth:
        return
    if found.separable and space.boxed:
        yield from Scan(context, shared.best, found).run()
        start = shared.best

    descent = yield from _descend_and_finish(context, start, found)
    best, converged = descent.point.value, [descent.converged]
    while True:
        leads = best <= shared.best.value + 1e3 * found.precision.error(best)
        pays = leads and 2 * sum(converged) >= len(converged)
        start = yield from _next_start(context, 0.5 if pays else 0.15)
        descent = Descent(context, start, found)
        yield from descent.run()
        best, converged = min(best, descent.point.value), [*converged[-99:], descent.converged]


def _next_start(context: Context, share: float) -> Search[Point]:
    """The user's hint; or a random point, once local searches are down to this `share`."""
    shared, space = context.shared, context.space
    while shared.hint is None:
        if (ahead := context.spent / share - shared.spent) > 0:
            yield Rest(min(math.ceil(ahead), 20 * space.dim))
        elif (start := (yield from evaluate(space.anywhere(context.rng)))).value < math.inf:
            return start
    start, shared.hint = shared.hint, None
    return start


def _fit_residuals(context: Context, start: Point) -> Search[None]:
    while True:
        if start.residuals is not None:
            yield from LeastSquares(context, start).run(300 * (context.space.dim + 1))
        start = yield from _next_start(context, 0.7)


def _descend_and_finish(context: Context, start: Point, found: Survey) -> Search[Descent]:
    """If the descent does not converge, a region takes over, in the shape that it learned."""
    space, descent = context.space, Descent(context, start, found)
    yield from descent.run()
    matrix = descent.curvature.matrix
    if not descent.converged and descent.curvature.steps >= 4 and matrix is not None:
        values, vectors = np.linalg.eigh(matrix)
        shape = Full((vectors * np.maximum(values / values[-1], 1e-6)) @ vectors.T)
        size = math.sqrt(np.mean(shape.whiten(np.array(descent.steps)) ** 2))
        population = default_population(space.dim)
        region = Region(space, context.rng, descent.point.at, size, shape, population)
        yield from explore(context, region)
    return descent
