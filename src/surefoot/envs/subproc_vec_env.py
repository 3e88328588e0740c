"""Environments stepped in worker processes, which may raise, die or hang."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from surefoot.base.console import Notify, ignore_message
from surefoot.base.errors import WorkerError, WorkerLostError
from surefoot.base.seeds import derive_seed
from surefoot.envs import ipc
from surefoot.envs.factory import EnvFactory
from surefoot.envs.vec_env import Observation, VecEnvOptions, VecStep, close_on_error
from surefoot.workers.pool import Worker, WorkerPool
from surefoot.workers.processes import ProcessWorker
from surefoot.workers.remote import WorkerJob

DEFAULT_TIMEOUT = 600.0


class WorkerConfig(NamedTuple):
    workers: int = 0
    step_timeout: float | None = None
    restarts: int = 0
    notify: Notify = ignore_message


class SubprocVecEnv:
    """Splits the environments in order among workers. Results do not depend on their number."""

    def __init__(
        self, factory: EnvFactory, indices: range, options: VecEnvOptions, config: WorkerConfig
    ) -> None:
        self.size = len(indices)
        self._seed = 0
        self.identities: set[int] = set()
        shards = np.array_split(np.arange(self.size), min(config.workers, self.size))
        self._slices = [slice(int(shard[0]), int(shard[-1]) + 1) for shard in shards]

        def start_workers() -> Iterator[Worker]:
            for number, shard in enumerate(self._slices):
                own = indices[shard]
                make_envs = partial(factory.make_gymnasium, own)
                build = partial(ipc.WorkerVecEnv, make_envs, options, first=shard.start)
                yield ProcessWorker(
                    f"Worker {number} of {factory.label} (environments {own[0]} to {own[-1]})",
                    WorkerJob.of(build, [factory.name], label=factory.label, instead="workers=0"),
                    timeout=(config.step_timeout or DEFAULT_TIMEOUT) * len(own),
                )

        self._pool = WorkerPool(start_workers(), max_restarts=config.restarts, notify=config.notify)
        with close_on_error([self]):
            for worker in self._pool.workers:
                worker.submit("layouts")
            layouts = [worker.result() for worker in self._pool.workers]
        self.observations, self.actions = layouts[0]

    def reset(self, seed: int) -> Observation:
        self._seed = seed
        for worker in self._pool.workers:
            worker.submit("reset_packed", seed)
        return ipc.unpack(map(self._result, self._pool.workers), self.observations).obs

    def step(self, rows: np.ndarray) -> VecStep:
        for worker, shard in zip(self._pool.workers, self._slices, strict=True):
            worker.submit("step_packed", np.asarray(rows[shard], np.float32).tobytes())
        return ipc.unpack(map(self._result, self._pool.workers), self.observations)

    def close(self) -> None:
        self._pool.close()

    def _result(self, worker: Worker) -> ipc.PackedStep:
        """Wait for a worker's step. One that fails is restarted, and gives its reset instead."""
        while True:
            try:
                return worker.result()
            except WorkerError as error:
                if not self._pool.max_restarts:
                    if not isinstance(error, WorkerLostError):
                        raise
                    hint = "To carry on after that, set worker_restarts."
                    raise WorkerError(f"{error} {hint}") from None
                self._pool.restart(worker, error)
            worker.submit("reset_packed", derive_seed(self._seed, "restart", self._pool.restarts))
