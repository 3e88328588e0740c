import json
from pathlib import Path

import pytest

from surefoot.cli.main import run

from families import HERE
from helpers import SMALL_FLAGS, rows

FLAGS = "--tasks 3 --episodes 4 --epochs 2 --hidden-sizes 8 --eval-tasks 2 --workers 1".split()  # noqa: SIM905


@pytest.fixture
def command(capfd):
    def call(*arguments):
        assert run([*map(str, arguments), "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return call


@pytest.mark.charts
def test_from_meta_training_to_an_exported_adapted_policy(command):
    trained = command("meta-train", "navigation", "--iterations", 2, "--horizon", 8, *FLAGS)
    assert (trained["path"], trained["backend"]) == ("runs/navigation-1", "compiled")
    assert command("resume", trained["path"], "--iterations", 3)["steps"] > trained["steps"]

    adapted = command("adapt", trained["path"], "--updates", 2, "--tasks", 3, "--episodes", 4)
    assert len(adapted["mean_returns"]) == len(adapted["intervals"]) == 3
    report = Path(adapted["path"], "report.html").read_text()
    assert report.count("<svg") == 2 + 3  # Return and success, and each task's trajectories.
    assert command("export", adapted["path"], "policy.onnx")["max_error"] < 1e-5

    far = command("adapt", trained["path"], "--task", "30,40", "--episodes", 4, "--out", "far")
    again = command("adapt", "far", "--episodes", 4, "--updates", 0)
    scores = (
        far["mean_returns"][0],
        again["mean_returns"][0],
        command("evaluate", "far")["mean_return"],
    )
    assert scores == pytest.approx([-8 * 50] * 3, rel=0.02)


@pytest.mark.slow
def test_ranges_and_lengths_come_from_flags_over_the_file(command):
    Path("meta.toml").write_text(
        "steps = 1e6\ngamma = 0.5\n[vary]\ngoal = [1, 2]\nstride = [0, 0]\n"
    )
    line = ["--config", "meta.toml", "--vary", "goal=3,3", "--iterations", 1, "--seeds", 2]
    assert len(command("meta-train", f"{HERE}:Line", *line, *FLAGS, "--out", "out")["runs"]) == 2
    record = json.loads(Path("out/seed-1/run.json").read_text())
    assert record["vary"] == {"goal": [3, 3], "stride": [0, 0]}
    assert (record["steps"], record["config"]["gamma"], len(rows("out/seed-1"))) == (None, 0.5, 1)
    adapted = command("adapt", "out/seed-0", "--task", "goal=0 stride=0", "--episodes", 4)
    assert adapted["mean_returns"] == [0] * 4

    command("train", "CartPole-v1", "--steps", 64, *SMALL_FLAGS, "--out", "out/ppo")
    report = Path(command("report", "out")["path"]).read_text()
    assert "PPO on CartPole-v1" in report
    assert "Meta-training on" in report


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("meta-train cheetah", "cheetah-velocity"),
        ("meta-train Pendulum-v1 --vary g=5", "range of two numbers"),
        ("meta-train navigation --tasks 0", "tasks=0"),
        ("adapt nothing", "no run or policy"),
    ],
)
def test_bad_input_exits_2(line, message, capfd):
    assert run(line.split()) == 2
    assert message in capfd.readouterr().err
    assert not Path("runs").exists()
