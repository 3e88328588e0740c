"""Black-box minimisation against pycma, SciPy and Optuna. Tuning uses bbob's instances from 6."""

from collections.abc import Callable, Iterator
from statistics import median

import numpy as np

import blackbox_tables
from bbob import BUDGETS
from blackbox_runs import CURVES, FOUR, fit
from harness import CORES, Bench, Row, compare, main, measure, race, seeds

# Evaluations for each dimension. The slower peers get only the budgets that they are known for.
PEERS = {
    2: {
        "IPOP": 2000,
        "BIPOP": 2000,
        "SLSQP": 2000,
        "Nelder-Mead": 2000,
        "lq-CMA": 200,
        "COBYQA": 30,
    },
    40: {"IPOP": 2000, "SLSQP": 2000, "lq-CMA": 30},
}
PEERS[10] = PEERS[2]


def suite_rows(bench: Bench, dim: int, solvers: dict[str, int], instances: range) -> Iterator[Row]:
    for solver, budget in solvers.items():
        budget = min(budget, 200) if bench.quick else budget
        jobs = [{"solver": solver, "dim": dim, "instance": i, "budget": budget} for i in instances]
        runs = (bench.cached if solver in PEERS[2] else bench.scores)("bbob.suite", jobs)
        scores = [[run[str(b)] for run in runs if str(b) in run] for b in BUDGETS]
        yield [dim, solver, *(_with_and_without_separable(each) if each else "" for each in scores)]


def _with_and_without_separable(scores: list[list[float]]) -> str:
    """The first five functions are the separable ones."""
    return f"{np.mean(scores):.3f} ({np.mean(np.array(scores)[:, 5:]):.3f})"


def suite(solvers: dict[int, dict[str, int]]) -> Callable[[Bench], Iterator[Row]]:
    def case(bench: Bench) -> Iterator[Row]:
        yield ["D", "Solver", *(f"{budget} D" for budget in BUDGETS)]
        for dim in (2, 10) if bench.quick else (2, 10, 40):
            instances = range(6, 7) if bench.quick else range(1, 3 if dim == 40 else 6)
            yield from suite_rows(bench, dim, solvers[dim], instances)

    return case


def neural(bench: Bench) -> Iterator[Row]:
    yield ["D", "Solver", *(f"{budget} D" for budget in BUDGETS)]
    instances = range(6, 7) if bench.quick else range(1, 2)
    for dim in (2,) if bench.quick else (2, 10, 40):
        yield from suite_rows(
            bench, dim, dict.fromkeys(["egl", "igl", "auto", "IPOP"], 200), instances
        )


def four_functions(bench: Bench) -> Iterator[Row]:
    yield ["Case", "Solver", *FOUR.values()]
    cases = [(10, [2000])] if bench.quick else [(200, [20_000])]
    solvers = ["egl", "igl", "auto", "IPOP"]
    for dim, marks in cases:
        jobs = [{"solver": solver, "dim": dim, "marks": marks} for solver in solvers]
        for solver, found in zip(solvers, bench.scores("blackbox_runs.errors", jobs), strict=True):
            cells = [" / ".join(f"{max(error, 1e-8):.3g}" for error in each) for each in found]
            yield [f"D = {dim}, " + " / ".join(f"{mark:,}" for mark in marks), solver, *cells]
    solvers[-1] = "pycma"
    jobs = [{"solver": s, "evaluations": 5000, "seeds": 1 if bench.quick else 3} for s in solvers]
    for solver, found in zip(
        solvers, bench.scores("blackbox_runs.noisy_errors", jobs), strict=True
    ):
        yield ["D = 10, noisy, 5,000", solver, *(f"{error:.3g}" for error in found)]


def egl(bench: Bench) -> Iterator[Row]:
    """At D = 10, the median error over five seeds, after 2,000 / 20,000 evaluations."""
    yield ["Solver", *FOUR.values()]
    instance, count = (6, 2) if bench.quick else (1, 5)
    for solver in ("egl", "igl", "auto", "IPOP"):
        job = {"solver": solver, "dim": 10, "marks": [2000, 20_000], "instance": instance}
        runs = bench.scores("blackbox_runs.errors", [job | {"seed": s} for s in range(count)])
        medians = np.maximum(np.median(runs, axis=0), 1e-8)
        yield [solver, *("{:.3g} / {:.3g}".format(*pair) for pair in medians)]


def fits(bench: Bench) -> Iterator[Row]:
    yield ["Curve", "Surefoot", "least_squares", "Median ratio", "Worst ratio"]
    for curve in CURVES:
        ours, theirs = np.transpose([fit(curve, 100 * bench.quick + seed) for seed in range(20)])
        ratios = ours / theirs
        yield [
            curve,
            f"{median(ours):g}",
            f"{median(theirs):g}",
            f"{median(ratios):.2f}",
            f"{max(ratios):.2f}",
        ]


def own_time(bench: Bench) -> Iterator[Row]:
    yield ["Case", "Surefoot µs", "pycma µs", "Ratio"]
    for dim, evaluations, every in ((2, 2000, 1), (10, 5000, 2), (40, 10_000, 4)):
        job = {"dim": dim, "evaluations": evaluations, "every": every}
        runners = {s: ("blackbox_runs.own_time", job | {"solver": s}) for s in ("auto", "IPOP")}
        laps = race(bench, CORES[:1], runners)
        yield [f"auto, D = {dim}", *compare(laps["auto"], laps["IPOP"], "time")]
    for count in (10**4, 10**5, 10**6)[: 2 if bench.quick else 3]:
        time = measure("blackbox_runs.long_run", CORES[:1], evaluations=count)
        yield [f"auto, D = 10, {count:,} evaluations", f"{time:.1f}", "", ""]
    for solver in ("egl", "igl"):
        job = {"seed": 0, "solver": solver, "dim": 10, "evaluations": 5000, "every": 8}
        yield [
            f"{solver}, D = 10",
            f"{measure('blackbox_runs.own_time', CORES[:1], **job)['time']:.0f}",
            "",
            "",
        ]


def workers(bench: Bench) -> Iterator[Row]:
    yield ["Seed", "Fraction of the time that 16 workers are busy"]
    for seed in seeds(bench, 3):
        yield [
            seed,
            f"{measure('blackbox_runs.utilization', CORES, seed=seed, evaluations=2000):.1%}",
        ]


CASES = {
    "bbob": suite({dim: {"auto": 2000, "auto, moved": 2000} for dim in PEERS}),
    "bbob-peers": suite(PEERS),
    "neural": neural,
    "four-functions": four_functions,
    "egl": egl,
    "fits": fits,
    "own-time": own_time,
    "workers": workers,
} | blackbox_tables.CASES

if __name__ == "__main__":
    main("blackbox", __doc__, CASES)
