import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats

from surefoot.envs.as_gymnasium import AsGymnasium
from surefoot.envs.registry import find_jax_port

IDS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
VARIANTS = [
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("Pendulum-v1", {"g": 3.0}),
    ("MountainCar-v0", {"goal_velocity": 0.01}),
]


def pumping(env_id, state, space):
    """An action that adds energy, so that the walls, speed limits and goals are reached."""
    forward = state[3 if env_id == "Acrobot-v1" else 1] >= 0
    if isinstance(space, gymnasium.spaces.Discrete):
        return (space.n - 1) * int(forward)
    return space.high if forward else space.low


@pytest.mark.parametrize(("env_id", "kwargs"), [(env_id, {}) for env_id in IDS] + VARIANTS)
def test_a_jax_port_follows_its_original_step_by_step(env_id, kwargs):
    original = gymnasium.make(env_id, **kwargs)
    port = AsGymnasium(find_jax_port(gymnasium.spec(env_id), kwargs))
    assert (port.observation_space, port.action_space) == (
        original.observation_space,
        original.action_space,
    )
    assert port.compiled.max_episode_steps == original.spec.max_episode_steps
    original.reset(seed=0)
    original.action_space.seed(0)
    endings = 0
    for step in range(2500):
        port.state = np.array(original.unwrapped.state, np.float32)
        space = original.action_space
        action = space.sample() if step % 7 == 0 else pumping(env_id, port.state, space)
        observation, reward, terminated, truncated, _ = original.step(action)
        found = port.step(action)
        np.testing.assert_allclose(
            found[0], observation, rtol=1e-4, atol=1e-6 * np.abs(port.state).max() + 2e-6
        )
        assert found[1:3] == (pytest.approx(reward, rel=1e-4, abs=1e-4), terminated)
        endings += terminated
        if terminated or truncated:
            original.reset()
    assert endings or env_id == "Pendulum-v1"


@pytest.mark.parametrize("env_id", IDS)
def test_a_jax_port_starts_where_its_original_does(env_id):
    envs = gymnasium.make(env_id), gymnasium.make(f"surefoot/{env_id[:-3]}-v0")
    theirs, ours = (np.array([env.reset(seed=seed)[0] for seed in range(400)]) for env in envs)
    assert stats.ks_2samp(theirs, ours).pvalue.min() > 1e-3
    assert envs[0].spec.max_episode_steps == envs[1].spec.max_episode_steps


@pytest.mark.filterwarnings("ignore:.*Box")
@pytest.mark.parametrize(
    "env_id", [name for name in gymnasium.registry if name.startswith("surefoot/")]
)
def test_our_ids_pass_gymnasiums_checker(env_id):
    env = gymnasium.make(env_id)
    check_env(env.unwrapped, skip_render_check=True)
    if "compiled" in env.spec.kwargs:
        assert find_jax_port(env.spec, {}).max_episode_steps == env.spec.max_episode_steps


def test_there_is_no_jax_port_for_arguments_that_it_cannot_honour():
    assert find_jax_port(gymnasium.spec("CartPole-v1"), {"render_mode": "rgb_array"}) is None
    assert (
        find_jax_port(gymnasium.spec("CartPole-v1"), {"max_episode_steps": 9}).max_episode_steps
        == 9
    )
