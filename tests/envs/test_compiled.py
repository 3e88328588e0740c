from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import surefoot
from surefoot.base.errors import NonFiniteError

from helpers import first_rollout, rows, same, train


@dataclass  # Which makes it unhashable.
class Corridor(surefoot.CompiledEnv):
    """Walk right to `params`. The state holds a key, as users' states often do."""

    params: float = 3.0
    poison: float = 0.0
    observation_space = Box(-10, 10, (1,))
    action_space = Discrete(2)
    max_episode_steps = 6

    def reset(self, key, params):
        return {"x": jnp.zeros(1), "key": key}, jnp.zeros(1)

    def step(self, key, state, action, params):
        x = state["x"] + 2 * action - 1
        arrived = x[0] >= params
        reward = jnp.where(x[0] == -2, self.poison, 0) + arrived
        state = {"x": x, "key": jax.random.fold_in(state["key"], 1)}
        return surefoot.Outcome(state, x, reward, arrived, info={"is_success": arrived})


def test_a_users_compiled_environment_is_learned_and_resumed_exactly():
    policy = train(Corridor(), 1280, out="whole", learning_rate=0.003, eval_episodes=2)
    assert rows("whole")[-1].items() >= {"eval_success_rate": 1, "eval_length": 3}.items()
    train(Corridor, 640, out="halves", learning_rate=0.003)
    assert same(surefoot.resume("halves", 1280, env=Corridor), policy)


def test_episodes_end_reset_and_keep_their_true_last_observation():
    batch = first_rollout(Corridor(), rollout_steps=64)
    np.testing.assert_array_equal(batch.successor, batch.observation + 2 * batch.action - 1)
    np.testing.assert_array_equal(
        batch.observation[1:], np.where(batch.ended[..., None], 0, batch.successor)[:-1]
    )
    np.testing.assert_array_equal(batch.terminated, batch.successor[..., 0] == 3)
    ends = np.flatnonzero(batch.ended[:, 0])
    np.testing.assert_array_equal(np.diff(ends, prepend=-1) == 6, batch.truncated[ends, 0])


def test_a_non_finite_reward_is_located():
    time, index = np.argwhere(first_rollout(Corridor()).successor[..., 0] == -2)[0]
    with pytest.raises(
        NonFiniteError, match=f"environment {index}, step {4 * time + index + 1}: reward is nan"
    ):
        train(Corridor(poison=np.nan))


def test_a_state_that_changes_shape_is_explained():
    class Growing(Corridor):
        def step(self, key, state, action, params):
            return super().step(key, state, action, params)._replace(state=jnp.zeros(2))

    with pytest.raises(
        ValueError, match="must return a state with the shapes and dtypes of reset's"
    ):
        train(Growing())
