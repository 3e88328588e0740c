"""What a solver is: a generator that yields the points it needs, and is sent their values.

So each algorithm reads as a plain loop, while the scheduler deals with who evaluates what, and in
which order. Solvers work in the unit coordinates of `Space`, in which a point is called z.
"""

import contextlib
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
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
    """A failure's value is infinite. Random samples' values include a penalty for constraints."""
    residuals: Sequence[np.ndarray | None]
    g: Sequence[np.ndarray | None]


Returned = TypeVar("Returned")
Search = Generator[Request | Skip, Response, Returned]
"""A running solver, or a part of one that is called with `yield from`."""


class Point(NamedTuple):
    z: np.ndarray
    value: float
    residuals: np.ndarray | None = None
    g: np.ndarray | None = None
    """The constraints as inequalities, which hold up to `SharedState.tolerances`."""


class Jacobian(NamedTuple):
    """Of a fit's residuals, at `point`, by the free variables that are not integers."""

    point: Point
    matrix: np.ndarray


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
    tol: float | None = None
    converged: bool = False
    """Whether a solver has converged, within `tol`, at the best point."""
    constrained: bool = False
    has_equalities: bool = False
    tolerances: np.ndarray | float = 0.0
    told: int = 0
    """All evaluations but those of a warm start."""
    nfev: int = 0
    """The values that solvers have received, known ones included."""
    restarts: int = 0
    recommendation: Point | None = None
    """The estimate of a noisy objective's minimum, with the typical value of samples near it."""
    gradient_model: Callable[[], GradientModel] | None = None
    seed_point: Point | None = None
    """A point from the user that beat the best, and from which no solver has started yet."""
    jacobian: Jacobian | None = None
    method_used: str | None = None
    """"bayes", once that has chosen a point; "auto" if it had to give way."""
    observations: list[Point] | None = None
    """Every evaluation, for as long as Bayesian optimisation needs them."""
    pending: Callable[[], Iterable[np.ndarray]] = tuple

    def violation(self, point: Point) -> float:
        return 0.0 if point.g is None else float((point.g - self.tolerances).max(initial=0))

    def rank(self, point: Point) -> tuple[bool, float, float]:
        return point.value == math.inf, self.violation(point), point.value

    def within_tol(self, decrease: float, step_length: float, start: Point, point: Point) -> bool:
        """Whether a descent may stop, if its next step is this long and promises this decrease."""
        if self.tol is None:
            return False
        scale = min(abs(point.value), abs(start.value - point.value))
        return decrease <= self.tol * scale or step_length <= self.tol

    def converge_at(self, point: Point) -> None:
        """End a search that has a `tol`, unless some other point is better."""
        if self.tol is not None and not self.violation(point):
            slack = max(self.tol, 1e-6) * abs(point.value)
            is_near = np.abs(point.z - self.best.z).max() <= max(self.tol, 1e-6)
            self.converged |= bool(is_near or point.value <= self.best.value + slack)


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
    _embed: Callable[[np.ndarray], np.ndarray] | None = None

    def evaluate(self, z: np.ndarray) -> Search[Point]:
        """The point within the bounds that is nearest to `z`, with its value."""
        z = self.space.clip(z)
        response = yield Request(z[None] if self._embed is None else self._embed(z[None]))
        return Point(z, response.values.item(), response.residuals[0], response.g[0])

    def evaluate_many(self, points: np.ndarray) -> Search[Response]:
        return (yield Request(points if self._embed is None else self._embed(points)))

    def evaluate_along_axes(
        self, z: np.ndarray, coordinates: np.ndarray, axes: np.ndarray | None = None
    ) -> Search[Response]:
        """For each i, `z` with `z[axes[i]] = coordinates[i]`. By default the axes take turns.

        The response leaves out the points, which would take memory quadratic in the dimension.
        """
        axes = np.arange(len(coordinates)) % self.space.dim if axes is None else axes
        values: list[np.ndarray] = []
        residuals: list[np.ndarray | None] = []
        g: list[np.ndarray | None] = []
        chunk_size = max(MAX_REQUEST_SIZE // self.space.dim, 16)
        for first in range(0, len(coordinates), chunk_size):
            chunk = slice(first, first + chunk_size)
            points = z[None].repeat(len(axes[chunk]), axis=0)
            points[np.arange(len(points)), axes[chunk]] = coordinates[chunk]
            response = yield from self.evaluate_many(points)
            values.append(response.values)
            residuals += response.residuals
            g += response.g
        return Response(z, values[0] if len(values) == 1 else np.concatenate(values), residuals, g)

    @contextlib.contextmanager
    def integers_fixed(self, z: np.ndarray) -> Iterator[None]:
        """Within the block, the solver sees only the real variables. The others stay as in `z`."""
        whole = self.space

        def embed(points: np.ndarray) -> np.ndarray:
            embedded = z[None].repeat(len(points), axis=0)
            embedded[:, ~whole.discrete] = points
            return embedded

        self.space, self._embed = whole.real_part, embed
        try:
            yield
        finally:
            self.space, self._embed, self.status = whole, None, None

    def keep_jacobian(self, point: Point, matrix: np.ndarray) -> None:
        """For the result, if `point` is the best at which one has been computed."""
        shared = self.shared
        if shared.jacobian is None or shared.rank(point) < shared.rank(shared.jacobian.point):
            z = point.z if self._embed is None else self._embed(point.z[None])[0]
            shared.jacobian = Jacobian(point._replace(z=z), matrix.copy())

    def keep_gradient_model(self, model: Callable[[], GradientModel]) -> None:
        """For the report, if it covers all variables."""
        if self._embed is None:
            self.shared.gradient_model = model


Solver = Callable[[Context], Search[None]]


def norm(vector: np.ndarray) -> float:
    """The Euclidean norm, without the overhead of `np.linalg.norm`."""
    return math.sqrt(vector @ vector)
