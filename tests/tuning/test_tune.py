"""`tune`, from Python and from the command line."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import surefoot
from surefoot.cli.main import parse_command, run
from surefoot.runs.grid import settings_of

from helpers import SMALL, rows, small

SETTINGS = SMALL | {"eval_episodes": 1}
ENV = f"{__file__}:Target"


class Target(gymnasium.Env):
    """One step, whose reward is highest at the action `at`."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, at=0.6):
        self.at = at

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if Path("broken").exists():
            raise RuntimeError("No licence.")
        return np.zeros(1, np.float32), -abs(float(action[0]) - self.at), True, False, {}


def tune(**arguments):
    space = {"learning_rate": (1e-6, 1e-2)}
    defaults = {"space": space, "trials": 3, "confirm_seeds": 0, "parallel": 1, "out": "run"}
    return surefoot.tune(Target, 256, progress=False, **SETTINGS | defaults | arguments)


def outcomes(result):
    return [trial[1:] for trial in result.trials]


@pytest.mark.charts
def test_it_beats_a_poor_baseline_and_train_takes_its_config_file(capfd):
    config = small(learning_rate=1e-6, eval_episodes=1)
    result = tune(trials=10, confirm_seeds=2, config=config, env_kwargs={"at": -0.5}, seed=7)
    assert result.trials[0].settings == {"learning_rate": 1e-6}
    assert result.settings["learning_rate"] > 1e-3
    assert result.tuned.mean > result.baseline.mean + 0.1
    assert [trial.seed for trial in result.trials] == list(range(7, 17))
    assert [member.seed for member in result.tuned.members] == [17, 18]
    assert "gain" in repr(result)
    assert "posterior mean" in Path("run/report.html").read_text()

    line = ["train", ENV, "--config", "run/best.toml", "--seed", "17", "--out", "again", "--json"]
    assert settings_of(parse_command(line).ppo) == settings_of(result.config)
    assert run(line) == 0
    assert json.loads(capfd.readouterr().out)["eval_return"] == result.tuned.members[0].score


@pytest.mark.parametrize("early_stopping", [True, False])
def test_trials_below_the_median_are_stopped(early_stopping):
    space = {"learning_rate": [1e-6, 1e-2]}
    result = tune(trials=8, space=space, early_stopping=early_stopping)
    stopped = [trial for trial in result.trials if trial.state == "stopped"]
    assert bool(stopped) == early_stopping
    for trial in stopped:
        assert trial.settings == {"learning_rate": 1e-6}
        assert trial.steps == rows(trial.path)[-1]["step"] <= 128


def test_an_interrupted_search_and_a_longer_one_equal_an_unbroken_one():
    def interrupt(metrics, _):
        if metrics["member"].endswith("trial-1") and metrics["step"] == 128:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(callback=interrupt, confirm_seeds=1)
    assert "has not finished" in Path("run/report.html").read_text()
    options = {"env": Target, "parallel": 1, "progress": False}
    assert len(surefoot.resume("run", **options).trials) == 3
    longer, whole = surefoot.resume("run", trials=5, **options), tune(trials=5, out="whole")
    assert [trial.settings for trial in longer.trials[:4]] == [t.settings for t in whole.trials[:4]]
    assert outcomes(longer)[2:4] == outcomes(whole)[2:4]
    assert longer.tuned.members[0].seed == 5
    assert outcomes(surefoot.resume("run", **options)) == outcomes(longer)
    with pytest.raises(ValueError, match="at least the 5"):
        surefoot.resume("run", trials=2, **options)
    with pytest.raises(ValueError, match="search of hyperparameters"):
        surefoot.load("run")


def test_failures_in_a_row_stop_it_and_are_tried_again_on_resuming():
    Path("broken").touch()
    with pytest.raises(surefoot.SurefootError, match=r"(?s)3 trials in a row.*No licence"):
        tune(trials=4)
    Path("broken").unlink()
    result = surefoot.resume("run", env=Target, parallel=1, progress=False)
    assert [trial.state for trial in result.trials] == ["complete"] * 4


def test_the_initial_policy_is_kept_for_later_trials():
    surefoot.train(Target, 64, config=small(hidden_sizes=(5,)), progress=False).save("start")
    tune(trials=1, init="start")
    Path("start").unlink()
    result = surefoot.resume("run", env=Target, trials=2, parallel=1, progress=False)
    assert result.config.hidden_sizes == (5,)
    assert result.trials[1].state == "complete"


def test_a_setting_that_cannot_apply_never_counts_as_tried():
    policy = surefoot.train(Target, 64, config=small(), progress=False)
    with pytest.raises(surefoot.SurefootError, match="cannot apply"):
        tune(init=policy, space={"hidden_sizes": [(8,), (9,), (10,)]})
    with pytest.raises(surefoot.SurefootError, match="cannot apply"):
        surefoot.resume("run", env=Target, progress=False)


def test_a_time_limit_is_for_the_search_and_cuts_no_trial():
    result = tune(max_seconds=1e-3)
    assert [(trial.state, trial.steps) for trial in result.trials] == [("complete", 256)]
    assert result.config.max_seconds is None


def test_flags_and_a_file_fix_settings_and_shape_the_space(capfd):
    lines = [f"{name} = {json.dumps(value)}" for name, value in SETTINGS.items()]
    Path("fixed.toml").write_text("\n".join(["Trials = 1", "confirm-seeds = 0", *lines]))
    line = ["tune", ENV, "--steps", "64", "--config", "fixed.toml", "--parallel", "1", "--json"]
    assert run([*line, "--clip", "0.3"]) == 0
    found = json.loads(capfd.readouterr().out)
    searched = "learning_rate gamma gae_lambda entropy_weight initial_log_std"
    assert list(found["settings"]) == searched.split()

    with Path("fixed.toml").open("a") as file:
        file.write("\n[space]\ngamma = [0.5, 0.6]\nclip = [0.3, 0.4]")
    assert run([*line, "--space", "clip=0.1,0.25", "hidden_sizes=[8],[64,64]"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert found["settings"] == {"gamma": 0.6, "clip": 0.25, "hidden_sizes": [64, 64]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trials 0", "at least 1"),
        ("--trials 5000", "at most 1,000"),
        ("--eval-episodes 0", "compared by their evaluation"),
        ("--space clip=0.1:0.3 --clip 0.2", "both in the search space and fixed"),
        ("--space 0.1:0.3", "SETTING=LOW:HIGH"),
    ],
)
def test_bad_input_exits_2_and_makes_no_run(flags, message, capfd):
    assert run(["tune", ENV, *flags.split()]) == 2
    assert message in capfd.readouterr().err
    assert not Path("runs").exists()
