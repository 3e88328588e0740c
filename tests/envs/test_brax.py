"""Brax needs an older MuJoCo than the other tests, so `make test-slow` gives it its own set-up."""

import dataclasses
import os

import jax
import numpy as np
import pytest

import surefoot
from surefoot.base.errors import InputError
from surefoot.envs.factory import EnvFactory
from surefoot.envs.packed import pack_env
from surefoot.envs.vec_env import VecEnvOptions

if "brax" not in os.environ.get("SUREFOOT_REQUIRE_PACKAGES", ""):
    pytest.importorskip("brax")

from brax import envs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Brax System")]
CONFIG = surefoot.PPOConfig(num_envs=4, rollout_steps=32, minibatch_size=32, epochs=1)


@pytest.mark.parametrize("live", [False, True])
def test_a_fall_is_a_termination_and_the_time_limit_a_truncation(live):
    env, kwargs = "brax/inverted_pendulum", {"backend": "spring", "max_episode_steps": 16}
    if live:
        env, kwargs = envs.create("inverted_pendulum", episode_length=16, backend="spring"), {}
    with surefoot.PPO(env, dataclasses.replace(CONFIG, num_envs=32), env_kwargs=kwargs) as ppo:
        batch = ppo.collect(ppo.init())[1]
    np.testing.assert_array_equal(batch.terminated, np.abs(batch.successor[..., 1]) > 0.2)
    assert batch.terminated.any()
    assert (batch.truncated & ~batch.terminated).any()
    starts = batch.observation[1:][batch.ended[:-1]]
    assert len(np.unique(starts, axis=0)) == len(starts)  # Brax's own autoreset would repeat them.


def test_a_run_trains_resumes_and_evaluates():
    kwargs = {"max_episode_steps": 5}
    surefoot.train("brax/fast", 128, out="run", config=CONFIG, env_kwargs=kwargs)
    policy = surefoot.resume("run", 256)
    assert surefoot.evaluate(policy, "brax/fast", 2, env_kwargs=kwargs).lengths == [5, 5]


def test_the_backend_is_an_argument():
    factory = EnvFactory.of("brax/hopper", {"backend": "mjx"})
    env = factory.make(0)
    assert (env.env.backend, env.max_episode_steps, env.label) == ("mjx", 1000, "brax/hopper")
    packed = pack_env(env, VecEnvOptions(True, True), factory)
    assert (packed.observations.size, packed.actions.size) == (11, 3)
    assert jax.tree.leaves(packed.shapes.state)


def test_what_cannot_be_used_is_refused():
    with pytest.raises(InputError, match="already batched"):
        surefoot.train(envs.create("fast", batch_size=4))
    with pytest.raises(InputError, match="Did you mean hopper"):
        surefoot.train("brax/Hopper")
    with pytest.raises(InputError, match="cannot be made with"):
        surefoot.train("brax/hopper", env_kwargs={"backend": "bullet"})
