"""Real processes of each kind of run: killed, short of room, and started twice."""

import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from helpers import SMALL_FLAGS, contents, rows, same_checkpoint

NETWORKS = Path(__file__).parents[1] / "networks.py"
OFTEN = "--checkpoint-seconds 0.02"
LINES = {
    "ppo": f"train CartPole-v1 --steps 64k --eval-episodes 1 {' '.join(SMALL_FLAGS)} {OFTEN}",
    "meta": "meta-train navigation --iterations 300 --tasks 2 --episodes 2 --horizon 8 --epochs 1 "
    f"--hidden-sizes 8 --eval-tasks 2 --workers 1 {OFTEN}",
    "minimize": "minimize scipy.optimize:rosen --bounds -5:5 --dim 30 --budget 20k",
    "stream": "stream train --traces synthetic:8 --video 0.5,1,2 --chunks 12 --steps 100k "
    f"--playbacks 16 --minibatches 1 --hidden-sizes 8 {OFTEN}",
    "prune": f"prune {NETWORKS}:fixed --data data.npz --params 0.5 --search random "
    f"--candidates 1000 --seconds 3000 --curve 0 {OFTEN}",
}
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("kind", LINES)]


@pytest.fixture(autouse=True)
def _data(_in_an_empty_folder):
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(96, 3, 8, 8)))


def launch(line, **options):
    words = [sys.executable, "-m", "surefoot", *line.split()]
    return subprocess.Popen(
        words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process):
    said = process.communicate(timeout=300)[1]
    assert "Traceback" not in said
    return process.returncode, said


def log(kind, run):
    return Path(run, "evaluations.jsonl" if kind == "minimize" else "metrics.jsonl")


def outcome(kind, run):
    return log(kind, run).read_text() if kind == "minimize" else rows(run)


def wait_for(path, size, process):
    deadline = time.monotonic() + 200
    while not (path.exists() and path.stat().st_size >= size):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_after_ten_kills_and_a_full_disk_a_run_ends_as_an_unbroken_one(kind):
    assert finish(launch(f"{LINES[kind]} --out whole"))[0] == 0
    size, rng = log(kind, "whole").stat().st_size, random.Random(0)
    codes = {signal.SIGKILL: -9, signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGHUP: 129}
    signals = [signal.SIGKILL, *codes, *codes, signal.SIGKILL]
    line = f"{LINES[kind]} --out run"
    for turn, number in enumerate(signals):
        process = launch(line)
        reached = log(kind, "run").stat().st_size if log(kind, "run").exists() else 0
        goal = max(size * (turn + rng.random()) / 16, reached + 1)
        wait_for(log(kind, "run") if turn else Path("run"), goal * bool(turn), process)
        process.send_signal(number)
        assert finish(process)[0] == codes[number]
        line = "resume run"

    room = (int(0.9 * size),) * 2
    uncached = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, room)}
    code, said = finish(launch(line, env=uncached, **limited))
    assert (code, "error: Cannot write run/" in said) == (1, True)

    assert finish(launch(line))[0] == 0
    assert outcome(kind, "run") == outcome(kind, "whole")
    ours, theirs = contents("run"), contents("whole")
    assert ours.keys() == theirs.keys()
    assert ours.get("best.safetensors") == theirs.get("best.safetensors")
    assert kind == "minimize" or same_checkpoint("run", "whole")


def test_a_folder_has_one_writer(kind):
    first = launch(f"{LINES[kind]} --out run")
    try:
        wait_for(log(kind, "run"), 1, first)
        first.send_signal(signal.SIGSTOP)
        for line, why in {
            f"{LINES[kind]} --out run": "already holds",
            "resume run": "Another",
        }.items():
            code, said = finish(launch(line))
            assert (code, why in said) == (2, True)
    finally:
        first.kill()
        first.communicate()
