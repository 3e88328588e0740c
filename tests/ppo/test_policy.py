import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from scipy import stats

import surefoot
from surefoot.ppo.agent import act
from surefoot.ppo.numpy_inference import make_actor, values

from helpers import same, train
from tasks import Aim, Match


@pytest.fixture(scope="module")
def aim():
    return train(Aim, initial_log_std=-2)


def test_predict_takes_one_observation_or_a_batch(aim):
    action, state = aim.predict([2000])
    assert state is None
    assert Aim.action_space.contains(action)
    batch = aim.predict(np.array([[2000], [1500]]))[0]
    np.testing.assert_allclose(batch[0], action, rtol=1e-6)
    assert (batch.shape, aim.value([2000]).shape, aim.value([[2000], [1500]]).shape) == (
        (2, 1),
        (),
        (2,),
    )


def test_log_prob_is_the_density_of_what_predict_samples(aim):
    aim.seed(0)
    samples = aim.predict(np.full((20_000, 1), 2000), deterministic=False)[0]
    fitted = stats.norm(aim.predict([2000])[0][0], samples.std())
    assert aim.log_prob([2000], [210]) == pytest.approx(fitted.logpdf(210), abs=0.02)


def test_discrete_probabilities_sum_to_one_and_match_the_samples():
    policy = train(Match, 256, learning_rate=0.003)
    chances = np.exp(policy.log_prob([5, 5, 5], [-1, 0, 1]))
    policy.seed(0)
    samples = policy.predict(np.full(20_000, 5), deterministic=False)[0]
    np.testing.assert_allclose(np.bincount(samples + 1) / 20_000, chances, atol=0.015)
    with pytest.raises(ValueError, match="must hold one value of Discrete"):
        policy.log_prob(5, 2)
    with pytest.raises(ValueError, match="outside its space"):
        policy.predict(4)


@pytest.mark.parametrize(
    ("observation", "message"),
    [([1, 2], r"shape \(2,\)"), ([np.nan], "not finite"), ("a", "numbers")],
)
def test_a_bad_observation_is_refused(aim, observation, message):
    with pytest.raises(ValueError, match=message):
        aim.predict(observation)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation": "relu", "shared_trunk": True},
        {"activation": "elu", "state_dependent_std": True, "recurrent": True},
        {"activation": "silu", "recurrent": True, "shared_trunk": True, "hidden_sizes": [7]},
    ],
)
def test_acting_in_numpy_equals_the_compiled_agent(settings):
    agent = train("Pendulum-v1", 64, backend="gymnasium", learning_rate=0.01, **settings).agent
    rng = np.random.default_rng(0)
    observation = 3 * rng.standard_normal((9, 3), np.float32)
    memory = agent.initial_carry(9)
    memory = None if memory is None else rng.standard_normal(memory.shape, np.float32)
    arguments = observation, None, memory, agent.spec.actions.draw_noise(rng, (9,))
    for ours, theirs in zip(make_actor(agent)(*arguments), act(agent, *arguments), strict=True):
        assert ours is theirs is None or np.allclose(ours, theirs, atol=1e-5)
    np.testing.assert_allclose(
        values(agent, observation, memory), agent(observation, None, memory).value, atol=1e-5
    )


def test_a_saved_policy_keeps_its_weights_statistics_and_spaces(aim):
    aim.save("deep/folder/aim.safetensors")
    loaded = surefoot.load("deep/folder/aim.safetensors")
    assert same(loaded, aim)
    assert loaded.agent.moments.mean > 1500
    assert (loaded.observation_space, loaded.action_space) == (
        Aim.observation_space,
        Aim.action_space,
    )


def test_init_starts_from_a_policy_under_a_new_config_and_environment():
    first = train("Pendulum-v1", out="first", hidden_sizes=[8], backend="gymnasium")
    harder = gymnasium.make("Pendulum-v1", g=15)
    for init in (first, "first", Path("first/checkpoint.safetensors")):
        with surefoot.PPO(harder, surefoot.PPOConfig(gamma=0.9), init=init) as ppo:
            state = ppo.init(seed=5)
        assert same(ppo.policy(state), first)
        assert (ppo.config.hidden_sizes, ppo.config.gamma, state.steps) == ((8,), 0.9, 0)
    with pytest.raises(ValueError, match=r"observation space is .* but that of CartPole-v1 is"):
        train("CartPole-v1", init=first)


def test_training_leaves_the_global_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    train(Aim).predict([2000], deterministic=False)
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
