"""PPO against Stable-Baselines3, SBX and rejax. Run it on an idle machine, with `make bench`."""

import tempfile
from collections.abc import Iterator
from functools import partial
from statistics import mean
from typing import Any

from harness import (
    CORES,
    SB3_SETTINGS,
    Bench,
    Row,
    command,
    compare,
    launcher,
    main,
    measure,
    race,
    seeds,
    shape,
)

CORE_SETS = {"1": CORES[:1], "2": CORES}
MUJOCO = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"]
BOX2D = ["LunarLander-v3", "LunarLanderContinuous-v3", "BipedalWalker-v3"]
CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]


def throughput(bench: Bench) -> Iterator[Row]:
    yield "Case", "Cores", "Peer", "Surefoot steps/s", "Peer steps/s", "Ratio"
    scale = 1 if bench.quick else 2
    cheetah = {"env": "HalfCheetah-v5", **shape(16, 128, 64, 10)}
    cartpole = {"env": "CartPole-v1", **shape(1, 2048, 64, 10)}
    for count, cores in list(CORE_SETS.items())[: 1 if bench.quick else 2]:
        runners = {
            "ours": ("ours.speed", cheetah | {"updates": 30 * scale}),
            "SB3": ("peers.sb3_speed", cheetah | {"updates": 2 * scale}),
            "SBX": ("peers.sbx_speed", cheetah | {"updates": 3 * scale}),
        }
        runs = race(bench, cores, runners)
        for peer in ("SB3", "SBX"):
            case = "HalfCheetah-v5, 16 × 128, 64, 10"
            yield case, count, peer, *compare(runs["ours"], runs[peer])
        runners = {
            "ours": ("ours.speed", cartpole | {"updates": 15 * scale, "backend": "gymnasium"}),
            "SB3": ("peers.sb3_speed", cartpole | {"updates": 2 * scale}),
        }
        runs = race(bench, cores, runners)
        yield "CartPole-v1 in Gymnasium, 1 × 2048, 64, 10", count, "SB3", *compare(*runs.values())


def compiled(bench: Bench) -> Iterator[Row]:
    yield (
        "Cores",
        "Surefoot steps/s",
        "rejax steps/s",
        "Ratio",
        "Surefoot compile s",
        "rejax compile s",
        "Ratio",
    )
    job = {"env": "CartPole-v1", "updates": 100 if bench.quick else 300, **shape(16, 128, 512, 4)}
    for count, cores in list(CORE_SETS.items())[: 1 if bench.quick else 2]:
        runners = {"ours": ("ours.compiled_speed", job), "rejax": ("peers.rejax_speed", job)}
        ours, rejax = race(bench, cores, runners).values()
        yield count, *compare(ours, rejax), *compare(ours, rejax, "compile")


def cold(bench: Bench) -> Iterator[Row]:
    yield (
        "From a cold process",
        "Cores",
        "Seeds ≥ 475, ours and SB3's",
        "SB3 s",
        "Surefoot s",
        "Ratio",
    )

    def lap(cores: list[int], seed: int, early: bool) -> list[Any]:
        with tempfile.TemporaryDirectory() as out:
            whole = [
                "-m",
                "surefoot",
                "train",
                "CartPole-v1",
                "--seed",
                seed,
                "--out",
                out,
                "--json",
            ]
            ours = launcher("ours.cartpole_until_solved", seed=seed) if early else whole
            theirs = launcher("peers.sb3_cartpole", seed=seed, stop_early=early)
            timed = [command(arguments, cores) for arguments in (ours, theirs)]
        return [
            {"solved": result["eval_return"] >= 475, "seconds": seconds}
            for result, seconds in timed
        ]

    cases = {"The whole tuned run": False, "Stopped at the first evaluation ≥ 475": True}
    for label, early in list(cases.items())[: 1 if bench.quick else 2]:
        for count, cores in list(CORE_SETS.items())[: 1 if bench.quick or early else 2]:
            laps = [
                bench.once([label, cores, s], partial(lap, cores, s, early))
                for s in seeds(bench, 5)
            ]
            ours, theirs = map(list, zip(*laps, strict=True))
            solved = [
                f"{sum(run['solved'] for run in runs)} of {len(runs)}" for runs in (ours, theirs)
            ]
            yield label, count, ", ".join(solved), *compare(theirs, ours, "seconds")


