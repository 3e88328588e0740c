import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import surefoot
from surefoot.core.layers import LSTM
from surefoot.core.sgd import HostKey, minibatch_indices

from helpers import small, train
from tasks import Aim, Recall

RECURRENT = {"recurrent": True, "lstm_size": 16, "sequence_length": 8}


@pytest.fixture(scope="module")
def policy():
    return train(Recall, 5120, learning_rate=0.003, **RECURRENT)


def test_the_lstm_is_pytorchs():
    rng = np.random.default_rng(0)
    ours, theirs = LSTM.create(rng, 3, 4), torch.nn.LSTM(3, 4)
    ours.input.bias[:] = rng.normal(size=16)
    weights = ours.input.weight, ours.recurrent, ours.input.bias, np.zeros(16, np.float32)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), map(torch.tensor, weights), strict=True)))
    x, ended = rng.standard_normal((7, 2, 3), np.float32), np.zeros((7, 2), bool)
    ended[3] = True
    expected = torch.cat([theirs(torch.tensor(episode))[0] for episode in (x[:4], x[4:])])
    np.testing.assert_allclose(ours(x, jnp.zeros((2, 8)), ended)[0], expected.detach(), atol=1e-6)


def test_memory_solves_what_plain_ppo_cannot(policy):
    assert surefoot.evaluate(policy, Recall, 40).mean_return == 1
    assert surefoot.evaluate(train(Recall, 5120, learning_rate=0.003), Recall, 40).mean_return < 0.8


def test_sb3_can_evaluate_our_policy_as_it_is(policy):
    assert evaluate_policy(policy, make_vec_env(Recall, 3), 30)[0] == 1
    assert evaluate_policy(train(Aim), make_vec_env(Aim, 2), 4)[0] < 0


def test_episode_start_wipes_the_state_of_that_entry_only(policy):
    observations = np.array([[1, 0], [1, 0]])
    first = policy.predict(observations)[1]
    second = policy.predict(observations, first, episode_start=[True, False])[1]
    np.testing.assert_array_equal(second[0], first[0])
    assert not np.allclose(second[1], first[1])
    with pytest.raises(ValueError, match="state must be None or have shape"):
        policy.predict([1, 0], first)


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_sequences_replay_exactly_what_was_collected(backend):
    limited = {"max_episode_steps": 11}
    config = small(backend=backend, epochs=1, minibatch_size=64, learning_rate=0.03, **RECURRENT)
    with surefoot.PPO("CartPole-v1", config, env_kwargs=limited) as ppo:
        state, ended = ppo.init(), np.ones((1, 4), bool)
        for _ in range(3):
            state, batch = ppo.collect(state)
            starts, ended = np.concatenate([ended[-1:], batch.ended[:-1]]), batch.ended
            np.testing.assert_array_equal(~batch.memory.any(axis=-1), starts)
            state, metrics = ppo.update(state, batch)
            assert metrics["kl"] < 1e-9


def test_a_time_limit_bootstraps_with_the_memory_that_led_there():
    config = small(epochs=1, minibatch_size=64, gae_lambda=0, normalize_rewards=False, **RECURRENT)
    with surefoot.PPO("Pendulum-v1", config, env_kwargs={"max_episode_steps": 5}) as ppo:
        state, batch = ppo.collect(ppo.init())
        policy, metrics = (
            ppo.policy(state),
            ppo.update(state, batch._replace(reward=0 * batch.reward))[1],
        )
    now, after, memory = (
        x.reshape(64, -1) for x in (batch.observation, batch.successor, batch.memory)
    )
    error = 0.99 * policy.value(after, policy.predict(now, memory)[1]) - policy.value(now, memory)
    assert metrics["value_loss"] == pytest.approx(0.5 * np.mean(error**2), rel=1e-3)


def test_minibatches_are_whole_sequences_of_one_environment():
    order = minibatch_indices(HostKey(0, 0), "test", (16, 4), size=32, epochs=1, length=8)
    assert order.shape == (2, 8, 4)
    assert (np.diff(order, axis=1) == 4).all()
    assert sorted(order.ravel()) == list(range(64))


@pytest.mark.slow
def test_the_standard_deviation_can_depend_on_the_state():
    class Careful(Aim):
        """Errors cost only for high targets, so only there should the policy narrow."""

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward * (self.target[0] > 200), *rest

    policy = train(
        Careful,
        6400,
        state_dependent_std=True,
        learning_rate=1e-3,
        entropy_weight=0.05,
        **RECURRENT,
    )
    loose, tight = (policy.log_prob([x], policy.predict([x])[0]) for x in (1550, 2400))
    assert tight > loose + 0.7


class GRU(eqx.Module):
    cell: eqx.nn.GRUCell
    head: eqx.nn.Linear
    memory_size = 16

    def __init__(self, inputs, outputs, key):
        first, second = jax.random.split(key)
        self.cell = eqx.nn.GRUCell(inputs, 16, key=first)
        self.head = eqx.nn.Linear(16, outputs + 1, key=second)

    def __call__(self, x, memory):
        memory = self.cell(x, memory)
        outputs = self.head(memory)
        return outputs[1:], outputs[0], memory


def test_a_users_network_can_have_a_memory():
    policy = train(Recall, 5120, network=GRU, sequence_length=8, learning_rate=0.01)
    assert surefoot.evaluate(policy, Recall, 40).mean_return == 1
