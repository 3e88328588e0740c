"""Meta-train on a family of your own, and adapt to a task that it has not seen."""

import gymnasium
import numpy as np

import surefoot


class Valve(gymnasium.Env):
    """Hold a tank's level at a set point, which the policy is never told."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, set_point=0.0):
        self.set_point = set_point

    def sample_tasks(self, count):
        return self.np_random.uniform(-1, 1, count)

    def set_task(self, task):
        self.set_point = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = 0.0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.level, self.time = self.level + 0.3 * float(action[0]), self.time + 1
        reward = -abs(self.level - self.set_point)
        return np.array([self.level], np.float32), reward, False, self.time == 15, {}


if __name__ == "__main__":
    config = surefoot.MetaConfig.preset("navigation", tasks=8, episodes=10, workers=1)
    policy = surefoot.meta_train(Valve, iterations=40, config=config)
    before, *_, after = surefoot.adapt(policy, Valve(set_point=0.8), updates=2).mean_returns
    print(f"return {after:.1f}, against {before:.1f} before adapting")
