"""Pruning against Torch-Pruning or magnitude, and the searches against each other."""

from functools import partial

import numpy as np

from surefoot.runs.intervals import mean_and_margin

import harness

CASES = {
    "half": ("resnet20", {"params": 0.5}, 120, 0),
    "half-tuned": ("resnet20", {"params": 0.5}, 120, 240),
    "most": ("resnet20", {"params": 0.7}, 120, 0),
    "resnet56": ("resnet56", {"macs": 0.5}, 150, 240),
    "resnet18": ("microsoft/resnet-18", {"speedup": 1.5}, 600, 0),
}
TRANSFORMERS = {
    "distilbert-half": ("DistilBERT", {"macs": 0.5}, 300),
    "distilbert-quarter": ("DistilBERT", {"macs": 0.25}, 300),
    "smollm2": ("SmolLM2", {"params": 0.8, "hf_compatible": True}, 420),
    "minilm": ("MiniLM", {"macs": 0.6}, 120),
    "dinov2": ("DINOv2", {"macs": 0.7}, 300),
}
SEARCHES = ("uniform", "lamp", "sensitivity", "random", "minimize", "agent")
TRANSFORMER_SEARCHES = {"DistilBERT": ({"macs": 0.25}, 100), "MiniLM": ({"macs": 0.6}, 45)}
CIFAR = ["pruning/cifar10_train_10k.npz", "pruning/cifar10_test_5k.npz"]
IMAGENET = ["pruning/imagenet_1k_samples.zip"]
SST2 = ["text/sst2_train.tsv", "text/sst2_dev.tsv"]
DATA = {
    "resnet20": [*CIFAR, "pruning/resnet20_cifar10.safetensors"],
    "resnet56": [*CIFAR, "pruning/resnet56_cifar10.safetensors"],
    "microsoft/resnet-18": IMAGENET,
    "DINOv2": IMAGENET,
    "DistilBERT": SST2,
    "MiniLM": SST2,
    "SmolLM2": ["text/wikitext2_valid.txt", "text/wikitext2_test_first_half.txt"],
}


def measure(bench, function, **job):
    harness.require_data(*DATA[job["name"]])
    job |= {"split": "tuning" if bench.quick else "test"}
    name = function if "." in function else f"pruning_runs.{function}"
    return bench.once([name, job], lambda: harness.measure(name, harness.CORES, **job))


def correct(run):
    """For each test image, 100 if it was classified correctly, and otherwise 0."""
    return 100 * np.array([*run["right"]], float)


def against_peer(case, bench):
    model, budget, seconds, finetune = CASES[case]
    if bench.quick:
        seconds, finetune = 45, finetune / 8
    job = {"name": model, "budget": budget, "finetune_seconds": finetune}
    ours = measure(bench, "ours", seconds=seconds, seed=0, **job)
    # Torch-Pruning takes no speed-up, so it is given the MACs that Surefoot ended with.
    job |= {"budget": {"macs": ours["macs"]}} if "speedup" in budget else {}
    runs = ours, measure(bench, "peer", **job)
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


def summary(model, values):
    mean = np.mean(values)
    return f"{np.exp(mean) if model == 'SmolLM2' else mean:.4g}"


def against_magnitude(case, bench):
    """The peer keeps the largest heads and units, evenly and with no repair."""
    model, budget, seconds = TRANSFORMERS[case]
    if bench.quick:
        seconds /= 4
    job = {"function": "transformer_runs.ours", "name": model, "curve": 0} | budget
    seeds = harness.seeds(bench, 3)
    timed = case == "distilbert-half"
    ours = {
        seed: measure(bench, **job, seconds=seconds, seed=seed, timed=timed and seed == seeds[0])
        for seed in seeds
    }
    magnitude = {"importance": "magnitude", "repair": "none", "search": "uniform", "seconds": 15}
    runs = {f"Surefoot, {run['search']}, seed {seed}": run for seed, run in ours.items()}
    runs["Magnitude"] = measure(bench, **job | magnitude)
    yield ["Solver", "Parameters", "MACs", "Score", "Dense", "Seconds", "Peak MB"]
    for solver, run in runs.items():
        fractions = (f"{run[key]:.1%}" for key in ("params", "macs"))
        scores = (summary(model, run[key]) for key in ("pruned", "dense"))
        yield [solver, *fractions, *scores, f"{run['seconds']:.0f}", run["peak_mb"]]
    for form, run in ours[seeds[0]].get("onnx", {}).items():
        faster = " / ".join(f"{ratio:.2f}" for ratio in run["faster"])
        yield [f"ONNX, {form}", f"{run['mb']} MB", "", f"{run['score']:.4g}", "", f"{faster}×", ""]


def transformer_searches(model, bench):
    """Differences from `sensitivity` are paired by sample, after averaging over the seeds."""
    budget, seconds = TRANSFORMER_SEARCHES[model]
    job = {"function": "transformer_runs.ours", "name": model, "seconds": seconds, "curve": 0}
    runs = {
        search: [
            measure(bench, **job, **budget, search=search, seed=s) for s in harness.seeds(bench, 3)
        ]
        for search in ("uniform", "sensitivity", "agent")
    }
    comparisons = ["Against uniform", "Against sensitivity"]
    yield ["Search", "Measure", "By seed", "Mean", *comparisons, "Seconds"]
    for key in ("pruned", "kl") if model == "DistilBERT" else ("pruned",):
        by_sample = {
            name: np.mean([run[key] for run in each], axis=0) for name, each in runs.items()
        }
        for search, repeats in runs.items():
            cells = []
            for other in ("uniform", "sensitivity"):
                gain, margin = mean_and_margin(by_sample[search] - by_sample[other])
                cells.append(
                    f"{gain - margin:+.2g} to {gain + margin:+.2g}" if search != other else ""
                )
            by_seed = ", ".join(summary(model, run[key]) for run in repeats)
            taken = ", ".join(f"{run['seconds']:.0f}" for run in repeats)
            yield [search, key, by_seed, summary(model, by_sample[search]), *cells, taken]


if __name__ == "__main__":
    cases = {case: partial(against_peer, case) for case in CASES} | {"searches": searches}
    cases |= {case: partial(against_magnitude, case) for case in TRANSFORMERS}
    for model in TRANSFORMER_SEARCHES:
        cases[f"{model.lower()}-searches"] = partial(transformer_searches, model)
    harness.main("pruning", __doc__, cases)
