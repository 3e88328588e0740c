"""Handing the members of a sweep to workers, on this machine or on Ray, that may come and go."""

import contextlib
import queue
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from surefoot.base.console import Notify
from surefoot.base.errors import WorkerLostError
from surefoot.runs.folder import RunFolder
from surefoot.runs.grid import MemberRecord
from surefoot.runs.members import MemberResult, Reply, Status, read_files, write_files
from surefoot.workers.pool import READY_SECONDS, Worker, WorkerPool, not_ready_error
from surefoot.workers.processes import ProcessWorker

SLICE_SECONDS = 0.5
ATTEMPTS = 3
"""A member that loses so many workers is taken to be the cause."""


class Dispatcher:
    """A thread looks after each worker. A lost worker's member goes on from its last checkpoint."""

    def __init__(
        self,
        pool: WorkerPool,
        folder: Path,
        members: Sequence[MemberRecord],
        on_status: Callable[[int, Status], None],
        notify: Notify,
    ) -> None:
        self._pool, self._folder, self._members = pool, folder, members
        self._on_status, self._notify = on_status, notify
        pool.max_restarts = ATTEMPTS * len(pool.workers)
        self._waiting: queue.PriorityQueue[int] = queue.PriorityQueue()
        self._unfinished, self._active = set[int](), set[int]()
        self._losses: Counter[int] = Counter()
        self._stopping = False
        for index in range(len(members)):
            self.add(index)

    def add(self, index: int) -> None:
        self._pool.max_restarts += ATTEMPTS
        self._unfinished.add(index)
        self._waiting.put(index)

    def run(self) -> None:
        """Returns, or raises, only once every member that was in progress has been saved."""
        with ThreadPoolExecutor(len(self._pool.workers)) as threads:
            try:
                pending = {threads.submit(self._serve, worker) for worker in self._pool.workers}
                last_active = time.monotonic()
                while pending:
                    done, pending = wait(pending, 0.1, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    if self._active:
                        last_active = time.monotonic()
                    elif time.monotonic() > last_active + READY_SECONDS:
                        raise not_ready_error()
            finally:
                self._stopping = True
                for worker in self._pool.workers:
                    if self._active and isinstance(worker, ProcessWorker):
                        worker.terminate()

    def _serve(self, worker: Worker) -> None:
        while self._unfinished and not self._stopping:
            try:
                if worker.ready(0.1):
                    self._train(worker, self._waiting.get(timeout=0.05))
            except queue.Empty:
                continue
            except WorkerLostError as error:
                if not self._stopping:
                    self._pool.restart(worker, error)

    def _train(self, worker: Worker, index: int) -> None:
        self._active.add(index)
        try:
            status = self._advance(worker, index)
        except WorkerLostError as error:
            self._losses[index] += 1
            if self._losses[index] < ATTEMPTS:
                self._waiting.put(index)
            else:
                self._end(index, MemberResult(error=f"It lost {ATTEMPTS} workers. {error}"))
            raise
        finally:
            self._active.remove(index)
        if isinstance(status, MemberResult):
            self._end(index, status)

    def _advance(self, worker: Worker, index: int) -> Status:
        member, is_remote = self._members[index], not isinstance(worker, ProcessWorker)
        path = self._folder / member.folder

        def call(method: str, *arguments: object) -> Status:
            worker.submit(method, *arguments)
            reply: Reply = worker.result()
            write_files(path, reply.files)
            for notice in reply.notices:
                self._notify(notice)
            return reply.status

        with RunFolder(path) if is_remote else contextlib.nullcontext():
            status = call("open", member, path, read_files(path) if is_remote else None)
            while not isinstance(status, MemberResult):
                if self._stopping:
                    return call("pause")
                self._on_status(index, status)
                status = call("advance", SLICE_SECONDS)
        return status

    def _end(self, index: int, outcome: MemberResult) -> None:
        self._on_status(index, outcome)
        self._unfinished.remove(index)
