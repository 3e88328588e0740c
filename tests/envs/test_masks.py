from functools import partial

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import surefoot
from surefoot.envs.classic import Acrobot

from helpers import first_rollout, rows, train
from tasks import Anything

SPACES = Box(-1, 1, (2,)), MultiDiscrete([3, 4], start=[1, -2])


@pytest.fixture(scope="module")
def policy():
    return train(partial(Anything, *SPACES, "info"))


@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.parametrize("how", ["local", "workers", *AutoresetMode])
def test_a_masked_action_is_never_chosen(source, how):
    """The environment fails if it is, in training or in evaluation."""

    def make():
        return gymnasium.wrappers.TimeLimit(Anything(*SPACES, source), 7)

    env = SyncVectorEnv([make] * 4, autoreset_mode=how) if isinstance(how, AutoresetMode) else make
    policy = train(env, 256, workers=2 if how == "workers" else 0, eval_episodes=4)
    assert policy.agent.spec.masked
    assert (
        len(surefoot.evaluate(policy, env, 4, deterministic=False, baseline=True).random.returns)
        == 4
    )


def test_the_update_applies_the_stored_masks():
    env = partial(Anything, Box(-1, 1, (2,)), Discrete(6), "info")
    allowed = first_rollout(env).action_mask.sum(axis=-1)
    train(env, 64, out="run", epochs=1, minibatch_size=64)
    assert rows("run")[0]["entropy"] == pytest.approx(np.log(allowed).mean(), abs=1e-3)
    assert rows("run")[0]["kl"] < 1e-10


def test_a_compiled_environment_can_offer_masks():
    class Lopsided(Acrobot):
        def action_masks(self, state, params):
            return jnp.array([state[0] > 0, False, state[0] <= 0])

    batch = first_rollout(Lopsided())
    np.testing.assert_array_equal(batch.action[..., 0], 2 * (batch.observation[..., 1] <= 0))
    assert 1 in first_rollout(Lopsided(), action_masks=False).action


def test_predict_takes_flat_or_nested_masks(policy):
    first, second = np.array([0, 0, 1], np.int8), np.array([0, 1, 0, 0], np.int8)
    for mask in ((first, second), [first, second], [*first, *second]):
        assert policy.predict([0, 0], deterministic=False, action_mask=mask)[0].tolist() == [3, -1]
        assert policy.log_prob([0, 0], [3, -1], action_mask=mask) == 0
        assert policy.log_prob([0, 0], [1, -1], action_mask=mask) == -np.inf
    masks = np.tile([*first, *second], (50, 1))
    assert (
        policy.predict(np.zeros((50, 2)), deterministic=False, action_mask=masks)[0] == [3, -1]
    ).all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [([1, 1, 1, 0, 0, 0, 0], "allows no action"), ([1, 1], "must hold 7 flags")],
)
def test_predict_refuses_an_impossible_mask(policy, mask, message):
    with pytest.raises(ValueError, match=message):
        policy.predict([0, 0], action_mask=mask)


def test_an_all_masked_step_is_an_error_unless_the_episode_has_ended():
    class DeadEnd(Anything):
        def __init__(self, ends):
            super().__init__(*SPACES, "info")
            self.ends = ends

        def step(self, action):
            return np.zeros(2), 0.0, self.ends, False, {"action_mask": np.zeros(7)}

    train(partial(DeadEnd, True))
    train(SyncVectorEnv([partial(DeadEnd, True)] * 4))
    with pytest.raises(
        surefoot.SurefootError, match=r"environment 0, step \d+: the action mask allows no action"
    ):
        train(partial(DeadEnd, False))


def test_a_policy_trained_without_masks_obeys_them_where_it_finds_them():
    policy = train(partial(Anything, *SPACES))
    assert len(surefoot.evaluate(policy, partial(Anything, *SPACES, "info"), 5).returns) == 5


@pytest.mark.parametrize("vector", [False, True])
def test_a_mask_that_only_step_gives_is_not_ignored(vector):
    class Late(Anything):
        def reset(self, **options):
            return super().reset(**options)[0], {}

        def step(self, action):
            return np.zeros(2), 0.0, False, False, {"action_mask": self.mask}

    make = partial(Late, *SPACES, "info")
    with pytest.raises(ValueError, match="did not come from reset"):
        train(SyncVectorEnv([make] * 4) if vector else make)
