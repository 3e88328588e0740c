"""What the one loop gives every kind of run: callbacks, time limits, TensorBoard and signals."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from surefoot import api
from surefoot.cli.main import run

from helpers import SMALL_FLAGS, rows

TESTS = Path(__file__).parents[1]
TRACES = "--traces synthetic:8"
LINES = {
    "ppo": f"train CartPole-v1 --steps 256 {' '.join(SMALL_FLAGS)}",
    "meta": "meta-train navigation --iterations 4 --tasks 2 --episodes 2 --horizon 8 --epochs 1 "
    "--hidden-sizes 8 --eval-tasks 2 --workers 1",
    "adapt": "adapt meta --updates 3 --episodes 2",
    "minimize": "minimize scipy.optimize:rosen --bounds -5:5 --dim 2 --budget 40",
    "stream": f"stream train {TRACES} --video 0.5,1,2 --chunks 12 --steps 700 --playbacks 16 "
    "--minibatches 1 --hidden-sizes 8",
    "stream-adapt": f"stream adapt stream {TRACES} --updates 4",
    "prune": f"prune {TESTS / 'networks.py'}:fixed --data data.npz --params 0.5 --search random "
    "--candidates 6 --seconds 3000 --curve 0",
}
CALLBACKS = """
import os, signal

def record(metrics, model):
    with open("steps.txt", "a") as file:
        print(metrics["step"], file=file)

def stop(metrics, model):
    return len(open("steps.txt").readlines()) == 2

def hang_up(metrics, model):
    os.kill(os.getpid(), signal.SIGHUP)
"""
# A search of hyperparameters has no loop of its own: its trials get these options.
pytestmark = pytest.mark.parametrize("kind", [kind for kind in api.KINDS if kind != "tune"])


@pytest.fixture(autouse=True)
def _inputs(_in_an_empty_folder):
    Path("callbacks.py").write_text(CALLBACKS)
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(96, 3, 8, 8)))
    for name in ("meta", "stream"):
        shutil.copytree(TESTS / "fixtures" / "format-1" / name, name)


@pytest.fixture
def summary(capsys):
    def command(line):
        assert run([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return command


def recorded_steps():
    return list(map(int, Path("steps.txt").read_text().split()))


def test_a_callback_stops_it_and_resuming_ends_where_an_unbroken_run_does(kind, summary):
    whole = summary(f"{LINES[kind]} --out whole --callback callbacks.py:record")
    expected = recorded_steps()
    assert len(expected) > 2
    Path("steps.txt").unlink()

    both = "--callback callbacks.py:record --callback callbacks.py:stop"
    stopped = summary(f"{LINES[kind]} --out run {both} --tensorboard --checkpoint-seconds 0")
    assert (stopped["kind"], stopped["stopped_by"]) == (kind, "callback")
    assert recorded_steps() == expected[:2]

    assert summary("resume run --callback callbacks.py:record")["stopped_by"] == whole["stopped_by"]
    assert recorded_steps() == expected
    assert rows("run") == rows("whole")
    events = EventAccumulator("run/tensorboard").Reload()
    logged = {event.step for tag in events.Tags()["scalars"] for event in events.Scalars(tag)}
    assert logged >= {row["step"] for row in rows("run")}


def test_max_seconds_stops_it(kind, summary):
    stopped = summary(f"{LINES[kind]} --out run --max-seconds 1e-6")
    assert stopped["stopped_by"] == "max_seconds"
    assert summary("resume run --max-seconds 1000")["stopped_by"] != "max_seconds"


def test_a_hangup_saves_it(kind, summary, capsys):
    handler = signal.getsignal(signal.SIGHUP)
    callbacks = "--callback callbacks.py:record --callback callbacks.py:hang_up"
    with pytest.raises(SystemExit) as stop:
        run(f"{LINES[kind]} --out run --checkpoint-seconds 1000 {callbacks}".split())
    assert stop.value.code == 129
    assert "surefoot resume run" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGHUP) == handler
    summary("resume run --callback callbacks.py:record")
    first, second, *_ = recorded_steps()
    assert second > first  # The step before the signal was kept, and is not repeated.
