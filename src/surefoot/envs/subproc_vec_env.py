"""Environments stepped in worker processes, here or on Ray, which may raise, die or hang."""

import contextlib
import os
import tempfile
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
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.vec_env import Observation, VecEnvOptions, VecStep, close_on_error
from surefoot.workers.pool import Worker, WorkerPool
from surefoot.workers.processes import ProcessWorker, cpu_jax_environment
from surefoot.workers.ray import RayWorker
from surefoot.workers.remote import WorkerJob
from surefoot.workers.threads import available_cores

DEFAULT_TIMEOUT = 600.0
RAY_RESTARTS_PER_WORKER = 3
RAY_CPUS = 0.1
"""Less than a worker uses, so that the nodes that are left have room for those of a lost one."""


class WorkerConfig(NamedTuple):
    workers: int | None = 0
    """None leaves the number to `AutoVecEnv`."""
    step_timeout: float | None = None
    restarts: int = 0
    notify: Notify = ignore_message
    on_ray: bool = False
    """Whether the workers are actors on the cluster that this process has joined."""
    expected_steps: float = 0
    """About how many steps all the copies will take, which says whether workers are worth it."""


class Group(NamedTuple):
    """Neighbouring workers, with their environments."""

    envs: slice
    workers: range
    records: ipc.Records


