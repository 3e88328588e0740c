"""Ctrl-C and SIGTERM, held back while a run is being written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self


class Interrupts:
    """Inside the block, a signal raises only within `allowed()`, or else when the block ends.

    Ctrl-C raises `KeyboardInterrupt`, and SIGTERM `SystemExit(143)`.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._allowed = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if kind is None:
            self._raise_if_received()

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """A stretch of work that can be dropped at any point."""
        self._allowed = True
        try:
            self._raise_if_received()  # Also one that some `except` clause swallowed.
            yield
        finally:
            self._allowed = False

    def _receive(self, number: int, _: object) -> None:
        self._received = number
        if self._allowed:
            self._raise_if_received()

    def _raise_if_received(self) -> None:
        if self._received is not None:
            self._allowed = False
            if self._received == signal.SIGINT:
                raise KeyboardInterrupt
            raise SystemExit(128 + self._received)
