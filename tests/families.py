"""Small task families whose answers are known."""

import contextlib
import os
import signal
from pathlib import Path

import equinox as eqx
import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box, Discrete

import surefoot
from surefoot.meta.spec import MetaSpec
from surefoot.meta.training import MetaTraining
from surefoot.runs.algorithm import RunContext

HERE = str(Path(__file__))
SMALL = {
    "tasks": 3,
    "episodes": 4,
    "epochs": 2,
    "hidden_sizes": (8,),
    "eval_tasks": 0,
    "workers": 1,
}


def small(**changes):
    return surefoot.MetaConfig(**SMALL | changes)


def meta_train(family, iterations=2, *, seed=0, out=None, **arguments):
    """A brief, quiet run; keyword arguments go to the config or to `meta_train`, as they fit."""
    settings = {k: arguments.pop(k) for k in surefoot.MetaConfig.names() if k in arguments}
    config = small(**settings)
    return surefoot.meta_train(family, iterations, seed, out, config, progress=False, **arguments)


@contextlib.contextmanager
def open_training(family, config, ray=None):
    """The algorithm behind `meta_train`, to be stepped by hand. Notices go to stderr."""
    spec, inputs = MetaSpec.of(family, config, seed=0)
    context = RunContext(progress=True)
    with context.resources:
        yield MetaTraining(spec, context, ray=ray, **inputs)


def flat(policy):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(policy.agent)])


class Bandit(gymnasium.Env):
    """Five pulls, of which one arm pays. With no adapting, no policy averages more than 5/3."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(3)

    def __init__(self, arm=0, pay=1.0):
        self.arm, self.pay = arm, pay

    def sample_tasks(self, count):
        return np.resize(np.random.permutation(3), count).tolist()

    def set_task(self, task):
        self.arm = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        seen = np.array([self.time / 5], np.float32)
        return seen, self.pay * (action == self.arm), self.time == 5, False, {}


class Line(gymnasium.Env):
    """Walk to a hidden point. Episodes last from 2 to 8 steps, and read their goal at reset."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))
    goal = 0.5

    def __init__(self, stride=0.2):
        self.stride = stride

    def sample_tasks(self, count):
        return self.np_random.uniform(-1, 1, count).tolist()

    def set_task(self, task):
        self.goal = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.target, self.left = 0.0, self.goal, self.np_random.integers(2, 9)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.left > 0
        self.x, self.left = self.x + self.stride * float(action[0]), self.left - 1
        return np.array([self.x], np.float32), -abs(self.x - self.target), False, not self.left, {}


class Doomed(Line):
    """Kills a worker process that takes a step while the file `fuse` exists."""

    def __init__(self, fuse, trainer):
        super().__init__()
        self.fuse, self.trainer = Path(fuse), trainer

    def step(self, action):
        if os.getpid() != self.trainer and self.fuse.exists():
            self.fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Headed(eqx.Module):
    body: eqx.nn.Linear
    head: eqx.nn.Linear

    def __init__(self, inputs, outputs, key):
        self.body = eqx.nn.Linear(inputs, 5, key=key)
        self.head = eqx.nn.Linear(5, outputs + 1, key=key)

    def __call__(self, x):
        out = self.head(jax.nn.tanh(self.body(x)))
        return out[:-1], out[-1]
