"""Workers as actors on a Ray cluster that the user started."""

import contextlib
import math
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from surefoot.base.errors import InputError, WorkerError, WorkerLostError
from surefoot.base.extras import import_extra
from surefoot.workers.pool import READY_SECONDS
from surefoot.workers.remote import Server, WorkerJob, encode_request, hung, unwrap_reply


def import_ray() -> ModuleType:
    return import_extra("ray", extra="ray", purpose="Training on a cluster")


@contextlib.contextmanager
def connect_to_ray(address: str) -> Iterator[int]:
    """Join the cluster, unless this process has joined one already. Gives its number of CPUs."""
    ray = import_ray()
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            _check_reachable(address)
            handler = signal.getsignal(signal.SIGTERM)
            try:
                ray.init(address, configure_logging=False, log_to_driver=False)
            except ConnectionError as error:
                raise _no_cluster(address, error) from None
            stack.callback(ray.shutdown)
            if threading.current_thread() is threading.main_thread():  # Ray put in its own.
                signal.signal(signal.SIGTERM, handler)
        yield int(ray.cluster_resources().get("CPU", 0))


def _check_reachable(address: str) -> None:
    """Ray would try a wrong address for minutes, and would start a head if given "local"."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise InputError(f"ray={address!r} must be HOST:PORT or auto. Try ray='127.0.0.1:6379'.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise _no_cluster(address, error) from None


def _no_cluster(address: str, error: OSError) -> InputError:
    why = error.strerror or str(error).partition(".")[0]
    return InputError(f"No Ray cluster answers at {address}: {why}. Start one: ray start --head")


class _Actor(Server):
    def __init__(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)

    def reply_to(self, method: str, argument: object) -> bytes:
        """Pickled here, as Ray would hand arrays back read-only."""
        status, value = getattr(self, method)(argument)
        if status == "input":
            value = f"On the Ray node {socket.gethostname()}: {value}"
        return pickle.dumps((status, value))


def count_gpu_workers() -> int:
    """How many workers with a GPU each the cluster has room for."""
    if count := int(import_ray().cluster_resources().get("GPU", 0)):
        return count
    raise InputError("device='gpu' needs a Ray cluster that has a GPU. Try device='auto'.")


class RayWorker:
    """`timeout` is how many seconds one call may take. `cpus` and `gpus` are reserved for it."""

    def __init__(
        self,
        name: str,
        job: WorkerJob,
        timeout: float = math.inf,
        *,
        cpus: float = 1,
        gpus: int = 0,
    ) -> None:
        self.name, self._job, self._ray = name, job, import_ray()
        self._timeout, self._resources = timeout, {"num_cpus": cpus, "num_gpus": gpus}
        self.bytes_moved = 0
        """In requests and their replies."""
        self._start()

    def ready(self, seconds: float) -> bool:
        if self._starting is not None and self._ray.wait([self._starting], timeout=seconds)[0]:
            self._wait_until_started()
        return self._starting is None

    def submit(self, method: str, *arguments: object) -> None:
        request = encode_request(method, arguments)
        self.bytes_moved += len(request)
        self._pending = self._actor.reply_to.remote("call", request)

    def result(self) -> Any:
        if self._starting is not None:
            self._wait_until_started()
        if not self._wait(self._pending, self._timeout):
            raise hung(self.name, self._timeout)
        data = self._fetch(self._pending)
        self.bytes_moved += len(data)
        return unwrap_reply(pickle.loads(data), self.name)

    def restart(self) -> None:
        self._ray.kill(self._actor)
        self._start()

    def request_stop(self) -> None:
        self._pending = self._actor.close.remote()

    def stop(self, deadline: float) -> None:
        self._ray.wait([self._pending], timeout=max(deadline - time.monotonic(), 0))
        self._ray.kill(self._actor)

    def _start(self) -> None:
        # Without a GPU of its own, it must leave alone those that its node has.
        variables = {} if self._resources["num_gpus"] else {"JAX_PLATFORMS": "cpu"}
        actor = self._ray.remote(**self._resources, scheduling_strategy="SPREAD")(_Actor)
        self._actor = actor.remote(variables)
        self._starting = self._actor.reply_to.remote("start", self._job)

    def _wait(self, reference: object, seconds: float) -> bool:
        return seconds == math.inf or bool(self._ray.wait([reference], timeout=seconds)[0])

    def _wait_until_started(self) -> None:
        if not self._wait(self._starting, self._timeout + READY_SECONDS):
            raise WorkerError(f"{self.name} did not start. Check that the cluster has a free CPU.")
        unwrap_reply(pickle.loads(self._fetch(self._starting)), self.name)
        self._starting = None

    def _fetch(self, reference: object) -> bytes:
        try:
            return bytes(self._ray.get(reference))
        except self._ray.exceptions.RayError as error:
            raise WorkerLostError(f"{self.name} was lost ({type(error).__name__}).") from None
