"""The search space and the search's decisions, without any training."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot import PPOConfig
from surefoot.base.errors import InputError
from surefoot.blackbox.variables import Variable
from surefoot.ppo.presets import PRESETS
from surefoot.ppo.spec import PPOSpec
from surefoot.runs.grid import MemberRecord, settings_of
from surefoot.tuning.search_space import SearchSpace, default_variables, read_variables
from surefoot.tuning.spec import TuneSpec
from surefoot.tuning.strategy import Strategy
from surefoot.tuning.trials import Trial


def strategy(space, **settings):
    unset = "env_kwargs eval_env eval_env_kwargs init network optimizer curiosity_model".split()  # noqa: SIM905
    base, _ = PPOSpec.of(
        "CartPole-v1", steps=400, seed=0, config=PPOConfig(**settings), **dict.fromkeys(unset)
    )
    variables = read_variables(space, lists_are_choices=True)
    fields = {"trials": 30, "confirm_seeds": 0, "early_stopping": True, "space": variables}
    return Strategy(TuneSpec.around(base, **fields))


def search(searching, score, count):
    trials = []
    for _ in range(count):
        settings = searching.propose(trials)
        trials.append(Trial(MemberRecord("", 0, settings), "complete", score(**settings)))
    return trials


@pytest.mark.parametrize("env", PRESETS)
def test_the_default_space_holds_each_preset(env):
    base = PPOConfig.preset(env)
    space = SearchSpace(default_variables(base, learns_std=True, fixed=["entropy_weight"]), base)
    assert space.config(space.settings(space.point(settings_of(base)))) == base


def test_entries_get_their_settings_types():
    space = {
        "Learning-Rate": (1e-4, 1e-2),
        "gamma": [0.999, 0.9],
        "epochs": "2:9",
        "target_kl": [None, 0.02],
        "hidden_sizes": [(8,), [16, 16]],
        "activation": ("ReLU", "tanh"),
        "gae": [True, False],
    }
    assert list(read_variables(space, lists_are_choices=True).values()) == [
        Variable(1e-4, 1e-2, log=True),
        Variable(choices=(0.9, 0.999)),
        Variable(2, 9, integer=True),
        Variable(choices=(None, 0.02)),
        Variable(choices=("[8]", "[16, 16]")),
        Variable(choices=("relu", "tanh")),
        Variable(choices=(True, False)),
    ]
    in_file = read_variables({"gamma": [0.9, 0.999]}, lists_are_choices=False)
    assert in_file == {"gamma": Variable(0.9, 0.999)}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({}, "must map settings"),
        ({"gama": (0.9, 1)}, "Did you mean gamma"),
        ({"gamma": (0.9, 1.1)}, "gamma=1.1 must be from 0 to 1"),
        ({"gamma": (0.9, None)}, "both a low end and a high one"),
        ({"epochs": (1.5, 4)}, "whole number"),
        ({"activation": ["relu", "gelu"]}, "one of"),
        ({"activation": "0:1"}, "no range"),
        ({"workers": [1, 2]}, "not a hyperparameter"),
        ({"clip": 0.2}, "one value for every setting"),
    ],
)
def test_a_bad_space_is_refused(space, message):
    with pytest.raises(InputError, match=message):
        read_variables(space, lists_are_choices=True)


@given(st.sampled_from(PPOConfig.names()), st.text("019.,:-[]elogtru ", max_size=12))
def test_any_entry_is_read_or_refused_clearly(name, text):
    with contextlib.suppress(InputError):
        assert list(read_variables({name: text}, lists_are_choices=False)) == [name]


def test_it_starts_at_the_baseline_and_finds_a_noisy_peak():
    rng = np.random.default_rng(0)

    def score(learning_rate, clip):
        return -((np.log10(learning_rate) + 2) ** 2) - 20 * (clip - 0.3) ** 2 + rng.normal(0, 0.1)

    searching = strategy({"learning_rate": (1e-5, 0.1), "clip": (0.05, 0.5)})
    trials = search(searching, score, 16)
    assert trials[0].member.settings == {"learning_rate": 5e-4, "clip": 0.2}
    best = trials[searching.best(trials)].member.settings
    assert 4e-3 < best["learning_rate"] < 2.5e-2
    assert best["clip"] == pytest.approx(0.3, abs=0.1)


def test_a_lucky_score_among_poor_neighbours_is_not_the_best():
    scores = {0.1: 0, 0.11: 1, 0.12: 11, 0.13: -1, 0.14: 0, 0.36: 9, 0.37: 8, 0.38: 10, 0.39: 9}
    trials = [Trial(MemberRecord("", 0, {"clip": k}), "complete", v) for k, v in scores.items()]
    assert strategy({"clip": (0.1, 0.4)}).best(trials) >= 5


def test_only_valid_settings_are_tried_and_each_before_any_repeats():
    searching = strategy(
        {"minibatch_size": (5, 40)}, num_envs=3, rollout_steps=20, minibatch_size=6
    )
    tried = [t.member.settings["minibatch_size"] for t in search(searching, lambda **_: 0, 14)]
    assert sorted(tried[:7]) == sorted(tried[7:]) == [5, 6, 10, 12, 15, 20, 30]
    with pytest.raises(InputError, match=r"No valid settings.*must divide"):
        strategy({"minibatch_size": [7, 9]}).propose([])


def test_the_median_rule_waits_for_five_trials_at_each_milestone():
    searching, member = strategy({"clip": (0.1, 0.4)}), MemberRecord("", 0, {})
    trials = [Trial(member, "complete", milestones={100: s, 200: 2 * s}) for s in (1, 9, 3, 7)]
    trials.append(Trial(member, "stopped", milestones={100: 0}))
    assert searching.thresholds(trials) == {}
    assert searching.thresholds([*trials, Trial(member, "complete", milestones={100: 2})]) == {
        100: 3
    }
