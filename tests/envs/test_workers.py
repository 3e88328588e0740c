import os
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import surefoot
from surefoot.base.errors import WorkerError

from helpers import TASKS, first_rollout, rows, same, train

FAULTY = f"{TASKS}:Faulty"


def test_the_worker_count_does_not_change_the_result():
    def run(workers, seed=0):
        out = f"run-{workers}-{seed}"
        factory = lambda: gymnasium.make("CartPole-v1")  # noqa: E731
        return train(factory, 256, seed=seed, out=out, workers=workers, eval_episodes=3), rows(out)

    alone = run(0)
    for policy, metrics in (run(1), run(3)):
        assert same(policy, alone[0])
        assert metrics == alone[1]
    assert not same(run(0, seed=1)[0], alone[0])


def test_neighbouring_seeds_share_no_environment_stream():
    starts = [
        first_rollout("CartPole-v1", seed, backend="gymnasium").observation[0] for seed in (0, 1)
    ]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 8


def test_workers_get_indices_import_no_jax_and_end_with_the_run():
    index, process, has_jax = first_rollout(f"{TASKS}:Reporter", workers=2).observation[0].T
    assert index.tolist() == [0, 1, 2, 3]
    assert len(set(process) - {os.getpid()}) == 2
    assert not has_jax.any()
    for number in set(process):
        with pytest.raises(ProcessLookupError):
            os.kill(int(number), 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)raised:.*tasks\.py.*ZeroDivisionError: the simulator broke"),
        ("die", r"died \(exit code 7\)"),
        ("hang", "hung: no answer within 1 s"),
    ],
)
def test_a_fault_is_reported_and_the_last_update_is_kept(fault, message):
    with pytest.raises(WorkerError, match=rf"{message}") as caught:
        train(FAULTY, 256, out="run", env_kwargs={"fault": fault}, workers=2, step_timeout=0.5)
    assert "Worker 0" in str(caught.value)
    assert [row["step"] for row in rows("run")] == [64]
    assert surefoot.load("run").agent.moments.count == 64


@pytest.mark.parametrize("fault", ["raise", "die", "hang"])
def test_a_restart_drops_only_the_lost_step(fault):
    kwargs = {"fault": fault, "at": 18, "marker": str(Path("marker").resolve())}
    train(FAULTY, 190, out="run", env_kwargs=kwargs, workers=2, step_timeout=1, worker_restarts=1)
    assert [row["step"] for row in rows("run")] == [64, 126, 190]
    assert {row["episode_return"] for row in rows("run")} == {5}  # No cut episode is counted.


def test_restarts_run_out():
    with pytest.raises(WorkerError, match="All 1 worker restarts are used up"):
        train(FAULTY, env_kwargs={"fault": "die", "at": 2}, workers=1, worker_restarts=1)


def test_a_factory_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to a worker"):
        train(lambda: lock and gymnasium.make("CartPole-v1"), workers=1)


def test_a_script_needs_no_main_guard_and_may_register_its_own_id():
    Path("script.py").write_text(
        "import gymnasium, surefoot\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Mine(CartPoleEnv): pass\n"
        "gymnasium.register('Mine-v0', '__main__:Mine')\n"
        "with surefoot.PPO('Mine-v0', surefoot.PPOConfig(workers=2)) as ppo:\n"
        "    print(ppo.collect(ppo.init())[0].steps)\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], timeout=120) == b"2048\n"


def test_an_id_that_a_file_registers_reaches_the_workers():
    Path("own.py").write_text(Path(TASKS).read_text() + "gymnasium.register('Own-v0', Counter)")
    assert first_rollout("own.py:Own-v0", workers=1).reward.all()


def test_no_module_that_a_worker_needs_imports_jax():
    modules = "surefoot.envs.make, surefoot.envs.previous_step, surefoot.envs.task_distribution"
    code = f"import sys, {modules}; print({{'jax', 'jaxtyping'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120) == b"set()\n"
