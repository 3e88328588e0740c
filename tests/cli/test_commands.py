import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import surefoot
from surefoot.cli.main import COMMANDS, run
from surefoot.ppo.presets import PRESETS

from helpers import SMALL_FLAGS, TASKS, cli, rows, same, train


@pytest.fixture
def ask(capfd):
    """Run a command with --json in this process, and return what it prints."""

    def ask(*arguments):
        capfd.readouterr()
        assert run([*map(str, arguments), "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return ask


def test_train_resume_evaluate_and_report(ask, capfd):
    trained = ask("train", "CartPole-v1", "--steps", "0.128k", *SMALL_FLAGS)
    assert (trained["steps"], trained["backend"], trained["path"]) == (
        128,
        "compiled",
        "runs/CartPole-v1-1",
    )
    assert trained["seconds"] > trained["compile_seconds"] > 0
    assert ask("resume", trained["path"], "--steps", "2.56e2").keys() == trained.keys()
    assert len(rows(trained["path"])) == 4
    played = ask("evaluate", trained["path"], "--episodes", 3, "--video")
    assert played["interval"][0] <= played["mean_return"] <= played["interval"][1]
    assert len(played["returns"]) == len(played["random"]["returns"]) == 3
    assert Path(played["video"]).read_bytes().startswith(b"GIF")
    assert "data:image/gif" in Path(trained["path"], "report.html").read_text()
    assert Path(ask("report", trained["path"])["path"]).is_file()
    assert run(["evaluate", trained["path"], "--episodes", "2"]) == 0
    assert [line.split()[0] for line in capfd.readouterr().out.splitlines()[2:]] == [
        "policy",
        "random",
    ]
    assert ask("train", "CartPole-v1", "--steps", 1, *SMALL_FLAGS)["path"] == "runs/CartPole-v1-2"


def test_flags_win_over_the_file_and_the_file_over_the_preset(ask):
    settings = "gamma = 0.5\nclip = 0.3\nsteps = 64\ngae = false\n"
    Path("c.toml").write_text(settings + "[env_kwargs]\ng = 3.0\nrender_mode = 'rgb_array'\n")
    flags = (
        "--config c.toml --clip 0.2 --out run --env-kwargs max_episode_steps=9 --env-kwargs g=4.0"
    )
    ask("train", "Pendulum-v1", *flags.split(), *SMALL_FLAGS)
    record = json.loads(Path("run/run.json").read_text())
    rate = PRESETS["Pendulum-v1"].settings["learning_rate"]
    assert (
        record["config"].items()
        >= {"gamma": 0.5, "clip": 0.2, "gae": False, "learning_rate": rate}.items()
    )
    assert (record["steps"], record["env"]["kwargs"]) == (
        64,
        {"g": 4.0, "render_mode": "rgb_array", "max_episode_steps": 9},
    )


def test_seeds_trains_each_as_if_alone_and_resumes_them_all(ask):
    env = f"{TASKS}:Match"
    result = ask(
        "train", env, "--steps", 128, "--seed", 4, "--seeds", 2, "--out", "all", *SMALL_FLAGS
    )
    assert [run["seed"] for run in result["runs"]] == [4, 5]
    assert same(surefoot.load("all/seed-5"), train(env, seed=5))
    assert ask("resume", "all", "--steps", 192)["steps"] == 2 * 192
    assert "<td>4, 5</td>" in Path("all/report.html").read_text()


def test_evaluate_can_play_elsewhere_and_show_info(ask):
    env = f"{TASKS}:Counter"
    train(env, out="run", env_kwargs={"length": 3}).save("p.safetensors")
    assert ask("evaluate", "run", "--info-keys", "count")["info"] == {"count": 3}
    assert ask("evaluate", "run", "--env-kwargs", "length=8")["mean_return"] == 8
    assert ask("evaluate", "p.safetensors", "--env", env, "--no-baseline")["mean_return"] == 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train"),
        ("train CartPol-v1", "Did you mean CartPole-v1"),
        ("train Hopper-v3", "Try Hopper-v5"),
        ("train Hopper-v5 --env-kwargs ctrl_cost=1", "Did you mean ctrl_cost_weight"),
        ("train CartPole-v1 --gamma 2", "gamma=2.0 must be from 0 to 1. Try"),
        ("train CartPole-v1 --seeds 0", "seeds=0 must be at least 1"),
        ("train CartPole-v1 --config nothing.toml", "Cannot read nothing.toml"),
        ("train CartPole-v1 --env-kwargs g", "KEY=VALUE"),
        ("resume nowhere", "no run or policy at nowhere"),
        ("evaluate .", "not a run folder"),
        ("report", "at least one run"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(line, message, capfd):
    assert run(line.split()) == 2
    out, error = capfd.readouterr()
    assert message in error
    assert not out
    assert not list(Path().iterdir())


def test_json_stays_clean_whatever_the_environment_prints():
    done = cli("train", f"{TASKS}:Reporter", "--steps", 64, "--json", *SMALL_FLAGS)
    assert json.loads(done.stdout)["backend"] == "gymnasium"
    assert "hello from Python" in done.stderr
    assert "hello from C" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_failure_in_users_code_exits_1_with_their_traceback():
    done = cli("train", f"{TASKS}:Faulty", "--env-kwargs", "fault=raise", "at=2", *SMALL_FLAGS)
    assert done.returncode == 1
    assert "tasks.py" in done.stderr
    assert "ZeroDivisionError: the simulator broke" in done.stderr


def test_a_terminal_gets_a_live_bar():
    ours, theirs = pty.openpty()
    line = [
        sys.executable,
        "-m",
        "surefoot",
        "train",
        f"{TASKS}:Match",
        "--steps",
        "128",
        *SMALL_FLAGS,
    ]
    with subprocess.Popen(
        line, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    ):
        os.close(theirs)
        shown = b""
        while b"128 steps" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert "━" in shown.decode(errors="ignore")


def test_help_and_refusals_import_no_jax():
    lines = [["--help"], ["train", "CartPol"], *([name, "--help"] for name in COMMANDS)]
    code = (
        "import contextlib, sys; from surefoot.cli.main import run\n"
        f"for line in {lines}:\n"
        "    with contextlib.suppress(SystemExit): run(line)\n"
        "assert not {'jax', 'matplotlib'} & sys.modules.keys()"
    )
    shown = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(f"--{name.replace('_', '-')}" in shown for name in surefoot.PPOConfig.names())