def workers(bench: Bench) -> Iterator[Row]:
    yield "Case", "16 workers, steps/s", "One, steps/s", "Ratio"
    job = {"env": "tasks:Waiting", "updates": 1 if bench.quick else 2, **shape(16, 16, 64, 10)}
    runners = {
        "many": ("ours.speed", job | {"workers": 16, "updates": 8 * job["updates"]}),
        "one": ("ours.speed", job | {"workers": 1}),
    }
    yield "A simulator that waits 10 ms a step", *compare(*race(bench, CORES, runners).values())


def profile(bench: Bench) -> Iterator[Row]:
    yield "Task, with 16 × 128, 64, 10", "Time inside `env.step`"
    for env in MUJOCO[: 1 if bench.quick else 3]:
        job = {"env": env, "updates": 5 if bench.quick else 20, **shape(16, 128, 64, 10)}
        yield env, f"{bench.once(job, partial(measure, 'ours.step_share', CORES[:1], **job)):.0%}"


def scores(
    bench: Bench, envs: list[str], settings: dict[str, Any] | None, count: int = 3
) -> Iterator[Row]:
    steps = 20_000 if bench.quick else 1_000_000 if settings else None
    envs, chosen = envs[:1] if bench.quick else envs, seeds(bench, count)
    jobs = [
        {"env": env, "seed": s, "steps": steps, "settings": settings, "preset": not settings}
        for env in envs
        for s in chosen
    ]
    results = iter(bench.scores("ours.score", jobs))
    for env in envs:
        runs = [next(results) for _ in chosen]
        returns = [run["return"] for run in runs]
        peak = max(run["megabytes"] for run in runs)
        yield env, ", ".join(f"{x:.0f}" for x in returns), f"{mean(returns):.0f}", f"{peak:.0f}"


def presets(bench: Bench, envs: list[str]) -> Iterator[Row]:
    yield "Task", "Returns by seed", "Mean", "Peak MB"
    yield from scores(bench, envs, None)


def sb3_settings(bench: Bench) -> Iterator[Row]:
    yield "Task", "Returns by seed", "Mean", "SB3's by seed", "SB3's mean"
    settings = SB3_SETTINGS | {"eval_episodes": 0}
    steps = 20_000 if bench.quick else 1_000_000
    for env in MUJOCO[: 1 if bench.quick else None]:
        ((_, *ours, _),) = scores(bench, [env], settings, 6 if env == "Walker2d-v5" else 3)
        jobs = [{"env": env, "seed": seed, "steps": steps} for seed in seeds(bench, 3)]
        theirs = [run["return"] for run in bench.cached("peers.sb3_score", jobs)]
        yield env, *ours, ", ".join(f"{x:.0f}" for x in theirs), f"{mean(theirs):.0f}"


def memory(bench: Bench) -> Iterator[Row]:
    yield "CartPole-v1 steps", "Peak MB"
    lengths = [50_000, 500_000] if bench.quick else [1_000_000, 10_000_000]
    jobs = [{"env": "CartPole-v1", "seed": 0, "steps": steps} for steps in lengths]
    for steps, run in zip(lengths, bench.scores("ours.score", jobs), strict=True):
        yield f"{steps:,}", f"{run['megabytes']:.0f}"


if __name__ == "__main__":
    cases = {
        "throughput": throughput,
        "compiled": compiled,
        "cold": cold,
        "workers": workers,
        "profile": profile,
        "classic": partial(presets, envs=CLASSIC),
        "box2d": partial(presets, envs=BOX2D),
        "mujoco": partial(presets, envs=MUJOCO),
        "mujoco-3d": partial(presets, envs=["Ant-v5", "Humanoid-v5"]),
        "sb3-settings": sb3_settings,
        "memory": memory,
    }
    main("ppo", __doc__, cases)
