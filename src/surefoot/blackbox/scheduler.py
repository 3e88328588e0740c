"""Handing out a solver's points one at a time, and bringing their values back in any order."""

import contextvars
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from surefoot.blackbox.evaluation import Evaluation
from surefoot.blackbox.solvers.augmented_lagrangian import AugmentedLagrangian
from surefoot.blackbox.solvers.base import Context, Request, Response, Skip, Solver

EXTERNAL = -1
"""The trial number of a point that no solver asked for."""
WARM_START = -2
"""The trial number of a point from a warm start, which costs no budget."""


@dataclass(slots=True, eq=False)
class Trial:
    """A point to evaluate, in the user's coordinates."""

    x: np.ndarray
    number: int = EXTERNAL
    """For a solver's point, how many were handed out before it."""


class SolverTrial(Trial):
    """Row `row` of a solver's request."""

    __slots__ = ("evaluation", "request", "row", "scheduler", "z")
    evaluation: Evaluation

    def __init__(
        self, x: np.ndarray, z: np.ndarray, row: int, request: Request, scheduler: "Scheduler"
    ) -> None:
        self.x, self.z, self.row, self.request, self.scheduler = x, z, row, request, scheduler


class Scheduler:
    """One running solver, and the request that it waits on."""

    _sampling_request: Request
    """The last request that had a sampler."""

    def __init__(self, solver: Solver, context: Context) -> None:
        self.context, self._space = context, context.space
        self.queue: deque[SolverTrial] = deque()
        """The request's points that have not been handed out."""
        self._send: Callable[..., Request | Skip] = solver(context).send
        self._lagrangian = AugmentedLagrangian()
        # Values may be huge or infinite, which solvers check for. This silences NumPy's warnings
        # at less cost than entering np.errstate for each request.
        self._quiet = contextvars.Context()
        self._quiet.run(np.seterr, all="ignore")
        self._request: Request | None = None
        self._response: Response | None = None
        self._skips = 0.0
        self._speculative: list[SolverTrial] = []
        self._finished: list[SolverTrial] = []
        self._in_flight = self._received = self._needed = 0

    def next_trial(self) -> SolverTrial | None:
        """None while the solver skips its turn, or waits for particular points."""
        while self._request is None:
            if self._skips:
                self._skips -= 1
                return None
            self._resume_solver()
        if not self.queue:
            if self._request.sampler is None:
                return None
            self.queue += self._make_trials(self._request.sampler(), self._request)
        self._in_flight += 1
        if self._in_flight > self._needed:  # A population grows to the number of parallel workers.
            self._needed = self._in_flight
        return self.queue.popleft()

    def speculative_sample(self) -> SolverTrial:
        """A sample for the next generation, while the solver waits for some particular point."""
        if not self._speculative:
            request = self._sampling_request
            assert request.sampler is not None
            self._speculative = self._make_trials(request.sampler(), request)
        return self._speculative.pop()

    def receive(self, trial: SolverTrial, evaluation: Evaluation) -> None:
        trial.evaluation = evaluation
        self.context.shared.nfev += 1
        self.context.nfev += 1
        self._finished.append(trial)
        if trial.request is self._request:
            self._in_flight -= 1
            self._received += 1
            if self._received >= self._needed:
                self._respond(trial.request)

    def _respond(self, request: Request) -> None:
        finished, self._finished = self._finished, []
        points = request.points
        if request.sampler is not None:
            trials = [trial for trial in finished if trial.request.sampler == request.sampler]
            points = np.array([trial.z for trial in trials])
        elif len(finished) == 1:
            trials = finished
        else:
            trials = [trial for trial in finished if trial.request is request]
            trials.sort(key=attrgetter("row"))
            self._finished = [trial for trial in finished if trial.request is not request]
        raw_values, residuals, gs, *_ = zip(*(trial.evaluation for trial in trials), strict=True)
        values, shared = np.array(raw_values), self.context.shared
        if shared.constrained:
            gs = tuple(trial.evaluation.inequalities for trial in trials)
            if request.sampler is not None:
                count = max((len(g) for g in gs if g is not None), default=1)
                rows = np.array([np.full(count, np.inf) if g is None else g for g in gs])
                values = self._quiet.run(self._lagrangian, values, rows - shared.tolerances)
        self._response = Response(points, values, residuals, gs)
        self._request = None
        self.queue.clear()

    def _resume_solver(self) -> None:
        try:
            request = self._quiet.run(self._send, self._response)
        except StopIteration:
            self._skips = math.inf
            return
        if isinstance(request, Skip):
            self._skips = request.evaluations
            return
        self._request = request
        self._needed = len(request.points)
        self._in_flight = self._received = 0
        self.queue += self._make_trials(request.points, request)
        if request.sampler is not None:
            self._sampling_request = request
            self._speculative = []

    def _make_trials(self, points: np.ndarray, request: Request) -> list[SolverTrial]:
        xs = self._space.to_x(points)
        return [SolverTrial(xs[row], points[row], row, request, self) for row in range(len(points))]
