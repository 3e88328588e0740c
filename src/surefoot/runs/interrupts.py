"""Ctrl-C, SIGTERM and SIGHUP as exceptions, so that a run is saved and its resources closed."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self


class Interrupts:
    """Inside the block, Ctrl-C raises `KeyboardInterrupt`, and the others `SystemExit(128 + n)`.

    Only the main thread receives signals, so in any other this does nothing.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._deferred = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Under nohup SIGHUP is ignored, and a service may have its own use for it.
            current = signal.getsignal(signal.SIGHUP)
            is_ours = isinstance(getattr(current, "__self__", None), Interrupts)
            if is_ours or current == signal.SIG_DFL:
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if kind is None:
            self._raise_if_received()  # One that some `except` clause swallowed.

    def deferred(self) -> contextlib.AbstractContextManager[None]:
        """A stretch that must finish, such as writing a checkpoint. A signal raises after it."""
        return self._deferring(True)

    def allowed(self) -> contextlib.AbstractContextManager[None]:
        """Inside `deferred`, a stretch of work that can be dropped at any point."""
        return self._deferring(False)

    @contextlib.contextmanager
    def _deferring(self, deferred: bool) -> Iterator[None]:
        outer, self._deferred = self._deferred, deferred
        try:
            self._raise_if_received()
            yield
        finally:
            self._deferred = outer
        self._raise_if_received()

    def _receive(self, number: int, _: object) -> None:
        # A closing terminal and `timeout` signal twice, which must not cut the clean-up short.
        if self._received is None or number == signal.SIGINT:
            self._received = number
            self._raise_if_received()

    def _raise_if_received(self) -> None:
        if self._received is None or self._deferred:
            return
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self._received)
