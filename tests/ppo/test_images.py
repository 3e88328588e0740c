"""The built-in CNNs, and a user's own."""

from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import surefoot
from surefoot.base.errors import InputError

from helpers import assert_exports, same, small, train
from tasks import Anything, Screen

FRAMES = partial(Anything, Box(0, 255, (4, 36, 40), np.uint8), Discrete(3))


def agent(env=FRAMES, **settings):
    with surefoot.PPO(env, small(**settings)) as ppo:
        return ppo.policy(ppo.init()).agent


def test_actor_and_critic_share_an_encoder_unless_told_not_to():
    for shared in (True, False):
        network = agent(**({} if shared else {"shared_encoder": False})).network
        assert len(network.actor.trunk.encoders) == 1
        assert len(network.critic.trunk.encoders) == (not shared)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"cnn": "nature", "hidden_sizes": ()},
        {"cnn": "impala", "shared_encoder": False},
        {"cnn": "nature", "hidden_sizes": (), "recurrent": True, "shared_trunk": True},
    ],
    ids=str,
)
def test_each_cnn_is_saved_and_exported(settings):
    policy = train(FRAMES, 64, out="run", **settings)
    assert same(policy, surefoot.load("run"))
    assert_exports(policy)


def test_a_cnn_that_cannot_apply_is_named():
    with pytest.raises(InputError, match="36 pixels a side or more, not 16 x 16"):
        agent(Screen, cnn="nature")
    with pytest.warns(UserWarning, match="cnn='impala' has no effect"):
        assert agent("CartPole-v1", cnn="impala", hidden_sizes=()).spec.hidden_sizes == (64, 64)


class OwnCNN(eqx.Module):
    convolution: eqx.nn.Conv2d
    head: eqx.nn.Linear

    def __init__(self, inputs, outputs, key):
        first, second = jax.random.split(key)
        self.convolution = eqx.nn.Conv2d(1, 4, 4, stride=4, key=first)
        self.head = eqx.nn.Linear(64, outputs + 1, key=second)

    def __call__(self, inputs):
        x = self.head(jax.nn.relu(self.convolution(inputs.images[0].transpose(2, 0, 1))).ravel())
        return x[:-1], x[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"cnn": "impala"}, {"network": OwnCNN}], ids=["impala", "own"]
)
def test_it_learns_which_side_is_lit(settings):
    policy = train(Screen, 1920, learning_rate=2e-3, **settings)
    assert surefoot.evaluate(policy, Screen).mean_return > 0.5
