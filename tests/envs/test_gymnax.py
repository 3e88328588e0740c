"""`make test-slow` runs these on gymnax 1.x too, beside Brax."""

import sys

import gymnax
import jax
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper, LogWrapper

import surefoot
from surefoot.base.errors import InputError, MissingExtraError
from surefoot.envs.factory import EnvFactory
from surefoot.envs.packed import pack_env
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.ppo.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore:scatter inputs", "ignore:Explicitly requested")
SMALL = {"num_envs": 4, "rollout_steps": 32, "minibatch_size": 32, "epochs": 1, "eval_episodes": 2}


def collect(env, **kwargs):
    with surefoot.PPO(env, surefoot.PPOConfig(**SMALL), env_kwargs=kwargs) as ppo:
        assert ppo.backend == "compiled"
        return ppo.collect(ppo.init())[1]


def test_a_fall_is_a_termination_and_the_time_limit_a_truncation():
    batch = collect("gymnax/CartPole-v1", max_episode_steps=16)
    fallen = np.abs(batch.successor[..., 2]) > np.radians(12)
    np.testing.assert_array_equal(batch.terminated, fallen)
    assert fallen.any()
    for env in range(4):
        ends = np.flatnonzero(batch.ended[:, env])
        lengths = np.diff(ends, prepend=-1)
        np.testing.assert_array_equal(
            batch.truncated[ends, env], (lengths == 16) > fallen[ends, env]
        )
    assert batch.truncated.any()
    assert np.abs(batch.observation[1:][batch.ended[:-1]]).max() <= 0.05


def test_a_step_is_gymnaxs_own():
    ours = EnvFactory.of("gymnax/Pendulum-v1", {"g": 3.0}).make(0)
    theirs, params = gymnax.make("Pendulum-v1")
    key, action, params = jax.random.key(0), np.ones(1, np.float32), params.replace(g=3.0)
    state = theirs.reset(key, params)[1]
    observation, _, reward, *_ = theirs.step(key, state, action, params)
    outcome = jax.jit(ours.step)(key, state, action, ours.params)
    np.testing.assert_allclose(outcome.observation, observation, rtol=1e-6)
    np.testing.assert_allclose(outcome.reward, reward, rtol=1e-6)


@pytest.mark.slow
def test_a_live_environment_keeps_its_wrappers_params_and_preset():
    env, params = gymnax.make("Breakout-MinAtar")
    live = LogWrapper(FlattenObservationWrapper(env)), params.replace(max_steps_in_episode=3)
    assert EnvFactory.of(live).task == "gymnax/Breakout-MinAtar"
    assert EnvFactory.of(lambda: live).make(0).observation_space.shape == (400,)
    batch = collect(live)
    assert (batch.truncated[2::3].all(), batch.truncated.sum()) == (True, 4 * 10)
    assert not batch.terminated.any()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PRESETS if name.startswith("gymnax/")])
def test_each_game_with_a_preset_can_be_traced(name):
    factory = EnvFactory.of(name)
    packed = pack_env(factory.make(0), VecEnvOptions(True, True), factory)
    assert packed.observations.space.shape[:2] == (10, 10)


@pytest.mark.slow
def test_it_learns_catch_and_the_run_resumes_and_evaluates():
    config = surefoot.PPOConfig(num_envs=32, rollout_steps=32, learning_rate=3e-3, epochs=4)
    surefoot.train("gymnax/Catch-bsuite", 30_000, out="run", config=config)
    policy = surefoot.resume("run", 40_000)
    result = surefoot.evaluate(policy, "gymnax/Catch-bsuite", baseline=True)
    assert result.mean_return > 0.8 > 0 > result.random.mean_return


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("gymnax/Breakout-Minatar", {}, "Did you mean Breakout-MinAtar"),
        ("gymnax/Pendulum-v1", {"gravity": 3}, r"'gravity'.*fields of its params are .*\bg\b"),
        ("gymnax/CartPole-v1", {"gravity": "abc"}, "gravity='abc' must be numbers"),
        ("gymnax/CartPole-v1", {"gravity": [1, 2]}, r"of shape \(\)"),
        ("gymnax/CartPole-v1", {"name": "Pendulum-v1"}, "no argument 'name'"),
    ],
)
def test_a_wrong_name_is_refused(name, kwargs, message):
    with pytest.raises(InputError, match=message):
        surefoot.train(name, env_kwargs=kwargs)


@pytest.mark.parametrize(("name", "module"), [("gymnax/A", "gymnax"), ("brax/a", "brax.envs")])
def test_a_missing_extra_is_named(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"surefoot\[{name.partition('/')[0]}\]"):
        surefoot.train(name, out="run")
