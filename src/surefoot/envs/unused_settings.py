"""Noticing a task setting that changes nothing, such as one that only the constructor reads."""

import contextlib
from collections import defaultdict

import numpy as np

from surefoot.base.console import warn
from surefoot.envs.attributes import without_index
from surefoot.envs.factory import EnvFactory
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.task_distribution import GymnasiumTasks, Task, TaskDistribution
from surefoot.envs.vec_env import VecEnvOptions

PROBE_STEPS = (2, 300)
"""Most settings show at once, so a slow simulator is spared the longer rollout."""


def warn_of_unused_settings(distribution: TaskDistribution) -> None:
    """Roll out near both ends of each range with the same seed and actions, and compare.

    A single value is compared with the environment as it is made. An instance is left alone.
    """
    factory = distribution.env_factory
    groups: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
    for name, bounds in distribution.vary.items() if factory.makes_copies else ():
        groups[without_index(name)][name] = bounds
    for name, vary in groups.items():
        if _has_no_effect(factory, vary):
            warn(
                f"Setting {name} changed nothing that {distribution.label} did in "
                f"{PROBE_STEPS[-1]} steps of random actions. Check that the environment reads it "
                "after it is made, and does not overwrite it on reset."
            )


def _has_no_effect(factory: EnvFactory, vary: dict[str, tuple[float, float]]) -> bool:
    low, high = (
        {key: a if a == b else a + part * (b - a) for key, (a, b) in vary.items()}
        for part in (0.1, 0.9)
    )
    tasks = None if low == high else low, high
    try:
        return all(
            len({_outcomes(factory, vary, task, steps) for task in tasks}) == 1
            for steps in PROBE_STEPS
        )
    except Exception:  # If the run meets the same fault, it says so in its own terms.
        return False


def _outcomes(
    factory: EnvFactory, vary: dict[str, tuple[float, float]], task: Task, steps: int
) -> bytes:
    distribution, rng = TaskDistribution(factory, vary), np.random.default_rng(0)
    with contextlib.closing(GymnasiumTasks(distribution, factory.make(0))) as tasks:
        envs = SyncVecEnv(tasks.at(task, 1), VecEnvOptions(True, True), owned=False)
        obs, seen = envs.reset(0), []
        for _ in range(steps):
            step = envs.step(envs.actions.draw_uniform(rng, 1, obs.action_mask))
            seen += [*obs, step.successor, step.reward, step.terminated, step.truncated]
            obs = step.obs
    return b"".join(array.tobytes() for array in seen if array is not None)
