"""Bitrate control against RobustMPC. `--quick` scores on training splits, never on test splits."""

import tempfile
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np

import surefoot.streaming
from surefoot.runs.intervals import mean_and_margin

from harness import CORES, Bench, Row, command, main, measure, seeds
from streaming_runs import DATA, ENVIVIO


def sizes(bench: Bench) -> dict[str, object]:
    return {"steps": 3_000_000, "part": "train"} if bench.quick else {"steps": None, "part": "test"}


def scored(case: str) -> Callable[[Bench], Iterator[Row]]:
    def rows(bench: Bench) -> Iterator[Row]:
        yield ["Test", "Policy", "Its seeds", "RobustMPC", "Difference, 95%", "Training s"]
        jobs = [{"case": case, "seed": seed} | sizes(bench) for seed in seeds(bench, 3)]
        runs = bench.scores("streaming_runs.score", jobs)
        for test in runs[0]["tests"]:
            ours, theirs = np.array([run["tests"][test] for run in runs]).transpose(1, 0, 2)
            gain, margin = mean_and_margin((ours - theirs).mean(axis=0))
            per_seed = ", ".join(f"{qoe:.3f}" for qoe in ours.mean(axis=1))
            interval = f"{gain - margin:+.3f} to {gain + margin:+.3f}"
            seconds = f"{max(run['seconds'] for run in runs):.0f}"
            yield [test, f"{ours.mean():.3f}", per_seed, f"{theirs.mean():.3f}", interval, seconds]

    return rows


def adapting(bench: Bench) -> Iterator[Row]:
    yield ["Left out", "Start", "No adaptation", "1 update", "5", "20"]
    shared = {"seed": seeds(bench, 1)[0]} | sizes(bench)
    if not bench.quick:
        shared["steps"] = 12_000_000
    jobs = [
        {"family": f, "meta": meta} | shared
        for f in ("puffer", "belgium_4g")
        for meta in (True, False)
    ]
    for job, curve in zip(jobs, bench.scores("streaming_runs.adapting", jobs), strict=True):
        yield [job["family"], "meta" if job["meta"] else "PPO", *(f"{qoe:.3f}" for qoe in curve)]


def speed(bench: Bench) -> Iterator[Row]:
    yield ["Case", "Measured"]
    rates = [measure("streaming_runs.rate", CORES[:1], seed=seed) for seed in seeds(bench, 3)]
    yield ["Training on one core, steps a second", f"{median(rates):,.0f}"]
    with tempfile.TemporaryDirectory() as folder:
        surefoot.streaming.train(video=ENVIVIO, steps=1, out=f"{folder}/run", progress=False)
        traces = DATA / "traces" / "norway.tar.gz" / "test"
        flags = ["--json", "--out", f"{folder}/out", "--traces", traces]
        _, seconds = command(
            ["-m", "surefoot", "stream", "evaluate", f"{folder}/run", *flags], CORES
        )
    yield ["Five controllers on 142 traces with the report, from a cold start, s", f"{seconds:.1f}"]
    size, peak = measure("streaming_runs.memory", CORES)
    yield ["10,000 traces: their MB, and the peak while packing", f"{size:.0f}, {peak:.0f}"]


CASES = {case: scored(case) for case in ("standard", "everything", "ladders")}
CASES |= {"adapting": adapting, "speed": speed}

if __name__ == "__main__":
    main("streaming", __doc__, CASES)
