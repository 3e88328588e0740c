"""Pruning against Torch-Pruning's best recipe, and the searches against each other."""

from functools import partial

import numpy as np

from surefoot.runs.intervals import mean_and_margin

import harness

CASES = {
    "half": ("resnet20", {"params": 0.5}, 120, 0),
    "half-tuned": ("resnet20", {"params": 0.5}, 120, 240),
    "most": ("resnet20", {"params": 0.7}, 120, 0),
    "resnet56": ("resnet56", {"macs": 0.5}, 150, 240),
    "resnet18": ("microsoft/resnet-18", {"macs": 0.7}, 180, 0),
}
SEARCHES = ("uniform", "lamp", "random", "minimize", "agent")


def measure(bench, function, **job):
    job |= {"split": "tuning" if bench.quick else "test"}
    name = f"pruning_runs.{function}"
    return bench.once([name, job], lambda: harness.measure(name, harness.CORES, **job))


def correct(run):
    """For each test image, 100 if it was classified correctly, and otherwise 0."""
    return 100 * np.array([*run["right"]], float)


def against_peer(case, bench):
    model, budget, seconds, finetune = CASES[case]
    if bench.quick:
        seconds, finetune = 45, finetune / 8
    job = {"name": model, "budget": budget, "finetune_seconds": finetune}
    runs = measure(bench, "ours", seconds=seconds, seed=0, **job), measure(bench, "peer", **job)
    yield ["Solver", "Parameters", "MACs", "Score", "Dense", "Faster, 1 / 64", "Seconds", "Peak MB"]
    for run in runs:
        fractions = (f"{run[key]:.1%}" for key in ("params", "macs"))
        scores = f"{correct(run).mean():.2f}", f"{run['dense']:.2f}"
        faster = " / ".join(f"{ratio:.2f}" for ratio in run["faster"])
        yield [run["solver"], *fractions, *scores, faster, f"{run['seconds']:.0f}", run["peak_mb"]]


def searches(bench):
    job = {"name": "resnet20", "budget": {"params": 0.5}, "seconds": 60, "curve": 0, "timed": False}
    runs = {
        search: [
            measure(bench, "ours", search=search, seed=s, **job) for s in harness.seeds(bench, 3)
        ]
        for search in SEARCHES
    }
    by_image = {
        search: np.mean([correct(run) for run in repeats], axis=0)
        for search, repeats in runs.items()
    }
    yield ["Search", "Accuracy by seed", "Mean", "Against uniform, 95%", "MACs", "Seconds"]
    for search, repeats in runs.items():
        gain, margin = mean_and_margin(by_image[search] - by_image["uniform"])
        yield [
            search,
            ", ".join(f"{correct(run).mean():.2f}" for run in repeats),
            f"{by_image[search].mean():.2f}",
            f"{gain - margin:+.2f} to {gain + margin:+.2f}",
            f"{np.mean([run['macs'] for run in repeats]):.0%}",
            f"{np.mean([run['seconds'] for run in repeats]):.0f}",
        ]


if __name__ == "__main__":
    cases = {case: partial(against_peer, case) for case in CASES}
    harness.main("pruning", __doc__, cases | {"searches": searches})
