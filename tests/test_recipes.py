"""Each recipe of the manual. `make test-slow` runs each where its packages are installed."""

import contextlib
import importlib.util
import json
import os
import re
import shlex
import sqlite3
from pathlib import Path

import pytest

import surefoot
from surefoot.cli.main import run

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
RECIPES = {
    title: (language, code)
    for title, language, code in re.findall(r"(?ms)^## ([^\n]*).*?```(\w+)\n(.*?)```", PAGE)
}
BRIEF = "--num-envs 2 --rollout-steps 256 --minibatch-size 256 --epochs 1 --eval-episodes 1"
FLAGS = {
    "train": f"--steps 1024 {BRIEF}",
    "meta-train": "--steps 1 --tasks 2 --episodes 1 --epochs 1 --eval-tasks 2 --workers 1",
    "adapt": "--episodes 2",
    "evaluate": "--no-baseline",
}


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def follow(title, *packages):
    """Returns the names that a program defined, or the folders that commands wrote."""
    required = os.environ.get("SUREFOOT_REQUIRE_PACKAGES", "").split()
    for package in set(packages) - set(required):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    language, code = RECIPES[title]
    if language == "python":
        exec(re.sub(r"steps=[\d_]+", "steps=4096", code), names := {"__name__": "__main__"})
        return names
    for line in code.splitlines():
        _, command, *arguments = shlex.split(re.sub(r"--steps \w+", "", line))
        assert run([command, *arguments, *FLAGS[command].split()]) == 0, line
    return sorted(path.parent for path in Path("runs").glob("*/run.json"))


def test_every_recipe_is_followed():
    followed = re.findall(r'follow\(\s*"([^"]+)"', Path(__file__).read_text())
    assert followed == list(RECIPES)


def test_atari():
    (folder,) = follow("Atari", "ale_py")
    assert surefoot.load(folder).observation_space.shape == (4, 84, 84)
    assert rows(folder)[-1]["eval_length"] > 100  # A whole game, of five lives.
    assert next(folder.glob("*.gif")).stat().st_size > 10_000


def test_minigrid():
    (folder,) = follow("MiniGrid", "minigrid")
    assert surefoot.load(folder).observation_space.shape == (7, 7, 3)


def test_highway_and_robotics():
    fetch, parking = follow(
        "highway-env and Gymnasium-Robotics", "highway_env", "gymnasium_robotics"
    )
    assert rows(fetch)[-1]["episode_length"] == 25
    assert all(
        {"success_rate", "eval_success_rate"} <= rows(f)[-1].keys() for f in (fetch, parking)
    )


def test_gymnax():
    (folder,) = follow("gymnax", "gymnax")
    assert json.loads((folder / "run.json").read_text())["backend"] == "compiled"


def test_brax():
    (folder,) = follow("Brax", "brax")
    assert rows(folder)[-1]["episode_return"] > 0


def test_envpool():
    names = follow("EnvPool", "envpool")
    result = surefoot.evaluate(names["policy"], names["held_out"], baseline=True)
    assert result.mean_return > 2 * result.random.mean_return


def test_metaworld():
    follow("Meta-World", "metaworld")
    trained = rows("runs/reach")[-1]
    assert {"success_rate", "eval_success_rate_0", "eval_info/obj_to_target"} <= trained.keys()
    (adapted,) = set(Path("runs").rglob("metrics.jsonl")) - {Path("runs/reach/metrics.jsonl")}
    assert {"success_rate", "info/obj_to_target"} <= rows(adapted.parent)[-1].keys()
    result = surefoot.adapt(surefoot.load("runs/reach"), "Meta-World/ML1-reach-v3", 0, 1, tasks=3)
    assert min(result.tasks) >= 50  # The test goals.


def test_tracker(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    follow("An experiment tracker", "mlflow")
    with contextlib.closing(sqlite3.connect("mlflow.db")) as database:
        steps = database.execute("select step from metrics where key = 'kl' order by step")
        assert [step for (step,) in steps] == [1024, 2048, 3072, 4096]
