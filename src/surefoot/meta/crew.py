"""Sharing a round's tasks among workers that may come and go.

A worker keeps the batches of its tasks. If it is lost, the others play those tasks again from
the same weights and seeds, so the result is the same, and a new worker joins when it is ready.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from surefoot.base.errors import WorkerError, WorkerLostError
from surefoot.meta.objective import Weighting
from surefoot.meta.runner import Assignment, Outcome
from surefoot.meta.weights import Start

WAIT_SECONDS = 120.0
"""How long to wait when no worker at all is ready."""
LOSSES = 3
"""A round gives up when it has lost this many times as many workers as there are."""


class Hand(Protocol):
    """One worker, which answers one call of a `Runner`'s method at a time."""

    def ready(self, seconds: float) -> bool: ...

    def ask(self, method: str, *arguments: Any) -> None: ...

    def answer(self) -> Any: ...

    def close(self) -> None: ...


class Crew:
    def __init__(
        self, hands: Sequence[Hand], hire: Callable[[], Hand], notify: Callable[[str], None]
    ) -> None:
        self.hands, self._hire, self._notify = list(hands), hire, notify
        self._working: list[Hand] = []
        self._round: tuple[Start, Sequence[Assignment]]
        self._holders: dict[int, Hand] = {}
        self._losses = 0

    def play(self, start: Start, assignments: Sequence[Assignment], *, keep: bool) -> list[Outcome]:
        """Each task's outcome. With `keep`, `gradient` goes on from these batches."""
        self._losses = 0
        if keep:
            self._round, self._holders = (start, assignments), {}
        outcomes = self._play(start, dict(enumerate(assignments)), keep)
        return [outcomes[index] for index in range(len(assignments))]

    def gradient(self, start: Start, weighting: Weighting) -> np.ndarray:
        """The mean over the kept tasks."""
        played_from, assignments = self._round
        waiting, total = dict(enumerate(assignments)), np.float64(0)
        while waiting:
            lost = {i: task for i, task in waiting.items() if self._holders[i] not in self._working}
            self._play(played_from, lost, keep=True)
            shares = {
                hand: [i for i in waiting if self._holders[i] is hand] for hand in self._working
            }
            for hand, answer in self._call(shares, waiting, "gradient", start, weighting):
                total = total + answer
                waiting = {i: task for i, task in waiting.items() if i not in shares[hand]}
        return np.asarray(total / len(assignments))

    def close(self) -> None:
        for hand in self.hands:
            hand.close()

    def _play(self, start: Start, waiting: dict[int, Assignment], keep: bool) -> dict[int, Outcome]:
        outcomes: dict[int, Outcome] = {}
        while places := [index for index in waiting if index not in outcomes]:
            self._muster()
            # In stretches, not in turns: families often draw their kinds of task in turns.
            stretches = np.array_split(places, len(self._working))
            shares = {hand: s.tolist() for hand, s in zip(self._working, stretches, strict=True)}
            for hand, answer in self._call(shares, waiting, "play", start, keep):
                outcomes.update(zip(shares[hand], answer, strict=True))
                if keep:
                    self._holders.update(dict.fromkeys(shares[hand], hand))
        return outcomes

    def _call(
        self,
        shares: dict[Hand, list[int]],
        assignments: dict[int, Assignment],
        method: str,
        start: Start,
        last: Any,
    ) -> list[tuple[Hand, Any]]:
        """The answers of the workers that lived to give one."""
        busy = [hand for hand, share in shares.items() if share]
        for hand in busy:
            hand.ask(method, start, [assignments[index] for index in shares[hand]], last)
        answers = []
        for hand in busy:
            try:
                answers.append((hand, hand.answer()))
            except WorkerLostError as error:
                self._replace(hand, error)
        return answers

    def _muster(self) -> None:
        """Take on the workers that have become ready; if there are none, wait for one."""
        pause = 0.05
        for _ in range(round(WAIT_SECONDS / pause / len(self.hands))):
            for hand in [hand for hand in self.hands if hand not in self._working]:
                try:
                    if hand.ready(0 if self._working else pause):
                        self._working.append(hand)
                except WorkerLostError as error:
                    self._replace(hand, error)
            if self._working:
                return
        raise WorkerError(
            f"No worker became ready within {WAIT_SECONDS:g} s. Check that the cluster is up and "
            "has a free CPU, then resume the run."
        )

    def _replace(self, hand: Hand, error: WorkerLostError) -> None:
        self._losses += 1
        if self._losses > LOSSES * len(self.hands):
            raise WorkerError(f"{error} That makes {self._losses} in one iteration, so it stops.")
        self._notify(f"{error} Its tasks are redone, and it is replaced.")
        hand.close()
        self._working = [other for other in self._working if other is not hand]
        self.hands[self.hands.index(hand)] = self._hire()
