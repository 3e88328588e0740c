"""Progress: a live bar on a terminal or in a notebook, and otherwise plain lines on stderr."""

import contextlib
import sys
import time
from typing import TYPE_CHECKING, Self, TextIO, cast

from surefoot.base.console import log_message
from surefoot.runs.notebook import NotebookBar, in_notebook

if TYPE_CHECKING:
    import rich.progress

PLAIN_SECONDS, NOTEBOOK_SECONDS = 5.0, 0.25


class Progress:
    def __init__(
        self, label: str, done: float, total: float, *, shown: bool = True, unit: str = "steps"
    ) -> None:
        self._label, self._total, self._shown, self._unit = label, total, shown, unit
        self._first = self._done = self._last_printed = done
        self._status = ""
        self._started = self._printed = time.monotonic()
        self._bar: "rich.progress.Progress | None" = None
        self._cell: NotebookBar | None = None

    def __enter__(self) -> Self:
        if self._shown and in_notebook():
            self._cell = NotebookBar(self._label, self._done / self._total)
        elif self._shown and _stderr_is_terminal():
            self._bar = _make_bar()
            self._task = self._bar.add_task(
                self._label, completed=int(self._done), total=self._total, status=""
            )
            self._bar.start()
        return self

    def advance(self, done: float, status: str) -> None:
        self._done, self._status = done, status
        interval = PLAIN_SECONDS if self._cell is None else NOTEBOOK_SECONDS
        if self._bar is not None:
            total = max(done, self._total)
            self._bar.update(self._task, completed=done, total=total, status=self._tail())
        elif self._shown and time.monotonic() - self._printed >= interval:
            self._print()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif self._shown and self._done > self._last_printed:
            self._print()

    def _tail(self) -> str:
        elapsed = time.monotonic() - self._started
        if self._unit == "seconds":  # Work that finishes early counts as all of its time.
            spent = min(self._done, self._first + elapsed)
            return f"{spent:,.0f} s of at most {self._total:,.0f}  {self._status}"
        rate = (self._done - self._first) / elapsed
        pace = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        of = "" if self._unit == "steps" else f" of {self._total:,}"
        return f"{self._done:,}{of} {self._unit}  {pace}/s  {self._status}".rstrip()

    def _print(self) -> None:
        self._printed, self._last_printed = time.monotonic(), self._done
        fraction = min(self._done / self._total, 1)
        if self._cell is not None:
            self._cell.update(fraction, self._tail())
        else:
            log_message(f"{self._label}  {fraction:.0%}  {self._tail()}")


def _stderr_is_terminal() -> bool:
    return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()


class _TolerantStderr:
    """Stands between the bar and a terminal that may close."""

    def __init__(self) -> None:
        self._stream = sys.stderr
        self.encoding, self.isatty = self._stream.encoding, self._stream.isatty

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()

    def flush(self) -> None:
        """`write` has done so."""


def _make_bar() -> "rich.progress.Progress":
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=console.Console(file=cast(TextIO, _TolerantStderr())),
        redirect_stdout=False,
        refresh_per_second=5,
    )
