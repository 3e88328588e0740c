"""On a GPU, beside rejax or the CPU. Each case is sized to take well under eight minutes.

`--quick` is a small form that also runs without a GPU, where it shows only that the cases work.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

from harness import Bench, Row, compare, main, measure, race, shape

ALL_CORES = sorted(os.sched_getaffinity(0))
SPEEDS = "Surefoot steps/s", "rejax steps/s", "Ratio"


def device(bench: Bench) -> tuple[str, str]:
    """Its name for `device=`, and its description."""
    platform, kind = measure("ours.default_device", ALL_CORES)
    if platform == "cpu" and not bench.quick:
        sys.exit("JAX sees no GPU. Use `make bench-gpu`, or --quick for the small form on the CPU.")
    return platform, kind


def against_rejax(bench: Bench, ours: str, env: str, job: dict[str, Any]) -> list[str]:
    runners = {
        "ours": (ours, job | {"env": env}),
        "rejax": ("peers.rejax_speed", job | {"env": env.removeprefix("gymnax/")}),
    }
    return compare(*race(bench, ALL_CORES, runners).values())


def agent(bench: Bench) -> Iterator[Row]:
    yield "Device", "CartPole environments", *SPEEDS
    envs, updates = (16, 4) if bench.quick else (4096, 200)
    job = {"updates": updates, **shape(envs, 128, 32 * envs, 4)}
    yield device(bench)[1], envs, *against_rejax(bench, "ours.compiled_speed", "CartPole-v1", job)


def population(bench: Bench) -> Iterator[Row]:
    """Training alone on both sides, as rejax writes nothing; and then a whole sweep."""
    yield "Device", "CartPole agents", *SPEEDS, "The sweep with its folders, s"
    agents, updates = (2, 4) if bench.quick else (2048, 100)
    job, kind = {"agents": agents, "updates": updates, **shape(4, 128, 128, 4)}, device(bench)[1]
    speeds = against_rejax(bench, "ours.population_speed", "CartPole-v1", job)
    yield kind, agents, *speeds, f"{measure('ours.sweep_seconds', ALL_CORES, **job):.0f}"


def minatar(bench: Bench) -> Iterator[Row]:
    yield "Device", "Breakout-MinAtar environments", *SPEEDS
    envs, updates = (4, 2) if bench.quick else (1024, 150)
    job, env = {"updates": updates, **shape(envs, 128, 16 * envs, 4)}, "gymnax/Breakout-MinAtar"
    yield device(bench)[1], envs, *against_rejax(bench, "ours.compiled_speed", env, job)


def meta(bench: Bench) -> Iterator[Row]:
    yield "Device", "Tasks", "CPU s", "Device s", "Ratio"
    (name, kind), job = device(bench), {"tasks": 2, "repeats": 1} if bench.quick else {"tasks": 40}
    runners = {
        "cpu": ("meta_runs.iteration", job | {"device": "cpu"}),
        "device": ("meta_runs.iteration", job | {"device": name}),
    }
    yield kind, job["tasks"], *compare(*race(bench, ALL_CORES, runners).values(), "seconds", ".2f")


if __name__ == "__main__":
    main("gpu", __doc__, {case.__name__: case for case in (agent, population, minatar, meta)})
