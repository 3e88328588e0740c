"""The sweep engine: training many runs in this process, under `vmap`, in workers or on Ray."""

import contextlib
import math
import os
import resource
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.base.checks import require, whole_number
from surefoot.base.console import log_message
from surefoot.base.errors import InputError, explain_out_of_memory
from surefoot.runs.algorithm import CallbackLike, Plan
from surefoot.runs.dispatch import Dispatcher
from surefoot.runs.folder import (
    read_record,
    write_record,
)
from surefoot.runs.grid import MemberRecord, describe
from surefoot.runs.interrupts import Interrupts
from surefoot.runs.members import Job, MemberRun, MemberWorker, Status, train_together
from surefoot.workers.pool import Worker, WorkerPool
from surefoot.workers.processes import ProcessWorker, cpu_jax_environment
from surefoot.workers.ray import RayWorker, connect_to_ray, count_gpu_workers
from surefoot.workers.remote import WorkerJob
from surefoot.workers.threads import available_cores

FILES_PER_MEMBER = 3
_ONLY_AT_START = ("init", "default_rollout")


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    parallel: int | None = None
    """The most members that train at once."""
    vectorize: bool | None = None
    """Whether they train under `vmap`; if None, they do on an accelerator."""
    ray: str | None = None
    callback: CallbackLike | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        if self.parallel is not None:
            object.__setattr__(self, "parallel", whole_number("parallel", self.parallel, least=1))
        require(
            self.vectorize in (None, True, False), "vectorize", self.vectorize, "be a bool", True
        )
        if self.vectorize and self.ray is not None:
            raise InputError("vectorize trains in this process, and ray on a cluster. Choose one.")


