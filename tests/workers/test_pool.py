"""Threads and processes behind one interface, and their supervision."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from surefoot.base.errors import InputError, WorkerError, WorkerLostError
from surefoot.workers.pool import WorkerPool
from surefoot.workers.processes import ProcessWorker
from surefoot.workers.programs import ProgramRunner
from surefoot.workers.remote import WorkerJob
from surefoot.workers.threads import InlineWorker, ThreadWorker


def make_target():
    """The class is local, so that a worker gets it by value and need not import this file."""

    class Target:
        total = 0

        def add(self, amount):
            self.total += amount
            return self.total

        def call(self, function):
            return function()

        def close(self):
            Path("closed").touch()

    return Target


def process(**options):
    job = WorkerJob.of(make_target(), [], label="The target", instead="threads")
    return ProcessWorker("The worker", job, **options)


def call(worker, method, *arguments):
    worker.submit(method, *arguments)
    return worker.result()


def test_each_kind_of_worker_keeps_its_object_between_calls():
    target = make_target()
    with WorkerPool([InlineWorker(target()), ThreadWorker(target()), process()]) as pool:
        assert [call(worker, "add", 2) for worker in pool.workers] == [2, 2, 2]
        assert [call(worker, "add", 3) for worker in pool.ready_workers()] == [5, 5, 5]
    assert Path("closed").exists()


def test_errors_in_a_process_keep_their_kind_and_the_worker():
    def refuse():
        raise InputError("x=1 must be 2.")

    with WorkerPool([worker := process()]):
        with pytest.raises(InputError, match=r"^x=1 must be 2\.$"):
            call(worker, "call", refuse)
        with pytest.raises(WorkerError, match=r"(?s)The worker raised:.*ZeroDivisionError"):
            call(worker, "call", lambda: 1 / 0)
        assert call(worker, "add", 1) == 1


def test_a_lost_worker_is_restarted_afresh_until_the_restarts_are_used_up():
    notices = []
    with WorkerPool([worker := process()], notify=notices.append) as pool:
        pool.max_restarts = 1
        call(worker, "add", 5)
        with pytest.raises(WorkerLostError, match=r"died \(exit code 7\)") as lost:
            call(worker, "call", lambda: os._exit(7))
        pool.restart(worker, lost.value)
        assert call(worker, "add", 1) == 1
        assert notices == ["The worker died (exit code 7).\nRestarting it (1 of 1)."]
        with pytest.raises(WorkerError, match="All 1 worker restarts are used up"):
            pool.restart(worker, lost.value)


def test_a_worker_that_hangs_is_reported_and_killed():
    pool = WorkerPool([worker := process(timeout=0.3)])
    number = call(worker, "call", os.getpid)
    with pytest.raises(WorkerError, match=r"hung: no answer within 0\.3 s"):
        call(worker, "call", lambda: time.sleep(600))
    pool.close(seconds=0)
    with pytest.raises(ProcessLookupError):
        os.kill(number, 0)


def test_a_failure_to_start_one_worker_closes_the_others():
    def workers():
        yield (worker := process())
        call(worker, "add", 1)
        raise InputError("no second one")

    with pytest.raises(InputError):
        WorkerPool(workers())
    assert Path("closed").exists()


def test_a_program_that_runs_too_long_is_killed_with_its_children():
    runner = ProgramRunner()
    line = ["sh", "-c", "sleep 600 & echo $!; wait"]
    with Path("output").open("wb") as output, pytest.raises(subprocess.TimeoutExpired):
        runner.run(line, cwd=Path(), stdout=output, stderr=output, timeout=0.5)
    runner.close()
    child, deadline = Path("output").read_text().strip(), time.monotonic() + 30
    while (
        subprocess.run(["ps", "-o", "stat=", "-p", child], capture_output=True).stdout[:1] == b"S"
    ):
        assert time.monotonic() < deadline
