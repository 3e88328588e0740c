"""What a search is: a generator that yields the points it needs, and is sent their values.

So each method reads as the plain loop that it is, while `dispatch` deals with who evaluates what,
and in which order.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from surefoot.blackbox.space import Space

Returned = TypeVar("Returned")


class Request(NamedTuple):
    points: np.ndarray
    """Rows of unit coordinates."""
    more: Callable[[], np.ndarray] | None = None
    """For random samples, a source of more, which keeps idle workers busy. The answer is then in
    any order, and may hold late samples of earlier requests that had the same source."""


class Rest(NamedTuple):
    """Leave this many evaluations to the other search."""

    evaluations: int


class Answer(NamedTuple):
    points: np.ndarray
    values: np.ndarray
    """Infinite for a failure. With constraints, they include a penalty."""
    residuals: Sequence[np.ndarray | None]


Search = Generator[Request | Rest, Answer, Returned]


class Point(NamedTuple):
    at: np.ndarray
    value: float
    residuals: np.ndarray | None = None


class Status(NamedTuple):
    """What a search is doing, for the metrics and the report. All is in unit coordinates."""

    centre: np.ndarray
    size: float
    gradient: np.ndarray | None = None
    figures: dict[str, float] = {}  # noqa: RUF012


class Field(NamedTuple):
    """A learned gradient, and the box that it was learned in."""

    low: np.ndarray
    high: np.ndarray
    gradient: Callable[[np.ndarray], np.ndarray]
    value: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass
class Shared:
    """What all the searches of one optimiser know."""

    space: Space
    noisy: bool
    best: Point
    """The best point evaluated; before there is one, the start with an infinite value."""
    start: np.ndarray
    """The user's start, or a better point that they told of before the search began."""
    constrained: bool = False
    spent: int = 0
    restarts: int = 0
    pick: Point | None = None
    """With noise, the centre whose neighbours did best on average, and that average."""
    field: Callable[[], Field] | None = None
    hint: Point | None = None
    """A point from the user that beat the best, and that no search has followed up yet."""


@dataclass
class Context:
    """What one search has for itself."""

    shared: Shared
    rng: np.random.Generator
    spent: int = 0
    phase: str = "start"
    status: Callable[[], Status] | None = None
    space: Space = field(init=False)

    def __post_init__(self) -> None:
        self.space = self.shared.space


def evaluate(at: np.ndarray) -> Search[Point]:
    answer = yield Request(at[None])
    return Point(at, answer.values.item(), answer.residuals[0])


def begin(context: Context) -> Search[Point]:
    """Evaluate the start, and return it or any better point that the user told of."""
    shared = context.shared
    own = yield from evaluate(np.zeros(context.space.dim))
    told, shared.hint = shared.hint, None
    if told is None or told.value > shared.best.value:
        return own
    shared.start = told.at
    return own if told.residuals is None and own.residuals is not None else told


def length(vector: Any) -> float:
    return math.sqrt(vector @ vector)
