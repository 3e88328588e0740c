"""What workers in other processes share, here and on Ray: the job, the requests and the replies."""

import pickle
import traceback
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Self

import cloudpickle

from surefoot.base.errors import InputError, WorkerError
from surefoot.base.user_code import import_source

Reply = tuple[Literal["ok", "input", "raised"], Any]
"""A result, the message of an `InputError`, or the traceback of any other error."""


class WorkerJob(NamedTuple):
    """How another process builds its worker's object."""

    sources: list[str]
    """Users' files to import first. They may define classes, or register an environment's id."""
    factory: bytes

    @classmethod
    def of(
        cls, factory: Callable[[], object], names: Iterable[object], *, label: str, instead: str
    ) -> Self:
        """`names` may hold names of users' code. `instead` is the way out, for an error."""
        sources = (name.rpartition(":")[0] for name in names if isinstance(name, str))
        try:
            pickled = cloudpickle.dumps(factory)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"{label} cannot be sent to a worker: {error}. Open such resources inside the "
                f"factory, or try {instead}."
            ) from None
        return cls([source for source in sources if source.endswith(".py")], pickled)


class Server:
    """The worker's side. Errors become replies, so any other failure means that it is lost."""

    _target: object = None

    def start(self, job: WorkerJob) -> Reply:
        return _as_reply(self._start, job)

    def call(self, request: bytes) -> Reply:
        return _as_reply(self._call, request)

    def close(self) -> None:
        if hasattr(self._target, "close"):
            self._target.close()

    def _start(self, job: WorkerJob) -> None:
        for source in job.sources:
            import_source(source)
        self._target = pickle.loads(job.factory)()

    def _call(self, request: bytes) -> object:
        method, arguments = pickle.loads(request)
        return getattr(self._target, method)(*arguments)


def encode_request(method: str, arguments: tuple[object, ...]) -> bytes:
    dumps = cloudpickle.dumps if arguments else pickle.dumps  # Which is ten times quicker.
    return bytes(dumps((method, arguments)))


def unwrap_reply(reply: Reply, worker_name: str) -> Any:
    status, value = reply
    if status == "input":
        raise InputError(value)
    if status == "raised":
        raise WorkerError(f"{worker_name} raised:\n\n{value}")
    return value


def hung(worker_name: str, seconds: float) -> WorkerError:
    return WorkerError(
        f"{worker_name} hung: no answer within {seconds:g} s. If it is only slow, raise "
        "step_timeout; to carry on after a hang, set worker_restarts."
    )


def _as_reply(work: Callable[..., object], argument: object) -> Reply:
    try:
        return "ok", work(argument)
    except InputError as error:
        return "input", str(error)
    except Exception:
        return "raised", traceback.format_exc()
