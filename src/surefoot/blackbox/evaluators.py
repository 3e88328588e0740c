"""Who evaluates: the calling thread, a point or a batch at a time, or an executor."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from surefoot.base.errors import WorkerError, WorkerLostError
from surefoot.blackbox.dispatch import Outcome, Trial
from surefoot.blackbox.outcomes import Objective
from surefoot.envs.workers import CLOSE_SECONDS, Worker, pickled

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
    objective: Objective, count: int, sources: list[str]
) -> Iterator[Callable[[np.ndarray], Outcome]]:
    """A function that `count` threads can call at once, each served by a process."""
    job = pickled(
        partial(_Served, objective), "The objective", instead="a ThreadPoolExecutor as workers"
    )
    workers: list[Worker] = []
    idle: SimpleQueue[Worker] = SimpleQueue()
    closing = False

    def evaluate(x: np.ndarray) -> Outcome:
        worker = idle.get()
        try:
            worker.send(("evaluate", x))
            return worker.receive()
        except WorkerLostError as error:
            if closing or not objective.forgiving:
                raise
            worker.start()
            worker.receive()
            return Outcome(math.inf, note=str(error))
        finally:
            idle.put(worker)

    try:
        workers += (Worker("A worker", sources, job, math.inf) for _ in range(count))
        for worker in workers:
            worker.receive()
            idle.put(worker)
        yield evaluate
    except (KeyboardInterrupt, SystemExit, WorkerError):
        closing = True
        raise
    finally:
        deadline = time.monotonic() + CLOSE_SECONDS * (not closing)
        for worker in workers:
            worker.hang_up()
        for worker in workers:
            worker.stop(deadline)


class _Served:
    greeting: Any = None

    def __init__(self, objective: Objective) -> None:
        self.evaluate = objective

    def close(self) -> None:
        """There is nothing to release."""
