"""The time that this process has spent compiling. It lives below JAX, so that runs can read it."""

import time

_total = 0.0
_counted_until = 0.0


def total_compile_seconds() -> float:
    return _total


def count_compilation(started: float) -> None:
    """Add the time since `started`, by `time.perf_counter`. Overlaps between threads count once."""
    global _total, _counted_until
    now = time.perf_counter()
    _total, _counted_until = _total + now - max(started, _counted_until), now
