"""Surefoot's side of the PPO benchmarks. Each function runs in a process of its own."""

import json
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import surefoot
from surefoot.ppo.presets import preset_or_defaults

from harness import SB3_SETTINGS

LIKE_SB3 = SB3_SETTINGS | {"normalize_observations": False, "normalize_rewards": False}


def speed(
    env: Any, seed: int, updates: int, preset: bool = False, **settings: Any
) -> dict[str, float]:
    """Steps a second of `train` with its run folder, after the update that compiles."""
    base = preset_or_defaults(env).settings if preset else LIKE_SB3
    return _timed(env, seed, updates, surefoot.PPOConfig(**base | settings | {"eval_episodes": 0}))[
        1
    ]


def _timed(env: Any, seed: int, updates: int, config: Any) -> tuple[Any, dict[str, float]]:
    steps, times = (updates + 1) * config.rollout_size, []
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        policy = surefoot.train(
            env, steps, seed, out, config, callback=lambda *_: times.append(time.perf_counter())
        )
    each = (times[-1] - times[0]) / updates
    return policy, {"rate": config.rollout_size / each, "compile": times[0] - start - each}


def like_rejax(env: str, seed: int, updates: int, **settings: Any) -> dict[str, float]:
    """With rejax's loss and its two optimisers, and scored as it is: on sampled actions."""
    loss = {"value_weight": 0.5, "value_clip": 0.2, "entropy_weight": 0.01}
    rate = {"critic_learning_rate": settings["learning_rate"]}
    config = surefoot.PPOConfig(eval_episodes=0, **LIKE_SB3 | loss | rate | settings)
    policy, timing = _timed(env, seed, updates - 1, config)
    result = surefoot.evaluate(policy, env, 128, seed=seed, deterministic=False)
    return timing | {"return": result.mean_return}


def population_speed(
    env: str, seed: int, updates: int, agents: int, **settings: Any
) -> dict[str, float]:
    """Steps a second under `vmap`, with every update's metrics fetched, but no run folders."""
    from surefoot.ppo.blocks import Member, Population

    config = surefoot.PPOConfig(eval_episodes=0, **LIKE_SB3 | settings)
    ppo = surefoot.PPO(env, config, steps=(updates + 1) * config.rollout_size)
    members = [Member(ppo, ppo.init(agents * seed + n), None) for n in range(agents)]
    population = Population(members)
    state, _ = population.step(0, members[0].start)
    start = time.perf_counter()
    for _ in range(updates):
        state, _ = population.step(0, state)
    return {"rate": agents * updates * config.rollout_size / (time.perf_counter() - start)}


def sweep_seconds(agents: int, updates: int, **settings: Any) -> float:
    from surefoot.cli.process import raise_open_file_limit

    raise_open_file_limit()
    config, start = surefoot.PPOConfig(**LIKE_SB3 | settings), time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        steps = updates * config.rollout_size
        surefoot.sweep("CartPole-v1", steps, seeds=agents, config=config, out=out, vectorize=True)
        return time.perf_counter() - start


def sweep_megabytes(**arguments: Any) -> float:
    """The peak of this process, and as much as the largest worker for each core that had one."""
    with tempfile.TemporaryDirectory() as out:
        surefoot.sweep("CartPole-v1", out=out, **arguments)
    own, worker = (
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    workers = 0 if arguments["vectorize"] else len(os.sched_getaffinity(0))
    return (own + workers * worker) / 1024


def first_updates(seed: int) -> list[float]:
    """For two runs that differ in their learning rate, the seconds until the first update."""
    import surefoot.ppo.api

    def first_update(rate: float) -> float:
        config, times = surefoot.PPOConfig.preset("CartPole-v1", learning_rate=rate), []
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as out:
            mark = lambda *_: times.append(time.perf_counter())  # noqa: E731
            surefoot.train("CartPole-v1", None, seed, out, config, callback=mark)
        return times[0] - start

    return [first_update(1e-3), first_update(3e-4)]


def default_device() -> list[str]:
    import jax

    device = jax.devices()[0]
    return [device.platform, device.device_kind]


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
    config = surefoot.PPOConfig(eval_episodes=0, workers=0, **settings)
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
    baseline: bool = False,
) -> dict[str, Any]:
    """The trained policy's mean return on new episodes, those in training, and the peak memory."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        base = preset_or_defaults(env).settings if preset else {}
        config = surefoot.PPOConfig(**base | (settings or {}))
        policy = surefoot.train(env, steps, seed, Path(out), config)
        with Path(out, "metrics.jsonl").open() as lines:
            evaluations = [r["eval_return"] for r in map(json.loads, lines) if "eval_return" in r]
    seconds = time.perf_counter() - start
    result = surefoot.evaluate(policy, env, episodes, seed=seed, baseline=baseline)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    random = {"random": result.random.mean_return} if baseline else {}
    scores = {"return": result.mean_return, "evaluations": evaluations} | random
    return scores | {"seconds": seconds, "megabytes": peak}


def cartpole_until_solved(seed: int) -> dict[str, float]:
    """The preset, stopped at the first evaluation that passes 475."""
    scores = [0.0]

    def solved(metrics: dict[str, Any], _: Any) -> bool:
        scores.append(metrics.get("eval_return", 0.0))
        return scores[-1] >= 475

    config = surefoot.PPOConfig.preset("CartPole-v1", eval_every=10_000)
    surefoot.train("CartPole-v1", seed=seed, config=config, callback=solved)
    return {"eval_return": max(scores)}
