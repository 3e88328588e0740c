"""External programs that never outlive this process, even if it is killed."""

import contextlib
import os
import signal
import subprocess
import sys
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
            return process.wait(timeout if self._tell_watchdog(process.pid) else 0)
        finally:
            kill_group(process)
            self._tell_watchdog(process.pid)

    def close(self) -> None:
        """Kill the programs that are running, and any that start later."""
        self._watchdog.communicate()

    def _tell_watchdog(self, group: int) -> bool:
        """False once the runner is closed."""
        assert self._watchdog.stdin is not None
        try:
            self._watchdog.stdin.write(b"%d\n" % group)
        except (OSError, ValueError):
            return False
        return True


def kill_group(leader: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
