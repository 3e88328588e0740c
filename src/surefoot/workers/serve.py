"""The program that a worker process runs.

It is started as a module of its own, so it imports neither the user's main script nor, to step
environments, JAX.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from surefoot.base.console import protect_standard_streams
from surefoot.workers.polling import Poller
from surefoot.workers.remote import Server


def serve(parent: Connection) -> None:
    """Build the worker's object, and reply to requests until the parent closes the pipe."""
    with contextlib.suppress(EOFError, ConnectionError), contextlib.closing(Server()) as server:
        sys.path[:], job, busy_wait = parent.recv()
        poller = Poller(parent, busy_wait)
        parent.send(server.start(job))
        while poller.wait(None):
            parent.send_bytes(pickle.dumps(server.call(parent.recv_bytes())))


def _die_with(parent_id: int) -> None:
    """A killed parent cannot stop a worker that is stuck, nor the simulator that it started."""
    while os.getppid() == parent_id:
        time.sleep(1)
    time.sleep(2)  # Time for a worker that is not stuck to close its environments.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    protect_standard_streams()
    parent_id = os.getppid()
    threading.Thread(target=_die_with, args=(parent_id,), daemon=True).start()
    serve(Connection(int(sys.argv[1])))
    time.sleep(0.01)  # A killed parent's pipes close just before its children are orphaned.
    if os.getppid() != parent_id:
        os.killpg(0, signal.SIGKILL)
