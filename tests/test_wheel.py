import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_the_wheel_works_with_no_extras(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
    venv.create(tmp_path / "venv", with_pip=True)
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
    for extra, line in {
        "mujoco": ["train", "Hopper-v5"],
        "tensorboard": ["train", "CartPole-v1", "--tensorboard"],
        "video": ["evaluate", "run", "--video"],
    }.items():
        done = surefoot(*line)
        assert done.returncode == 2
        assert done.stderr.endswith(f'pip install "surefoot[{extra}]"\n')
    assert [path.name for path in Path().iterdir()] == ["run"]
