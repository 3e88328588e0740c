"""Optuna studies of 60 trials, as people run them. Each gives the regret of its best trial."""

import numpy as np
import optuna

import surefoot

import constrained
import expensive

TRIALS = 60
PROBLEMS = {
    "One trial a job": ["Branin 2", "Hartmann 6", "Network 5"],
    "With a pruner": ["Branin 2", "Hartmann 6", "Network 5"],
    "With constraints": ["beam", "vessel", "reducer"],
}
TUNING = {
    "One trial a job": ["Camel 2", "Levy 6"],
    "With a pruner": ["Hartmann 3", "Levy 6"],
    "With constraints": ["g8", "g24"],
}


def network(trial: optuna.Trial) -> float:
    """A made-up validation loss, whose best learning rate depends on the optimiser and depth."""
    name = trial.suggest_categorical("optimizer", ["sgd", "rmsprop", "adam"])
    offset, best_rate = {"sgd": (0.3, -1), "rmsprop": (0.1, -3.5), "adam": (0, -2.7)}[name]
    layers = trial.suggest_int("layers", 1, 8)
    rate = np.log10(trial.suggest_float("rate", 1e-6, 1, log=True)) + 0.1 * (layers - 3)
    size = np.log2(trial.suggest_categorical("batch", [16, 32, 64, 128, 256]))
    dropout = trial.suggest_float("dropout", 0, 0.8)
    distances = [rate - best_rate, (layers - 3) / 3, (size - 5) / 3, 2 * (dropout - 0.15)]
    return offset + np.log1p(np.sum(np.square(distances)))


def regret(trial: optuna.Trial, name: str) -> float:
    if name == "Network 5":
        return network(trial)
    problem = (expensive.REPORTED | expensive.TUNING).get(name) or constrained.design(name)
    x = np.array([trial.suggest_float(str(i), *ends) for i, ends in enumerate(problem.bounds)])
    value = problem.f(x)
    for index, excess in enumerate(np.ravel(problem.g(x))):
        trial.set_constraint(str(index), excess)
    return value - problem.optimum


def study(sampler: str, case: str, name: str, seed: int) -> float:
    def objective(trial: optuna.Trial) -> float:
        value = regret(trial, name)
        slowness = np.random.default_rng([seed, trial.number]).lognormal(0, 0.2)
        for epoch in range(9 if case == "With a pruner" else 0):
            trial.report(value + slowness / (1 + epoch), epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kind = surefoot.OptunaSampler if sampler == "Surefoot" else optuna.samplers.TPESampler
    storage, jobs = optuna.storages.InMemoryStorage(), TRIALS if case == "One trial a job" else 1
    for job in range(jobs):
        shared = {"storage": storage, "study_name": "study", "load_if_exists": True}
        opened = optuna.create_study(sampler=kind(seed=1000 * seed + job), **shared)
        opened.optimize(objective, TRIALS // jobs)
    done = opened.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    feasible = [t.value for t in done if max(t.constraints.values(), default=0) <= 0]
    return min(feasible, default=np.inf)


def studies(sampler: str, case: str, name: str, seeds: list[int]) -> list[float]:
    return [study(sampler, case, name, seed) for seed in seeds]
