"""Environments stepped in worker processes, which may raise, die or hang."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import Pipe
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from surefoot.base.errors import InputError, WorkerError, WorkerLostError
from surefoot.base.seeds import derive_seed
from surefoot.envs import wire
from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.pool import PoolOptions, Step, View, lost_step
from surefoot.envs.recipe import Recipe

DEFAULT_TIMEOUT = 600.0
START_SECONDS = 60.0
"""Extra time for a new worker to import and build its environments."""
CLOSE_SECONDS = 3.0


class Supervision(NamedTuple):
    workers: int = 0
    step_timeout: float | None = None
    restarts: int = 0
    notify: Callable[[str], None] = lambda _: None


class Worker:
    """One process. It imports the files in `sources`, and serves what the pickled `job` returns."""

    def __init__(self, name: str, sources: list[str], job: bytes, timeout: float) -> None:
        self.name, self._sources, self._job, self._timeout = name, sources, job, timeout
        self.start()

    def start(self) -> None:
        self._connection, theirs = Pipe()
        # A fresh interpreter, since JAX deadlocks after a fork. In its own session it misses the
        # terminal's Ctrl-C, and can be killed together with whatever it started.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "surefoot.envs.worker", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)
        self.send((sys.path, self._sources))
        self._write(self._job)
        self._deadline += START_SECONDS

    def send(self, request: Any) -> None:
        self._write(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))

    def has_answered(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))

    def receive(self) -> Any:
        # A process that the worker started may hold the pipe open, so also watch the worker.
        while not self._poller.poll(200):
            if self._process.poll() is not None:
                raise self._died()
            if time.monotonic() > self._deadline:
                raise WorkerError(
                    f"{self.name} hung: no answer within {self._timeout:g} s. If it is only slow, "
                    "raise step_timeout; to carry on after a hang, set worker_restarts."
                )
        try:
            status, result = self._connection.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if status == "input":
            raise InputError(result)
        if status == "raised":
            raise WorkerError(f"{self.name} raised:\n\n{result}")
        return result

    def hang_up(self) -> None:
        """Ask the worker to close its environments and exit."""
        self._connection.close()

    def stop(self, deadline: float) -> None:
        self.hang_up()
        if self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(deadline - time.monotonic(), 0))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _write(self, data: bytes) -> None:
        self._deadline = time.monotonic() + self._timeout
        with contextlib.suppress(OSError):  # If it has died, `receive` says so.
            self._connection.send_bytes(data)

    def _died(self) -> WorkerError:
        self.stop(time.monotonic() + CLOSE_SECONDS)
        code = self._process.returncode
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return WorkerLostError(f"{self.name} died ({how}).")


class WorkerPool:
    """Environments dealt out in order over the workers; results do not depend on how many."""

    def __init__(
        self, recipe: Recipe, indices: range, options: PoolOptions, supervision: Supervision
    ) -> None:
        self.size = len(indices)
        self.identities: set[int] = set()
        self._supervision, self._restarts, self._seed = supervision, 0, 0
        shares = np.array_split(np.arange(self.size), min(supervision.workers, self.size))
        self._slices = [slice(int(share[0]), int(share[-1]) + 1) for share in shares]
        self._workers: list[Worker] = []
        try:
            for number, part in enumerate(self._slices):
                own = indices[part]
                build = partial(wire.ServedPool.open, recipe, own, options, first=part.start)
                job = pickled(build, recipe.label, instead="workers=0")
                name = f"Worker {number} of {recipe.label} (environments {own[0]} to {own[-1]})"
                timeout = (supervision.step_timeout or DEFAULT_TIMEOUT) * len(own)
                self._workers.append(Worker(name, source_files(recipe.name), job, timeout))
            spaces = [worker.receive() for worker in self._workers]
            self.observations = ObservationLayout(spaces[0][0])
            self.actions = ActionLayout(spaces[0][1], rescale=options.rescale_actions)
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int) -> View:
        self._seed = seed
        for worker in self._workers:
            worker.send(("reset", seed))
        return _join_views([self._answer(worker, lambda view: view) for worker in self._workers])

    def step(self, rows: np.ndarray) -> Step:
        for worker, part in zip(self._workers, self._slices, strict=True):
            worker.send(("step_packed", np.asarray(rows[part], np.float32).tobytes()))
        parts = [self._answer(w, lambda view: wire.pack(lost_step(view))) for w in self._workers]
        return wire.unpack(parts, [part.start for part in self._slices], self.observations)

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + CLOSE_SECONDS
        while self._workers:
            self._workers.pop().stop(deadline)

    def _answer(self, worker: Worker, instead: Callable[[View], Any]) -> Any:
        """The worker's answer; or, if it had to be replaced, `instead` of its first view."""
        try:
            return worker.receive()
        except WorkerError as error:
            return instead(self._replace(worker, error))

    def _replace(self, worker: Worker, error: WorkerError) -> View:
        allowed = self._supervision.restarts
        while self._restarts < allowed:
            self._restarts += 1
            self._supervision.notify(f"{error}\nRestarting it ({self._restarts} of {allowed}).")
            worker.stop(time.monotonic() + 1)
            worker.start()
            try:
                worker.receive()
                worker.send(("reset", derive_seed(self._seed, "restart", self._restarts)))
                return View(*worker.receive())
            except WorkerError as again:
                error = again
        if allowed:
            raise WorkerError(f"{error}\nAll worker_restarts={allowed} are used up.")
        if isinstance(error, WorkerLostError):
            raise WorkerError(f"{error} To carry on after that, set worker_restarts.")
        raise error


def _join_views(views: Sequence[View]) -> View:
    observations, masks = zip(*views, strict=True)
    return View(np.concatenate(observations), None if masks[0] is None else np.concatenate(masks))


def source_files(*names: Any) -> list[str]:
    """The files that these names of code point into. An id may be registered by one."""
    sources = (name.rpartition(":")[0] for name in names if isinstance(name, str))
    return [source for source in sources if source.endswith(".py")]


def pickled(job: Any, label: str, *, instead: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"{label} cannot be sent to a worker: {error}. Open such resources inside the "
            f"factory, or try {instead}."
        ) from None
