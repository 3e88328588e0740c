"""What `meta.py` measures, each in a process of its own."""

import resource
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median
from typing import Any

import surefoot
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.meta.trainer import MetaTrainer

CONTROL_STEPS = {"navigation": 16_000_000, "cheetah-direction": 10_000_000}
CONTROL_RULES = [{}, {"learning_rate": 0.5, "max_kl": 0.5}, {"learning_rate": 0.5, "max_kl": 3}]
"""A control has no learned rates, so it is given whichever of these serves it best."""


def scores(family: str, seed: int, start: str, adapt: list[dict], share: float = 1.0) -> Any:
    """Train from `start` for a `share` of the budget, and adapt once for each entry of `adapt`."""
    from surefoot.meta.presets import find_preset

    config, rows = surefoot.MetaConfig.preset(family, eval_tasks=0), []
    length: Any = {"iterations": max(round(find_preset(family).iterations * share), 1)}
    if start == "multi-task":
        config = surefoot.MetaConfig.preset(family, eval_tasks=0, inner_steps=0, meta_sgd=False)
        length = {"steps": round(CONTROL_STEPS[family] * share)}
    elif start == "random":  # One iteration fills the normaliser, and moves nothing else.
        still = {"inner_steps": 0, "meta_sgd": False, "learning_rate": 1e-12}
        config, length = (
            surefoot.MetaConfig.preset(family, eval_tasks=0, **still),
            {"iterations": 1},
        )
    began = time.perf_counter()
    policy = surefoot.meta_train(
        family, seed=seed, config=config, callback=lambda row, _: rows.append(row), **length
    )
    seconds = time.perf_counter() - began
    warnings.simplefilter("ignore")

    def curve(options: dict) -> list[float]:
        rules = [{}] if start == "meta" else CONTROL_RULES
        results = [surefoot.adapt(policy, family, seed=seed, **options, **rule) for rule in rules]
        return [max(each) for each in zip(*(r.mean_returns for r in results), strict=True)]

    return {"steps": rows[-1]["step"], "seconds": seconds, "returns": list(map(curve, adapt))}


def iteration(seed: int, tasks: int = 20, repeats: int = 8) -> Any:
    """The peer's case: navigation, 20 episodes, one inner step, 5 epochs, 64-64 tanh."""
    config = surefoot.MetaConfig(tasks=tasks, normalize_observations=False)
    with MetaTrainer(TaskDistribution.of("navigation"), config, seed) as trainer:
        state, times = trainer.init(), []
        for _ in range(1 + repeats):
            began = time.perf_counter()
            state, _ = trainer.iterate(state, 0.0)
            times.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": median(times[1:]), "compile": trainer.compile_seconds, "megabytes": peak}


def peer(seed: int, script: str) -> Any:
    import contextlib
    import io
    import runpy

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(script, run_name="__main__")
    return {"seconds": float(printed.getvalue().split()[0])}


def on_ray(seed: int, workers: int, repeats: int) -> Any:
    """Iterations on cheetah-direction, with each worker's node pinned to a core of its own."""
    import os
    import sys

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from cluster import LoopbackCluster

    config = surefoot.MetaConfig(workers=workers, tasks=8, episodes=10)
    cores = sorted(os.sched_getaffinity(0))[:workers]
    with (
        tempfile.TemporaryDirectory() as home,
        LoopbackCluster(Path(home), cores) as cluster,
        MetaTrainer(
            TaskDistribution.of("cheetah-direction"), config, seed, ray=cluster.address
        ) as trainer,
    ):
        state, pool = trainer.init(), trainer.scheduler.pool.workers
        while not all(worker.bytes_moved for worker in pool) or state.iteration < 3:
            state, _ = trainer.iterate(state, 0.0)
        moved, times, serial = sum(worker.bytes_moved for worker in pool), [], []
        for _ in range(repeats):
            began, own = time.perf_counter(), time.process_time()
            state, _ = trainer.iterate(state, 0.0)
            times.append(time.perf_counter() - began)
            serial.append(time.process_time() - own)
        moved = (sum(worker.bytes_moved for worker in pool) - moved) / repeats
    return {"seconds": median(times), "serial": median(serial), "bytes": moved}
