"""The cases of `blackbox.py` that stand for users' problems: constraints, small budgets, tuning."""

from collections.abc import Iterator
from statistics import geometric_mean, mean, median

import numpy as np
from scipy.stats import rankdata

import constrained
import expensive
import mixed_integer
import optuna_studies
from harness import Bench, Row, require_data, seeds


def results(bench: Bench, function: str, solver: str, jobs: list[dict]) -> list:
    return (bench.scores if solver == "Surefoot" else bench.cached)(function, jobs)


def several(bench: Bench, count: int) -> list[int]:
    return list(range(100, 103) if bench.quick else range(count))


def constraints(bench: Bench) -> Iterator[Row]:
    """The median evaluations to 0.1%, in which a run that fails counts as infinite."""
    names, chosen = constrained.TUNING if bench.quick else constrained.REPORTED, several(bench, 5)
    solvers, counts = ["Surefoot", "SLSQP", "COBYQA"], {}
    for solver in solvers:
        jobs = [{"solver": solver, "name": name, "seeds": chosen} for name in names]
        found = results(bench, "constrained.evaluations_to_optimum", solver, jobs)
        counts[solver] = np.nan_to_num(np.array(found, float), nan=np.inf, posinf=np.inf)
    medians = np.array([np.median(each, axis=1) for each in counts.values()])
    yield "Problem", *solvers
    for name, row in zip(names, medians.T, strict=True):
        yield name, *(f"{count:g}" if count < np.inf else "unsolved" for count in row)
    yield "Runs solved", *(f"{np.isfinite(c).sum()} of {c.size}" for c in counts.values())
    ratios = (medians[0] / row for row in medians[1:])
    means = (geometric_mean(r[(r > 0) & (r < np.inf)]) for r in ratios)
    yield "Surefoot over it, geometric mean", "", *(f"{ratio:.2f}" for ratio in means)
    job = {"solver": "Surefoot", "name": "vessel, whole plates", "seeds": chosen}
    (whole,) = bench.scores("constrained.evaluations_to_optimum", [job])
    yield job["name"], f"{median(count or np.inf for count in whole):g}", "", ""


def cutest(bench: Bench) -> Iterator[Row]:
    """Solved means within 0.1% of the gap from the start to the best that any run found."""
    solvers = {"Surefoot": several(bench, 3), "SLSQP": [0], "COBYQA": [0]}
    yield "Solved in 20 / 100 (n + 1)", *solvers
    for group, names in (constrained.CUTEST_TUNING if bench.quick else constrained.CUTEST).items():
        runs = [
            results(
                bench,
                "constrained.cutest_values",
                solver,
                [{"solver": solver, "name": name, "seeds": chosen} for name in names.split()],
            )
            for solver, chosen in solvers.items()
        ]
        solved = [[] for _ in solvers]
        for problem in zip(*runs, strict=True):
            best, start = min(np.min(run["values"]) for run in problem), problem[0]["start"]
            gap = start - best if start < np.inf else max(1, abs(best))
            for own, run in zip(solved, problem, strict=True):
                own.append(np.mean(np.subtract(run["values"], best) <= 1e-3 * gap, axis=0))
        yield group, *("{:.2f} / {:.2f}".format(*np.mean(own, axis=0)) for own in solved)


def small_budgets(bench: Bench) -> Iterator[Row]:
    """The median regret after 30 / 60 evaluations, and the mean of the ranks of those medians."""
    names = list(expensive.TUNING if bench.quick else expensive.REPORTED)
    solvers, medians, waits = ["Surefoot", "GPSampler", "TPE", "COBYQA", "Random"], [], []
    for solver in solvers:
        jobs = [{"solver": solver, "problem": name, "seeds": several(bench, 5)} for name in names]
        runs = results(bench, "expensive.regrets", solver, jobs)
        medians.append([np.median(run["regrets"], axis=0) for run in runs])
        waits.append(max(median(run["seconds"]) for run in runs))
    yield "Problem", *solvers
    for name, row in zip(names, np.swapaxes(medians, 0, 1), strict=True):
        yield name, *("{:.3g} / {:.3g}".format(*np.maximum(pair, 1e-6)) for pair in row)
    ranks = rankdata(np.maximum(medians, 1e-6), axis=0).mean(axis=1)
    yield "Mean rank", *("{:.2f} / {:.2f}".format(*pair) for pair in ranks)
    yield "Slowest proposal, s", f"{waits[0]:.2f}", "", "", "", ""


