"""Learning on tasks whose answers are known."""

import numpy as np
import pytest

import surefoot

from helpers import rows, train
from tasks import Aim, Blind, Match


@pytest.mark.parametrize("normalize_rewards", [False, True])
@pytest.mark.parametrize(("ending", "value"), [("truncated", 2.0), ("terminated", 1.0)])
def test_the_critic_looks_past_a_time_limit_but_not_past_the_end(ending, value, normalize_rewards):
    # A reward of 1 for ever is worth 1 / (1 - gamma); here the limit falls after each second step.
    kwargs = {"length": 2 if ending == "truncated" or normalize_rewards else 1, "ending": ending}
    value = (
        1.25 if ending == "terminated" and normalize_rewards else value
    )  # The mean of 1.5 and 1.
    policy = train(
        Blind,
        6400,
        env_kwargs=kwargs,
        gamma=0.5,
        gae_lambda=1,
        learning_rate=0.02,
        learning_rate_schedule="linear",
        normalize_rewards=normalize_rewards,
    )
    assert policy.value(np.zeros(1)) == pytest.approx(value, abs=0.03)


@pytest.mark.parametrize("settings", [{}, {"shared_trunk": True}, {"gae": False, "dual_clip": 3}])
def test_discrete_choices_are_learned(settings):
    policy = train(Match, 1280, learning_rate=0.003, **settings)
    assert policy.predict(np.array([5, 6, 7]))[0].tolist() == [-1, 0, 1]
    assert (policy.agent.network.critic.trunk is None) == ("shared_trunk" in settings)


def test_the_defaults_cope_with_an_unknown_task_in_awkward_units():
    policy = surefoot.train(Aim, 30_000, progress=False)
    actions = policy.predict(np.array([[1600.0], [2000.0], [2400.0]]))[0]
    np.testing.assert_allclose(actions[:, 0], [160, 200, 240], atol=8)


def test_the_cartpole_preset_solves_the_real_environment(capsys):
    policy = surefoot.train("CartPole-v1", out="run")
    assert "JAX implementation of CartPole-v1" in capsys.readouterr().err
    assert surefoot.evaluate(policy, "CartPole-v1", 5).mean_return >= 475
    assert rows("run")[0]["episode_return"] < 50


@pytest.mark.slow
def test_mujoco_runs_with_its_preset():
    config = surefoot.PPOConfig.preset("Hopper-v5", eval_episodes=0)
    result = surefoot.evaluate(
        surefoot.train("Hopper-v5", 30_000, config=config), "Hopper-v5", 5, baseline=True
    )
    assert result.mean_return > 3 * result.random.mean_return
