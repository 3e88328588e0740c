"""What the benchmarks share: measuring in fresh, pinned processes; resuming; printing tables."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import Any

HERE = Path(__file__).parent
DATA = Path(os.environ.get("SUREFOOT_DATA", HERE.parent / "data")).resolve()
CORES = sorted(os.sched_getaffinity(0))[:2]
SB3_SETTINGS = {
    "learning_rate": 3e-4,
    "learning_rate_schedule": "constant",
    "normalize_advantages": "minibatch",
    "entropy_weight": 0.0,
    "initial_log_std": 0.0,
    "min_log_std": None,
    "max_log_std": None,
    "stagger_resets": False,
    "rescale_actions": False,
    "end_on_best": False,
}
"""Where Stable-Baselines3's defaults differ from ours, if it is given `VecNormalize`."""

Row = Sequence[object]


class MissingDataError(Exception):
    pass


def require_data(*names: str) -> None:
    """A case calls this first, with the files or folders under `DATA` that it reads."""
    if missing := [name for name in names if not (DATA / name).exists()]:
        raise MissingDataError(
            f"It needs {', '.join(missing)} in {DATA}. docs/data.md says where the data comes "
            "from, and SUREFOOT_DATA names another folder."
        )


def command(
    arguments: Sequence[object], cores: Sequence[int], cache: str | None = None
) -> tuple[Any, float]:
    """Run Python on `cores`; return the JSON that it prints last, and the seconds that it took.

    There is no compilation cache, unless `cache` is a folder for the command's own.
    """
    env = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    env |= {"XDG_CACHE_HOME": cache} if cache else {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    pin = ["taskset", "-c", ",".join(map(str, cores))]
    start = time.perf_counter()
    done = subprocess.run(
        [*pin, sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=HERE,
        env=env,
    )
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - start


def launcher(function: str, **kwargs: Any) -> list[str]:
    """Python's arguments for printing the result of `module.function(**kwargs)`."""
    module = function.partition(".")[0]
    return ["-c", f"import json, {module}; print(json.dumps({function}(**{kwargs!r})))"]


def measure(function: str, cores: Sequence[int], **kwargs: Any) -> Any:
    return command(launcher(function, **kwargs), cores)[0]


class Bench:
    """Keeps finished parts of a benchmark on disk until the whole of it has run."""

    def __init__(self, name: str, quick: bool) -> None:
        self.quick = quick
        self._file = HERE / "results" / (f"{name}-quick.json" if quick else f"{name}.json")
        self._file.parent.mkdir(exist_ok=True)
        self._kept = json.loads(self._file.read_text()) if self._file.exists() else {}

    def once(self, key: object, work: Callable[[], Any]) -> Any:
        """A timing and its peers' must be one piece of `work`, so that they share a run."""
        name = json.dumps(key, sort_keys=True)
        if name not in self._kept:
            self._kept[name] = work()
            self._file.write_text(json.dumps(dict(self._kept), indent=1))
        return self._kept[name]

    def scores(self, function: str, jobs: Iterable[dict[str, Any]]) -> list[Any]:
        """Results that are not timings, one job on each core at a time."""
        free: SimpleQueue[int] = SimpleQueue()
        for core in CORES:
            free.put(core)

        def run(job: dict[str, Any]) -> Any:
            core = free.get()
            try:
                return self.once([function, job], lambda: measure(function, [core], **job))
            finally:
                free.put(core)

        with ThreadPoolExecutor(len(CORES)) as pool:
            return list(pool.map(run, jobs))

    def cached(self, function: str, jobs: Iterable[dict[str, Any]]) -> list[Any]:
        """Peers' scores, which are kept for later runs as they depend on no code of ours."""
        return Bench("peers", quick=False).scores(function, jobs)

    def finish(self) -> None:
        self._file.unlink(missing_ok=True)


def seeds(bench: Bench, count: int) -> range:
    """Tuning never sees the seeds that are reported."""
    return range(100, 101) if bench.quick else range(count)


def shape(envs: int, steps: int, minibatch: int, epochs: int) -> dict[str, Any]:
    return {"num_envs": envs, "rollout_steps": steps, "minibatch_size": minibatch, "epochs": epochs}


def race(
    bench: Bench, cores: list[int], runners: dict[str, tuple[str, dict[str, Any]]]
) -> dict[str, list[Any]]:
    """Each runner once for each seed, taking turns, so that a slow spell hits them all."""

    def lap(seed: int) -> dict[str, Any]:
        return {
            name: measure(f, cores, seed=seed, **kwargs) for name, (f, kwargs) in runners.items()
        }

    laps = [bench.once([runners, cores, seed], partial(lap, seed)) for seed in seeds(bench, 3)]
    return {name: [lap[name] for lap in laps] for name in runners}


def compare(
    ours: Sequence[Any], theirs: Sequence[Any], key: str = "rate", style: str = ".1f"
) -> list[str]:
    """Both medians, and the median and range of the seeds' ratios."""
    ratios = [a[key] / b[key] for a, b in zip(ours, theirs, strict=True)]
    style = ",.0f" if key == "rate" else style
    medians = [format(median(run[key] for run in runs), style) for runs in (ours, theirs)]
    return [*medians, f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]


def main(name: str, about: str, cases: dict[str, Callable[[Bench], Iterable[Row]]]) -> None:
    """Print a Markdown table for each case; its first row is the header."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all")
    parser.add_argument("--quick", action="store_true", help="short runs on tuning seeds")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - cases.keys():
        parser.error(f"no case is called {', '.join(unknown)}")
    chosen = arguments.cases or list(cases)
    bench = Bench("-".join([name, *arguments.cases]), arguments.quick)
    skipped = []
    for case in chosen:
        print(f"\n## {case}\n", flush=True)
        try:
            _print_table(cases[case](bench))
        except MissingDataError as error:
            print(f"Not run. {error}")
            skipped.append(case)
    bench.finish()
    if skipped:
        sys.exit(f"Not run, for want of their data: {', '.join(skipped)}")


def _print_table(rows: Iterable[Row]) -> None:
    for index, row in enumerate(rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        if index == 0:
            print("|" + "---|" * len(row))