def noise(bench: Bench) -> Iterator[Row]:
    yield "Median regret at 100", "noisy=True", "noisy=False"
    for name in expensive.NOISY_TUNING if bench.quick else expensive.NOISY:
        jobs = [{"problem": name, "noisy": on, "seeds": several(bench, 15)} for on in (True, False)]
        yield name, *(f"{median(r):.3g}" for r in bench.scores("expensive.noisy_regrets", jobs))


def integers(bench: Bench) -> Iterator[Row]:
    yield "D", "Solver", *(f"{budget} D" for budget in mixed_integer.BUDGETS)
    for dim in (5, 10):
        for solver in ("Surefoot", "pycma"):
            instances = [6] if bench.quick else [1, 2]
            jobs = [{"solver": solver, "dim": dim, "instance": i} for i in instances]
            scores = np.mean(results(bench, "mixed_integer.suite", solver, jobs), axis=(0, 1))
            yield dim, solver, *(f"{score:.3f}" for score in scores)


def regressions(bench: Bench) -> Iterator[Row]:
    require_data("blackbox/nist")
    solvers = ["Surefoot", "trf", "lm"]
    yield "Median evaluations (runs solved)", *solvers
    for case, count in (("certified", 3), ("rounded", 2)):
        runs = bench.scores(f"nist.{case}", [{"solver": solver} for solver in solvers[:count]])
        cells = [f"{median(run):g} ({np.isfinite(run).sum()} of {len(run)})" for run in runs]
        yield case, *cells, *[""] * (3 - count)


def optuna(bench: Bench) -> Iterator[Row]:
    yield "Study", "Problem", "Surefoot", "TPE"
    for case, names in (optuna_studies.TUNING if bench.quick else optuna_studies.PROBLEMS).items():
        jobs = [{"case": case, "name": name, "seeds": several(bench, 15)} for name in names]
        ours, theirs = (
            results(bench, "optuna_studies.studies", s, [job | {"sampler": s} for job in jobs])
            for s in ("Surefoot", "TPE")
        )
        for name, *regrets in zip(names, ours, theirs, strict=True):
            yield case, name, *(f"{median(each):.3g}" for each in regrets)


def tune(bench: Bench) -> Iterator[Row]:
    """The mean return on five fresh seeds, for each seed of the search."""
    tasks = {"InvertedDoublePendulum-v5": 16_384, "Reacher-v5": 16_384}
    yield "Task", "Steps", "Defaults", "tune", "TPE", "TPE's trials"
    for env, steps in {"InvertedPendulum-v5": 4096}.items() if bench.quick else tasks.items():
        jobs = [{"env": env, "steps": steps, "seed": seed} for seed in seeds(bench, 3)]
        ours = bench.scores(
            "tune_runs.ours", [j | {"trials": 12 if bench.quick else 30} for j in jobs]
        )
        totals = [job | {"total": run["spent"]} for job, run in zip(jobs, ours, strict=True)]
        theirs = bench.scores("tune_runs.tpe", totals)
        (defaults,) = bench.scores(
            "tune_runs.score", [{"env": env, "steps": steps, "settings": {}}]
        )
        cells = []
        for runs in (ours, theirs):
            scores = [mean(run["returns"]) for run in runs]
            cells.append(f"{mean(scores):.4g} ({', '.join(f'{x:.4g}' for x in scores)})")
        trials = ", ".join(str(run["trials"]) for run in theirs)
        yield env, f"{steps:,}", f"{mean(defaults):.4g}", *cells, trials


CASES = {
    "constraints": constraints,
    "cutest": cutest,
    "small-budgets": small_budgets,
    "noise": noise,
    "integers": integers,
    "regressions": regressions,
    "optuna": optuna,
    "tune": tune,
}
