"""A real two-node cluster, in a network namespace that has only loopback where one can be made."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def isolation():
    prefix = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if shutil.which("unshare") and not subprocess.run([*prefix, "true"], check=False).returncode:
        return prefix
    warnings.warn(
        "No network namespace can be made here; Ray only binds to loopback.", stacklevel=1
    )
    return []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "scenario"),
    [("meta", "losses"), ("meta", "lost_cluster"), ("ppo", "sweep"), ("ppo", "simulator")],
)
def test_ray_gives_the_local_result_through(method, scenario):
    line = [*isolation(), sys.executable, HERE.parent / method / "ray_scenarios.py", scenario]
    env = os.environ | {"PYTHONPATH": str(HERE.parent)}
    done = subprocess.run(line, env=env, capture_output=True, text=True, timeout=500)
    assert done.stdout.endswith("passed\n"), done.stderr
