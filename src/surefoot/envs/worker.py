"""The program that a worker process runs: build one object, and call its methods on request.

It is started as a module of its own, so it imports neither the user's main script nor, to step
environments, JAX.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

from surefoot.base.errors import InputError
from surefoot.base.user_code import import_source


def serve(parent: Connection) -> None:
    """Answer each request with ("ok", result), or once with ("input" | "raised", text)."""
    served = None
    try:
        sys.path[:], sources = parent.recv()
        for source in sources:
            import_source(source)
        served = pickle.loads(parent.recv_bytes())()
        parent.send(("ok", served.greeting))
        while request := _next_request(parent):
            method, argument = request
            parent.send(("ok", getattr(served, method)(argument)))
    except InputError as error:
        parent.send(("input", str(error)))
    except Exception:
        parent.send(("raised", traceback.format_exc()))
    finally:
        if served is not None:
            served.close()


def _next_request(parent: Connection) -> tuple[str, object] | None:
    try:
        return parent.recv()
    except (EOFError, ConnectionError):
        return None


def _die_with(parent_id: int) -> None:
    """A killed parent cannot stop a worker that is stuck, nor the simulator that it started."""
    while os.getppid() == parent_id:
        time.sleep(1)
    time.sleep(2)  # Time for a worker that is not stuck to close its environments.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    try:
        serve(Connection(int(sys.argv[1])))
    except ConnectionError:
        sys.exit(1)  # The parent has gone, so there is nobody to tell.
