from dataclasses import dataclass

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import surefoot
from surefoot.base.errors import InputError, NonFiniteError
from surefoot.envs.actions import ActionLayout
from surefoot.envs.as_gymnasium import as_key
from surefoot.envs.classic import CartPole
from surefoot.envs.registry import find_jax_port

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


@pytest.mark.parametrize("generator", ["threefry2x32", "philox4x32"])
def test_a_key_of_two_words_is_the_raw_data(generator):
    env, data = Corridor(), np.array([1, 2], np.uint32)
    env.generator = generator
    np.testing.assert_array_equal(jax.random.key_data(as_key(env, data)), data)


@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg", "threefry4x32", "philox2x32"])
def test_a_key_of_another_size_depends_on_both_words(generator):
    env = Corridor()
    env.generator = generator
    keys = [as_key(env, np.array(data, np.uint32)) for data in ([1, 2], [1, 2], [1, 3], [0, 2])]
    assert {key.dtype for key in keys} == {jax.random.key(0, impl=generator).dtype}
    data = [tuple(jax.random.key_data(key).tolist()) for key in keys]
    assert data[0] == data[1]
    assert len(set(data)) == 3


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_copies_start_apart_with_keys_of_four_words(backend):
    env = CartPole()
    env.generator = "rbg"
    assert len(np.unique(first_rollout(env, backend=backend).observation[0], axis=0)) == 4


def test_an_unknown_generator_is_refused():
    env = Corridor()
    env.generator = "mersenne"
    with pytest.raises(InputError, match=r"Corridor\.generator='mersenne' must name one of JAX's"):
        first_rollout(env)


@pytest.mark.parametrize(
    "env_id",
    [
        name
        for name, spec in gymnasium.registry.items()
        if "envs." in spec.kwargs.get("compiled", "")
    ],
)
def test_a_built_in_state_keeps_its_dtype_in_64_bit_mode(env_id):
    env = find_jax_port(gymnasium.spec(env_id), {})
    actions = ActionLayout(env.action_space, rescale=True)

    def reset_and_step(key, row, params):
        state, _ = env.reset(as_key(env, key), params)
        return state, env.step(as_key(env, key), state, actions.decode(row, jnp), params).state

    with jax.enable_x64():
        key, row = np.zeros(2, np.uint32), np.zeros(actions.size, np.float32)
        before, after = jax.eval_shape(reset_and_step, key, row, env.params)
    assert before.dtype == after.dtype
