"""Workers in other processes on this machine, which may raise, die or hang."""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from typing import Any

from surefoot.base.errors import WorkerLostError
from surefoot.workers.polling import Poller
from surefoot.workers.pool import CLOSE_SECONDS
from surefoot.workers.programs import kill_group
from surefoot.workers.remote import WorkerJob, encode_request, hung, unwrap_reply

START_SECONDS = 60.0
"""Extra time for a new worker to import and build its object."""
_JAX_OPTIONS = ("jax_enable_x64", "jax_num_cpu_devices", "jax_compilation_cache_dir")


def cpu_jax_environment() -> dict[str, str]:
    """Variables with which a worker computes as this process would, and leaves GPUs alone."""
    variables = {"JAX_PLATFORMS": "cpu"}
    if (jax := sys.modules.get("jax")) is not None:
        values = {name: jax.config.values[name] for name in _JAX_OPTIONS}
        variables |= {name.upper(): str(x) for name, x in values.items() if x is not None}
    return variables


class ProcessWorker:
    """`timeout` is how many seconds one call may take.

    The process inherits `descriptors`, and has `environment` on top of this one's. With `cores`,
    it runs only on those. `busy_wait` is for calls that follow each other within microseconds.
    """

    def __init__(
        self,
        name: str,
        job: WorkerJob,
        timeout: float = math.inf,
        *,
        descriptors: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
        cores: Sequence[int] = (),
        busy_wait: bool = False,
    ) -> None:
        self.name, self._job, self._timeout = name, job, timeout
        self._descriptors, self._environment = descriptors, dict(environment or {})
        self._cores, self._busy_wait = cores, busy_wait
        self._deadline = math.inf
        self._start()

    def ready(self, seconds: float) -> bool:
        if not self._started and self._poller.wait(seconds):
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

    def terminate(self) -> None:
        """Interrupt the call in progress, with SIGTERM. Any thread may call this."""
        self._process.terminate()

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
            pass_fds=[theirs.fileno(), *self._descriptors],
            env=os.environ | self._environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        if self._cores:
            os.sched_setaffinity(self._process.pid, self._cores)
        self._poller = Poller(self._connection, self._busy_wait)
        self._started = False
        self._send(pickle.dumps((sys.path, self._job, self._busy_wait)))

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
        while not self._poller.wait(0.2):
            if self._process.poll() is not None:
                raise self._died()
            if time.monotonic() > self._deadline:
                raise hung(self.name, self._timeout)
        try:
            reply = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise self._died() from None
        return unwrap_reply(reply, self.name)

    def _died(self) -> WorkerLostError:
        self.stop(time.monotonic() + CLOSE_SECONDS)
        code = self._process.returncode
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        hint = " The system also does that when memory runs out." if code == -signal.SIGKILL else ""
        return WorkerLostError(f"{self.name} died ({how}).{hint}")
