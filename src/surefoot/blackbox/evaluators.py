"""Who evaluates: the calling thread, a point or a batch at a time, or an executor."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from queue import SimpleQueue

import numpy as np

from surefoot.base.errors import WorkerError, WorkerLostError
from surefoot.blackbox.dispatch import Outcome, Trial
from surefoot.blackbox.outcomes import Objective
from surefoot.workers.pool import Worker, WorkerPool
from surefoot.workers.processes import ProcessWorker
from surefoot.workers.remote import WorkerJob

Supply = Callable[[bool], Trial | None]
"""The next trial, or None if there is none for now. True asks only for the rest of a batch."""
Deliver = Callable[[Trial, Outcome], None]


def one_by_one(objective: Objective, supply: Supply, deliver: Deliver) -> None:
    while (trial := supply(False)) is not None:
        deliver(trial, objective(trial.x))


def in_batches(objective: Objective, size: int | None, supply: Supply, deliver: Deliver) -> None:
    """Of `size` points, or as many as the search wants at once."""
    while (trial := supply(False)) is not None:
        batch = [trial]
        while len(batch) != size and (trial := supply(size is None)) is not None:
            batch.append(trial)
        outcomes = objective.of_rows(np.array([trial.x for trial in batch]))
        errors = []
        for trial, outcome in zip(batch, outcomes, strict=True):
            try:
                deliver(trial, outcome)
            except Exception as error:  # The rest of the batch is paid for too.
                errors.append(error)
        if errors:
            raise errors[0]


def side_by_side(
    evaluate: Callable[[np.ndarray], Outcome],
    executor: futures.Executor,
    width: int,
    supply: Supply,
    deliver: Deliver,
) -> None:
    """A worker that finishes gets a new point at once. After an error, the others still finish."""
    running: dict[futures.Future[Outcome], Trial] = {}
    error: Exception | None = None
    try:
        while True:
            try:
                while not error and len(running) < width and (trial := supply(False)) is not None:
                    running[executor.submit(evaluate, trial.x)] = trial
                if not running:
                    break
                done, _ = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                for future in [future for future in running if future in done]:
                    deliver(running.pop(future), future.result())
            except Exception as raised:
                error = error or raised
    except BaseException:  # An interrupt waits for nothing, but keeps what has finished.
        for future, trial in running.items():
            if not future.cancel() and future.done() and future.exception() is None:
                deliver(trial, future.result())
        raise
    if error:
        raise error


@contextlib.contextmanager
def threads(count: int) -> Iterator[futures.Executor]:
    executor = futures.ThreadPoolExecutor(count)
    try:
        yield executor
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def processes(
    objective: Objective, count: int, names: Iterable[object]
) -> Iterator[Callable[[np.ndarray], Outcome]]:
    """A function that `count` threads can call at once, each served by a process."""
    job = WorkerJob.of(
        lambda: objective, names, label="The objective", instead="a ThreadPoolExecutor as workers"
    )
    idle: SimpleQueue[Worker] = SimpleQueue()
    closing = False

    def evaluate(x: np.ndarray) -> Outcome:
        worker = idle.get()
        try:
            worker.submit("__call__", x)
            return worker.result()
        except WorkerLostError as error:
            if closing or not objective.forgiving:
                raise
            pool.restart(worker, error)
            return Outcome(math.inf, note=str(error))
        finally:
            idle.put(worker)

    with WorkerPool(ProcessWorker("A worker", job) for _ in range(count)) as pool:
        try:
            for worker in pool.workers:
                while not worker.ready(1):
                    pass
                idle.put(worker)
            yield evaluate
        except (KeyboardInterrupt, SystemExit, WorkerError):
            closing = True
            pool.close(seconds=0)
            raise
