"""Each scenario needs devices of its own, and so a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import surefoot
from surefoot.base.errors import InputError

from helpers import small

HERE = Path(__file__).parent


def run(script, scenario, **variables):
    env = os.environ | {"PYTHONPATH": str(HERE.parent)} | variables
    line = [sys.executable, HERE / script, scenario]
    done = subprocess.run(line, env=env, capture_output=True, text=True, timeout=450)
    assert done.stdout.endswith("passed\n"), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["compiled", "recurrent_and_curious", "gymnasium", "sweep"])
def test_four_simulated_devices_give_what_one_does(scenario):
    run("sharding.py", scenario, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("scenario", ["left_alone", "ppo", "images", "meta", "without_a_cpu"])
def test_an_accelerator(scenario):
    """A real one under `make test-gpu`; otherwise a second CPU device stands in for it."""
    if not os.environ.get("SUREFOOT_REQUIRE_GPU"):
        run("accelerator.py", scenario, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    elif scenario == "without_a_cpu":
        run("accelerator.py", scenario, JAX_PLATFORMS="cuda")
    else:
        run("accelerator.py", scenario)


def test_more_devices_than_exist_are_refused_before_any_work():
    with pytest.raises(
        InputError, match=r"devices=4 must be at most the 1 .*JAX_NUM_CPU_DEVICES=4"
    ):
        surefoot.train("CartPole-v1", out="run", config=small(devices=4, device="cpu"))
    with pytest.raises(InputError, match="devices=3 must divide both num_envs=4"):
        small(devices=3)
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_gpu_benchmark_runs_in_its_small_form():
    line = [sys.executable, HERE.parents[1] / "benchmarks" / "gpu.py", "--quick"]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(line, env=env, capture_output=True, text=True, timeout=900)
    assert done.stdout.count("\n| cpu | ") == 4, done.stderr