class Trainer:
    """Trains `members`, whose folders are in `folder`. More may be added while it does."""

    def __init__(
        self,
        job: Job,
        folder: Path,
        members: list[MemberRecord],
        options: SweepOptions,
        resources: contextlib.ExitStack,
    ) -> None:
        self._folder, self.members, self._options = folder, members, options
        self.interrupts = resources.enter_context(Interrupts())
        resources.enter_context(explain_out_of_memory())
        overrides = {k: v for k, v in job.overrides.items() if k not in _ONLY_AT_START}
        self._is_on_ray = options.ray is not None and not job.method.fills_cluster
        if self._is_on_ray:
            self._cluster_cpus = resources.enter_context(connect_to_ray(str(options.ray)))
        elif options.ray is not None:
            overrides["ray"] = options.ray
        self._job = replace(job, overrides=overrides)
        self._workers: Iterable[Worker] | None = None
        self._dispatcher: Dispatcher | None = None
        self.width = 1
        """How many members train at once."""
        self._noticed: set[str] = set()
        self._lock = threading.RLock()

    def prepare(self, member: MemberRecord, spec: Any, inputs: Mapping[str, object]) -> None:
        """Make the member's folder. `spec` has its settings."""
        path, spec = self._folder / member.folder, spec.replace(seed=member.seed)
        placement = {"device": spec.config.device, "devices": getattr(spec.config, "devices", 1)}
        if self._is_on_ray:  # This machine need not have the cluster's devices.
            spec = spec.with_settings({"device": "cpu", "devices": 1})
        made: Any = self._job.method.prepare(spec, path, **inputs)
        if self._is_on_ray:
            made = made.with_settings(placement)
            write_record(path, made.to_record())
        if lost := {k: v for k, v in member.settings.items() if getattr(made.config, k) != v}:
            shutil.rmtree(path)
            raise InputError(
                f"The setting {describe(lost)} cannot apply, as the environment or the initial "
                "policy decides that. Take it out of the grid or the search space."
            )

    def add(self, member: MemberRecord) -> None:
        """One whose folder is ready. While training, only `on_status` may call this."""
        self.members.append(member)
        if self._dispatcher is not None:
            self._dispatcher.add(len(self.members) - 1)

    def choose_workers(self, count: int | None = None) -> None:
        """Or else how many members train at once here. `count` includes those yet to be added."""
        options, job = self._options, self._job
        total = count or len(self.members)
        most = min(options.parallel or total, total)
        if any({"device", "devices"} & member.settings.keys() for member in self.members):
            if self._is_on_ray:
                raise InputError(
                    "On Ray every worker has the same devices. Take them out of the grid."
                )
            self.notify("Training one run at a time, as the grid varies the devices.")
            return
        if self._is_on_ray:
            config = read_record(self._folder / self.members[0].folder)["config"]
            gpus = config.get("devices", 1) if config["device"] == "gpu" else 0
            if config["workers"] is None and job.overrides.get("workers") is None:
                job = replace(job, overrides={**job.overrides, "workers": 0})  # It has one CPU.
            room = max(count_gpu_workers() // gpus if gpus else self._cluster_cpus, 1)
            start = partial(RayWorker, "A worker of the sweep", self._send(job), gpus=gpus)
            self.width = min(most, options.parallel or room)
            self._workers = (start() for _ in range(self.width))
            return
        plan = self._first_plan()
        on_accelerator, can_vectorize = plan and plan.on_accelerator, plan and plan.can_vectorize
        if options.vectorize and not can_vectorize:
            raise InputError("vectorize needs PPO on a compiled environment. Leave it out.")
        if can_vectorize and (on_accelerator if options.vectorize is None else options.vectorize):
            open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            room = most if open_files < 0 else max((open_files - 128) // FILES_PER_MEMBER, 1)
            rounds = math.ceil(total / min(most, room))
            self.width = math.ceil(total / rounds)
            return
        count = min(most, options.parallel or available_cores())
        if on_accelerator or count == 1 or options.ray is not None:
            return
        if plan and not options.parallel and (reason := plan.reason_to_avoid_workers()):
            self.notify(f"Training one run at a time, as {reason}. To override, set parallel.")
            return
        try:
            self._workers, self.width = _start_processes(self._send(job), count), count
        except InputError as error:
            if options.parallel:
                raise
            self.notify(f"Training one run at a time. {error}")

    def train(self, on_status: Callable[[int, Status], None]) -> None:
        """`on_status` gets a member's index and its status, from one thread at a time."""

        def report(index: int, status: Status, offset: int = 0) -> None:
            with self._lock:
                on_status(index + offset, status)

        if self._workers is not None:
            with WorkerPool(self._workers, notify=self.notify) as pool:
                folder = self._folder.resolve()
                self._dispatcher = Dispatcher(pool, folder, self.members, report, self.notify)
                self._dispatcher.run()
            return
        indices = range(0)
        while indices := range(indices.stop, min(indices.stop + self.width, len(self.members))):
            with self.interrupts.deferred(), contextlib.ExitStack() as opened:
                runs = [opened.enter_context(contextlib.closing(self._open(i))) for i in indices]
                train_together(self._job, runs, partial(report, offset=indices.start))

    def _open(self, index: int, job: Job | None = None) -> MemberRun:
        member = self.members[index]
        path = self._folder / member.folder
        return MemberRun(job or self._job, member, path, self.interrupts, self.notify)

    def _first_plan(self) -> Plan | None:
        """It is opened without any new length, which it would keep if the call were refused."""
        lengths = self._job.method.report.spec.lengths
        overrides = {k: v for k, v in self._job.overrides.items() if k not in lengths}
        job = replace(self._job, overrides=overrides)
        with self.interrupts.deferred(), contextlib.closing(self._open(0, job)) as first:
            return None if first.loop is None else first.loop.plan

    def _send(self, job: Job) -> WorkerJob:
        """Refuses what would lose its effect in another process."""
        callbacks = job.callback if isinstance(job.callback, list | tuple) else [job.callback]
        if not all(isinstance(callback, str | None) for callback in callbacks):
            raise InputError("For a callback to run in a worker, name it as file.py:name.")
        inputs = job.overrides.values()
        if not all(getattr(value, "makes_copies", True) for value in inputs):
            raise InputError("An environment instance cannot move to a worker. Give a factory.")
        names = [*callbacks, *(getattr(value, "name", value) for value in inputs)]
        build = partial(MemberWorker, job, handles_signals=not self._is_on_ray)
        return WorkerJob.of(build, names, label="The sweep's code", instead="parallel=1")

    def notify(self, message: str) -> None:
        """The members mostly have the same things to say."""
        with self._lock:
            if self._options.progress and message not in self._noticed:
                self._noticed.add(message)
                log_message(message)


def _start_processes(job: WorkerJob, count: int) -> Iterator[Worker]:
    """Each on cores of its own, where the system allows, so that they start few threads."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    for number, own in enumerate(np.array_split(cores, count)):
        yield ProcessWorker(
            f"Worker {number} of the sweep",
            job,
            environment=cpu_jax_environment(),
            cores=own.tolist() if count <= len(cores) else (),
        )
