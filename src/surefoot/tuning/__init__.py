"""Searching PPO's hyperparameters: Bayesian optimisation over runs of the sweep engine."""
