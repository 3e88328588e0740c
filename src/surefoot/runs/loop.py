"""The training loop: time limits, evaluation, the best model, checkpoints and callbacks."""

import math
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any, Generic

from surefoot.base.checks import check_total
from surefoot.base.compile_time import announce_compilations, total_compile_seconds
from surefoot.base.console import warn
from surefoot.base.errors import StorageError
from surefoot.base.text import format_number
from surefoot.runs.algorithm import Algorithm, Callback, Ending, RunContext, RunResult, State
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint
from surefoot.runs.folder import CHECKPOINT, FINAL
from surefoot.runs.logger import RunLogger
from surefoot.runs.metrics import Metrics
from surefoot.runs.progress import Progress
from surefoot.runs.tensorboard import import_tensorboard


class TrainingLoop(Generic[State]):
    """Steps an algorithm until there is a reason to stop, and saves it however it ends."""

    def __init__(self, algorithm: Algorithm[State], context: RunContext) -> None:
        self.algorithm, self._context = algorithm, context
        self._compiled_before = total_compile_seconds()
        self.spec = algorithm.spec
        if context.saved is None:
            self.state = algorithm.init(self.spec.seed)
        else:
            self.state = algorithm.restore(context.saved)
        self.plan = algorithm.plan
        if self.plan.config.tensorboard:
            import_tensorboard()
            if context.path is None:
                warn("tensorboard=True has no effect without out.")
        self._logger: RunLogger | None = None
        self._last_metrics: Metrics = {}
        self._best: Checkpoint | None = None
        saved = context.saved
        self._final = saved.part(FINAL) if saved and FINAL in saved.metadata else None

    def check_new_total(self) -> None:
        check_total(self.plan.unit, self.plan.total, self._completed(self.state))

    def create_files(self, folder: Path) -> None:
        write_checkpoint(folder / CHECKPOINT, self._checkpoint())
        self.algorithm.save_inputs(folder)

    def open_logs(self, folder: Path) -> None:
        last = self._context.saved or Checkpoint({}, {})
        self._logger = logger = RunLogger(folder, last, self.plan.config)
        self._context.resources.callback(logger.close)
        self._last_metrics, self._best = logger.last_metrics, logger.best

    def run(self, callback: Callback | None) -> RunResult[Any]:
        with self._context.interrupts.deferred():
            for _ in self.updates(callback):
                pass
        return self.result()

    def updates(self, callback: Callback | None) -> Generator[float, None, None]:
        """Train, yielding the fraction that is done between updates. Signals must be deferred.

        However it ends, and also if it is closed, the run is saved.
        """
        plan, context, logger = self.plan, self._context, self._logger
        done = self._completed(self.state)
        bar = Progress(self.spec.label, done, plan.total, shown=context.progress, unit=plan.unit)
        try:
            with bar:
                self._stopped_by = yield from self._train(callback, bar)
        except StorageError:  # A row may be missing, and the last checkpoint has all its own.
            logger = None
            raise
        finally:
            if logger is not None:
                logger.save(self._checkpoint())

    def result(self) -> RunResult[Any]:
        """Once `updates` has ended."""
        stopped_by, context = self._stopped_by, self._context
        ending = Ending(stopped_by, self._last_metrics, self._best, self._final)
        value, summary = self.algorithm.result(self.state, ending)
        common = {
            **self.algorithm.counters(self.state),
            "seconds": time.monotonic() - context.began,
            "compile_seconds": total_compile_seconds() - self._compiled_before,
            "stopped_by": stopped_by,
        }
        return RunResult(value, common | summary)

    def _train(self, callback: Callback | None, bar: Progress) -> Generator[float, None, str]:
        """Returns why it stopped. Signals raise only where the work in hand can be dropped."""
        algorithm, plan, allowed = self.algorithm, self.plan, self._context.interrupts.allowed
        began, limit = time.monotonic(), plan.config.max_seconds or math.inf
        first = position = self._completed(self.state)
        finished = plan.finished or plan.unit
        stopped_by = finished if position >= plan.total else None
        while stopped_by is None:
            started, compiling = time.monotonic(), total_compile_seconds()
            with allowed(), announce_compilations(self._context.notify):
                state, metrics = algorithm.step(self.state, position / plan.total)
            now = time.monotonic()
            duration = now - started - (total_compile_seconds() - compiling)

            before, position = position, self._completed(state)
            if position >= plan.total:
                stopped_by = finished
            elif plan.fit_to_max_seconds:
                position = max(position, first + (plan.total - first) * (now - began) / limit)
                stopped_by = "max_seconds" if position >= plan.total else None
            elif now + duration > began + limit:
                stopped_by = "max_seconds"

            final = None
            if plan.evaluation and (stopped_by or self._evaluation_due(state, before, position)):
                try:
                    metrics |= self._evaluate(state)
                except Exception:  # The step itself was sound. After a signal, both are redone.
                    self._accept(state, metrics, bar)
                    raise
                if stopped_by == finished:  # After an error here, `resume` redoes the step.
                    final = self._confirmed_best(state, metrics)
            self._accept(state, metrics, bar, final)

            with allowed():
                stop = callback is not None and callback(metrics, algorithm.model(state))
            if stop and stopped_by is None:
                stopped_by = "callback"
                if plan.evaluation and self._best is None:
                    self._last_metrics |= self._evaluate(state)
            if stopped_by is None:
                yield position / plan.total
        return stopped_by

    def _evaluation_due(self, state: State, before: float, after: float) -> bool:
        """Whether the step to `state`, which moved the run from `before` to `after`, has one."""
        assert self.plan.evaluation is not None
        length, unit = self.plan.evaluation
        if unit != self.plan.unit:
            before, after = (self.algorithm.counters(s)[unit] for s in (self.state, state))
        return after // length > before // length

    def _evaluate(self, state: State) -> Metrics:
        algorithm = self.algorithm
        with self._context.interrupts.allowed(), announce_compilations(self._context.notify):
            evaluation = algorithm.evaluate(state)
        score = algorithm.score(state, evaluation)
        if score is not None and (self._best is None or score >= self._best.metadata["score"]):
            about = Checkpoint({}, {"score": score, "steps": algorithm.counters(state)["steps"]})
            self._best = best = algorithm.model(state).to_checkpoint() | about
            if self._logger is not None:
                self._logger.save_best(best)
        return evaluation

    def _confirmed_best(self, state: State, metrics: Metrics) -> Checkpoint | None:
        """The best model, if the run is to end on it. What decided that is added to `metrics`."""
        score, best = self.algorithm.score(state, metrics), self._best
        if score is None or best is None or score >= best.metadata["score"]:
            return None
        with self._context.interrupts.allowed(), announce_compilations(self._context.notify):
            is_confirmed, measured = self.algorithm.confirm_best(state, score, best)
        metrics |= measured
        return best if is_confirmed else None

    def _accept(
        self, state: State, metrics: Metrics, bar: Progress, final: Checkpoint | None = None
    ) -> None:
        """Make `state` the one that the run continues from."""
        if self._logger is not None:
            self._logger.log(metrics)
        self.state, self._final = state, final
        if self._logger is not None and self._logger.checkpoint_due:
            self._logger.save(self._checkpoint())
        last = self._last_metrics
        last |= {name: value for name, value in metrics.items() if value is not None}
        displayed = self.plan.displayed.items()
        status = (f"{caption} {format_number(last[k])}" for k, caption in displayed if k in last)
        bar.advance(self._completed(state), "  ".join(status))

    def _completed(self, state: State) -> float:
        return self.algorithm.counters(state)[self.plan.unit]

    def _checkpoint(self) -> Checkpoint:
        steps = self.algorithm.counters(self.state)["steps"]
        saved = self.algorithm.save(self.state) | Checkpoint({}, {"steps": steps})
        return saved if self._final is None else saved | self._final.nested(FINAL)
