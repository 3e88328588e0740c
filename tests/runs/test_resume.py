import os
import shutil
import signal
import time
from fractions import Fraction
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import surefoot
from surefoot.runs.checkpoint import read_checkpoint

from helpers import TASKS, contents, rows, same, same_checkpoint, train
from tasks import Counter

RUN = {
    "learning_rate_schedule": "linear",
    "eval_episodes": 2,
    "eval_every": 128,
    "entropy_decay": 0.9,
    "entropy_weight": 0.1,
}


def at_update(number, action):
    return lambda metrics, _: action() if metrics["update"] == number else None


def test_a_stopped_run_ends_bit_for_bit_where_an_unbroken_one_does():
    whole = train("CartPole-v1", 640, out="whole", **RUN)
    train("CartPole-v1", 640, out="parts", callback=at_update(3, lambda: True), **RUN)
    assert same(surefoot.resume("parts"), whole)
    assert same_checkpoint("parts", "whole")
    assert rows("parts") == rows("whole")
    assert same(surefoot.resume("parts"), whole)  # There is nothing left to do.


def test_what_a_killed_run_wrote_after_its_checkpoint_is_written_once():
    def snapshot():
        shutil.copytree("whole", "killed")
        with Path("killed/metrics.jsonl").open("a") as file:
            file.write('{"step": 38')
        Path("killed/.checkpoint.safetensors.1.partial").write_text("half")

    train(
        "CartPole-v1",
        640,
        out="whole",
        tensorboard=True,
        callback=at_update(2, lambda: True),
        **RUN,
    )
    surefoot.resume("whole", callback=at_update(5, snapshot))
    assert surefoot.report("killed").exists()
    surefoot.resume("killed")
    assert rows("killed") == rows("whole")
    assert contents("killed").keys() == contents("whole").keys()
    assert contents("killed")["best.safetensors"] == contents("whole")["best.safetensors"]
    events = EventAccumulator("killed/tensorboard").Reload().Scalars("value_loss")
    assert [event.step for event in events] == [row["step"] for row in rows("whole")]
    assert [event.value for event in events] == pytest.approx(
        [row["value_loss"] for row in rows("whole")]
    )


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_leaves_the_handlers_as_they_were(number, raised):
    handler = signal.getsignal(number)
    with pytest.raises(raised):
        train(Counter, 640, out="run", callback=at_update(3, lambda: os.kill(os.getpid(), number)))
    assert signal.getsignal(number) == handler
    assert read_checkpoint(Path("run/checkpoint.safetensors")).metadata["steps"] == 192
    surefoot.resume("run")
    assert [row["step"] for row in rows("run")] == list(range(64, 641, 64))


def test_a_signal_does_not_wait_for_a_slow_step():
    class Stuck(Counter):
        def step(self, action):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(600)

    with pytest.raises(KeyboardInterrupt):
        train(Stuck, out="run")
    assert rows("run") == []


@pytest.mark.parametrize(("seconds", "expected"), [(0, [64, 128]), (1000, [0, 0])])
def test_checkpoint_seconds_sets_how_often_it_saves(seconds, expected):
    saved = []

    def look(*_):
        saved.append(read_checkpoint(Path("run/checkpoint.safetensors")).metadata["steps"])

    train(Counter, out="run", checkpoint_seconds=seconds, callback=look)
    assert saved == expected


def test_max_seconds_stops_evaluates_and_can_be_resumed():
    train(Counter, 10**9, out="run", max_seconds=1e-6, eval_episodes=1)
    surefoot.resume("run")
    assert [(row["step"], row["eval_return"]) for row in rows("run")] == [(64, 5), (128, 5)]


def test_steps_is_the_new_total():
    train(Counter, out="run", env_kwargs={"length": 3})
    with pytest.raises(ValueError, match=r"at least the 128 already taken. Try steps=228"):
        surefoot.resume("run", 100)
    surefoot.resume("run", 320, callback=at_update(3, lambda: True))
    surefoot.resume("run")
    assert [(row["step"], row["episode_return"]) for row in rows("run")][-1] == (320, 3)
    seconds = [row["seconds"] for row in rows("run", timed=True)]
    assert seconds == sorted(seconds)


def test_arguments_that_cannot_be_saved_are_asked_for_not_dropped():
    kwargs = {"length": Fraction(3)}
    train(Counter, out="run", env_kwargs=kwargs)
    with pytest.raises(ValueError, match="env_kwargs held objects that cannot be saved"):
        surefoot.resume("run", 192, env=Counter)
    surefoot.resume("run", 192, env_kwargs=kwargs)
    surefoot.resume("run", 256, env=lambda: Counter(3))
    assert [row["episode_return"] for row in rows("run")] == [3] * 4


def test_a_file_that_moved_is_named_only_once():
    shutil.copy(TASKS, "old.py")
    train("old.py:Counter", out="run", env_kwargs={"length": 2})
    Path("old.py").rename("new.py")
    surefoot.resume("run", 192, env="new.py:Counter")
    assert "new.py:Counter" in Path("run/run.json").read_text()
    assert rows("run")[-1]["episode_return"] == 2


def test_a_failed_evaluation_keeps_the_update_before_it():
    broken = type("Broken", (Counter,), {"step": lambda *_: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        train(Counter, out="run", eval_env=broken, eval_episodes=1)
    assert same(surefoot.load("run"), train(Counter))
    assert len(rows("run")) == 2


def test_a_run_stopped_before_any_evaluation_still_has_a_best_policy():
    policy = train(Counter, 640, out="run", eval_episodes=1, callback=lambda *_: True)
    assert same(surefoot.load("run", best=True), policy)
