import gymnasium
import numpy as np

import surefoot  # noqa: F401  Registers the ids.


def test_the_sparse_pendulum_starts_hanging_and_is_rewarded_only_near_the_top():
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
    frontier, depths, goal_depths = [tuple(env.reset(seed=0)[0])], {(1, 1): 0}, []
    for cell in frontier:
        for action in range(4):
            env.state = np.array(cell, np.int32)
            observation, reward, terminated, *_ = env.step(action)
            assert reward == terminated
            if (reached := tuple(observation)) not in depths:
                depths[reached] = depths[cell] + 1
                frontier.append(reached)
                if terminated:
                    goal_depths.append(depths[reached])
    assert goal_depths == [48]
