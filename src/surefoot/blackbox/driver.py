"""The loop of `minimize`: supplying points while there is budget, and deciding when to stop."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.base.errors import RunError
from surefoot.base.text import format_number
from surefoot.blackbox import evaluators
from surefoot.blackbox.command import Command
from surefoot.blackbox.dispatch import Outcome, Trial
from surefoot.blackbox.evaluators import Deliver, Supply
from surefoot.blackbox.job import Job
from surefoot.blackbox.ledger import Ledger
from surefoot.blackbox.outcomes import Objective
from surefoot.blackbox.results import brief_result
from surefoot.runs.progress import Progress

FIRST_FAILURES = 10
"""The run stops if this many commands or exceptions fail before anything has given a value."""
Evaluate = Callable[[Supply, Deliver], None]


def open_evaluator(job: Job, objective: Objective, stack: contextlib.ExitStack) -> Evaluate:
    if job.vectorized:
        size = None if job.vectorized is True else job.vectorized
        return lambda *both: evaluators.in_batches(objective, size, *both)
    if job.executor is None and job.width == 1:
        return lambda *both: evaluators.one_by_one(objective, *both)
    width = min(job.width, job.budget)
    evaluate: Any = objective
    if job.executor is None and not isinstance(job.fun, Command):
        names = [job.fun, *job.constraints]
        evaluate = stack.enter_context(evaluators.processes(objective, width, names))
    executor = job.executor or stack.enter_context(evaluators.threads(width))
    return lambda *both: evaluators.side_by_side(evaluate, executor, width, *both)


class Driver:
    def __init__(
        self,
        job: Job,
        ledger: Ledger,
        objective: Objective,
        callback: Callable[[Any], Any] | None,
        run: Path | None,
    ) -> None:
        self._job, self._ledger, self._callback, self._run = job, ledger, callback, run
        self._objective, self._first, self._spare = objective, ledger.nfev, 0
        self._redo = list(ledger.pending.values())
        """What was being evaluated when the run last stopped."""
        self._began, self._issued, self._failed = time.monotonic(), ledger.nfev, 0
        self._last, self._seconds = job.budget, job.max_seconds
        self._reason: str | None = None
        self._bar: Progress | None = None
        self._show_at = 0.0

    def run(self, evaluate: Evaluate, shown: bool) -> str:
        """Returns why it stopped."""
        job, ledger = self._job, self._ledger
        reserve = min(max(job.budget // 20, 3), 100, job.budget // 2) if job.problem.noisy else 0
        if reserve:
            self._last, self._spare = job.budget - reserve, 4 * job.width
            self._seconds = job.max_seconds and 0.95 * job.max_seconds
        self._check_target()
        with Progress(job.label, ledger.nfev, job.budget, shown=shown, unit="evaluations") as bar:
            self._bar = bar if shown else None
            evaluate(self._supply, self._deliver)
            reason = self._reason or "budget"
            if reserve and reason != "callback":  # Fresh values, which took no part in the choice.
                self._last = min(job.budget, ledger.nfev + reserve)
                self._seconds, self._reason, self._spare = job.max_seconds, None, 0
                x = self._feasible_recommendation()
                evaluate(lambda _: ledger.unasked(x) if self._may_issue() else None, self._deliver)
            self._show()
        return reason

    def _feasible_recommendation(self) -> np.ndarray:
        """An average of samples may lie just outside; it is drawn towards one that does not."""
        ledger, shared = self._ledger, self._ledger.dispatcher.shared
        if shared.constrained and (pick := shared.pick) and not ledger.dispatcher.best.violation:
            for share in (0, *np.logspace(-4, 0, 13)):
                shared.pick = pick._replace(at=pick.at + share * (shared.best.at - pick.at))
                if np.all(np.asarray(self._objective.slack(ledger.recommendation)) >= 0):
                    break
        return ledger.recommendation

    def _may_issue(self) -> bool:
        if self._seconds and not self._reason:
            # With noise, the time of a few evaluations is kept for judging the result.
            stretch = 1 + min(self._spare / max(self._issued - self._first, 1), 1)
            if stretch * (time.monotonic() - self._began) >= self._seconds:
                self._reason = "max_seconds"
        if self._reason or self._issued >= self._last:
            return False
        self._issued += 1
        return True

    def _supply(self, same_batch: bool) -> Trial | None:
        ledger = self._ledger
        if (same_batch and not (self._redo or ledger.dispatcher.has_more)) or not self._may_issue():
            return None
        if self._redo:
            return self._redo.pop(0)
        trial = ledger.ask()
        if ledger.dispatcher.exhausted:
            self._reason = "exhausted"
            return None
        return trial

    def _deliver(self, trial: Trial, outcome: Outcome) -> None:
        ledger = self._ledger
        ledger.tell(trial, outcome)
        if outcome.note is not None and ledger.failures == ledger.nfev:
            self._count_failure(outcome.note)
        if self._job.target is not None and trial.number >= 0:
            self._check_target()
        if self._callback is not None:
            try:
                stop = self._callback(brief_result(ledger))
            except StopIteration:
                stop = True
            if isinstance(stop, bool | np.bool_) and stop:
                self._reason = self._reason or "callback"
        if self._bar is not None and time.monotonic() > self._show_at:
            self._show()

    def _check_target(self) -> None:
        dispatcher, target = self._ledger.dispatcher, self._job.target
        best = dispatcher.shared.pick if self._job.problem.noisy else dispatcher.best
        if target is not None and best and best.value <= target and not dispatcher.best.violation:
            self._reason = self._reason or "target"

    def _count_failure(self, note: str) -> None:
        self._failed += 1
        if self._failed == FIRST_FAILURES or self._ledger.nfev == self._job.budget:
            kept = f" They are logged in {self._run}." * (self._run is not None)
            raise RunError(
                f"The first {self._failed} evaluations all failed.{kept} If only some points can "
                f"work, start from one, or give NaN for the others. The last failure:\n{note}"
            )

    def _show(self) -> None:
        if self._bar is not None:
            self._show_at = time.monotonic() + 0.1
            self._bar.advance(
                self._ledger.nfev, f"best {format_number(self._ledger.answer()['fun'])}"
            )
