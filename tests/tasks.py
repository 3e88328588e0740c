"""Tiny Gymnasium tasks whose answers are known. Workers import this, so it imports no JAX."""

import copy
import os
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete


class Counter(gymnasium.Env):
    """Observes its step number, in an array that it reuses, and gives a reward of 1 a step."""

    observation_space = Box(0, 1000, (1,))
    action_space = Discrete(2)

    def __init__(self, length=5, ending="terminated"):
        self.length, self.ending, self.buffer = length, ending, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[0] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer[0] += 1
        done = self.buffer[0] >= self.length
        info = {"is_success": bool(action), "count": self.buffer[0], "note": "text"}
        return (
            self.buffer,
            1.0,
            done and self.ending == "terminated",
            done and self.ending == "truncated",
            info,
        )


class Blind(Counter):
    """A Counter that cannot see the time."""

    def step(self, action):
        return np.zeros(1, np.float32), *super().step(action)[1:]


class Aim(gymnasium.Env):
    """One step: an action near the observed target is rewarded. Its units are far from 1."""

    observation_space = Box(1000, 3000, (1,))
    action_space = Box(100, 300, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(150, 250, 1).astype(np.float32)
        return 10 * self.target, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 10 * self.target, -float(abs(action - self.target)[0]) * 100, True, False, {}


class Match(gymnasium.Env):
    """One step: repeat the symbol that is shown, in spaces that do not start at 0."""

    observation_space = Discrete(3, start=5)
    action_space = Discrete(3, start=-1)

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.symbol = int(self.np_random.integers(3))
        return self.symbol + 5, {}

    def step(self, action):
        assert self.action_space.contains(action)
        right = action + 1 == self.symbol
        return self.symbol + 5, right + self.bonus, True, False, {"is_success": right}


class Faulty(Counter):
    """Environment 1 goes wrong at its step `at`: every time, or only until `marker` exists."""

    def __init__(self, fault, at=20, marker=None, worker_index=0):
        super().__init__()
        self.fault, self.marker = fault, marker
        self.steps_left = at if worker_index == 1 else -1

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps_left -= 1
        if self.steps_left == 0 and not (self.marker and Path(self.marker).exists()):
            if self.marker:
                Path(self.marker).write_text(str(os.getpid()))
            if self.fault == "raise":
                raise ZeroDivisionError("the simulator broke")
            if self.fault == "die":
                os._exit(7)
            if self.fault == "hang":
                time.sleep(600)
            observation = np.array([np.nan]) if self.fault == "observation" else observation
            reward = np.inf if self.fault == "reward" else reward
        return observation, reward, *rest


class Scripted(gymnasium.Env):
    """Returns `step` from every step, and each of `resets` in turn. Neither need be valid."""

    observation_space = Box(0, 9, (2,))
    action_space = Discrete(2)

    def __init__(self, step, resets=()):
        self.step_result, self.resets = step, iter(resets)

    def reset(self, *, seed=None, options=None):
        return next(self.resets, (np.zeros(2, np.float32), {}))

    def step(self, action):
        return self.step_result


class Reporter(Counter):
    """Observes its worker index, its process id and whether JAX is loaded. It prints when made."""

    observation_space = Box(0, 1e9, (3,))

    def __init__(self, worker_index):
        super().__init__()
        self.index = worker_index
        print("hello from Python")
        os.write(1, b"hello from C\n")

    def reset(self, **options):
        super().reset(**options)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), *super().step(action)[1:]

    def observe(self):
        return np.array([self.index, os.getpid(), "jax" in sys.modules], np.float32)


