"""Breakout against Stable-Baselines3, and a CNN of the user's own. Run it on an idle machine."""

from collections.abc import Iterator
from functools import partial

from harness import CORES, Bench, Row, compare, main, measure, race, seeds


def speed(bench: Bench) -> Iterator[Row]:
    yield "Cores", "Surefoot steps/s", "SB3 steps/s", "Ratio"
    job = {"updates": 1 if bench.quick else 3}
    runners = {"ours": ("atari_runs.our_speed", job), "SB3": ("atari_runs.sb3_speed", job)}
    for cores in (CORES[:1], CORES):
        yield len(cores), *compare(*race(bench, cores, runners).values())


def own_network(bench: Bench) -> Iterator[Row]:
    yield "An update, s", "Its gradients under plain `jit`, s", "Ratio"
    lap = partial(measure, "atari_runs.own_network_seconds", CORES[:1])
    laps = [bench.once(["own", seed], partial(lap, seed=seed)) for seed in seeds(bench, 3)]
    yield compare(*zip(*laps, strict=True), "seconds", ".2f")


def score(bench: Bench) -> Iterator[Row]:
    yield "Minutes", "Surefoot's steps", "Its score", "SB3's steps", "Its score"
    minutes = 1 if bench.quick else 30
    for seed in seeds(bench, 1):
        job, cells = {"seed": seed, "seconds": 60 * minutes}, []
        for side in ("atari_runs.our_score", "atari_runs.sb3_score"):
            result = bench.once([side, job], partial(measure, side, CORES, **job))
            cells += [f"{result['steps']:,}", f"{result['score']:.1f}"]
        yield minutes, *cells


if __name__ == "__main__":
    main("atari", __doc__, {"speed": speed, "own-network": own_network, "score": score})
