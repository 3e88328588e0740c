"""Workers in this process. They share an object, which stays its owner's to close."""

import contextlib
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any


def available_cores() -> int:
    """Those that this process may run on, within any limit that its container sets."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # The quota is "max" where there is none.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count or 1, math.ceil(quota / period))
    return count or 1


class InlineWorker:
    """Works in the calling thread, inside `result`. Put it first, so that others work meanwhile."""

    _result: Callable[[], Any]

    def __init__(self, target: object) -> None:
        self._target = target

    def ready(self, seconds: float) -> bool:
        return True

    def submit(self, method: str, *arguments: object) -> None:
        self._result = partial(getattr(self._target, method), *arguments)

    def result(self) -> Any:
        return self._result()

    def restart(self) -> None:
        """It cannot be lost, so there is nothing to restart."""

    def request_stop(self) -> None:
        """It holds nothing of its own."""

    def stop(self, deadline: float) -> None:
        """It holds nothing of its own."""


class ThreadWorker(InlineWorker):
    """For work that releases the global interpreter lock, as compiled code does."""

    def __init__(self, target: object) -> None:
        super().__init__(target)
        self._thread = ThreadPoolExecutor(1)

    def submit(self, method: str, *arguments: object) -> None:
        self._result = self._thread.submit(getattr(self._target, method), *arguments).result

    def stop(self, deadline: float) -> None:
        self._thread.shutdown()
