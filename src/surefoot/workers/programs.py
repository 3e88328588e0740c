"""External programs that never outlive this process, even if it is killed."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

# It reads the id of each process group as it starts and again as it ends. Its input closes when
# this process ends, however that happens, and it then kills the groups that are left.
_WATCHDOG = """
import contextlib, os, signal, sys
running = set()
for line in sys.stdin:
    running ^= {int(line)}
for group in running:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
"""


class ProgramRunner:
    """Runs each program in a process group of its own. Several threads may call `run` at once."""

    def __init__(self) -> None:
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False

    def run(
        self,
        arguments: Sequence[str],
        *,
        cwd: Path,
        stdout: IO[bytes],
        stderr: IO[bytes],
        timeout: float | None,
    ) -> int:
        """The exit code. Whatever the program started is killed when it ends.

        Raises `OSError` if it cannot start, and `subprocess.TimeoutExpired` after `timeout`.
        """
        process = subprocess.Popen(
            arguments,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            with self._lock:
                if self._closed:
                    kill_group(process)
                self._running.add(process)
                self._tell_watchdog(process)
            return process.wait(timeout)
        finally:
            kill_group(process)
            with self._lock:
                if process in self._running:
                    self._running.remove(process)
                    self._tell_watchdog(process)

    def close(self) -> None:
        """Kill the programs that are running, and any that start later."""
        with self._lock:
            if not self._closed:
                self._closed = True
                for process in self._running:
                    kill_group(process)
                self._watchdog.kill()  # Its input may not close, if this process has forked.
                self._watchdog.communicate()

    def _tell_watchdog(self, process: subprocess.Popen[bytes]) -> None:
        assert self._watchdog.stdin is not None
        if not self._closed:
            with contextlib.suppress(BrokenPipeError):  # Someone killed it; programs still run.
                self._watchdog.stdin.write(b"%d\n" % process.pid)


def kill_group(leader: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