class SubprocVecEnv:
    """Splits the environments in order among workers. Results do not depend on their number.

    `own` holds the first few environments, if this process is to step a share itself. It stays its
    owner's to close, and the workers then start in the background.
    """

    def __init__(
        self,
        factory: EnvFactory,
        indices: range,
        options: VecEnvOptions,
        config: WorkerConfig,
        own: SyncVecEnv | None = None,
    ) -> None:
        self.size, self._config, self._seed = len(indices), config, 0
        self.identities: set[int] = set() if own is None else own.identities
        others = np.arange(0 if own is None else own.size, self.size)
        shards = np.array_split(others, min(config.workers or 1, len(others)))
        self._slices = [slice(int(shard[0]), int(shard[-1]) + 1) for shard in shards]
        self._resources = contextlib.ExitStack()
        with close_on_error([self]):
            self._descriptor = None if config.on_ray else self._open_shared_memory()
            workers = self._start_workers(factory, indices, options)
            pool = WorkerPool(workers, notify=config.notify)
            self._pool = self._resources.enter_context(pool)
            self._own = None if own is None else ipc.Shard(own, 0, self._descriptor)
            self.observations, self.actions = self._layouts()
            self._allocate(ipc.record_type(self.observations, self.actions))

    def ready(self) -> bool:
        """Whether every worker has made its environments."""
        return all(worker.ready(0) for worker in self._pool.workers)

    def reset(self, seed: int, *, workers_only: bool = False) -> Observation:
        self._seed, dtype = seed, self._array.dtype
        for worker in self._pool.workers:
            worker.submit("reset", seed, dtype)
        own = [] if self._own is None or workers_only else [self._own.reset(seed, dtype)]
        return self.receive(self._all, own).obs

    def step(self, rows: np.ndarray, *, workers_only: bool = False) -> VecStep:
        self.send(self._all, rows)
        own = [] if self._own is None or workers_only else [self._own.step()]
        return self.receive(self._all, own)

    def groups(self, most: int) -> list[Group]:
        """Groups that are best stepped in turns, each working while the others' results are read.

        There is only one unless the workers mostly wait, or are on other machines.
        """
        count = len(self._slices)
        if self._own is not None or (count <= available_cores() and not self._config.on_ray):
            return [self._all]
        parts = np.array_split(np.arange(count), min(count, most))
        numbers = [range(part[0], part[-1] + 1) for part in parts]
        spans = [slice(self._slices[n[0]].start, self._slices[n[-1]].stop) for n in numbers]
        records = [ipc.Records.of(self._array[span]) for span in spans]
        return list(map(Group, spans, numbers, records))

    def send(self, group: Group, rows: np.ndarray) -> None:
        """Start a step of the group's environments."""
        group.records.action[:] = rows
        for number in group.workers:
            worker = self._pool.workers[number]
            if self._descriptor is None:
                worker.submit("step", self._all.records.action[self._slices[number]].tobytes())
            else:
                worker.submit("step")

    def receive(self, group: Group, own: Sequence[ipc.Reply] = ()) -> VecStep:
        """Wait for that step."""
        replies = list(own)
        for number in group.workers:
            replies.append(self._result(self._pool.workers[number]))
            if data := replies[-1][2]:
                self._array[self._slices[number]] = np.frombuffer(data, self._array.dtype)
        first = group.envs.start
        final_info = {i - first: info for reply in replies for i, info in reply[1].items()}
        return group.records.read(replies[0][0], final_info)

    def close(self) -> None:
        self._resources.close()

    def _open_shared_memory(self) -> int:
        """A file without a name, which ends with the last process that has it open."""
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("surefoot")
            self._resources.callback(os.close, descriptor)
            return descriptor
        return self._resources.enter_context(tempfile.TemporaryFile()).fileno()

    def _start_workers(
        self, factory: EnvFactory, indices: range, options: VecEnvOptions
    ) -> Iterator[Worker]:
        has_own_cores = len(self._slices) < available_cores()
        for number, shard in enumerate(self._slices):
            own = indices[shard]
            make_envs = partial(factory.make_gymnasium, own)
            build = partial(ipc.Shard.open, make_envs, options, shard.start, self._descriptor)
            name = f"Worker {number} of {factory.label} (environments {own[0]} to {own[-1]})"
            job = WorkerJob.of(build, [factory.name], label=factory.label, instead="workers=0")
            timeout = (self._config.step_timeout or DEFAULT_TIMEOUT) * len(own)
            if self._descriptor is None:
                yield RayWorker(name, job, timeout, cpus=RAY_CPUS)
            else:
                yield ProcessWorker(
                    name,
                    job,
                    timeout,
                    descriptors=[self._descriptor],
                    environment=cpu_jax_environment(),  # In case the environment uses JAX.
                    busy_wait=has_own_cores,
                )

    def _layouts(self) -> tuple[ObservationLayout, ActionLayout]:
        if self._own is not None:
            return self._own.layouts()
        for worker in self._pool.workers:
            worker.submit("layouts")
        layouts = [worker.result() for worker in self._pool.workers]
        return layouts[0]

    def _allocate(self, dtype: np.dtype) -> None:
        if self._descriptor is None:
            self._array = np.zeros(self.size, dtype)
        else:
            os.ftruncate(self._descriptor, self.size * dtype.itemsize)
            self._array = ipc.map_records(self._descriptor, dtype)
        self._all = Group(
            slice(0, self.size), range(len(self._slices)), ipc.Records.of(self._array)
        )
        if self._own is not None:
            self._own.attach(dtype)

    def _result(self, worker: Worker) -> ipc.Reply:
        """Wait for a worker's step. One that fails is restarted, and gives its reset instead."""
        while True:
            try:
                return worker.result()
            except WorkerError as error:
                self._restart(worker, error)
            seed = derive_seed(self._seed, "restart", self._pool.restarts)
            worker.submit("reset", seed, self._array.dtype)

    def _restart(self, worker: Worker, error: WorkerError) -> None:
        pool, is_lost = self._pool, isinstance(error, WorkerLostError)
        pool.max_restarts = self._config.restarts
        if is_lost and self._config.on_ray:  # Nodes come and go, through no fault of the simulator.
            pool.max_restarts += RAY_RESTARTS_PER_WORKER * len(pool.workers)
        if not pool.max_restarts:
            if not is_lost:
                raise error
            raise WorkerError(f"{error} To carry on after that, set worker_restarts.") from None
        pool.restart(worker, error)
