"""What `meta.py` measures, each in a process of its own."""

import contextlib
import resource
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median
from typing import Any

import surefoot
from surefoot.base.compile_time import total_compile_seconds
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.meta.spec import MetaSpec
from surefoot.meta.training import MetaTraining
from surefoot.runs.algorithm import RunContext

CONTROL_STEPS = {
    "navigation": 16_000_000,
    "cheetah-direction": 10_000_000,
    "Meta-World/ML1-reach-v3": 800_000,
}
CONTROL_RULES = [{}, {"learning_rate": 0.5, "max_kl": 0.5}, {"learning_rate": 0.5, "max_kl": 3}]
"""A control has no learned rates, so it is given whichever of these serves it best."""


@contextlib.contextmanager
def open_training(
    family: str, config: surefoot.MetaConfig, seed: int, ray: str | None = None
) -> Any:
    spec, inputs = MetaSpec.of(TaskDistribution.of(family), config, seed=seed)
    context = RunContext()
    with context.resources:
        yield MetaTraining(spec, context, ray=ray, **inputs)


def scores(
    family: str,
    seed: int,
    start: str,
    adapt: list[dict],
    share: float = 1.0,
    score: str = "mean_returns",
) -> Any:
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
        return [max(each) for each in zip(*(getattr(r, score) for r in results), strict=True)]

    return {"steps": rows[-1]["step"], "seconds": seconds, "returns": list(map(curve, adapt))}


def iteration(seed: int, tasks: int = 20, repeats: int = 8, device: str = "cpu") -> Any:
    """The peer's case: navigation, 20 episodes, one inner step, 5 epochs, 64-64 tanh."""
    config = surefoot.MetaConfig(tasks=tasks, normalize_observations=False, device=device)
    with open_training("navigation", config, seed) as trainer:
        state, times = trainer.init(seed), []
        for _ in range(1 + repeats):
            began = time.perf_counter()
            state, _ = trainer.step(state, 0.0)
            times.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": median(times[1:]), "compile": total_compile_seconds(), "megabytes": peak}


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
        open_training("cheetah-direction", config, seed, cluster.address) as trainer,
    ):
        state, started = trainer.init(seed), trainer.scheduler.pool.workers
        while not all(worker.bytes_moved for worker in started) or state.iteration < 3:
            state, _ = trainer.step(state, 0.0)
        moved, times, serial = sum(worker.bytes_moved for worker in started), [], []
        for _ in range(repeats):
            began, own = time.perf_counter(), time.process_time()
            state, _ = trainer.step(state, 0.0)
            times.append(time.perf_counter() - began)
            serial.append(time.process_time() - own)
        moved = (sum(worker.bytes_moved for worker in started) - moved) / repeats
    return {"seconds": median(times), "serial": median(serial), "bytes": moved}
