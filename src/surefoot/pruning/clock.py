"""The time that a run has left, and its progress through phases that are not steps of the loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from surefoot.base.console import Notify, ignore_message
from surefoot.runs.progress import PLAIN_SECONDS

Item = TypeVar("Item")
IMPORTANCE_DEADLINE = 0.5
"""If the machine slows down, importance takes no more samples after this fraction of the time."""


class Clock:
    def __init__(
        self, seconds: float = math.inf, notify: Notify = ignore_message, began: float | None = None
    ) -> None:
        self.seconds, self.notify = seconds, notify
        self._began = self._reported = time.monotonic() if began is None else began
        self.importance_deadline = IMPORTANCE_DEADLINE * seconds

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def remaining(self) -> float:
        return self.seconds - self.elapsed

    def phase(self, label: str) -> Callable[[float], None]:
        """A function that takes the fraction done, and reports it every few seconds."""

        def advance(fraction: float) -> None:
            if time.monotonic() - self._reported >= PLAIN_SECONDS:
                self._reported = time.monotonic()
                self.notify(f"{label}  {fraction:.0%}  {self.elapsed:,.0f} s of {self.seconds:,g}")

        return advance

    def track(self, label: str, items: Sequence[Item], until: float = math.inf) -> Iterator[Item]:
        """The items, or at least the first and those that begin within `until` seconds."""
        advance = self.phase(label)
        for index, item in enumerate(items):
            if index and self.elapsed > until:
                return
            advance(index / len(items))
            yield item
