"""The time that this process spends compiling. It lives below JAX, so that runs can read it."""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from surefoot.base.console import Notify, ignore_message

LONG_SECONDS = 10.0

_total = 0.0
_counted_until = 0.0
_notify: ContextVar[Notify] = ContextVar("notify", default=ignore_message)


def total_compile_seconds() -> float:
    return _total


@contextlib.contextmanager
def announce_compilations(notify: Notify) -> Iterator[None]:
    """Tell `notify` when a compilation in this thread turns out to be a long one."""
    token = _notify.set(notify)
    try:
        yield
    finally:
        _notify.reset(token)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Count the block as a compilation. Overlaps between threads count once."""
    global _total, _counted_until
    message = "Still compiling. A large simulator or network can take a few minutes."
    timer = threading.Timer(LONG_SECONDS, _notify.get(), [message])
    timer.daemon, started = True, time.perf_counter()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        now = time.perf_counter()
        _total, _counted_until = _total + now - max(started, _counted_until), now
