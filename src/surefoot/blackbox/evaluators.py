"""The ways to evaluate trials: one at a time, in vectorised batches, or asynchronously."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from queue import SimpleQueue
from typing import Any

import numpy as np

from surefoot.base.checks import require, whole_number
from surefoot.base.errors import InputError, WorkerError, WorkerLostError
from surefoot.blackbox.evaluation import Evaluation
from surefoot.blackbox.objective import Objective
from surefoot.blackbox.scheduler import Trial
from surefoot.workers.pool import READY_SECONDS, Worker, WorkerPool
from surefoot.workers.processes import ProcessWorker
from surefoot.workers.ray import RayWorker
from surefoot.workers.remote import WorkerJob

MAX_WORKERS = 10_000
RAY_RETRIES = 2

Workers = int | futures.Executor | tuple[futures.Executor, int]
"""A number of processes, an executor, or an executor and how many points to keep it busy with."""
Ask = Callable[[bool], Trial | None]
"""Returns the next trial, or None if there is none for now. Its argument, `same_batch`, asks only
for what is left of the solver's current batch."""
Tell = Callable[[Trial, Evaluation], None]
Evaluator = Callable[[Ask, Tell], None]
"""Evaluates trials until there are none left."""


def read_workers(workers: Any) -> tuple[futures.Executor | None, int]:
    """Anything with a `submit` method will do as an executor."""
    executor, count = None, workers
    if isinstance(workers, tuple) and len(workers) == 2 and hasattr(workers[0], "submit"):
        executor, count = workers
    elif hasattr(workers, "submit"):
        executor, count = workers, getattr(workers, "_max_workers", None)
        if count is None:
            raise InputError(
                f"{type(workers).__name__} does not say how many workers it has. Try "
                "workers=(executor, 16)."
            )
    count = whole_number("workers", count, least=1)
    require(count <= MAX_WORKERS, "workers", count, f"be at most {MAX_WORKERS:,}", 16)
    return executor, count


def evaluate_serially(objective: Objective, ask: Ask, tell: Tell) -> None:
    while (trial := ask(False)) is not None:
        tell(trial, objective(trial.x))


def evaluate_batches(objective: Objective, batch_size: int | None, ask: Ask, tell: Tell) -> None:
    """Without a `batch_size`, a batch is as many points as the solver wants at once."""
    while (trial := ask(False)) is not None:
        batch = [trial]
        while len(batch) != batch_size and (trial := ask(batch_size is None)) is not None:
            batch.append(trial)
        evaluations = objective.evaluate_batch(np.array([trial.x for trial in batch]))
        errors = []
        for trial, evaluation in zip(batch, evaluations, strict=True):
            try:
                tell(trial, evaluation)
            except Exception as error:  # The rest of the batch has been paid for, so keep it.
                errors.append(error)
        if errors:
            raise errors[0]


def evaluate_async(
    evaluate: Callable[[np.ndarray], Evaluation],
    executor: futures.Executor,
    workers: int,
    ask: Ask,
    tell: Tell,
) -> None:
    """A worker that finishes gets a new point at once. After an error, the others still finish."""
    running: dict[futures.Future[Evaluation], Trial] = {}
    error: Exception | None = None
    try:
        while True:
            try:
                while not error and len(running) < workers and (trial := ask(False)) is not None:
                    running[executor.submit(evaluate, trial.x)] = trial
                if not running:
                    break
                done, _ = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                for future in [future for future in running if future in done]:
                    tell(running.pop(future), future.result())
            except Exception as raised:
                error = error or raised
    except BaseException:  # An interrupt waits for nothing, but keeps what has finished.
        for future, trial in running.items():
            if not future.cancel() and future.done() and future.exception() is None:
                tell(trial, future.result())
        raise
    if error:
        raise error


@contextlib.contextmanager
def worker_processes(
    objective: Objective, count: int, names: Iterable[object], *, on_ray: bool
) -> Iterator[Callable[[np.ndarray], Evaluation]]:
    """A function that `count` threads can call at once, each served by a process.

    On a cluster, a worker may be lost through no fault of its point, which is then tried again.
    """
    job = WorkerJob.of(
        lambda: objective, names, label="The objective", instead="a ThreadPoolExecutor as workers"
    )
    idle: SimpleQueue[Worker] = SimpleQueue()
    closing = False

    def evaluate(x: np.ndarray, retries: int = RAY_RETRIES if on_ray else 0) -> Evaluation:
        worker = idle.get()
        try:
            worker.submit("__call__", x)
            return worker.result()
        except WorkerLostError as error:
            if closing or not (retries or objective.catch_errors):
                raise
            pool.restart(worker, error)
            if not retries:
                return Evaluation(math.inf, note=str(error))
        finally:
            idle.put(worker)
        return evaluate(x, retries - 1)

    kind = RayWorker if on_ray else ProcessWorker
    with WorkerPool(kind("A worker", job) for _ in range(count)) as pool:
        try:
            for worker in pool.workers:
                deadline = time.monotonic() + (READY_SECONDS if on_ray else math.inf)
                while not worker.ready(1):
                    if time.monotonic() > deadline:
                        raise WorkerError(f"The cluster has no {count} free CPUs. Lower workers.")
                idle.put(worker)
            yield evaluate
        except (KeyboardInterrupt, SystemExit, WorkerError):
            closing = True
            pool.close(seconds=0)
            raise
