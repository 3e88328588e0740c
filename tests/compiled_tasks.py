"""Tiny compiled tasks whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import surefoot


class Walk(surefoot.CompiledEnv):
    """Gives `reward` a step, ends at random, and is NaN at an episode's step `breaks_at`."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)
    max_episode_steps = 6
    generator = "philox4x32"

    def __init__(self, reward=1.0, ends=0.2, breaks_at=-1):
        self.reward, self.params = reward, np.array([ends, breaks_at], np.float32)

    def reset(self, key, params):
        return jnp.zeros(1), jax.random.uniform(key, (1,))

    def step(self, key, time, action, params):
        time, ended = time + 1, jax.random.uniform(key) < params[0]
        reward = jnp.where(time[0] == params[1], jnp.nan, self.reward)
        return surefoot.Outcome(time, time + action, reward, ended, info={"time": time[0]})


class CountedResets(Walk):
    """Notes each reset that is computed, even if its result is then thrown away."""

    def __init__(self):
        super().__init__(ends=0)
        self.resets = []

    def reset(self, key, params):
        jax.debug.callback(self.resets.append, jax.random.key_data(key))
        return super().reset(key, params)


class Push(surefoot.CompiledEnv):
    """One step, which pays 1 and `gain` times the action."""

    observation_space = Box(0, 1, (1,))
    action_space = Box(-1, 1, (1,))
    max_episode_steps = 1

    def __init__(self, gain=1.0):
        self.params = np.float32(gain)

    def reset(self, key, params):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action, params):
        return surefoot.Outcome(state, state, 1 + params * action[0], True)


class Hold(Push):
    """Any action but 0 has a cost, and so has any noise."""

    def step(self, key, state, action, params):
        return surefoot.Outcome(state, state, -(action[0] ** 2), True)
