"""Meta-RL: the gain from adapting, its controls, and the speed of an iteration."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from harness import CORES, Bench, Row, compare, main, measure, race, seeds


def returns(
    bench: Bench, family: str, starts: list[str], count: int, adapt: list[dict]
) -> Iterator[Row]:
    """A row for each start and way of adapting: the mean over seeds, with their range."""
    updates = adapt[0]["updates"]
    yield ["Family", "Start", "Training steps", "Episodes", *range(updates + 1)]
    share = {"share": 0.1} if bench.quick else {}
    adapt = [each | {"tasks": 10} for each in adapt] if bench.quick else adapt
    for start in starts:
        ways = adapt if start == "meta" else [adapt[0] | {"updates": 3}]
        job = {"family": family, "start": start, "adapt": ways, **share}
        runs = bench.scores("meta_runs.scores", [job | {"seed": s} for s in seeds(bench, count)])
        steps = f"{max(run['steps'] for run in runs) / 1e6:.1f}M"
        for index, way in enumerate(ways):
            curves = np.array([run["returns"][index] for run in runs])
            cells = [f"{column.mean():.1f}" for column in curves.T]
            for k in (1, 3) if len(runs) > 1 else ():
                cells[k] += f" ({curves[:, k].min():.1f} to {curves[:, k].max():.1f})"
            yield [
                family,
                start,
                steps,
                way["episodes"],
                *cells,
                *[""] * (updates + 1 - len(cells)),
            ]


def navigation(bench: Bench) -> Iterator[Row]:
    adapt = [{"updates": 10, "tasks": 100, "episodes": count} for count in (40, 5, 2, 1)]
    yield from returns(bench, "navigation", ["meta", "multi-task", "random"], 3, adapt)


def few_updates(family: str, starts: list[str], count: int, tasks: int) -> object:
    def case(bench: Bench) -> Iterator[Row]:
        adapt = [{"updates": 3, "tasks": tasks, "episodes": 40}]
        yield from returns(bench, family, starts, count, adapt)

    return case


def speed(bench: Bench) -> Iterator[Row]:
    yield ["Cores", "Peer s", "Surefoot s", "Ratio", "Compile s"]
    runners = {
        "ours": ("meta_runs.iteration", {}),
        "peer": ("torch_maml.iteration", {}),
    }
    for cores in (CORES[:1], CORES):
        laps = race(bench, cores, runners)
        ratio = compare(laps["peer"], laps["ours"], "seconds")[-1]
        times = [f"{median(lap['seconds'] for lap in laps[name]):.2f}" for name in ("peer", "ours")]
        yield [len(cores), *times, ratio, f"{median(lap['compile'] for lap in laps['ours']):.1f}"]


def tasks(bench: Bench) -> Iterator[Row]:
    yield ["Tasks", "Seconds an iteration", "Milliseconds a task", "Peak MB"]
    for count in (20, 50, 200):
        run = measure("meta_runs.iteration", CORES[:1], seed=0, tasks=count, repeats=2)
        each = 1000 * run["seconds"] / count
        yield [count, f"{run['seconds']:.2f}", f"{each:.0f}", f"{run['megabytes']:.0f}"]


def ray(bench: Bench) -> Iterator[Row]:
    yield ["One worker, s", "Two, s", "Ratio", "kB an iteration, one; two", "Serial fraction"]
    runners = {str(n): ("meta_runs.on_ray", {"workers": n, "repeats": 20}) for n in (1, 2)}
    laps = race(bench, CORES, runners)
    moved = "; ".join(f"{laps[n][0]['bytes'] / 1000:,.0f}" for n in "12")
    serial = median(lap["serial"] / lap["seconds"] for lap in laps["1"])
    yield [*compare(laps["1"], laps["2"], "seconds"), moved, f"{serial:.1%}"]


CASES = {
    "navigation": navigation,
    "corners": few_updates("corners", ["meta"], 3, 40),
    "cheetah-direction": few_updates("cheetah-direction", ["meta", "multi-task", "random"], 1, 6),
    "cheetah-velocity": few_updates("cheetah-velocity", ["meta"], 1, 20),
    "ant-direction": few_updates("ant-direction", ["meta"], 1, 6),
    "speed": speed,
    "tasks": tasks,
    "ray": ray,
}

if __name__ == "__main__":
    main("meta", __doc__, CASES)
