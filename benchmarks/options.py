"""Curiosity, memory and masks: what each gains and costs. Run it on an idle machine."""

from collections.abc import Iterator
from statistics import mean
from typing import Any

from harness import CORES, Bench, Row, compare, main, race, seeds, shape


def returns(
    bench: Bench,
    env: str,
    count: int,
    episodes: int = 20,
    steps: int | None = None,
    **settings: Any,
) -> list[float]:
    """By seed, with the task's preset or the defaults, changed by `settings`."""
    steps = 20_000 if bench.quick else steps
    job = {
        "env": env,
        "steps": steps,
        "settings": settings | {"eval_episodes": 0},
        "episodes": episodes,
    }
    jobs = [job | {"seed": seed} for seed in seeds(bench, count)]
    return [run["return"] for run in bench.scores("ours.score", jobs)]


def cells(values: list[float], digits: int = 0) -> list[str]:
    return [", ".join(f"{x:.{digits}f}" for x in values), f"{mean(values):.{digits + 1}f}"]


def pendulum(bench: Bench) -> Iterator[Row]:
    yield "SparsePendulum, 300k steps", "Curiosity", "Returns by seed", "Mean", "Seeds ≥ 50"
    variants = {"Defaults": {}, "`--no-rescale-actions`": {"rescale_actions": False}}
    for label, settings in list(variants.items())[: 1 if bench.quick else 2]:
        for kind in (None, "forward"):
            found = returns(
                bench, "surefoot/SparsePendulum-v0", 10, steps=300_000, curiosity=kind, **settings
            )
            yield label, kind or "none", *cells(found), sum(x >= 50 for x in found)


def maze(bench: Bench) -> Iterator[Row]:
    yield "SparseMaze, curiosity", "Success by seed", "Mean"
    for kind in (None, "forward", "rnd", "ensemble"):
        yield kind or "none", *cells(returns(bench, "surefoot/SparseMaze-v0", 5, curiosity=kind))


def memory(bench: Bench) -> Iterator[Row]:
    yield "Task", "Recurrence", "Returns by seed", "Mean"
    for task in ["CartPoleNoVel", "PendulumNoVel"][: 1 if bench.quick else 2]:
        for recurrent in (False, True):
            found = returns(bench, f"surefoot/{task}-v0", 5, recurrent=recurrent)
            yield task, "LSTM" if recurrent else "none", *cells(found)


def memory_speed(bench: Bench) -> Iterator[Row]:
    yield (
        "CartPole without velocities, 8 × 32, 256, 20",
        "Surefoot steps/s",
        "RecurrentPPO steps/s",
        "Ratio",
    )
    # RL Baselines3 Zoo's sizes for this task. Its sequences are a whole rollout long; so are ours.
    job = {"lstm_size": 64, "hidden_sizes": [64], **shape(8, 32, 256, 20)}
    ours = job | {"recurrent": True, "sequence_length": 32, "updates": 20 if bench.quick else 300}
    runners = {
        "Gymnasium": ("ours.speed", ours | {"env": "tasks:cartpole_without_velocities"}),
        "Compiled": ("ours.speed", ours | {"env": "surefoot/CartPoleNoVel-v0"}),
        "peer": ("peers.recurrent_speed", job | {"updates": 5 if bench.quick else 25}),
    }
    runs = race(bench, CORES[:1], runners)
    for backend in ("Gymnasium", "Compiled"):
        yield backend, *compare(runs[backend], runs["peer"])


def masks(bench: Bench) -> Iterator[Row]:
    yield "Taxi-v4, 200 episodes", "Returns by seed", "Mean"
    for masked in (True, False):
        found = returns(bench, "Taxi-v4", 3, episodes=200, action_masks=masked)
        yield "With masks" if masked else "Without", *cells(found, 1)


def cost(bench: Bench) -> Iterator[Row]:
    yield "SparsePendulum, default sizes", "Steps/s without", "Steps/s with", "Time with / without"
    job = {"env": "surefoot/SparsePendulum-v0", "updates": 10 if bench.quick else 400}
    kinds = ["forward"] if bench.quick else ["forward", "rnd", "ensemble"]
    runs = race(
        bench,
        CORES[:1],
        {str(kind): ("ours.speed", job | {"curiosity": kind}) for kind in (None, *kinds)},
    )
    for kind in kinds:
        yield kind, *compare(runs["None"], runs[kind])


if __name__ == "__main__":
    cases = {
        "pendulum": pendulum,
        "maze": maze,
        "memory": memory,
        "masks": masks,
        "memory-speed": memory_speed,
        "cost": cost,
    }
    main("options", __doc__, cases)
