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
                worker.submit("spaces")
            spaces = [worker.result() for worker in self._pool.workers]
            observation_space, action_space = spaces[0]
            self.observations = ObservationLayout(observation_space)
            self.actions = ActionLayout(action_space, rescale=options.rescale_actions)

    def reset(self, seed: int) -> Observation:
        self._seed = seed
        results = []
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
        for worker, shard in zip(self._pool.workers, self._slices, strict=True):
            worker.submit("step_packed", np.asarray(rows[shard], np.float32).tobytes())
        for worker in self._pool.workers:
            try:
                results.append(worker.result())
            except WorkerError as error:
                results.append(ipc.pack(_lost_step(self._restart(worker, error))))
        return ipc.unpack(results, [shard.start for shard in self._slices], self.observations)

    def close(self) -> None:
        self._pool.close()

    def _restart(self, worker: Worker, error: WorkerError) -> Observation:
        """Restart a worker that failed, and return the first observations of its environments."""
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


def _concatenate(shards: Sequence[Observation]) -> Observation:
    observations, masks = zip(*shards, strict=True)
    mask = None if masks[0] is None else np.concatenate(masks)
    return Observation(np.concatenate(observations), mask)


def _lost_step(restart: Observation) -> VecStep:
    """The step of environments that crashed, and whose new episodes begin with `restart`."""
    size = len(restart.observation)
    return VecStep(
        view=restart,
        successor=restart.observation,
        reward=np.zeros(size, np.float32),
        terminated=np.zeros(size, bool),
        truncated=np.ones(size, bool),
        valid=np.zeros(size, bool),
        final_info={},
    )
