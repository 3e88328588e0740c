"""Runs on four simulated devices, against one. `test_devices.py` starts each."""

import sys

import jax
import numpy as np
import pytest

import surefoot
from surefoot.ppo import blocks

from compiled_tasks import Walk
from helpers import rows, same, small, train
from tasks import Aim


def assert_as_on_one(env, **settings):
    settings |= {"num_envs": 8, "eval_episodes": 2}
    one, four = (train(env, 384, out=f"on-{n}", devices=n, **settings) for n in (1, 4))
    for ours, theirs in zip(rows("on-4"), rows("on-1"), strict=True):
        for name, value in theirs.items():
            assert ours[name] == (value and pytest.approx(value, rel=1e-3, abs=1e-5)), name
    for ours, theirs in zip(*map(jax.tree.leaves, (four.agent, one.agent)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    return four


def compiled():
    unbroken = assert_as_on_one("Pendulum-v1")
    settings = {"num_envs": 8, "eval_episodes": 2, "devices": 4}
    train("Pendulum-v1", 384, out="stopped", callback=lambda *_: True, **settings)
    assert same(surefoot.resume("stopped"), unbroken)

    with surefoot.PPO("Pendulum-v1", small(**settings)) as ppo:
        state, env = ppo.init(), ppo.collector.env
        arguments = env.env.params, state[:2], blocks._inputs(ppo, state, 0, 1, 1), np.int32(1)
        with ppo.devices.use():
            lowered = jax.jit(blocks._train_block).lower(env, *ppo.devices.put(arguments))
            program = lowered.compile().as_text()
    assert "all-reduce" in program
    assert "f32[16,2,3]" in program  # A device's rollout has two of the eight environments.


def recurrent_and_curious():
    assert_as_on_one(Walk, recurrent=True, lstm_size=4, sequence_length=4, curiosity="rnd")


def gymnasium():
    assert_as_on_one(Aim)


def sweep():
    surefoot.sweep(Walk, 128, seeds=2, config=small(devices=4), vectorize=True, out="sweep")
    train(Walk, 128, seed=1, out="alone")
    assert rows("sweep/seed-1")[0] == pytest.approx(rows("alone")[0], abs=1e-5)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("passed")
