"""Progress on stderr: a live bar on a terminal, plain lines otherwise."""

import sys
import time
from typing import Any, Self

from surefoot.base.console import log_message

PLAIN_SECONDS = 5.0


class Progress:
    def __init__(
        self, label: str, done: int, total: int, *, shown: bool = True, unit: str = "steps"
    ) -> None:
        self._label, self._total, self._shown, self._unit = label, total, shown, unit
        self._first = self._done = self._told = done
        self._status = ""
        self._started = self._printed = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        if self._shown and sys.stderr.isatty():
            self._bar = _make_bar()
            self._bar.add_task(self._label, completed=self._done, total=self._total, status="")
            self._bar.start()
        return self

    def advance(self, done: int, status: str) -> None:
        self._done, self._status = done, status
        if self._bar is not None:
            self._bar.update(0, completed=done, total=max(done, self._total), status=self._tail())
        elif self._shown and time.monotonic() - self._printed >= PLAIN_SECONDS:
            self._print()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif self._shown and self._done > self._told:
            self._print()

    def _tail(self) -> str:
        if self._unit == "seconds":
            return f"{self._done:,} of {self._total:,} s  {self._status}"
        rate = (self._done - self._first) / (time.monotonic() - self._started)
        pace = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        of = "" if self._unit == "steps" else f" of {self._total:,}"
        return f"{self._done:,}{of} {self._unit}  {pace}/s  {self._status}".rstrip()

    def _print(self) -> None:
        self._printed, self._told = time.monotonic(), self._done
        log_message(f"{self._label}  {min(self._done / self._total, 1):.0%}  {self._tail()}")


def _make_bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=5,
    )
