"""The program that a worker process runs: build some environments, and step them on request.

It is started as a module of its own, so it imports neither JAX nor the user's main script.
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
from surefoot.envs.local import LocalPool


def serve(parent: Connection) -> None:
    """Answer each request with ("ok", result), or once with ("input" | "raised", text)."""
    pool = None
    try:
        sys.path[:], source = parent.recv()
        if source.endswith(".py"):  # An id that a file registers refers to that file's classes.
            import_source(source)
        recipe, indices, first, options = pickle.loads(parent.recv_bytes())
        pool = LocalPool(recipe.make_gymnasium(indices), options, first=first)
        parent.send(("ok", (pool.observations.space, pool.actions.space)))
        while request := _next_request(parent):
            method, argument = request
            parent.send(("ok", getattr(pool, method)(argument)))
    except InputError as error:
        parent.send(("input", str(error)))
    except Exception:
        parent.send(("raised", traceback.format_exc()))
    finally:
        if pool is not None:
            pool.close()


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
