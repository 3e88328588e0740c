"""Workers as actors on a Ray cluster that the user started."""

import contextlib
import pickle
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from surefoot.base.errors import InputError, WorkerLostError
from surefoot.base.extras import import_extra
from surefoot.workers.remote import Server, WorkerJob, encode_request, unwrap_reply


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
    def reply_to(self, method: str, argument: object) -> bytes:
        """Pickled here, as Ray would hand arrays back read-only."""
        status, value = getattr(self, method)(argument)
        if status == "input":
            value = f"On the Ray node {socket.gethostname()}: {value}"
        return pickle.dumps((status, value))


class RayWorker:
    def __init__(self, name: str, job: WorkerJob) -> None:
        self.name, self._job, self._ray = name, job, import_ray()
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
        self._actor = self._ray.remote(num_cpus=1)(_Actor).remote()
        self._starting = self._actor.reply_to.remote("start", self._job)

    def _wait_until_started(self) -> None:
        unwrap_reply(pickle.loads(self._fetch(self._starting)), self.name)
        self._starting = None

    def _fetch(self, reference: object) -> bytes:
        try:
            return bytes(self._ray.get(reference))
        except self._ray.exceptions.RayError as error:
            raise WorkerLostError(f"{self.name} was lost ({type(error).__name__}).") from None
