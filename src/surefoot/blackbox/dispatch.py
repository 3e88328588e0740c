"""Handing out the points of searches one at a time, and bringing their values back in any order.

What is handed out depends only on the seed and on the order of asks and tells. So an optimiser is
restored by going through those again, and its file needs to know nothing about any method.
"""

import contextvars
import math
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.blackbox.merit import Merit
from surefoot.blackbox.search import Answer, Context, Point, Request, Rest, Search, Shared
from surefoot.blackbox.space import Space

Method = Sequence[Callable[[Context], Search[None]]]
"""Searches in order of priority. The last never ends, and begins by asking for samples."""

REMEMBERED = 100_000
"""A point among this many recent ones is not evaluated again, unless the objective is noisy."""
PATIENCE = 5_000
"""After this many known points in a row, the space counts as exhausted."""
_INDEX = attrgetter("index")


class Outcome(NamedTuple):
    """What an evaluation gave."""

    value: float
    """Infinite for a failure."""
    residuals: np.ndarray | None = None
    excess: np.ndarray | None = None
    """For each constraint, how far it is from holding; at most 0 if it does."""
    note: str | None = None
    """Where a command ran, or why an evaluation failed."""

    @property
    def rank(self) -> tuple[bool, float, float]:
        """Lower is better: a value before a failure, then feasible before infeasible."""
        return self.value == math.inf, self.violation, self.value

    @property
    def violation(self) -> float:
        return 0.0 if self.excess is None else float(self.excess.max(initial=0))


class Trial:
    __slots__ = ("at", "index", "lane", "number", "outcome", "request", "x")
    number: int
    """How many were handed out before it."""
    outcome: Outcome

    def __init__(self, x: np.ndarray, at: np.ndarray, index: int, request: Any, lane: Any) -> None:
        self.x, self.at, self.index, self.request, self.lane = x, at, index, request, lane


class Dispatcher:
    def __init__(self, space: Space, method: Method, seed: tuple[int, int], noisy: bool) -> None:
        origin = np.zeros(space.dim)
        self.shared = Shared(space, noisy, Point(origin, math.inf), origin)
        self._lanes = [
            _Lane(search, Context(self.shared, rng_for(seed[0], "search", seed[1], index)))
            for index, search in enumerate(method)
        ]
        self.asked, self.exhausted = 0, False
        self.best_x, self.best = space.x0, Outcome(math.inf)
        self.latest = self._lanes[0].context
        """That of the search whose point was handed out last."""
        self._known: dict[int, Outcome] = {}

    @property
    def has_more(self) -> bool:
        """Whether the batch that was last asked from has points left."""
        return any(lane.queue for lane in self._lanes if lane.context is self.latest)

    def ask(self) -> Trial:
        trial, repeats = self._next(), 0
        while not self.exhausted and (known := self._known.get(hash(trial.x.tobytes()))):
            trial.lane.receive(trial, known)
            trial, repeats = self._next(), repeats + 1
            self.exhausted = repeats == PATIENCE
        trial.number, self.latest = self.asked, trial.lane.context
        self.asked += 1
        return trial

    def tell(self, trial: Trial, outcome: Outcome) -> None:
        self._note(trial.x, trial.at, outcome)
        trial.lane.receive(trial, outcome)

    def learn(self, x: np.ndarray, outcome: Outcome) -> None:
        """Take in a point that no search asked for."""
        if self._note(x, self.shared.space.to_unit(x), outcome):
            self.shared.hint = self.shared.best

    def _note(self, x: np.ndarray, at: np.ndarray, outcome: Outcome) -> bool:
        shared = self.shared
        if not shared.noisy:
            if len(self._known) >= REMEMBERED // (1 if outcome.residuals is None else 100):
                self._known.clear()
            self._known[hash(x.tobytes())] = outcome
        if outcome.excess is None:
            better = outcome.value < self.best.value
        else:
            shared.constrained, better = True, outcome.rank < self.best.rank
        if better:
            self.best_x, self.best = x, outcome
            shared.best = Point(shared.space.clip(at), outcome.value, outcome.residuals)
        return better

    def _next(self) -> Trial:
        for lane in self._lanes:
            if (trial := lane.next()) is not None:
                return trial
        return lane.spare()


class _Lane:
    """One search, and the request that it waits on."""

    def __init__(self, search: Callable[[Context], Search[None]], context: Context) -> None:
        self.context, self._search, self._merit = context, search(context), Merit()
        self._quiet = contextvars.Context()  # Cheaper than entering np.errstate at every turn.
        self._quiet.run(np.seterr, all="ignore")  # Values may be huge or infinite; searches check.
        self._request: Request | None = None
        self._answer: Any = None
        self._resting = 0.0
        self.queue: deque[Trial] = deque()
        self._sampling: Any = None
        self._spares: list[Trial] = []
        self._got: list[Trial] = []
        self._out = self._needed = self._fresh = 0

    def next(self) -> Trial | None:
        while self._request is None:
            if self._resting:
                self._resting -= 1
                return None
            self._advance()
        if not self.queue:
            if self._request.more is None:
                return None
            self.queue += self._trials(self._request.more(), self._request)
        self._out += 1
        if self._out > self._needed:  # A batch grows to the number evaluated side by side.
            self._needed = self._out
        return self.queue.popleft()

    def spare(self) -> Trial:
        """A sample for the next batch, while the search waits for some particular point."""
        if not self._spares:
            self._spares += self._trials(self._sampling.more(), self._sampling)
        return self._spares.pop()

    def receive(self, trial: Trial, outcome: Outcome) -> None:
        trial.outcome = outcome
        self.context.shared.spent += 1
        self.context.spent += 1
        self._got.append(trial)
        if (request := trial.request) is self._request:
            self._out -= 1
            self._fresh += 1
            if self._fresh >= self._needed:
                self._conclude(request)  # type: ignore[arg-type]

    def _conclude(self, request: Request) -> None:
        if request.more is None and len(self._got) == 1:
            trials, self._got = self._got, []
        elif request.more is None:
            trials = sorted([t for t in self._got if t.request is request], key=_INDEX)
            self._got = [trial for trial in self._got if trial.request is not request]
        else:
            trials, self._got = [t for t in self._got if t.request.more == request.more], []
        values, residuals, excess, _ = zip(*(trial.outcome for trial in trials), strict=True)
        merits = np.array(values)
        if self.context.shared.constrained:
            width = max((len(row) for row in excess if row is not None), default=1)
            rows = [np.full(width, np.inf) if row is None else row for row in excess]
            merits = self._quiet.run(self._merit, merits, np.array(rows))
        points = request.points if request.more is None else np.array([t.at for t in trials])
        self._answer = Answer(points, merits, residuals)
        self._request = None
        self.queue.clear()

    def _advance(self) -> None:
        try:
            request = self._quiet.run(self._search.send, self._answer)
        except StopIteration:
            self._resting = math.inf
            return
        if isinstance(request, Rest):
            self._resting = request.evaluations
            return
        self._request, self._needed, self._out, self._fresh = request, len(request.points), 0, 0
        self.queue += self._trials(request.points, request)
        if request.more is not None:
            self._sampling, self._spares = request, []

    def _trials(self, points: np.ndarray, request: Request) -> list[Trial]:
        rows = self.context.space.to_x(points)
        return [Trial(rows[i], points[i], i, request, self) for i in range(len(points))]
