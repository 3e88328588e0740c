"""Workers on a Ray cluster that the user started."""

import contextlib
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import cloudpickle

from surefoot.base.errors import InputError, WorkerError, WorkerLostError
from surefoot.base.extras import import_extra
from surefoot.base.user_code import import_source


def import_ray() -> Any:
    return import_extra("ray", extra="ray", purpose="Training on a cluster")


@contextlib.contextmanager
def connected(address: str) -> Iterator[int]:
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


class _Actor:
    """Errors come back as values, so that whatever Ray raises means that the worker is gone."""

    def start(self, sources: list[str], job: bytes) -> tuple[str, Any]:
        def build() -> None:
            for source in sources:
                import_source(source)
            self._remote = pickle.loads(job)()

        return self._guarded(build)

    def call(self, request: bytes) -> tuple[str, Any]:
        return self._guarded(lambda: self._remote.call(request))

    def _guarded(self, work: Any) -> tuple[str, Any]:
        try:
            return "ok", work()
        except InputError as error:
            return "input", f"On the Ray node {socket.gethostname()}: {error}"
        except Exception:
            return "raised", traceback.format_exc()


class RayHand:
    def __init__(self, label: str, sources: list[str], job: bytes) -> None:
        self._ray, self._name = import_ray(), f"A Ray worker of {label}"
        self._actor = self._ray.remote(num_cpus=1)(_Actor).remote()
        self._pending = self._actor.start.remote(sources, job)
        self.bytes_moved = 0

    def ready(self, seconds: float) -> bool:
        if started := bool(self._ray.wait([self._pending], timeout=seconds)[0]):
            self._receive()
        return started

    def ask(self, method: str, *arguments: Any) -> None:
        request = cloudpickle.dumps((method, arguments))
        self.bytes_moved += len(request)
        self._pending = self._actor.call.remote(request)

    def answer(self) -> Any:
        reply = self._receive()
        self.bytes_moved += len(reply)
        return pickle.loads(reply)

    def close(self) -> None:
        self._ray.kill(self._actor)

    def _receive(self) -> Any:
        try:
            status, result = self._ray.get(self._pending)
        except self._ray.exceptions.RayError as error:
            raise WorkerLostError(f"{self._name} was lost ({type(error).__name__}).") from None
        if status == "input":
            raise InputError(result)
        if status == "raised":
            raise WorkerError(f"{self._name} raised:\n\n{result}")
        return result
