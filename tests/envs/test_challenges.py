import gymnasium
import numpy as np
import pytest

import surefoot  # noqa: F401  Registers the ids.


@pytest.mark.parametrize(("name", "hidden"), [("CartPole", [1, 3]), ("Pendulum", [2])])
def test_velocities_are_hidden_and_nothing_else_changes(name, hidden):
    envs = [gymnasium.make(f"surefoot/{name}{suffix}-v0") for suffix in ("", "NoVel")]
    action = envs[0].action_space.sample()
    (seen, *rest), (blind, *blind_rest) = ((env.reset(seed=0), env.step(action))[1] for env in envs)
    assert seen[hidden].all()
    seen[hidden] = 0
    np.testing.assert_allclose(blind, seen, rtol=1e-6)
    assert rest == blind_rest


def test_the_sparse_pendulum_starts_hanging_and_pays_only_near_the_top():
    env = gymnasium.make("surefoot/SparsePendulum-v0")
    observation, rewards = env.reset(seed=0)[0], []
    assert observation[0] <= -np.cos(0.1)
    assert observation[2] == 0
    for _ in range(200):
        observation, reward, terminated, truncated, _ = env.step(
            np.copysign([2], observation[2], dtype=np.float32)
        )
        assert reward == (observation[0] > 0.95)
        rewards.append(reward)
    assert any(rewards)
    assert (terminated, truncated) == (False, True)


def test_the_maze_has_one_long_way_through():
    env = gymnasium.make("surefoot/SparseMaze-v0").unwrapped
    frontier, depths, paid = [tuple(env.reset(seed=0)[0])], {(1, 1): 0}, []
    for cell in frontier:
        for action in range(4):
            env.state = np.array(cell, np.int32)
            observation, reward, terminated, *_ = env.step(action)
            assert reward == terminated
            if (reached := tuple(observation)) not in depths:
                depths[reached] = depths[cell] + 1
                frontier.append(reached)
                paid += [depths[reached]] * terminated
    assert paid == [48]
