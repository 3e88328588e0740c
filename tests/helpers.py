"""What many tests share."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnxruntime
from gymnasium.vector.utils import batch_space

import surefoot
from surefoot.runs.checkpoint import read_checkpoint

TASKS = str(Path(__file__).with_name("tasks.py"))
SMALL = {"num_envs": 4, "rollout_steps": 16, "minibatch_size": 32, "epochs": 2, "eval_episodes": 0}
SMALL["learning_rate_schedule"] = "constant"  # So that a short run is the start of a longer one.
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


def run_onnx(path, observation, **inputs):
    """The outputs, by name, for a batch of observations nested in any way."""
    session = onnxruntime.InferenceSession(path)
    feed = by_name("obs", observation) | {name: x for name, x in inputs.items() if x is not None}
    return dict(zip((o.name for o in session.get_outputs()), session.run(None, feed), strict=True))


def by_name(name, value):
    if not isinstance(value, dict | tuple):
        return {name: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, child in items for k, v in by_name(f"{name}.{key}", child).items()}


def sample_batch(space, count=8):
    batched = batch_space(space, count)
    batched.seed(0)
    return batched.sample()


def assert_exports(policy, mask=None):
    """Export, and compare with the policy on observations of this test's own."""
    assert surefoot.export(policy, "policy.onnx") <= 1e-5
    observation = sample_batch(policy.observation_space)
    state = policy.predict(observation, action_mask=mask)[1]
    action, following = policy.predict(observation, state, action_mask=mask)
    expected = by_name("action", action) | ({} if state is None else {"next_state": following})
    found = run_onnx("policy.onnx", observation, state=state, mask=mask)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(
            found[name],
            value,
            rtol=2e-3 if value.dtype == np.float16 else 1e-4,
            atol=1e-5,
            strict=True,
        )
