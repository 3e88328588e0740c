"""Runs on a two-node cluster. `tests/workers/test_ray.py` starts each in a process of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import surefoot
from surefoot.base.errors import WorkerLostError
from surefoot.envs.task_distribution import TaskDistribution

from cluster import LoopbackCluster
from families import HERE, flat, meta_train, open_training, small
from helpers import cli, rows

LINE = f"{HERE}:Line"
SETTINGS = {"tasks": 5, "inner_steps": 2, "meta_sgd": True}


def assert_as_local(policy, iterations):
    expected = flat(meta_train(LINE, iterations, **SETTINGS))
    np.testing.assert_allclose(flat(policy), expected, rtol=1e-5, atol=1e-7)


def losses(cluster):
    """A worker is killed between two epochs, and then a whole node."""
    notices, config = [], small(**SETTINGS, workers=2)
    with open_training(TaskDistribution.of(LINE), config, cluster.address) as trainer:
        trainer.scheduler.pool._notify = notices.append
        scheduler, state = trainer.scheduler, trainer.init(0)

        def until_both_work(state):
            for _ in range(5):  # A new worker may be placed on a node that is just going.
                for worker in scheduler.pool.workers:
                    with contextlib.suppress(WorkerLostError):
                        worker.ready(60)
                state, _ = trainer.step(state, 0)
                if len(scheduler.pool.ready_workers()) == 2:
                    return state
            raise AssertionError(notices)

        def after_the_next_gradient(strike):
            def once(*arguments):
                del scheduler.gradient
                found = scheduler.gradient(*arguments)
                strike()
                return found

            scheduler.gradient = once

        state = until_both_work(state)
        moved = sum(worker.bytes_moved for worker in scheduler.pool.workers)
        state = until_both_work(state)
        weights = 8 * len(state.params.weights)
        assert sum(worker.bytes_moved for worker in scheduler.pool.workers) - moved < 2 * 3 * (
            4 * weights + 2500
        )
        assert_as_local(trainer.model(state), state.iteration)

        import ray

        pid = ray.get(scheduler.pool.workers[0]._actor.__ray_call__.remote(lambda _: os.getpid()))
        after_the_next_gradient(lambda: os.kill(pid, signal.SIGKILL))
        state = until_both_work(trainer.step(state, 0)[0])
        assert len(notices) == 1, notices

        after_the_next_gradient(lambda: cluster.kill_node(cluster.nodes[0]))
        while len(notices) < 2:  # Its worker outlives the node by a moment.
            state, _ = trainer.step(state, 0)
        cluster.add_node(cluster.cores[0])
        state = until_both_work(state)
        assert_as_local(trainer.model(state), state.iteration)


def lost_cluster(cluster):
    example = Path(HERE).parents[1] / "examples" / "ray_executor.py"
    printed = subprocess.check_output([sys.executable, example, cluster.address], text=True)
    assert float(printed.splitlines()[-1].split()[0]) < 1e-6

    with socket.socket() as silent:  # A port of our own on which nothing listens.
        silent.bind(("127.0.0.1", 0))
        wrong = f"127.0.0.1:{silent.getsockname()[1]}"
        for address, message in ((wrong, "No Ray cluster answers"), ("local", "HOST:PORT")):
            refused = cli("meta-train", LINE, "--ray", address, "--out", "never")
            assert (refused.returncode, message in refused.stderr) == (2, True), refused.stderr
    assert not Path("never").exists()

    flags = "--tasks 5 --inner-steps 2 --meta-sgd --episodes 4 --epochs 2 --hidden-sizes 8"
    flags += " --eval-tasks 0 --checkpoint-seconds 0 --iterations 1M --out run --ray"
    line = [sys.executable, "-m", "surefoot", "meta-train", LINE, *flags.split(), cluster.address]
    with subprocess.Popen(line) as process:
        try:
            while not (
                Path("run/metrics.jsonl").exists()
                and Path("run/metrics.jsonl").read_text().count("\n") > 2
            ):
                assert process.poll() is None
                time.sleep(0.01)
            cluster.kill()
            assert process.wait(150) != 0
        finally:
            process.kill()
    total = len(rows("run")) + 1
    assert_as_local(surefoot.resume("run", iterations=total), total)


if __name__ == "__main__":
    cores = np.resize(sorted(os.sched_getaffinity(0)), 2).tolist()
    with tempfile.TemporaryDirectory() as home, LoopbackCluster(Path(home), cores) as cluster:
        globals()[sys.argv[1]](cluster)
    print("passed")
