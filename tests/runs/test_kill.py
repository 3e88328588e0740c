"""A killed run leaves no worker behind."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from helpers import SMALL_FLAGS, TASKS, cli, rows

pytestmark = pytest.mark.slow


def launch(*arguments):
    line = [sys.executable, "-m", "surefoot", *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_stuck_worker_does_not_outlive_a_killed_parent():
    marker = Path("marker").resolve()
    flags = ["--workers", 2, "--steps", 256, "--env-kwargs", "fault=hang", f"marker={marker}"]
    with launch("train", f"{TASKS}:Faulty", "--out", "run", *flags, *SMALL_FLAGS) as process:
        wait_until(lambda: marker.exists() and marker.read_text())
        process.kill()

    def gone():
        state = subprocess.run(["ps", "-o", "stat=", "-p", marker.read_text()], capture_output=True)
        return state.stdout.strip()[:1] in (b"", b"Z")

    wait_until(gone)
    assert cli("resume", "run", "--workers", 1).returncode == 0
    assert [row["step"] for row in rows("run")] == [64, 128, 192, 256]
