"""Waiting for a message without going to sleep, as waking up takes longer than a fast step."""

import os
import select
import time
from multiprocessing.connection import Connection

BUSY_SECONDS = 2e-3
PREEMPTED_SECONDS = 1e-3
BACK_OFF_SECONDS = 0.2


class Poller:
    """With `busy_wait`, it polls for a moment first, unless other programs want the core."""

    def __init__(self, connection: Connection, busy_wait: bool) -> None:
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._busy_from = 0.0 if busy_wait else float("inf")

    def wait(self, seconds: float | None) -> bool:
        """Whether a message came, or the other end closed, within `seconds`."""
        began = now = time.perf_counter()
        while seconds != 0 and self._busy_from <= now < began + BUSY_SECONDS:
            if self._poll.poll(0):
                return True
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > PREEMPTED_SECONDS:
                self._busy_from = now + BACK_OFF_SECONDS
        return bool(self._poll.poll(None if seconds is None else 1000 * seconds))
