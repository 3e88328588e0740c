"""PPO on a two-node cluster. `tests/workers/test_ray.py` starts each in a process of its own."""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import surefoot
from surefoot.base.errors import InputError
from surefoot.cli.main import run
from surefoot.workers.ray import RayWorker, connect_to_ray
from surefoot.workers.remote import WorkerJob

from cluster import LoopbackCluster
from helpers import TASKS, rows, same, small, train


def sweep(cluster):
    """A node is lost in the middle of a member, which carries on from its last checkpoint."""
    searches(cluster)  # While both nodes are there. A cluster of its own would take longer.
    marker = Path("go-on").resolve()
    Path("hold.py").write_text(
        "import os, time\n"
        "def hold(metrics, _):\n"
        f"    while metrics['update'] == 3 and not os.path.exists({str(marker)!r}):\n"
        "        time.sleep(0.1)\n"
        "    time.sleep(0.6 * (metrics['update'] < 3))\n"
    )

    def kill_a_node():
        logs = [Path(f"sweep/seed-{seed}/metrics.jsonl") for seed in (0, 1)]
        while not all(log.exists() and log.read_text().count("\n") == 2 for log in logs):
            time.sleep(0.05)
        cluster.kill_node(cluster.nodes[0])
        time.sleep(5)  # Its worker outlives the node by a moment.
        marker.touch()

    threading.Thread(target=kill_a_node, daemon=True).start()
    config, callback = small(checkpoint_seconds=0), f"{Path('hold.py').resolve()}:hold"
    arguments = {"config": config, "out": "sweep", "ray": cluster.address, "callback": callback}
    result = surefoot.sweep("CartPole-v1", 320, seeds=3, **arguments)
    assert marker.exists()
    for member in result.members:
        alone = train("CartPole-v1", 320, seed=member.seed, out=f"alone-{member.seed}")
        assert same(surefoot.load(member.path), alone)
        assert rows(member.path) == rows(f"alone-{member.seed}")
        assert (member.path / "report.html").exists()


def searches(cluster):
    """A function, a program and the trials of `tune`."""
    found = surefoot.minimize(lambda x: os.getpid(), None, [(0, 1)], 12, ray=cluster.address)
    assert len(set(found.func_vals) - {os.getpid()}) == 2
    flags = ["--bounds", "a=0:1", "--budget", "9", "--ray", cluster.address, "--out", "program"]
    assert run(["minimize", "echo {a}", *flags]) == 0
    assert len(list(Path("program/evaluations").iterdir())) == 9
    arguments = {"trials": 3, "confirm_seeds": 1, "space": {"clip": (0.1, 0.3)}}
    config = small(eval_episodes=1)
    result = surefoot.tune("CartPole-v1", 64, config=config, ray=cluster.address, **arguments)
    (member,) = result.tuned.members
    alone = surefoot.train("CartPole-v1", 64, member.seed, config=result.config)
    assert same(surefoot.load(member.path), alone)


def simulator(cluster):
    with connect_to_ray(cluster.address):
        arguments = {"ray": cluster.address, "eval_episodes": 2}
        remote = train("CartPole-v1", 192, backend="gymnasium", **arguments)
        assert same(remote, train("CartPole-v1", 192, backend="gymnasium"))
        with pytest.raises(InputError, match="is compiled"):
            train("CartPole-v1", **arguments)
        with pytest.raises(InputError, match="needs a Ray cluster that has a GPU"):
            surefoot.sweep("CartPole-v1", config=small(device="gpu"), ray=cluster.address)

        def lose_a_node(metrics, _):
            if metrics["update"] == 1:
                cluster.kill_node(cluster.nodes[0])
            return metrics["step"] < 64 * metrics["update"] - 1  # A lost step is not counted.

        train(f"{TASKS}:Counter", 10**6, out="run", callback=lose_a_node, **arguments)
        assert {row["episode_return"] for row in rows("run")} == {5}
        assert rows("run")[-1]["step"] == 64 * len(rows("run")) - 2

        cluster.add_node(cluster.cores[0], gpus=1)  # Ray takes its word for it.
        job = WorkerJob.of(lambda: dict(os.environ), [], label="", instead="")
        for gpus, name, value in ((1, "CUDA_VISIBLE_DEVICES", "0"), (0, "JAX_PLATFORMS", "cpu")):
            worker = RayWorker("A worker", job, 60, gpus=gpus)
            worker.submit("get", name)
            assert worker.result() == value


if __name__ == "__main__":
    cores = np.resize(sorted(os.sched_getaffinity(0)), 2).tolist()
    with tempfile.TemporaryDirectory() as home, LoopbackCluster(Path(home), cores) as cluster:
        globals()[sys.argv[1]](cluster)
    print("passed")
