"""Train on a Gymnasium environment of your own, then use the policy.

Run this file, or: surefoot train examples/own_environment.py:Thermostat --steps 40k
"""

import gymnasium
import numpy as np

import surefoot


class Thermostat(gymnasium.Env):
    """Hold a room at 21 °C for a day, with a heater that is set every quarter of an hour."""

    observation_space = gymnasium.spaces.Box(-50, 100, (2,))  # °C inside and outside.
    action_space = gymnasium.spaces.Box(0, 3000, (1,))  # Watts.

    def __init__(self, leak=0.05):
        self.leak = leak

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.outside = self.np_random.uniform([15, -5], [25, 15])
        self.quarters = 0
        return self.observe(), {}

    def step(self, action):
        self.inside += action[0] / 1000 - self.leak * (self.inside - self.outside)
        self.quarters += 1
        error = abs(self.inside - 21)
        return self.observe(), -error, False, self.quarters == 96, {"is_success": error < 0.5}

    def observe(self):
        return np.array([self.inside, self.outside], np.float32)


if __name__ == "__main__":
    policy = surefoot.train(Thermostat, steps=40_000, config=surefoot.PPOConfig(gamma=0.9))
    result = surefoot.evaluate(policy, Thermostat, baseline=True)
    print(f"return {result.mean_return:.0f}, against {result.random.mean_return:.0f} at random")
    print(f"at 19 °C inside and 0 °C outside: {policy.predict([19, 0])[0][0]:.0f} W")
