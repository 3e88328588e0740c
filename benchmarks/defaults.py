"""The defaults against Stable-Baselines3's, on tasks for which neither is given a preset."""

from collections.abc import Iterator
from statistics import mean, median

from scipy.stats import trim_mean

from harness import Bench, Row, main, seeds

STEPS = {
    "LunarLander-v3": 200_000,
    "LunarLanderContinuous-v3": 200_000,
    "BipedalWalker-v3": 200_000,
    "Hopper-v5": 200_000,
    "Walker2d-v5": 200_000,
    "Ant-v5": 200_000,
    "Swimmer-v5": 100_000,
    "Reacher-v5": 100_000,
    "MiniGrid-DoorKey-6x6-v0": 100_000,
    "gymnax/Breakout-MinAtar": 200_000,
    "parking-v0": 20_000,
}


def compare(bench: Bench) -> Iterator[Row]:
    """A return is normalised from that of random actions (0) to the best of any run (1)."""
    yield "Task", "Steps", "Surefoot by seed", "SB3 by seed", "Last / best evaluation"
    normalized: list[list[float]] = [[], []]
    kept: list[float] = []
    for env, steps in {"Reacher-v5": 10_000}.items() if bench.quick else STEPS.items():
        jobs = [{"env": env, "seed": seed, "steps": steps} for seed in seeds(bench, 3)]
        ours = bench.scores("ours.score", [j | {"preset": False, "baseline": True} for j in jobs])
        theirs = bench.cached("peers.sb3_score", jobs)
        sides = [[run["return"] for run in runs] for runs in (ours, theirs)]
        low, high = mean(run["random"] for run in ours), max(map(max, sides))
        for scores, returns in zip(normalized, sides, strict=True):
            scores += [(x - low) / (high - low) for x in returns]
        curves = [run["evaluations"] for run in ours]
        kept.append(median(_last_over_best(curve, low) for curve in curves))
        listed = (", ".join(f"{x:.4g}" for x in returns) for returns in sides)
        yield env, f"{steps:,}", *listed, f"{kept[-1]:.2f}"
    middles = (f"{trim_mean(scores, 0.25):.2f}" for scores in normalized)
    yield "Interquartile mean; and the median", "", *middles, f"{median(kept):.2f}"


def _last_over_best(curve: list[float], random: float) -> float:
    return (curve[-1] - random) / (max(curve) - random) if curve[-1] < max(curve) else 1.0


if __name__ == "__main__":
    main("defaults", __doc__, {"compare": compare})
