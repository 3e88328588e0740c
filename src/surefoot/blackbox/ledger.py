"""A search with its books: what is pending, what was told, and what the answer is so far."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.blackbox.dispatch import Outcome, Trial
from surefoot.blackbox.journal import EARLIER, UNASKED, Entry, Journal
from surefoot.blackbox.problem import Problem


class Ledger:
    def __init__(self, problem: Problem, *, replayable: bool, epoch: int = 0) -> None:
        self.problem, self.epoch, self._replayable = problem, epoch, replayable
        self.dispatcher = problem.dispatcher(epoch)
        self.journal = Journal(len(problem.space.x0), replayable=replayable)
        self.pending: dict[int, Trial] = {}
        self.nfev = self.failures = 0
        self.listener: Callable[[Entry], None] | None = None
        self._checked, self._checks = b"", list[Outcome]()
        self._lengths: tuple[int, int] | None = None

    @classmethod
    def restored(
        cls, problem: Problem, entries: Callable[[], Iterable[Entry]], *, replayable: bool
    ) -> tuple["Ledger", bool]:
        """The search after `entries`, and whether it is exactly where it was.

        It may not be, under another release or processor. It then starts afresh from those
        evaluations, so none is lost.
        """
        epoch = max((entry.epoch for entry in entries()), default=0)
        ledger = cls(problem, replayable=replayable, epoch=epoch)
        if all(map(ledger._replay, entries())):
            return ledger, True
        ledger = cls(problem, replayable=replayable, epoch=epoch + 1)
        for entry in entries():
            ledger._replay(entry)
        return ledger, False

    def ask(self) -> Trial:
        trial = self.dispatcher.ask()
        self.pending[trial.number] = trial
        return trial

    def tell(self, trial: Trial, outcome: Outcome) -> None:
        """`trial` is pending, or else one of `unasked`."""
        self.check(outcome)
        if trial.number >= 0:
            del self.pending[trial.number]
            self.dispatcher.tell(trial, outcome)
        else:
            self._learn(trial.x, outcome)
        self._enter(self.epoch, self.dispatcher.asked, trial.number, trial.x, outcome)

    def unasked(self, x: np.ndarray, *, earlier: bool = False) -> Trial:
        trial = Trial(x, x, 0, None, None)
        trial.number = EARLIER if earlier else UNASKED
        return trial

    def check(self, outcome: Outcome) -> None:
        """Refuse an outcome whose shape differs from the others'."""
        _, residuals, excess, _ = outcome
        if (
            residuals is None and excess is None and self._lengths is None
        ) or outcome.value == math.inf:
            return
        lengths = (0 if residuals is None else len(residuals), 0 if excess is None else len(excess))
        first = self._lengths = self._lengths or lengths
        if first[1] != lengths[1] or (first[0] != lengths[0] and first[0] and lengths[0]):
            raise InputError(
                f"An evaluation gave {lengths[0]} residuals and {lengths[1]} constraint values, "
                f"and an earlier one {first[0]} and {first[1]}. Their numbers must not change."
            )
        self._lengths = max(first, lengths)

    @property
    def recommendation(self) -> np.ndarray:
        pick = self.dispatcher.shared.pick
        if pick is None or not self.problem.noisy:
            return self.dispatcher.best_x
        return self.problem.space.to_x(pick.at[None])[0]

    def answer(self) -> dict[str, Any]:
        """The fields of a result that describe its point."""
        x, best, extra = self.recommendation, self.dispatcher.best, dict[str, Any]()
        if self.problem.noisy:
            checks = self._checks if self._checked == x.tobytes() else []
            values, pick = [check.value for check in checks], self.dispatcher.shared.pick
            error = np.std(values, ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
            extra = {"fun_error": float(error), "reevaluations": len(values)}
            if checks:
                parts = (
                    None if part[0] is None else np.mean(part, axis=0)
                    for part in list(zip(*checks, strict=True))[1:3]
                )
                best = Outcome(float(np.mean(values)), *parts)
            elif pick is not None:
                best = Outcome(pick.value)
        extra |= {} if best.residuals is None else {"residuals": best.residuals.copy()}
        extra |= {} if best.excess is None else {"maxcv": best.violation}
        fun = best.value if best.value < math.inf else math.nan
        return {"x": x.copy(), "fun": fun, "nfev": self.nfev} | extra

    def _learn(self, x: np.ndarray, outcome: Outcome) -> None:
        if self.problem.noisy and x.tobytes() == self.recommendation.tobytes():
            if self._checked != x.tobytes():
                self._checked, self._checks = x.tobytes(), []
            self._checks += [outcome] if outcome.value < math.inf else []
        self.dispatcher.learn(x, outcome)

    def _enter(self, epoch: int, asked: int, trial: int, x: Any, outcome: Outcome) -> None:
        if trial != EARLIER:
            self.nfev += 1
            self.failures += outcome.value == math.inf
        self.journal.add(epoch, asked, trial, x, outcome)
        if self.listener is not None:
            self.listener(Entry(epoch, asked, trial, x, outcome))

    def _replay(self, entry: Entry) -> bool:
        """Whether the search asked for the same point again."""
        if entry.epoch < self.epoch:
            if entry.x is not None:
                self.dispatcher.learn(entry.x, entry.outcome)
            self._enter(*entry)
            return True
        while self.dispatcher.asked < entry.asked:
            self.ask()
        if entry.trial < 0:
            trial = self.unasked(entry.x, earlier=entry.trial == EARLIER)  # type: ignore[arg-type]
        elif (trial := self.pending.get(entry.trial)) is None:  # type: ignore[assignment]
            return False
        elif entry.x is not None and entry.x.tobytes() != trial.x.tobytes():
            if self.problem.space.distance(trial.x, entry.x) > 1:
                return False
            trial.x = entry.x
        self.tell(trial, entry.outcome)
        return True
