"""Environments stepped in worker processes, which may raise, die or hang."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from surefoot.base.console import Notify, ignore_message
from surefoot.base.errors import WorkerError, WorkerLostError
from surefoot.base.seeds import derive_seed
from surefoot.envs import ipc
from surefoot.envs.actions import ActionLayout
from surefoot.envs.factory import EnvFactory
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.vec_env import Observation, VecEnvOptions, VecStep, lost_step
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
    """Environments split in order over the workers; results do not depend on how many."""

    def __init__(
        self, factory: EnvFactory, indices: range, options: VecEnvOptions, config: WorkerConfig
    ) -> None:
        self.size, self._seed = len(indices), 0
        self.identities: set[int] = set()
        shards = np.array_split(np.arange(self.size), min(config.workers, self.size))
        self._slices = [slice(int(shard[0]), int(shard[-1]) + 1) for shard in shards]

        def start_workers() -> Iterator[Worker]:
            for number, part in enumerate(self._slices):
                own, label = indices[part], factory.label
                build = partial(ipc.WorkerVecEnv.open, factory, own, options, first=part.start)
                yield ProcessWorker(
                    f"Worker {number} of {label} (environments {own[0]} to {own[-1]})",
                    WorkerJob.of(build, [factory.name], label=label, instead="workers=0"),
                    timeout=(config.step_timeout or DEFAULT_TIMEOUT) * len(own),
                )

        self._pool = WorkerPool(start_workers(), max_restarts=config.restarts, notify=config.notify)
        try:
            for worker in self._pool.workers:
                worker.submit("spaces")
            spaces = [worker.result() for worker in self._pool.workers]
            observation_space, action_space = spaces[0]
            self.observations = ObservationLayout(observation_space)
            self.actions = ActionLayout(action_space, rescale=options.rescale_actions)
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int) -> Observation:
        self._seed, results = seed, []
        for worker in self._pool.workers:
            worker.submit("reset", seed)
        for worker in self._pool.workers:
            try:
                results.append(worker.result())
            except WorkerError as error:
                results.append(self._restart(worker, error))
        return _concatenate(results)

    def step(self, rows: np.ndarray) -> VecStep:
        results = []
        for worker, part in zip(self._pool.workers, self._slices, strict=True):
            worker.submit("step_packed", np.asarray(rows[part], np.float32).tobytes())
        for worker in self._pool.workers:
            try:
                results.append(worker.result())
            except WorkerError as error:
                results.append(ipc.pack(lost_step(self._restart(worker, error))))
        return ipc.unpack(results, [part.start for part in self._slices], self.observations)

    def close(self) -> None:
        self._pool.close()

    def _restart(self, worker: Worker, error: WorkerError) -> Observation:
        """The first observations of the restarted worker."""
        if not self._pool.max_restarts:
            if isinstance(error, WorkerLostError):
                raise WorkerError(f"{error} To carry on after that, set worker_restarts.") from None
            raise error
        while True:
            self._pool.restart(worker, error)
            worker.submit("reset", derive_seed(self._seed, "restart", self._pool.restarts))
            try:
                return Observation(*worker.result())
            except WorkerError as again:
                error = again


def _concatenate(parts: Sequence[Observation]) -> Observation:
    observations, masks = zip(*parts, strict=True)
    mask = None if masks[0] is None else np.concatenate(masks)
    return Observation(np.concatenate(observations), mask)
