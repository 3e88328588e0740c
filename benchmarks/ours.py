"""Surefoot's side of the PPO benchmarks. Each function runs in a process of its own."""

import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import surefoot
from surefoot.ppo.presets import preset_or_defaults

LIKE_SB3 = {"normalize_observations": False, "normalize_rewards": False, "rescale_actions": False}


def speed(env: Any, seed: int, updates: int, **settings: Any) -> dict[str, float]:
    """Steps a second of `train` with its run folder, after the update that compiles."""
    config = surefoot.PPOConfig(eval_episodes=0, **LIKE_SB3, **settings)
    steps, times = (updates + 1) * config.rollout_size, []
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        surefoot.train(
            env, steps, seed, out, config, callback=lambda *_: times.append(time.perf_counter())
        )
    each = (times[-1] - times[0]) / updates
    return {"rate": config.rollout_size / each, "compile": times[0] - start - each}


def compiled_speed(**arguments: Any) -> dict[str, float]:
    import surefoot.ppo.api  # noqa: F401  Imports are no part of either side's compile time.

    return speed(**arguments)


def step_share(env: str, updates: int, **settings: Any) -> float:
    """The share of training time that is spent inside `env.step`."""
    inside = 0.0

    class Timed(gymnasium.Wrapper):
        def step(self, action: Any) -> Any:
            nonlocal inside
            start = time.perf_counter()
            result = self.env.step(action)
            inside += time.perf_counter() - start
            return result

    marks = []
    config = surefoot.PPOConfig(eval_episodes=0, **settings)
    surefoot.train(
        lambda: Timed(gymnasium.make(env, disable_env_checker=True)),
        (updates + 1) * config.rollout_size,
        config=config,
        callback=lambda *_: marks.append((inside, time.perf_counter())),
    )
    stepping, total = np.subtract(marks[-1], marks[0])
    return float(stepping / total)


def score(
    env: str,
    seed: int,
    steps: int | None,
    settings: dict[str, Any] | None = None,
    preset: bool = True,
    episodes: int = 20,
) -> dict[str, float]:
    """The last policy's mean return on fresh episodes, and the process's peak memory."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        base = preset_or_defaults(env).settings if preset else {}
        config = surefoot.PPOConfig(**base | (settings or {}))
        policy = surefoot.train(env, steps, seed, Path(out), config)
    seconds = time.perf_counter() - start
    result = surefoot.evaluate(policy, env, episodes, seed=seed)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"return": result.mean_return, "seconds": seconds, "megabytes": peak}


def cartpole_until_solved(seed: int) -> dict[str, float]:
    """The preset, stopped at the first evaluation that passes 475."""
    scores = [0.0]

    def solved(metrics: dict[str, Any], _: Any) -> bool:
        scores.append(metrics.get("eval_return", 0.0))
        return scores[-1] >= 475

    config = surefoot.PPOConfig.preset("CartPole-v1", eval_every=10_000)
    surefoot.train("CartPole-v1", seed=seed, config=config, callback=solved)
    return {"eval_return": max(scores)}
