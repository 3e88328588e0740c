"""Workers on this machine: the calling thread, other threads, and other processes."""

import math
import os
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import cloudpickle

from surefoot.envs.workers import CLOSE_SECONDS, Worker
from surefoot.meta.runner import Runner

MAX_WORKERS = 8


def local_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_WORKERS)


class OwnHand:
    """Works in the calling thread, when asked for its answer. It must be a crew's first."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._work: Callable[[], Any]

    def ready(self, seconds: float) -> bool:
        return True

    def ask(self, method: str, *arguments: Any) -> None:
        self._work = partial(getattr(self._runner, method), *arguments)

    def answer(self) -> Any:
        return self._work()

    def close(self) -> None:
        """The runner is its owner's to close."""


class ThreadHand(OwnHand):
    """For compiled families: they hold no state, and XLA lets go of the interpreter's lock."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._thread = ThreadPoolExecutor(1)
        self._future: Future[Any]

    def ask(self, method: str, *arguments: Any) -> None:
        self._future = self._thread.submit(getattr(self._runner, method), *arguments)

    def answer(self) -> Any:
        return self._future.result()

    def close(self) -> None:
        self._thread.shutdown()


class ProcessHand:
    """`job` builds a `Remote` there, once the files in `sources` have been imported."""

    def __init__(self, label: str, sources: list[str], job: bytes) -> None:
        self._worker = Worker(f"A worker of {label}", sources, job, math.inf)

    def ready(self, seconds: float) -> bool:
        if started := self._worker.has_answered(seconds):
            self._worker.receive()
        return started

    def ask(self, method: str, *arguments: Any) -> None:
        self._worker.send(("call", cloudpickle.dumps((method, arguments))))

    def answer(self) -> Any:
        return pickle.loads(self._worker.receive())

    def close(self) -> None:
        self._worker.stop(time.monotonic() + CLOSE_SECONDS)


class Remote:
    """A runner at the far end of a pipe or of Ray. Tasks may be users' objects, so bytes travel."""

    greeting = None

    def __init__(self, *arguments: Any) -> None:
        self._runner = Runner.build(*arguments)

    def call(self, request: bytes) -> bytes:
        method, arguments = pickle.loads(request)
        return pickle.dumps(getattr(self._runner, method)(*arguments))

    def close(self) -> None:
        self._runner.close()
