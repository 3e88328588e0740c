import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import surefoot
from surefoot.base.config_file import parse_grid
from surefoot.base.errors import InputError, RunError
from surefoot.cli.main import run

from compiled_tasks import Walk
from helpers import SMALL_FLAGS, TASKS, cli, rows, same, same_checkpoint, small, train
from tasks import Counter, Match

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-2-sweep"


def sweep(env, steps=128, config=None, **arguments):
    arguments = {"out": "sweep", "parallel": 1, "progress": False} | arguments
    return surefoot.sweep(env, steps, config=config or small(eval_episodes=3), **arguments)


def test_settings_are_ranked_by_their_mean_with_students_interval():
    grid = {"learning_rate": [1e-9, 0.03]}
    result = sweep(Match, 512, small(eval_episodes=20, entropy_weight=0), seeds=[3, 5], grid=grid)
    best, worst = result.ranking
    assert (result.best, best.settings, best.mean) == (best, {"learning_rate": 0.03}, 1)
    a, b = (rows(member.path)[-1]["eval_return"] for member in worst.members)
    margin = 12.7062 * abs(a - b) / 2
    assert worst.interval == pytest.approx(((a + b) / 2 - margin, (a + b) / 2 + margin), rel=1e-4)
    assert best.members[1].path == Path("sweep/learning_rate=0.03/seed-5")
    alone = train(Match, 512, seed=5, learning_rate=0.03, entropy_weight=0)
    assert same(surefoot.load(best.members[1].path), alone)
    page = Path("sweep/report.html").read_text()
    assert page.index("learning_rate=0.03") < page.index("learning_rate=1e-09")
    assert "Rank" in surefoot.report("sweep", out="again.html").read_text()


def test_under_vmap_each_member_is_the_run_alone_and_one_may_diverge():
    grid, stops = {"learning_rate": [1e-3, 1e30], "clip": [0.1, 0.3]}, []

    def stop_one(metrics, _):
        stops.append(metrics["member"])
        return metrics["member"] == "learning_rate=0.001,clip=0.3/seed-0"

    result = sweep(Walk, 192, grid=grid, vectorize=True, parallel=None, callback=stop_one)
    assert len(set(stops[:2])) == 2  # They took turns.
    assert [setting.failures for setting in result.ranking] == [0, 0, 1, 1]
    assert "is nan" in result.members[-1].error
    assert "2 runs failed" in Path("sweep/report.html").read_text()
    assert sorted(len(rows(member.path)) for member in result.members) == [0, 0, 1, 3]

    for member in surefoot.resume("sweep", parallel=1).members[:2]:
        alone = Path("alone", member.path.parent.name)
        policy = train(Walk, 192, out=alone, eval_episodes=3, **member.settings)
        for ours, theirs in zip(rows(member.path), rows(alone), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-5)
        leaves = map(jax.tree.leaves, (surefoot.load(member.path).agent, policy.agent))
        for ours, theirs in zip(*leaves, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_members_of_other_shapes_train_under_a_vmap_of_their_own():
    grid = {"hidden_sizes": [[4], [8]], "recurrent": [True]}
    result = sweep(Walk, seeds=2, grid=grid, vectorize=True, parallel=None)
    for member in result.members:
        train(Walk, out=(alone := f"alone/{member.path}"), seed=member.seed, **member.settings)
        assert rows(member.path)[0] == pytest.approx(rows(alone)[0], abs=1e-5)


def test_an_error_in_one_member_is_raised_once_the_others_have_finished():
    with pytest.raises(RunError, match=r"(?s)1 of 3 runs failed.*seed-1.*ZeroDivisionError"):
        sweep(Counter, seeds=3, callback=lambda metrics, _: 1 / (metrics["seed"] - 1) > 9)
    assert [len(rows(f"sweep/seed-{seed}")) for seed in range(3)] == [2, 1, 2]
    assert [member.error for member in surefoot.resume("sweep", parallel=1).members] == [None] * 3
    with pytest.raises(RunError, match="1 of 1 run failed"):
        sweep(Counter, grid={"learning_rate": [1e30]}, out="diverged")


def test_an_interrupted_sweep_resumes_as_a_whole(capsys):
    def interrupt(metrics, _):
        if (metrics["seed"], metrics["update"]) == (1, 1):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        sweep(Walk, seeds=3, callback=interrupt)
    assert "surefoot resume sweep\n" in capsys.readouterr().err
    assert run(["resume", "sweep", "--parallel", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 3 * 128
    sweep(Walk, seeds=3, out="unbroken")
    assert all(same_checkpoint(f"sweep/seed-{n}", f"unbroken/seed-{n}") for n in range(3))


def test_what_cannot_move_to_a_worker_trains_here(capsys):
    env = gymnasium.wrappers.RecordEpisodeStatistics(Counter())
    config = small(minibatch_size=16)
    sweep(env, 32, config, seeds=2, parallel=None, progress=True)
    assert env.episode_count == 2 * (32 // 5)
    with pytest.raises(InputError, match=r"name it as file\.py:name"):
        sweep(Counter, seeds=2, parallel=2, callback=lambda *_: None, out="never")
    assert not Path("never").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"learning_rat": [1]}}, "Did you mean learning_rate"),
        ({"grid": {"clip": []}}, "one or more values"),
        ({"grid": {"clip": 0.1}}, "must be a list"),
        ({"grid": {"activation": "relu"}}, "must be a list"),
        ({"grid": [("clip", [0.1])]}, "must map settings to lists"),
        ({"grid": {"clip": [0.1, "0.10"]}}, "clip=0.1 twice"),
        ({"grid": {"seed": [1, 2]}}, "Give seeds instead"),
        ({"grid": {"minibatch_size": [32, 48]}}, "at minibatch_size=48: .* must divide"),
        ({"grid": {"epochs": range(1, 10**9)}}, "the limit is 10,000"),
        ({"grid": {"devices": [1, 2]}}, "devices=2 must be at most the 1"),
        ({"seeds": 10**12}, "the limit is 10,000"),
        ({"seeds": [1, 1]}, "each once"),
        ({"seeds": [1, 2], "seed": 4}, "Give only one"),
        ({"seeds": 0}, "at least 1"),
        ({"parallel": 0}, "at least 1"),
        ({"vectorize": "no"}, "must be a bool"),
        ({"vectorize": True}, "needs PPO on a compiled environment"),
    ],
)
def test_an_impossible_sweep_is_refused_and_leaves_nothing(arguments, message):
    with pytest.raises(InputError, match=message):
        sweep(Counter, **arguments)
    assert not Path("sweep").exists()


