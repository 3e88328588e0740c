"""Training rewards a push, and evaluation penalises it. So the first policy evaluated is best."""

import itertools
import json

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import surefoot
from surefoot.cli import main

from compiled_tasks import Push
from helpers import SMALL_FLAGS, rows, same, train

EPISODES, UPDATES = 4, 3
SETTINGS = {"eval_episodes": EPISODES, "eval_every": 64, "learning_rate": 0.01}


class Judge(gymnasium.Env):
    """Pays as `Push` does, with the next of `gains`."""

    observation_space, action_space = Box(0, 1, (1,)), Box(-1, 1, (1,))

    def __init__(self, gains):
        self.gains = gains

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = 1 + next(self.gains) * action[0]
        return np.zeros(1, np.float32), reward, True, False, {}


def run(out=None, gain=-1.0, **arguments):
    """The policy that is returned, and the one after each update."""
    seen = []
    arguments = SETTINGS | {"callback": lambda _, policy: seen.append(policy)} | arguments
    if "eval_env" not in arguments:
        arguments["eval_env_kwargs"] = {"gain": gain}
    return train(Push, 64 * UPDATES, out=out, **arguments), seen


def pushed(policy):
    return policy.predict(np.zeros(1))[0][0]


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_a_run_ends_on_a_best_policy_that_fresh_episodes_confirm(backend, tmp_path):
    policy, seen = run(tmp_path, backend=backend)
    assert same(policy, seen[0])
    assert same(surefoot.load(tmp_path), policy)
    assert same(surefoot.load(tmp_path / "checkpoint.safetensors"), seen[-1])
    last = rows(tmp_path)[-1]
    assert last["fresh_return_best"] == pytest.approx(1 - pushed(seen[0]), abs=1e-5)
    assert last["fresh_return_last"] == pytest.approx(1 - pushed(seen[-1]), abs=1e-5)


def test_a_best_score_that_was_luck_is_not_confirmed(tmp_path):
    gains = itertools.chain([-1] * EPISODES * UPDATES, itertools.repeat(1))
    policy, seen = run(tmp_path, eval_env=lambda: Judge(gains))
    assert same(surefoot.load(tmp_path, best=True), seen[0])
    assert same(policy, seen[-1])
    assert same(surefoot.load(tmp_path), policy)


@pytest.mark.parametrize(("noise", "rounds"), [(0, 1), (100, 5)])
def test_the_larger_evaluation_goes_on_only_while_it_is_unclear(noise, rounds):
    periodic, count = EPISODES * UPDATES, itertools.count()
    signs = itertools.cycle([1, -1])
    gains = (-1 if n < periodic else -1 + noise * next(signs) for n in count)
    run(eval_env=lambda: Judge(gains))
    assert next(count) == periodic + 2 * rounds * EPISODES


@pytest.mark.parametrize("changes", [{"end_on_best": False}, {"gain": -1e-3}, {"gain": 1.0}])
def test_otherwise_it_ends_on_the_last_and_evaluates_no_more(changes, tmp_path):
    policy, seen = run(tmp_path, **changes)
    assert same(policy, seen[-1])
    assert "fresh_return_best" not in rows(tmp_path)[-1]


def test_resuming_keeps_the_ending_or_goes_on_from_the_last_policy():
    policy, _ = run("a")
    assert same(surefoot.resume("a", progress=False), policy)
    assert same(surefoot.load("a"), policy)

    further = surefoot.resume("a", 640, callback=lambda *_: True, progress=False)
    straight = train(Push, 64 * (UPDATES + 1), learning_rate=0.01)
    assert same(further, straight)
    assert same(surefoot.load("a"), further)


def test_an_error_in_the_fresh_episodes_leaves_them_to_resume():
    gains = iter([-1] * EPISODES * UPDATES + [None])
    with pytest.raises(TypeError):
        run("a", eval_env=lambda: Judge(gains))
    policy = surefoot.resume("a", eval_env=lambda: Judge(itertools.repeat(-1)), progress=False)
    assert same(policy, surefoot.load("a", best=True))
    assert len(rows("a")) == UPDATES


def test_summaries_and_rankings_are_of_the_policy_that_a_run_ended_on(capsys):
    flags = "--eval-episodes 4 --eval-every 64 --learning-rate 0.01 --eval-env-kwargs gain=-1"
    command = ["train", "compiled_tasks:Push", "--steps", "192", *SMALL_FLAGS, *flags.split()]
    main.run([*command, "--out", "a"])
    assert "That is the policy from step 64," in capsys.readouterr().out

    main.run([*command, "--grid", "end_on_best=true,false", "--parallel", "1", "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert [run.get("policy_steps") for run in summary["runs"]] == [64, None]
    expected = [1 - pushed(surefoot.load(run["path"])) for run in summary["runs"]]
    assert [run["eval_return"] for run in summary["runs"]] == pytest.approx(expected, abs=1e-5)
    assert [each["mean"] for each in summary["ranking"]] == pytest.approx(expected, abs=1e-5)
