import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("which", ["this Python", "another Python"])
def test_the_wheel_works_with_no_extras(tmp_path, which):
    python = sys.executable if which == "this Python" else os.environ.get("SUREFOOT_OTHER_PYTHON")
    if not python:
        pytest.skip("SUREFOOT_OTHER_PYTHON names no second interpreter")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
    subprocess.run([python, "-m", "venv", tmp_path / "venv"], check=True)
    tools, (wheel,) = tmp_path / "venv/bin", tmp_path.glob("*.whl")
    subprocess.run(
        [tools / "pip", "install", "-q", "-c", ROOT / "constraints.txt", wheel], check=True
    )

    def surefoot(*arguments):
        return subprocess.run([tools / "surefoot", *arguments], capture_output=True, text=True)

    assert surefoot("stream", "train", "--steps", "1", "--out", tmp_path / "abr").returncode == 0
    assert surefoot("export", tmp_path / "abr", tmp_path / "controller.mjs").returncode == 0
    assert surefoot("train", "CartPole-v1", "--out", "run").returncode == 0
    assert json.loads(surefoot("evaluate", "run", "--json").stdout)["mean_return"] >= 475
    for line in (
        "meta-train navigation --iterations 1 --tasks 2 --episodes 2",
        "minimize scipy.optimize:rosen --bounds -5:5 --dim 2",
        "minimize scipy.optimize:rosen --bounds -5:5 --dim 2 --method egl --budget 200",
    ):
        assert surefoot(*line.split(), "--out", tmp_path / line).returncode == 0
    for extra, line in {
        "onnx": ["export", "run", "policy.onnx"],
        "prune": ["prune", "net.py:Net", "--data", "data.npz", "--params", "0.5"],
        "mujoco": ["train", "Hopper-v5"],
        "tensorboard": ["train", "CartPole-v1", "--tensorboard"],
        "video": ["evaluate", "run", "--video"],
    }.items():
        done = surefoot(*line)
        assert done.returncode == 2
        assert done.stderr.endswith(f'pip install "surefoot[{extra}]"\n')
    assert [path.name for path in Path().iterdir()] == ["run"]
