"""What a solver is: a generator that yields the points it needs, and is sent their values.

So each algorithm reads as a plain loop, while the scheduler deals with who evaluates what, and in
which order. Solvers work in the unit coordinates of `Space`, in which a point is called z.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from surefoot.blackbox.space import Space

MAX_REQUEST_SIZE = 200_000
"""A request holds at most about this many numbers, so that memory is linear in the dimension."""


class Request(NamedTuple):
    """Points to evaluate, one a row."""

    points: np.ndarray
    sampler: Callable[[], np.ndarray] | None = None
    """If the points are random, a source of more, which keeps idle workers busy. The response is
    then in any order, and may hold late samples of earlier requests with the same sampler."""


class Skip(NamedTuple):
    """Leave this many evaluations to the solvers of lower priority."""

    evaluations: int


class Response(NamedTuple):
    points: np.ndarray
    values: np.ndarray
    """A failure's value is infinite. With constraints, values include a penalty."""
    residuals: Sequence[np.ndarray | None]


Returned = TypeVar("Returned")
Search = Generator[Request | Skip, Response, Returned]
"""A running solver, or a part of one that is called with `yield from`."""


class Point(NamedTuple):
    z: np.ndarray
    value: float
    residuals: np.ndarray | None = None


class Status(NamedTuple):
    """Where a solver stands, for the metrics and the report."""

    centre: np.ndarray
    step_size: float
    gradient: np.ndarray | None = None
    metrics: Mapping[str, float] = {}


class GradientModel(NamedTuple):
    """A solver's local model of the gradient and the box in which it holds, for the report."""

    low: np.ndarray
    high: np.ndarray
    gradient: Callable[[np.ndarray], np.ndarray]
    value: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass
class SharedState:
    """What all the solvers of one optimiser know."""

    noisy: bool
    best: Point
    """The best point evaluated; before there is one, the start with an infinite value."""
    start: np.ndarray
    """The user's start, or a better point that they told before the search began."""
    constrained: bool = False
    nfev: int = 0
    restarts: int = 0
    recommendation: Point | None = None
    """The estimate of a noisy objective's minimum, with the typical value of samples near it."""
    gradient_model: Callable[[], GradientModel] | None = None
    seed_point: Point | None = None
    """A point from the user that beat the best, and from which no solver has started yet."""


@dataclass
class Context:
    """What one solver has for itself, and how it asks for single points."""

    space: Space
    shared: SharedState
    rng: np.random.Generator
    nfev: int = 0
    phase: str = "start"
    """The running algorithm, by the name that `metrics.jsonl` gives it."""
    status: Callable[[], Status] | None = None

    def evaluate(self, z: np.ndarray) -> Search[Point]:
        """The point within the bounds that is nearest to `z`, with its value."""
        z = self.space.clip(z)
        response = yield Request(z[None])
        return Point(z, response.values.item(), response.residuals[0])

    def evaluate_along_axes(
        self, z: np.ndarray, coordinates: np.ndarray
    ) -> Search[tuple[np.ndarray, list[np.ndarray | None]]]:
        """For each i, the value and the residuals at `z` with `z[i % dim] = coordinates[i]`."""
        values: list[np.ndarray] = []
        residuals: list[np.ndarray | None] = []
        chunk_size = max(MAX_REQUEST_SIZE // self.space.dim, 16)
        for first in range(0, len(coordinates), chunk_size):
            chunk = coordinates[first : first + chunk_size]
            points, rows = z[None].repeat(len(chunk), axis=0), np.arange(len(chunk))
            points[rows, (first + rows) % self.space.dim] = chunk
            response = yield Request(points)
            values.append(response.values)
            residuals += response.residuals
        return values[0] if len(values) == 1 else np.concatenate(values), residuals


Solver = Callable[[Context], Search[None]]


def norm(vector: np.ndarray) -> float:
    """The Euclidean norm, without the overhead of `np.linalg.norm`."""
    return math.sqrt(vector @ vector)
