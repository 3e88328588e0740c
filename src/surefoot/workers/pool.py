"""A pool of workers, and their supervision: starting, restarting and closing them."""

import math
import time
from collections.abc import Iterable
from typing import Any, Protocol, Self

from surefoot.base.console import Notify, ignore_message
from surefoot.base.errors import WorkerError, WorkerLostError

CLOSE_SECONDS = 3.0
"""How long workers get to close what they have opened, before they are killed."""
READY_SECONDS = 120.0
"""How long to wait when no worker at all is ready."""


class Worker(Protocol):
    """Holds one object, and runs one call of its methods at a time."""

    def ready(self, seconds: float) -> bool:
        """Whether it has started, after waiting at most `seconds`."""

    def submit(self, method: str, *arguments: object) -> None:
        """Start a call, without waiting for it."""

    def result(self) -> Any:
        """Wait for what the call returns. Raises `WorkerLostError` if the worker has died."""

    def restart(self) -> None:
        """Start again with a new object."""

    def request_stop(self) -> None:
        """Ask it to close its object, without waiting."""

    def stop(self, deadline: float) -> None:
        """Wait for it to end until `time.monotonic()` reaches `deadline`, and then kill it."""


def not_ready_error() -> WorkerError:
    return WorkerError(
        f"No worker became ready within {READY_SECONDS:g} s. Check that the cluster is up and has "
        "room, and then resume."
    )


class WorkerPool:
    """Owns `workers`, and restarts those that fail, up to `max_restarts` times in all."""

    def __init__(
        self,
        workers: Iterable[Worker],
        *,
        notify: Notify = ignore_message,
    ) -> None:
        self.workers: list[Worker] = []
        self.max_restarts, self.restarts = math.inf, 0
        self._notify = notify
        try:
            for worker in workers:  # A generator may fail after it has started some.
                self.workers.append(worker)
        except BaseException:
            self.close()
            raise

    def restart(self, worker: Worker, error: WorkerError) -> None:
        """Restart a worker that failed with `error`, or raise if no restart is left."""
        if self.restarts >= self.max_restarts:
            raise WorkerError(f"{error}\nAll {self.max_restarts} worker restarts are used up.")
        self.restarts += 1
        limit = "" if self.max_restarts == math.inf else f" of {self.max_restarts}"
        self._notify(f"{error}\nRestarting it ({self.restarts}{limit}).")
        worker.restart()

    def ready_workers(self) -> list[Worker]:
        """The workers that have started. If there are none yet, this waits for one."""
        deadline, wait = time.monotonic() + READY_SECONDS, 0.0
        while time.monotonic() < deadline:
            if ready := [worker for worker in self.workers if self._is_ready(worker, wait)]:
                return ready
            wait = 0.05
        raise not_ready_error()

    def close(self, seconds: float = CLOSE_SECONDS) -> None:
        for worker in self.workers:
            worker.request_stop()
        deadline = time.monotonic() + seconds
        while self.workers:
            self.workers.pop().stop(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_ready(self, worker: Worker, seconds: float) -> bool:
        try:
            return worker.ready(seconds)
        except WorkerLostError as error:
            self.restart(worker, error)
            return False
