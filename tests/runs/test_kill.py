"""Real processes, stopped at arbitrary moments."""

import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from helpers import SMALL_FLAGS, TASKS, cli, contents, rows, same_checkpoint

pytestmark = pytest.mark.slow
STEPS = 64 * 1200
TRAIN = [
    "train",
    "CartPole-v1",
    "--steps",
    STEPS,
    *SMALL_FLAGS,
    "--eval-episodes",
    1,
    "--checkpoint-seconds",
    0.02,
]


def launch(*arguments):
    line = [sys.executable, "-m", "surefoot", *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def logged():
    file = Path("run/metrics.jsonl")
    return file.stat().st_size if file.exists() else 0


def test_a_run_survives_any_signal_at_any_moment():
    assert cli(*TRAIN, "--out", "whole").returncode == 0
    with launch(*TRAIN, "--out", "run") as process:
        wait_until(Path("run").exists)
        process.kill()
    rng = random.Random(0)
    codes = {signal.SIGKILL: -9, signal.SIGINT: 130, signal.SIGTERM: 143}
    for number in [*codes, *codes, signal.SIGKILL, signal.SIGKILL]:
        goal = logged() + rng.randrange(30_000)
        with launch("resume", "run") as process:
            wait_until(lambda goal=goal: logged() > goal)
            time.sleep(rng.random() / 100)
            process.send_signal(number)
        assert process.returncode == codes[number]
    assert cli("resume", "run").returncode == 0
    assert rows("run") == rows("whole")
    assert same_checkpoint("run", "whole")
    assert contents("run")["best.safetensors"] == contents("whole")["best.safetensors"]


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


def test_running_out_of_room_part_way_through_a_row_loses_nothing():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    uncached = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    done = cli(*TRAIN, "--out", "run", preexec_fn=limit, env=uncached)
    assert done.returncode == 1
    assert "error: Cannot write run/metrics.jsonl" in done.stderr
    assert "Traceback" not in done.stderr
    assert cli("resume", "run").returncode == 0
    assert [row["step"] for row in rows("run")] == list(range(64, STEPS + 1, 64))