class Anything(gymnasium.Env):
    """Random observations and masks in any spaces. It fails on an invalid or a masked action."""

    def __init__(self, observation_space, action_space, masks=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.masks = masks
        if masks == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space = copy.deepcopy(self.observation_space)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.masks or (self.mask >= self.options_of(action)).all()
        observation, info = self.observe()
        return observation, self.np_random.normal(), self.np_random.random() < 0.1, False, info

    def observe(self):
        if self.masks:
            self.action_space = copy.deepcopy(self.action_space)
            self.action_space.seed(int(self.np_random.integers(2**31)))
            one_way = self.options_of(self.action_space.sample())
            self.mask = one_way | (self.np_random.random(one_way.size) < 0.3)
        info = {"action_mask": self.mask} if self.masks == "info" else {}
        return self.observation_space.sample(), info

    def options_of(self, action, space=None):
        """Which options an action takes, by Gymnasium's own one-hot flattening."""
        space = self.action_space if space is None else space
        if isinstance(space, spaces.Dict | spaces.Tuple):
            keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
            return np.concatenate([self.options_of(action[key], space[key]) for key in keys])
        if isinstance(space, spaces.MultiBinary):
            return np.eye(2, dtype=bool)[np.ravel(action)].ravel()
        return np.zeros(0, bool) if isinstance(space, Box) else spaces.flatten(space, action) > 0


class Recall(gymnasium.Env):
    """See a sign, wait three steps, and repeat it."""

    observation_space = Box(-1, 1, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = int(self.np_random.integers(2)), 0
        return np.array([2 * self.sign - 1, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        done = self.time == 4
        return (
            np.array([0, self.time == 3], np.float32),
            float(done and action == self.sign),
            done,
            False,
            {},
        )


class Television(gymnasium.Env):
    """Action 0 shows static. The others walk around a ring, which can be predicted. No reward."""

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angle, self.time, self.watched = 0.0, 0, 0
        return self.observe(0), {}

    def step(self, action):
        self.angle += (0, 0.5, -0.5)[action]
        self.time, self.watched = self.time + 1, self.watched + (action == 0)
        return (
            self.observe(action == 0),
            0.0,
            False,
            self.time == 32,
            {"watched": self.watched / 32},
        )

    def observe(self, static):
        return np.array(
            [np.cos(self.angle), np.sin(self.angle), *self.np_random.normal(size=2) * static],
            np.float32,
        )


class Screen(gymnasium.Env):
    """One step: say which half of a small image is lit."""

    observation_space = Box(0, 255, (16, 16, 1), np.uint8)
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.image = np.zeros((16, 16, 1), np.uint8)
        self.image[:, 8 * self.side : 8 * self.side + 8] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action[0]) * (2 * self.side - 1), True, False, {}


class Lives(gymnasium.Env):
    """A game of three lives of four steps, which pays 10 a step."""

    observation_space = Box(0, 12, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        info = {"time": self.time, "lives": 3 - self.time // 4, "game": {"r": 1, "l": 1}}
        return np.float32([self.time]), 10.0, self.time == 12, False, info


class EpisodicLife(gymnasium.Wrapper):
    """As Atari's wrappers do, it clips rewards, and ends an episode with each of those lives."""

    last = None

    def reset(self, **options):
        return self.last or self.env.reset(**options)

    def step(self, action):
        observation, reward, over, truncated, info = self.env.step(action)
        self.last = None if over else (observation, {})
        return observation, min(reward, 1), info["time"] % 4 == 0, truncated, info


def game(recorder=gymnasium.wrappers.RecordEpisodeStatistics):
    return EpisodicLife(recorder(Lives()))


class Scale(gymnasium.RewardWrapper):
    def __init__(self, env, factor=2, offset=0):
        super().__init__(env)
        self.factor, self.offset = factor, offset

    def reward(self, reward):
        return self.factor * reward + self.offset


class Shelves(gymnasium.Env):
    """Pick one of six shelves. Higher ones pay more, and the observation says which are open."""

    observation_space = spaces.Dict(action_mask=Box(0, 1, (6,), np.int8), other=Box(0, 1, (2,)))
    action_space = Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = (self.np_random.permutation(6) < 2).astype(np.int8)
        return {"action_mask": self.open, "other": np.zeros(2, np.float32)}, {}

    def step(self, action):
        assert self.open[action]
        return {"action_mask": self.open, "other": np.zeros(2)}, float(action), True, False, {}
