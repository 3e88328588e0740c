"""Sweeps, a second core, a second run, and JAX simulators. Run it on an idle machine."""

import tempfile
from collections.abc import Iterator
from functools import partial
from statistics import mean, median
from typing import Any

from harness import CORES, Bench, Row, command, compare, launcher, main, measure, race, seeds, shape

CARTPOLE = shape(16, 128, 512, 4)
MINATAR = shape(64, 128, 1024, 4)
GAMES = [f"gymnax/{game}-MinAtar" for game in ("Asterix", "Breakout", "Freeway", "SpaceInvaders")]


def train_command(out: str, **settings: object) -> list[object]:
    flags = [word for k, v in settings.items() for word in (f"--{k.replace('_', '-')}", v)]
    return ["-m", "surefoot", "train", "CartPole-v1", "--out", out, "--json", *flags]


def sweep(bench: Bench) -> Iterator[Row]:
    yield "Case", "rejax s", "Surefoot s", "Ratio"
    count = 8 if bench.quick else 32

    def lap(seed: int) -> list[Any]:
        with tempfile.TemporaryDirectory() as out:
            ours = train_command(out, seed=count * seed, seeds=count, steps=204_800, **CARTPOLE)
            job = {"env": "CartPole-v1", "seed": seed, "updates": 100, "agents": count}
            theirs = launcher("peers.rejax_speed", **job, **CARTPOLE)
            return [{"seconds": command(each, CORES)[1]} for each in (theirs, ours)]

    laps = [bench.once(["sweep", seed], partial(lap, seed)) for seed in seeds(bench, 3)]
    yield f"{count} seeds of 204,800 steps", *compare(*zip(*laps, strict=True), "seconds")


def cores(bench: Bench) -> Iterator[Row]:
    yield "Case", "Two cores, steps/s", "One, steps/s", "Ratio"
    cheetah = {"env": "HalfCheetah-v5", "updates": 30 if bench.quick else 60}
    cases = {
        "HalfCheetah-v5, 16 × 128, 64, 10": cheetah | shape(16, 128, 64, 10),
        "HalfCheetah-v5, its preset": cheetah | {"preset": True},
        "Compiled CartPole-v1, 16 × 128, 512, 4": {
            "env": "CartPole-v1",
            "updates": 600,
            **CARTPOLE,
        },
    }

    def lap(job: dict[str, Any], seed: int) -> list[Any]:
        return [measure("ours.speed", own, seed=seed, **job) for own in (CORES, CORES[:1])]

    for name, job in cases.items():
        laps = [bench.once([job, seed], partial(lap, job, seed)) for seed in seeds(bench, 3)]
        yield name, *compare(*zip(*laps, strict=True))


def again(bench: Bench) -> Iterator[Row]:
    yield "Case", "Second time, s", "First time, s", "Ratio"

    def in_process(seed: int) -> list[Any]:
        return [{"seconds": x} for x in measure("ours.first_updates", CORES, seed=seed)[::-1]]

    def by_command(seed: int) -> list[Any]:
        with tempfile.TemporaryDirectory() as folder:
            lines = [train_command(f"{folder}/{n}", seed=seed) for n in (1, 2)]
            return [{"seconds": command(line, CORES, cache=folder)[1]} for line in lines][::-1]

    cases = {
        "`train` with another learning rate, to its first update": in_process,
        "`surefoot train CartPole-v1`, start to finish": by_command,
    }
    for name, lap in cases.items():
        laps = [bench.once([name, seed], partial(lap, seed)) for seed in seeds(bench, 3)]
        yield name, *compare(*zip(*laps, strict=True), "seconds", ".2f")


def memory(bench: Bench) -> Iterator[Row]:
    yield "Seeds of CartPole-v1", "Peak MB, over all processes"
    count = 16 if bench.quick else 256
    for name, vectorize in (("a process for each core", False), ("under `vmap`", True)):
        job = {"seeds": count, "steps": 10_240, "vectorize": vectorize}
        peak = bench.once(job, partial(measure, "ours.sweep_megabytes", CORES, **job))
        yield f"{count}, {name}", f"{peak:,.0f}"


def minatar(bench: Bench) -> Iterator[Row]:
    yield "Surefoot steps/s", "rejax steps/s", "Ratio", "Surefoot's returns", "rejax's returns"
    job = {"updates": 20 if bench.quick else 200, "learning_rate": 3e-4, **MINATAR}
    runners = {
        "ours": ("ours.like_rejax", job | {"env": "gymnax/Breakout-MinAtar"}),
        "rejax": ("peers.rejax_speed", job | {"env": "Breakout-MinAtar", "evaluate": True}),
    }
    runs = race(bench, CORES, runners).values()
    yield *compare(*runs), *(", ".join(f"{run['return']:.1f}" for run in each) for each in runs)


def presets(bench: Bench, envs: list[str], count: int) -> Iterator[Row]:
    yield "Task", "Returns by seed", "Mean", "Random actions", "Seconds"
    chosen, steps = seeds(bench, count), 50_000 if bench.quick else None
    jobs = [
        {"env": env, "seed": s, "steps": steps, "baseline": True} for env in envs for s in chosen
    ]
    results = iter(bench.scores("ours.score", jobs))
    for env in envs:
        runs = [next(results) for _ in chosen]
        returns = [run["return"] for run in runs]
        others = mean(run["random"] for run in runs), median(run["seconds"] for run in runs)
        listed = ", ".join(f"{x:.0f}" for x in returns)
        yield env, listed, f"{mean(returns):.0f}", *(f"{x:.0f}" for x in others)


if __name__ == "__main__":
    cases = {
        "sweep": sweep,
        "cores": cores,
        "again": again,
        "memory": memory,
        "minatar": minatar,
        "games": partial(presets, envs=GAMES, count=2),
    }
    main("scaling", __doc__, cases)
