"""What a method provides in order to be run: an `Algorithm`, or else a `Driver` of its own."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from surefoot.base.console import Notify, ignore_message, log_message
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.config import RunConfig
from surefoot.runs.folder import read_last_checkpoint
from surefoot.runs.interrupts import Interrupts
from surefoot.runs.metrics import Metrics
from surefoot.runs.spec import RunSpec

State = TypeVar("State")
Value = TypeVar("Value")

Callback = Callable[[Metrics, Any], object]
"""Called after each update with its metrics and the current model. Returning True stops the run."""
CallbackLike = Callback | str | Sequence[Callback | str]
"""A callback, its name as `file.py:name`, or several of either."""


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What a method is given, beside its spec, when a run starts or resumes."""

    path: Path | None = None
    """The run folder. A new one is made only once the method has accepted its inputs."""
    resumed: bool = False
    progress: bool = False
    """Whether to show progress and notices."""
    listener: Notify | None = None
    """Receives the notices in place of stderr."""
    callback: CallbackLike | None = None
    """As the user gave it."""
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Whatever is entered here is closed however the run ends."""
    interrupts: Interrupts = field(default_factory=Interrupts)
    began: float = field(default_factory=time.monotonic)

    @property
    def notify(self) -> Notify:
        return self.listener or (log_message if self.progress else ignore_message)

    @cached_property
    def saved(self) -> Checkpoint | None:
        """The last checkpoint of a run that is resumed."""
        return read_last_checkpoint(self.path) if self.resumed and self.path else None


class RunResult(NamedTuple, Generic[Value]):
    value: Value
    """What the Python function returns."""
    summary: dict[str, Any]
    """What the command prints with --json."""


class Interval(NamedTuple):
    """Every `length` of the counter `unit`."""

    length: float | Fraction
    unit: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How long the loop runs an algorithm, and what it does along the way."""

    config: RunConfig
    total: float
    unit: str = "steps"
    """The counter that has to reach `total`."""
    finished: str | None = None
    """What `stopped_by` says when it has; by default `unit`."""
    evaluation: Interval | None = None
    """How often to evaluate, besides at the end; None for never."""
    displayed: Mapping[str, str] = field(default_factory=dict)
    """The metrics to show beside the progress bar, with their captions."""
    fit_to_max_seconds: bool = False
    """Whether `progress` reaches 1 at `max_seconds`, so that schedules finish in that time."""
    on_accelerator: bool = False
    can_vectorize: bool = False
    """Whether the method's `vectorize` can join this run with others."""
    reason_to_avoid_workers: Callable[[], str | None] = lambda: None
    """Why a sweep should not move such runs to workers unasked, if it should not."""


class Ending(NamedTuple):
    """How the loop ended."""

    stopped_by: str
    last_metrics: Metrics
    """The last value of each metric, also from before the run was resumed."""
    best: Checkpoint | None
    """The model that scored highest in evaluation."""
    final: Checkpoint | None = None
    """The model that the run ends on, if it is not the last one."""


class Algorithm(Protocol[State]):
    """A method says what a step is, and the loop does the rest.

    It is built as `Algorithm(spec, context, **inputs)`, where the keyword-only inputs are what
    `run.json` cannot hold. `step` leaves its state as it is, so an interrupted step is dropped.
    """

    spec: RunSpec
    """With everything resolved that the inputs decide."""
    plan: Plan

    def init(self, seed: int) -> State: ...

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        """One update. `progress` is the fraction of the run that came before it."""

    def evaluate(self, state: State) -> Metrics:
        return {}

    def save(self, state: State) -> Checkpoint: ...

    def restore(self, saved: Checkpoint) -> State: ...

    def counters(self, state: State) -> Mapping[str, float]:
        """How far it has come, in `steps` and in any other unit that the plan names."""

    def model(self, state: State) -> Any:
        """What callbacks get. If there is a `score`, it needs a `to_checkpoint` method."""

    def score(self, state: State, evaluation: Metrics) -> float | None:
        """By what the best model is chosen; None if this one is not a candidate."""
        return None

    def confirm_best(self, state: State, score: float, best: Checkpoint) -> tuple[bool, Metrics]:
        """Whether to end on `best`, now that the last state has a lower `score`; and why."""
        return False, {}

    def result(self, state: State, ending: Ending) -> RunResult[Any]:
        """The loop adds the counters, the times and `stopped_by` to the summary."""

    def save_inputs(self, folder: Path) -> None:
        """Write whatever else a new run needs in order to be resumed."""
        return


@runtime_checkable
class Driver(Protocol):
    """Runs a method: the training loop for an `Algorithm`, or black-box search's own."""

    spec: RunSpec

    def create_files(self, folder: Path) -> None:
        """Write the first files of a new run."""
        return

    def open_logs(self, folder: Path) -> None:
        """Check the files that the run appends to, and open them."""
        return

    def run(self, callback: Callback | None) -> RunResult[Any]: ...
