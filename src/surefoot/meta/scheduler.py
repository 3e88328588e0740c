"""Sharing an iteration's tasks among workers that may come and go.

A worker keeps the batches of its tasks. If it is lost, the others roll those tasks out again from
the same weights and seeds, so the result is the same, and it rejoins once it has restarted.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.base.errors import WorkerLostError
from surefoot.meta.objective import Weighting
from surefoot.meta.runner import Assignment, Outcome
from surefoot.meta.weights import Start
from surefoot.workers.pool import Worker, WorkerPool

RESTARTS_PER_WORKER = 3
"""In one iteration."""


class TaskScheduler:
    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool
        pool.max_restarts = RESTARTS_PER_WORKER * len(pool.workers)
        self._kept: tuple[Start, Sequence[Assignment]]
        self._holders: dict[int, Worker] = {}
        """The worker that has each task's batches."""

    def play(self, start: Start, assignments: Sequence[Assignment], *, keep: bool) -> list[Outcome]:
        """Each task's result. With `keep`, `gradient` is taken on these batches."""
        self.pool.restarts = 0
        if keep:
            self._kept, self._holders = (start, assignments), {}
        outcomes = self._play(start, dict(enumerate(assignments)), keep)
        return [outcomes[index] for index in range(len(assignments))]

    def gradient(self, start: Start, weighting: Weighting) -> np.ndarray:
        """The mean over the kept tasks."""
        played_from, assignments = self._kept
        waiting, total = dict(enumerate(assignments)), np.float64(0)
        while waiting:
            while lost := {i: task for i, task in waiting.items() if i not in self._holders}:
                self._play(played_from, lost, keep=True)
            shards = {
                worker: [i for i in waiting if self._holders[i] is worker]
                for worker in self.pool.workers
            }
            for worker, gradient in self._call(shards, waiting, "gradient", start, weighting):
                total = total + gradient
                waiting = {i: task for i, task in waiting.items() if i not in shards[worker]}
        return np.asarray(total / len(assignments))

    def _play(self, start: Start, waiting: dict[int, Assignment], keep: bool) -> dict[int, Outcome]:
        outcomes: dict[int, Outcome] = {}
        while indices := [index for index in waiting if index not in outcomes]:
            workers = self.pool.ready_workers()
            # In contiguous blocks, since families often draw their kinds of task in turns.
            blocks = np.array_split(indices, len(workers))
            shards = {worker: block.tolist() for worker, block in zip(workers, blocks, strict=True)}
            for worker, results in self._call(shards, waiting, "play", start, keep):
                outcomes.update(zip(shards[worker], results, strict=True))
                if keep:
                    self._holders.update(dict.fromkeys(shards[worker], worker))
        return outcomes

    def _call(
        self,
        shards: dict[Worker, list[int]],
        assignments: dict[int, Assignment],
        method: str,
        start: Start,
        option: object,
    ) -> list[tuple[Worker, Any]]:
        """The results of the workers that survived the call."""
        busy = [worker for worker, shard in shards.items() if shard]
        for worker in busy:
            worker.submit(method, start, [assignments[index] for index in shards[worker]], option)
        results = []
        for worker in busy:
            try:
                results.append((worker, worker.result()))
            except WorkerLostError as error:
                self._holders = {i: w for i, w in self._holders.items() if w is not worker}
                self.pool.restart(worker, error)
        return results
