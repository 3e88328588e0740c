"""What many tests share."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import surefoot
from surefoot.runs.checkpoint import read_checkpoint

TASKS = str(Path(__file__).with_name("tasks.py"))
SMALL = {"num_envs": 4, "rollout_steps": 16, "minibatch_size": 32, "epochs": 2, "eval_episodes": 0}
SMALL_FLAGS = [word for k, v in SMALL.items() for word in (f"--{k.replace('_', '-')}", str(v))]


def small(**changes):
    """A config with 64 steps an update."""
    return surefoot.PPOConfig(**SMALL | changes)


def train(env, steps=128, *, seed=0, out=None, **arguments):
    """A brief, quiet run; keyword arguments go to the config or to `train`, as they fit."""
    settings = {
        name: arguments.pop(name) for name in surefoot.PPOConfig.names() if name in arguments
    }
    return surefoot.train(env, steps, seed, out, small(**settings), progress=False, **arguments)


def first_rollout(env, seed=0, **settings):
    with surefoot.PPO(env, small(**settings)) as ppo:
        return ppo.collect(ppo.init(seed))[1]


def rows(run, *, timed=False):
    found = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in row.items() if timed or k != "seconds"} for row in found]


def same(a, b):
    """Whether two pytrees, or two policies, are equal bit for bit."""
    a, b = (jax.tree.leaves(getattr(x, "agent", x)) for x in (a, b))
    return len(a) == len(b) and all(np.array_equal(x, y) for x, y in zip(a, b, strict=True))


def same_checkpoint(a, b):
    return same(*(read_checkpoint(Path(run, "checkpoint.safetensors")).arrays for run in (a, b)))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def cli(*arguments, **options):
    line = [sys.executable, "-m", "surefoot", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, **options)
