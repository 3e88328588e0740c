"""Environments that move to workers by themselves, and workers that are stepped in turns."""

import os
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete

import surefoot
from surefoot.envs import auto_vec_env, subproc_vec_env
from surefoot.envs.auto_vec_env import count_processes
from surefoot.envs.factory import EnvFactory
from surefoot.envs.subproc_vec_env import SubprocVecEnv

from helpers import TASKS, same, small
from tasks import Anything, Counter


@pytest.fixture
def always_pays(monkeypatch):
    """And the workers take over at the step after they are started."""
    monkeypatch.setattr(auto_vec_env, "count_processes", lambda *_: 2)
    ready = SubprocVecEnv.ready

    def wait(self):
        while not ready(self):
            time.sleep(0.01)
        return True

    monkeypatch.setattr(SubprocVecEnv, "ready", wait)


def collect(env, notices=None, **settings):
    """Three rollouts, and what steps the environments at the end."""
    notify = print if notices is None else notices.append
    with surefoot.PPO(env, small(backend="gymnasium", **settings), notify=notify) as ppo:
        state, batches = ppo.init(), []
        for _ in range(3):
            state, batch = ppo.collect(state)
            batches.append(batch)
            ppo.collector._turns = 3
        return (batches, state.runner), getattr(ppo.pool, "_envs", ppo.pool)


@pytest.mark.usefixtures("always_pays")
@pytest.mark.parametrize("name", ["CartPole-v1", "Taxi-v4"])
def test_workers_take_over_in_mid_episode_and_nothing_changes(name):
    env = EnvFactory.of(name, {"max_episode_steps": 40})  # First episodes are cut before and after.
    shared, envs = collect(env)
    assert isinstance(envs, SubprocVecEnv)
    assert len(envs.identities) == 2  # This process keeps its share.
    assert same(shared, collect(env, workers=0)[0])


@pytest.mark.usefixtures("always_pays")
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("lambda _, r: r + os.getpid()", "gave other results in a worker"),
        (f"lambda _, r: r / (os.getpid() == {os.getpid()})", "ZeroDivisionError"),
    ],
    ids=["unseeded", "fails"],
)
def test_an_environment_that_a_worker_cannot_repeat_stays_here(code, reason, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "import os, gymnasium\n"
        f"class Own(gymnasium.RewardWrapper): reward = {code}\n"
        "def make(): return Own(gymnasium.make('CartPole-v1'))\n"
    )
    name = f"{tmp_path}/own.py:make"
    policy = surefoot.train(name, 128, config=small())
    assert reason in capsys.readouterr().err
    assert same(policy, surefoot.train(name, 128, config=small(workers=0)))


@pytest.mark.usefixtures("always_pays")
def test_users_code_stays_where_a_callback_could_reach_into_it(capsys):
    surefoot.train(f"{TASKS}:Counter", 128, config=small(), callback=lambda *_: None)
    assert "To use them anyway, set workers" in capsys.readouterr().err
    for env in (Counter, f"{TASKS}:Reporter", lambda: gymnasium.make("CartPole-v1")):
        factory = EnvFactory.of(env)
        assert not EnvFactory(**vars(factory) | {"runs_without_callbacks": True}).is_movable


def test_code_that_the_program_imported_or_changed_stays_here(monkeypatch):
    assert not EnvFactory(
        **vars(EnvFactory.of("tasks:Counter")) | {"runs_without_callbacks": True}
    ).is_movable
    factory = EnvFactory.of("Pendulum-v1")
    assert factory.is_movable
    monkeypatch.setattr("gymnasium.envs.classic_control.pendulum.DEFAULT_Y", 3.0)
    assert not factory.is_movable


@pytest.mark.parametrize(
    ("seconds", "busy", "size", "steps", "count"),
    [
        (50e-6, 50e-6, 8, 1e8, 1),  # The exchange would cost more than it saves.
        (800e-6, 800e-6, 16, 1e6, 4),
        (800e-6, 800e-6, 16, 1e4, 1),  # The run is over too soon.
        (800e-6, 800e-6, 6, 1e6, 3),  # A fourth would leave the largest share at 2.
        (0.16, 0.001, 16, 1e4, 16),  # It waits, so cores do not limit it.
        (0.16, 0.16, 16, 1e4, 4),
    ],
)
def test_the_number_of_processes_on_four_cores(seconds, busy, size, steps, count, monkeypatch):
    monkeypatch.setattr(auto_vec_env, "available_cores", lambda: 4)
    assert count_processes(seconds, busy, size, steps) == count


def test_groups_that_step_in_turns_give_the_same_rollouts(monkeypatch):
    monkeypatch.setattr(subproc_vec_env, "available_cores", lambda: 1)

    def make():
        return Anything(Box(-1, 1, (3,), np.float32), MultiDiscrete([2, 3]), masks="info")

    settings = {"recurrent": True, "lstm_size": 4}
    in_turns, envs = collect(make, workers=3, **settings)
    assert [group.envs for group in envs.groups(3)] == [slice(0, 2), slice(2, 3), slice(3, 4)]
    assert same(in_turns, collect(make, workers=0, **settings)[0])
