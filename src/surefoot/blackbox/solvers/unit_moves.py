"""Local search with integers: unit moves on those, and a local solver on the real variables."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Search

MAX_CHOICES_TRIED = 20
"""Of an unordered variable's other choices, in one sweep."""

Descent = Callable[[Context, Point], Search[Point]]


def mixed_descent(context: Context, point: Point, descend: Descent) -> Search[Point]:
    """Descend until no neighbour is better. `descend` works on the real variables."""
    shared, has_reals = context.shared, not context.space.discrete.all()
    point = point._replace(z=context.space.project(point.z[None])[0])
    point = yield from _unit_moves(context, point, None)
    while has_reals:
        polished = yield from _on_reals(context, point, descend)
        point = yield from _unit_moves(context, polished, None)
        # On an active constraint, or in a fit, a move pays only once the reals have followed it.
        is_coupled = point.g is not None or point.residuals is not None
        if point is polished and is_coupled and shared.rank(point) <= shared.rank(shared.best):
            point = yield from _unit_moves(context, point, descend)
        if point is polished:
            break
    return point


def _unit_moves(context: Context, point: Point, descend: Descent | None) -> Search[Point]:
    """Sweep over the integers until none improves. A move that pays is doubled."""
    space, shared = context.space, context.shared
    axes = context.rng.permutation(np.flatnonzero(space.discrete))
    unchanged = turn = 0
    while unchanged < len(axes):
        axis, before = axes[turn % len(axes)], point
        for move in _moves(context, point, axis):
            while (z := _moved(context, point.z, axis, move)) is not None:
                context.phase = "integers"
                trial = yield from context.evaluate(z)
                if descend is not None and trial.value < math.inf:
                    trial = yield from _on_reals(context, trial, descend)
                if not shared.rank(trial) < shared.rank(point):
                    break
                point, move = trial, 2 * move
            if point is not before:
                break
        turn, unchanged = turn + 1, unchanged + 1 if point is before else 0
    return point


def _moves(context: Context, point: Point, axis: int) -> Iterator[int]:
    space, variable = context.space, context.space.free[axis]
    moves = np.array([-1, 1])
    if space.unordered[axis]:
        moves = np.arange(int(space.upper[variable]) + 1) - space.to_x(point.z[None])[0, variable]
    yield from context.rng.permutation(moves[moves != 0])[:MAX_CHOICES_TRIED].astype(int).tolist()


def _moved(context: Context, z: np.ndarray, axis: int, move: int) -> np.ndarray | None:
    """None if it is already on the bound."""
    space, variable = context.space, context.space.free[axis]
    x = space.to_x(z[None])[0]
    old, ends = x[variable], (np.ceil(space.lower[variable]), np.floor(space.upper[variable]))
    x[variable] = np.clip(old + move, *ends)
    if x[variable] == old or abs(move) > 2**60:
        return None
    return np.where(np.arange(space.dim) == axis, space.to_unit(x), z)


def _on_reals(context: Context, point: Point, descend: Descent) -> Search[Point]:
    real, z = ~context.space.discrete, point.z.copy()
    with context.integers_fixed(point.z):
        found = yield from descend(context, point._replace(z=z[real]))
    z[real] = found.z
    return found._replace(z=z) if context.shared.rank(found) < context.shared.rank(point) else point
