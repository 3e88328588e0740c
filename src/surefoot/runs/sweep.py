"""A sweep: runs of one kind that differ in their seed and settings, trained together.

Every member's folder is made first, so starting a sweep and resuming one are the same thing.
"""

import contextlib
import math
import os
import resource
import shlex
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from surefoot.base.checks import require, whole_number
from surefoot.base.console import log_message
from surefoot.base.errors import InputError, RunError, explain_out_of_memory
from surefoot.base.text import format_count
from surefoot.runs.algorithm import Plan, RunResult
from surefoot.runs.dispatch import Dispatcher
from surefoot.runs.files import wrap_os_error
from surefoot.runs.folder import (
    RECORD,
    REPORT,
    RunFolder,
    read_record,
    require_empty_dir,
    write_record,
)
from surefoot.runs.grid import Settings, SweepRecord, describe, list_members
from surefoot.runs.interrupts import Interrupts
from surefoot.runs.launch import CallbackLike, Method, warn_if_report_fails
from surefoot.runs.members import Job, MemberRun, MemberWorker, Outcome, Status, train_together
from surefoot.runs.progress import Progress
from surefoot.runs.ranking import SweepResult, build_page, rank
from surefoot.runs.spec import RunSpec
from surefoot.workers.pool import Worker, WorkerPool
from surefoot.workers.processes import ProcessWorker, cpu_jax_environment
from surefoot.workers.ray import RayWorker, connect_to_ray, count_gpu_workers
from surefoot.workers.remote import WorkerJob
from surefoot.workers.threads import available_cores

MAX_REPORTS = 64
"""In a larger sweep, a member's own report is left to `surefoot report`."""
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


def start_sweep(
    method: Method,
    spec: RunSpec,
    combinations: Sequence[tuple[Settings, Any]],
    seeds: list[int],
    out: Path,
    inputs: Mapping[str, object],
    options: SweepOptions,
) -> RunResult[SweepResult]:
    """`combinations` are those of `expand_grid`, whose configs take the place of the spec's."""
    began = time.monotonic()
    method.load_callback(options.callback)
    require_empty_dir(out)
    members = list_members([settings for settings, _ in combinations], seeds)
    record = SweepRecord(spec.kind, members)
    configs = [config for _, config in combinations] * len(seeds)
    again = {name: value for name, value in inputs.items() if name not in _ONLY_AT_START}
    with contextlib.ExitStack() as resources:
        sweep = _Sweep(method, out, record, again, options, resources)
        with _new_sweep_folder(out, resources):
            record.write(out)
            for member, config in zip(members, configs, strict=True):
                path, own = out / member.folder, spec.replace(seed=member.seed, config=config)
                _prepare(method, own, path, member.settings, inputs, remote=sweep.is_on_ray)
            sweep.choose_workers()
        return sweep.run(began)


def resume_sweep(
    method: Method,
    folder: Path,
    record: SweepRecord,
    overrides: Mapping[str, object],
    options: SweepOptions,
) -> RunResult[SweepResult]:
    began = time.monotonic()
    method.load_callback(options.callback)
    present = [each for each in record.members if (folder / each.folder / RECORD).exists()]
    if not present:
        raise InputError(f"{folder} holds none of its sweep's runs. Start the sweep again.")
    if missing := len(record.members) - len(present):
        log_message(f"warning: {missing} of the sweep's runs have no folder, and are left out.")
    with contextlib.ExitStack() as resources:
        resources.enter_context(RunFolder(folder))
        sweep = _Sweep(method, folder, record, overrides, options, resources)
        sweep.members = present
        sweep.choose_workers()
        return sweep.run(began)


