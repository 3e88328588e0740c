"""Sharing an iteration's tasks among workers that may come and go.

A worker keeps the batches of its tasks. If it is lost, the others roll those tasks out again from
the same weights and seeds, so the result is the same, and it rejoins once it has restarted.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.base.errors import WorkerLostError
from surefoot.meta.maml import LossWeights
from surefoot.meta.params import MetaParams
from surefoot.meta.task_worker import TaskResult, TaskSpec
from surefoot.workers.pool import Worker, WorkerPool

RESTARTS_PER_WORKER = 3
"""In one iteration."""


class TaskScheduler:
    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool
        pool.max_restarts = RESTARTS_PER_WORKER * len(pool.workers)
        self._kept: tuple[MetaParams, Sequence[TaskSpec]]
        self._holders: dict[int, Worker] = {}
        """The worker that has each task's batches."""

    def rollout(
        self, params: MetaParams, tasks: Sequence[TaskSpec], *, keep: bool
    ) -> list[TaskResult]:
        """Each task's result. With `keep`, `gradient` is taken on these batches."""
        self.pool.restarts = 0
        if keep:
            self._kept, self._holders = (params, tasks), {}
        results = self._rollout(params, dict(enumerate(tasks)), keep)
        return [results[index] for index in range(len(tasks))]

    def gradient(self, params: MetaParams, loss_weights: LossWeights) -> np.ndarray:
        """The mean over the kept tasks."""
        collected_with, tasks = self._kept
        waiting, total = dict(enumerate(tasks)), np.float64(0)
        while waiting:
            while lost := {i: task for i, task in waiting.items() if i not in self._holders}:
                self._rollout(collected_with, lost, keep=True)
            shards = {
                worker: [i for i in waiting if self._holders[i] is worker]
                for worker in self.pool.workers
            }
            for worker, gradient in self._call(shards, waiting, "gradient", params, loss_weights):
                total = total + gradient
                waiting = {i: task for i, task in waiting.items() if i not in shards[worker]}
        return np.asarray(total / len(tasks))

    def _rollout(
        self, params: MetaParams, waiting: dict[int, TaskSpec], keep: bool
    ) -> dict[int, TaskResult]:
        results: dict[int, TaskResult] = {}
        while indices := [index for index in waiting if index not in results]:
            workers = self.pool.ready_workers()
            # In contiguous blocks, since families often draw their kinds of task in turns.
            blocks = np.array_split(indices, len(workers))
            shards = {worker: block.tolist() for worker, block in zip(workers, blocks, strict=True)}
            for worker, returned in self._call(shards, waiting, "rollout", params, keep):
                results.update(zip(shards[worker], returned, strict=True))
                if keep:
                    self._holders.update(dict.fromkeys(shards[worker], worker))
        return results

    def _call(
        self,
        shards: dict[Worker, list[int]],
        tasks: dict[int, TaskSpec],
        method: str,
        params: MetaParams,
        option: object,
    ) -> list[tuple[Worker, Any]]:
        """The results of the workers that survived the call."""
        busy = [worker for worker, shard in shards.items() if shard]
        for worker in busy:
            worker.submit(method, params, [tasks[index] for index in shards[worker]], option)
        results = []
        for worker in busy:
            try:
                results.append((worker, worker.result()))
            except WorkerLostError as error:
                self._holders = {i: w for i, w in self._holders.items() if w is not worker}
                self.pool.restart(worker, error)
        return results
