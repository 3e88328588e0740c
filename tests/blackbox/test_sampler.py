"""`OptunaSampler`, as Optuna is used."""

import math
import pickle

import numpy as np
import optuna
import pytest

import surefoot
from surefoot.blackbox.learning_curves import estimate_final_loss


def bowl(trial):
    x, y = (trial.suggest_float(name, -5, 5) for name in "xy")
    return (x - 1) ** 2 + (y + 2) ** 2


def study(objective, trials, direction="minimize", **options):
    made = optuna.create_study(direction=direction, sampler=surefoot.OptunaSampler(0, **options))
    made.optimize(objective, trials)
    return made


def test_every_kind_of_parameter_and_the_hand_over_in_a_long_study(monkeypatch):
    monkeypatch.setattr("surefoot.blackbox.solvers.bayes.MAX_POINTS", 25)

    def objective(trial):
        rate = trial.suggest_float("rate", 1e-6, 1, log=True)
        layers = trial.suggest_int("layers", 2, 20, step=2)
        drop = trial.suggest_float("drop", 0, 1, step=0.1)
        is_wrong = trial.suggest_categorical("kind", ["a", None, 3]) is not None
        return -((np.log10(rate) + 4) ** 2) - (layers - 14) ** 2 - (drop - 0.3) ** 2 - is_wrong

    found = study(objective, 30, "maximize")
    found.enqueue_trial({"layers": 4})
    found.optimize(objective, 120)
    expected = {"rate": 1e-4, "layers": 14, "drop": 0.3}
    assert {name: found.best_params[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert found.best_params["kind"] is None
    assert len({tuple(trial.params.values()) for trial in found.trials}) == 150


def test_jobs_of_one_trial_make_progress_even_with_one_seed():
    shared = {"storage": optuna.storages.InMemoryStorage(), "study_name": "s"}
    for _ in range(20):
        sampler = pickle.loads(pickle.dumps(surefoot.OptunaSampler(0)))
        job = optuna.create_study(sampler=sampler, load_if_exists=True, **shared)
        job.optimize(bowl, 1)
    assert job.best_value < 1e-2
    assert len({trial.params["x"] for trial in job.trials}) == 20


def test_samplers_differ_by_default_and_running_trials_are_avoided():
    studies = [optuna.create_study(sampler=surefoot.OptunaSampler()) for _ in range(2)]
    assert bowl(studies[0].ask()) != bowl(studies[1].ask())
    found = study(bowl, 8)
    running = [found.ask() for _ in range(4)]
    assert len({round(bowl(trial), 6) for trial in running}) == 4


def test_pruned_trials_guide_the_search():
    def always_pruned(trial):
        trial.report(bowl(trial), 0)
        raise optuna.TrialPruned

    assert min(t.intermediate_values[0] for t in study(always_pruned, 20).trials) < 1e-2


def test_a_pruned_trials_final_loss_is_estimated():
    completed = [({1: 5.0}, 1.0), ({1: 6.0}, 3.0), ({1: 4.0}, 2.0), ({}, math.inf)]
    assert estimate_final_loss({0: 20.0, 1: 9.0}, completed) == 6
    assert estimate_final_loss({1: 3.0}, completed) == 2
    assert estimate_final_loss({1: math.nan}, completed) == math.inf


def test_constraints_are_learned():
    def limited(trial):
        value = bowl(trial)
        trial.set_constraint("x", trial.params["x"] + 1)
        return value

    assert study(limited, 25).best_value == pytest.approx(4, abs=0.05)


def test_a_small_grid_is_covered_before_any_trial_repeats():
    def cell(trial):
        return trial.suggest_int("n", 0, 3) + len(trial.suggest_categorical("s", ["a", "bb", ""]))

    assert len({tuple(trial.params.values()) for trial in study(cell, 12).trials}) == 12


def test_conditional_parameters_are_sampled_too():
    def branches(trial):
        has_more = trial.suggest_categorical("more", [False, True])
        return bowl(trial) + (trial.suggest_float("z", 0, 1) if has_more else 3)

    assert study(branches, 30).best_value < 1


def test_several_objectives_are_refused():
    both = optuna.create_study(directions=["minimize"] * 2, sampler=surefoot.OptunaSampler())
    with pytest.raises(surefoot.SurefootError, match="one objective"):
        both.optimize(lambda trial: (bowl(trial), 0), 2)


def test_the_best_branch_gets_most_trials():
    def branches(trial):
        kind = trial.suggest_categorical("kind", list("abcd"))
        return (trial.suggest_float(f"{kind}x", -2, 2) - 1) ** 2 + 10 * (kind != "a")

    assert sum(trial.params["kind"] == "a" for trial in study(branches, 50).trials) > 22