def test_a_setting_that_the_initial_policy_decides_is_refused():
    with pytest.raises(InputError, match="hidden_sizes=4 cannot apply"):
        sweep(Counter, init=train(Counter), grid={"hidden_sizes": [[4], [8]]})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid clip", "SETTING=A,B"),
        ("--grid clip=0.1,", "SETTING=A,B"),
        ("--grid clip=0.1 --grid clip=0.2", "clip twice"),
        ("--grid clip=0.1,0.2 --clip 0.3", "both in --grid and a flag"),
        ("--parallel 2", "apply to a sweep"),
    ],
)
def test_the_command_refuses(flags, message, capsys):
    assert run(["train", "CartPole-v1", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


VALUES = st.one_of(
    st.integers(), st.floats(0, 1e9), st.booleans(), st.just("relu"), st.lists(st.integers())
)


@given(st.dictionaries(st.from_regex("[a-z][a-z_]*", fullmatch=True), st.lists(VALUES, min_size=1)))
def test_a_grid_reads_back_as_it_was_written(grid):
    pairs = [f"{name}={', '.join(map(str, values))}" for name, values in grid.items()]
    assert parse_grid(pairs) == grid


def test_a_saved_sweep_still_resumes_and_reports():
    shutil.copytree(FIXTURE, "sweep")
    assert "1 run failed" in surefoot.report("sweep").read_text()
    result = surefoot.resume("sweep", 192, parallel=1)
    assert result.best.settings == {"learning_rate": 0.001, "hidden_sizes": (4,)}
    assert [len(rows(member.path)) for member in result.members] == [3, 0]


@pytest.mark.slow
def test_workers_give_the_runs_alone_and_one_that_dies_is_replaced():
    Path("watch.py").write_text(
        "import os, pathlib\n"
        "def die_once(metrics, _):\n"
        "    pathlib.Path(f'pid-{os.getpid()}').touch()\n"
        "    if metrics['update'] == 2 and metrics['seed'] == 1 and not os.path.exists('died'):\n"
        "        pathlib.Path('died').touch()\n"
        "        os._exit(9)\n"
    )
    arguments = {"seeds": 2, "grid": {"clip": [0.1, 0.3]}, "callback": "watch.py:die_once"}
    result = sweep(lambda: Walk(), 256, small(checkpoint_seconds=0), parallel=2, **arguments)
    assert Path("died").exists()
    assert not Path(f"pid-{os.getpid()}").exists()
    for member in result.members:
        assert same(
            surefoot.load(member.path), train(Walk, 256, seed=member.seed, **member.settings)
        )
        assert len(rows(member.path)) == 4
        assert (member.path / "report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_command_saves_the_members_that_its_workers_had(number, code):
    flags = [f"{TASKS}:Counter", *SMALL_FLAGS, *["--seeds", "3", "--parallel", "2", "--out", "s"]]
    line = [sys.executable, "-m", "surefoot", "train", *flags, "--steps", "100M"]
    logs = [Path(f"s/seed-{seed}/metrics.jsonl") for seed in (0, 1)]
    with subprocess.Popen(line) as process:
        try:
            while not all(log.exists() and log.stat().st_size for log in logs):
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(number)
            assert process.wait(60) == code
        finally:
            process.kill()
    time.sleep(4 if code < 0 else 0)  # Orphaned workers notice within a slice.
    for log in logs:
        assert surefoot.load(log.parent).agent.moments.count == rows(log.parent)[-1]["step"]
    done = cli("resume", "s", "--max-seconds", "0.1", "--json")
    assert [each["stopped_by"] for each in json.loads(done.stdout)["runs"]] == ["max_seconds"] * 3


@pytest.mark.slow
def test_meta_training_sweeps_too():
    flags = "navigation --iterations 2 --tasks 2 --episodes 2 --epochs 1 --hidden-sizes 4"
    flags += " --eval-tasks 2 --horizon 5 --json"
    more = "--seeds 2 --grid clip=0.1,0.3 --parallel 2 --out s"
    summary = json.loads(cli("meta-train", *flags.split(), *more.split()).stdout)
    assert (len(summary["runs"]), len(summary["ranking"])) == (4, 2)
    assert run(["meta-train", *flags.split(), "--seed", "1", "--clip", "0.3", "--out", "one"]) == 0
    assert rows("s/clip=0.3/seed-1") == rows("one")


def test_a_new_length_reaches_every_member_or_none():
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    def lengths():
        return [rows(f"sweep/seed-{seed}")[-1]["step"] for seed in range(2)]

    sweep(Counter, seeds=2)
    for refused in ({"steps": 640, "vectorize": True}, {"steps": 64, "parallel": 1}):
        with pytest.raises(InputError):
            surefoot.resume("sweep", **refused)
    surefoot.resume("sweep", parallel=1)
    assert lengths() == [128, 128]
    with pytest.raises(KeyboardInterrupt):
        surefoot.resume("sweep", 256, parallel=1, callback=interrupt)
    assert "2 of the runs stopped early" in surefoot.report("sweep").read_text()
    assert not surefoot.resume("sweep", parallel=1).caveats
    assert lengths() == [256, 256]


def test_a_member_that_was_finished_on_its_own_has_not_failed():
    with pytest.raises(RunError):
        sweep(Counter, seeds=2, callback=lambda metrics, _: 1 / metrics["seed"] > 9)
    surefoot.resume("sweep/seed-0")
    assert "failed" not in surefoot.report("sweep").read_text()


def test_a_setting_without_effect_is_named():
    result = sweep(Match, grid={"curiosity_weight": [0.1, 10], "learning_rate": [0.01, 0.03]})
    assert [caveat.split()[0] for caveat in result.caveats] == ["curiosity_weight"]


@pytest.mark.parametrize("parameter", ["", "worker_index"])
def test_what_a_worker_would_get_wrong_trains_here(parameter, tmp_path, monkeypatch, capsys):
    (tmp_path / f"paying{parameter}.py").write_text(
        "import gymnasium, tasks\n"
        "PAY = 1\n"
        f"def make({parameter}):\n"
        "    return gymnasium.wrappers.TransformReward(tasks.Counter(), lambda _: PAY)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("surefoot.runs.trainer.available_cores", lambda: 2)
    module = __import__(f"paying{parameter}")
    module.PAY = 1 if parameter else 100
    assert sweep(module.make, seeds=2, parallel=None, progress=True).best.mean == 5 * module.PAY
    assert (parameter or "paying.PAY was changed") in capsys.readouterr().err
