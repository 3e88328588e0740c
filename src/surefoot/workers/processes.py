"""Workers in other processes on this machine, which may raise, die or hang."""

import contextlib
import math
import pickle
import select
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from typing import Any

from surefoot.base.errors import WorkerError, WorkerLostError
from surefoot.workers.pool import CLOSE_SECONDS
from surefoot.workers.programs import kill_group
from surefoot.workers.remote import WorkerJob, encode_request, unwrap_reply

START_SECONDS = 60.0
"""Extra time for a new worker to import and build its object."""


class ProcessWorker:
    """`timeout` is how many seconds one call may take."""

    def __init__(self, name: str, job: WorkerJob, timeout: float = math.inf) -> None:
        self.name, self._job, self._timeout = name, job, timeout
        self._deadline = math.inf
        self._start()

    def ready(self, seconds: float) -> bool:
        if not self._started and self._poller.poll(1000 * seconds):
            self._wait_until_started()
        return self._started

    def submit(self, method: str, *arguments: object) -> None:
        self._send(encode_request(method, arguments))

    def result(self) -> Any:
        if not self._started:
            self._wait_until_started()
        return self._receive()

    def restart(self) -> None:
        self.stop(time.monotonic() + 1)
        self._start()

    def request_stop(self) -> None:
        self._connection.close()

    def stop(self, deadline: float) -> None:
        self.request_stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        kill_group(self._process)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        # A fresh interpreter, since JAX deadlocks after a fork. In its own session it misses the
        # terminal's Ctrl-C, and can be killed together with whatever it started.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "surefoot.workers.serve", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)
        self._started = False
        self._send(pickle.dumps((sys.path, self._job)))

    def _wait_until_started(self) -> None:
        self._deadline += START_SECONDS
        self._receive()
        self._started, self._deadline = True, time.monotonic() + self._timeout

    def _send(self, data: bytes) -> None:
        self._deadline = time.monotonic() + self._timeout
        with contextlib.suppress(OSError):  # If it has died, `_receive` says so.
            self._connection.send_bytes(data)

    def _receive(self) -> Any:
        # A process that the worker started may hold the pipe open, so also watch the worker.
        while not self._poller.poll(200):
            if self._process.poll() is not None:
                raise self._died()
            if time.monotonic() > self._deadline:
                raise WorkerError(
                    f"{self.name} hung: no answer within {self._timeout:g} s. If it is only slow, "
                    "raise step_timeout; to carry on after a hang, set worker_restarts."
                )
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise self._died() from None
        return unwrap_reply(reply, self.name)

    def _died(self) -> WorkerLostError:
        self.stop(time.monotonic() + CLOSE_SECONDS)
        code = self._process.returncode
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        hint = " The system also does that when memory runs out." if code == -signal.SIGKILL else ""
        return WorkerLostError(f"{self.name} died ({how}).{hint}")