class _Sweep:
    def __init__(
        self,
        method: Method,
        folder: Path,
        record: SweepRecord,
        overrides: Mapping[str, object],
        options: SweepOptions,
        resources: contextlib.ExitStack,
    ) -> None:
        self._folder, self._record, self.members = folder, record, record.members
        self._options, self._resources = options, resources
        self._interrupts = resources.enter_context(Interrupts())
        resources.enter_context(explain_out_of_memory())
        self.is_on_ray = options.ray is not None and not method.fills_cluster
        if self.is_on_ray:
            self._cluster_cpus = resources.enter_context(connect_to_ray(str(options.ray)))
        elif options.ray is not None:
            overrides = {**overrides, "ray": options.ray}
        given = (name for name in method.report.spec.lengths if overrides.get(name) is not None)
        self._lengths = {k: whole_number(k, overrides[k], least=1) for k in given} or record.lengths
        overrides = {**overrides, **self._lengths}
        self._job = Job(method, overrides, options.callback, len(record.members) <= MAX_REPORTS)
        self._workers: Iterable[Worker] | None = None
        self._at_once = 1
        self._statuses: dict[int, Status] = {}
        self._noticed: set[str] = set()
        self._lock, self._done = threading.RLock(), 0.0

    def choose_workers(self) -> None:
        """Or else how many members train at once in this process."""
        options, job = self._options, self._job
        most = min(options.parallel or len(self.members), len(self.members))
        if any({"device", "devices"} & member.settings.keys() for member in self.members):
            if self.is_on_ray:
                raise InputError(
                    "On Ray every worker has the same devices. Take them out of the grid."
                )
            return
        if self.is_on_ray:
            config = read_record(self._folder / self.members[0].folder)["config"]
            gpus = config.get("devices", 1) if config["device"] == "gpu" else 0
            if config["workers"] is None and job.overrides.get("workers") is None:
                job = replace(job, overrides={**job.overrides, "workers": 0})  # It has one CPU.
            room = max(count_gpu_workers() // gpus if gpus else self._cluster_cpus, 1)
            start = partial(RayWorker, "A worker of the sweep", self._send(job), gpus=gpus)
            self._workers = (start() for _ in range(min(most, options.parallel or room)))
            return
        plan = self._first_plan()
        on_accelerator, can_vectorize = plan and plan.on_accelerator, plan and plan.can_vectorize
        if options.vectorize and not can_vectorize:
            raise InputError("vectorize needs PPO on a compiled environment. Leave it out.")
        if can_vectorize and (on_accelerator if options.vectorize is None else options.vectorize):
            open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            room = most if open_files < 0 else max((open_files - 128) // FILES_PER_MEMBER, 1)
            rounds = math.ceil(len(self.members) / min(most, room))
            self._at_once = math.ceil(len(self.members) / rounds)
            return
        count = min(most, options.parallel or available_cores())
        if on_accelerator or count == 1 or options.ray is not None:
            return
        if plan and not options.parallel and (reason := plan.reason_to_stay()):
            self._notify(f"Training one run at a time, as {reason}. To override, set parallel.")
            return
        try:
            self._workers = _start_processes(self._send(job), count)
        except InputError as error:
            if options.parallel:
                raise
            self._notify(f"Training one run at a time. {error}")

    def run(self, began: float) -> RunResult[SweepResult]:
        shown, folder = self._options.progress, self._folder
        self._bar = Progress(str(folder), 0, len(self.members), shown=shown, unit="runs")
        if self._lengths != self._record.lengths:
            msgspec.structs.replace(self._record, lengths=self._lengths).write(folder)
        try:
            with self._bar:
                self._train()
        except InputError:
            if not self._statuses:  # The new length was refused.
                self._lengths = self._record.lengths
            raise
        except (KeyboardInterrupt, SystemExit):
            log_message(f"Stopped and saved. To resume: surefoot resume {shlex.quote(str(folder))}")
            raise
        finally:
            with self._interrupts.deferred():
                record = self._record_errors()
        report = self._job.method.report
        result = rank(folder, record, report)
        for caveat in result.caveats:
            self._notify(f"warning: {caveat}")
        with warn_if_report_fails(folder):
            build_page(result, report).write(folder / REPORT)
        return RunResult(result, self._summary(result, time.monotonic() - began))

    def _train(self) -> None:
        if self._workers is not None:
            with WorkerPool(self._workers, notify=self._notify) as pool:
                folder = self._folder.resolve()
                Dispatcher(pool, folder, self.members, self._on_status, self._notify).run()
            return
        for first in range(0, len(self.members), self._at_once):
            indices = range(first, min(first + self._at_once, len(self.members)))
            with self._interrupts.deferred(), contextlib.ExitStack() as opened:
                runs = [opened.enter_context(contextlib.closing(self._open(i))) for i in indices]
                train_together(self._job, runs, partial(self._on_status, offset=first))

    def _open(self, index: int, job: Job | None = None) -> MemberRun:
        member = self.members[index]
        path = self._folder / member.folder
        return MemberRun(job or self._job, member, path, self._interrupts, self._notify)

    def _first_plan(self) -> Plan | None:
        """It is opened without any new length, which it would keep if the call were refused."""
        overrides = {k: v for k, v in self._job.overrides.items() if k not in self._lengths}
        job = replace(self._job, overrides=overrides)
        with self._interrupts.deferred(), contextlib.closing(self._open(0, job)) as first:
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
        build = partial(MemberWorker, job, handles_signals=not self.is_on_ray)
        return WorkerJob.of(build, names, label="The sweep's code", instead="parallel=1")

    def _on_status(self, index: int, status: Status, offset: int = 0) -> None:
        index += offset
        with self._lock:
            self._done += _fraction(status) - _fraction(self._statuses.get(index, 0.0))
            self._statuses[index] = status
            if isinstance(status, Outcome) and status.error:
                reason = status.error.splitlines()[-1]
                log_message(f"warning: {self.members[index].folder} failed. {reason}")
            self._bar.advance(float(f"{self._done:.1f}"), "")

    def _notify(self, message: str) -> None:
        """The members mostly have the same things to say."""
        with self._lock:
            if self._options.progress and message not in self._noticed:
                self._noticed.add(message)
                log_message(message)

    def _outcomes(self) -> dict[str, Outcome]:
        ended = sorted(self._statuses.items())
        return {self.members[i].folder: each for i, each in ended if isinstance(each, Outcome)}

    def _record_errors(self) -> SweepRecord:
        outcomes = self._outcomes()
        members = [
            msgspec.structs.replace(m, error=outcomes[m.folder].error)
            if m.folder in outcomes
            else m
            for m in self._record.members
        ]
        lengths = self._lengths if len(outcomes) < len(self.members) else {}
        record = SweepRecord(self._record.kind, members, lengths)
        if record != SweepRecord.find(self._folder):
            record.write(self._folder)
        return record

    def _summary(self, result: SweepResult, seconds: float) -> dict[str, Any]:
        """Divergence is a finding about a setting. Any other failure is an error."""
        outcomes, folder = self._outcomes(), self._folder
        failed = {name: each for name, each in outcomes.items() if each.error}
        faults = {name: each for name, each in failed.items() if not each.diverged}
        if faults or len(failed) == len(outcomes):
            name, first = next(iter((faults or failed).items()))
            raise RunError(
                f"{len(failed)} of {format_count(len(outcomes), 'run')} failed; see "
                f"{folder / REPORT}. In {name}:\n{first.error}"
            )
        runs: list[dict[str, Any]] = [
            summary | {"path": str(folder / member.folder), "settings": member.settings}
            for member in self.members
            if (summary := outcomes[member.folder].summary)
        ]
        totals = {key: sum(run[key] for run in runs) for key in ("steps", "compile_seconds")}
        ranking = [
            {"settings": each.settings, "mean": each.mean, "interval": each.interval}
            | {"failures": each.failures}
            for each in result.ranking
        ]
        return totals | {
            "seconds": seconds,
            "backend": runs[0]["backend"],
            "path": str(folder),
            "runs": runs,
            "failed": [{"path": str(folder / k), "error": v.error} for k, v in failed.items()],
            "metric": result.metric,
            "ranking": ranking,
        }


def _prepare(
    method: Method,
    spec: Any,
    path: Path,
    settings: Settings,
    inputs: Mapping[str, object],
    *,
    remote: bool,
) -> None:
    placement = {"device": spec.config.device, "devices": getattr(spec.config, "devices", 1)}
    if remote:  # This machine need not have the cluster's devices.
        spec = spec.with_settings({"device": "cpu", "devices": 1})
    made: Any = method.prepare(spec, path, **inputs)
    if remote:
        made = made.with_settings(placement)
        write_record(path, made.to_record())
    if lost := {k: v for k, v in settings.items() if getattr(made.config, k) != v}:
        raise InputError(
            f"The grid's {describe(lost)} cannot apply, as the environment or the initial policy "
            "decides that. Take it out of the grid."
        )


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


def _fraction(status: Status) -> float:
    return 1.0 if isinstance(status, Outcome) else status


@contextlib.contextmanager
def _new_sweep_folder(folder: Path, resources: contextlib.ExitStack) -> Iterator[None]:
    """Make it, and lock it until `resources` close. If the block raises, it is left as it was."""
    existed = folder.exists()
    with wrap_os_error(folder):
        folder.mkdir(parents=True, exist_ok=True)
    resources.enter_context(RunFolder(folder))
    require_empty_dir(folder)  # Again, now that nobody else can be part of the way in.
    try:
        yield
    except BaseException:
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        if not existed:
            folder.rmdir()
        raise
