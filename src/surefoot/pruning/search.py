"""The search for widths: each method proposes keep ratios, which are ranked by their real loss."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.blackbox.optimizer import Optimizer
from surefoot.pruning.context import PruningContext
from surefoot.pruning.importance import magnitude
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics

if TYPE_CHECKING:
    from surefoot.pruning.agent import AgentSearch

TRAINING_FRACTION = 0.6
"""The fraction of the time in which the agent trains. The rest goes to ranking its proposals."""
RANDOM_RADIUS = 0.25
"""How far random search's ratios may lie from the uniform one, before they meet the budget."""


class Trial(NamedTuple):
    ratios: list[float]
    widths: list[int]
    loss: float


class WidthSearch:
    def __init__(self, context: PruningContext) -> None:
        self._context, self._config = context, context.config
        self.uniform_widths = context.budget.fit(uniform_ratios(context))
        self.scales = context.budget.curve_scales(self._config.curve)
        self.trials: list[Trial] = []
        self._optimizer: Optimizer | None = None
        self._agent: AgentSearch | None = None
        if self._config.search == "minimize":
            start = uniform_ratios(context)
            self._optimizer = Optimizer(start, [(0, 1)] * len(start), context.seed, noisy=True)
        elif self._config.search == "agent":
            from surefoot.pruning import agent  # JAX takes a second to import.

            self._agent = agent.AgentSearch(context, self.scales)

    @property
    def finished(self) -> bool:
        nothing_to_prune = np.array_equal(self.uniform_widths, self._context.budget.sizes)
        needs_no_trials = nothing_to_prune or self._config.search in ("uniform", "lamp")
        return needs_no_trials or len(self.trials) >= self._config.candidates

    def step(self, progress: float) -> Metrics:
        """Update the agent or run one trial. `progress` is the fraction of the time used."""
        if self._agent is not None and not self.trials:
            by_updates = self._agent.updates / self._config.agent_updates
            training_progress = max(progress / TRAINING_FRACTION, by_updates)
            if training_progress < 1:
                return self._agent.train(training_progress)
        ratios = self._propose(len(self.trials))
        widths = self._context.budget.fit(ratios)
        earlier = (trial.loss for trial in self.trials if trial.widths == widths.tolist())
        loss = next(earlier, None) or self._context.trial_loss(widths)
        self._add(Trial(ratios.tolist(), widths.tolist(), loss if math.isfinite(loss) else 1e30))
        return {"trial_loss": loss, "best_loss": self._best_trial().loss}

    def widths(self, scale: float = 1.0) -> np.ndarray:
        """The best widths found. For a scaled budget, the agent's choice or the best, shifted."""
        if self._config.search == "lamp":
            ratios = lamp_ratios(self._context, scale)
        elif self._agent is not None and (scale != 1 or not self.trials):
            ratios = self._agent.ratios(scale)
        elif self.trials:
            ratios = np.array(self._best_trial().ratios)
        else:
            ratios = uniform_ratios(self._context)
        return self._context.budget.fit(ratios, scale)

    def to_checkpoint(self) -> Checkpoint:
        agent = Checkpoint({}, {}) if self._agent is None else self._agent.to_checkpoint()
        return agent | Checkpoint({}, {"trials": list(self.trials)})

    def restore(self, saved: Checkpoint) -> None:
        if self._agent is not None:
            self._agent.restore(saved)
        for trial in saved.metadata["trials"]:
            if self._optimizer is not None:
                self._optimizer.ask()  # Replaying the trials rebuilds its state.
            self._add(Trial(*trial))

    def _propose(self, index: int) -> np.ndarray:
        """The agent and random search both begin with a proposal that has no noise."""
        count, seed = len(self._context.groups), self._context.seed
        if self._optimizer is not None:
            return self._optimizer.ask()[0]
        if self._agent is not None:
            noise = 0.5 * rng_for(seed, "finalists", index).standard_normal(count)
            return self._agent.ratios(noise=noise if index else None)
        noise = rng_for(seed, "random", index).uniform(-RANDOM_RADIUS, RANDOM_RADIUS, count)
        return uniform_ratios(self._context) + (noise if index else 0)

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        if self._optimizer is not None:
            self._optimizer.tell(np.array(trial.ratios), trial.loss)

    def _best_trial(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.loss)


def uniform_ratios(context: PruningContext) -> np.ndarray:
    return np.full(len(context.groups), context.budget.uniform_ratio())


def lamp_ratios(context: PruningContext, scale: float = 1.0) -> np.ndarray:
    """Apply one global threshold to LAMP scores (Lee et al. 2021).

    A channel's score is its squared weight, divided by the sum of those at least as large.
    """
    budget = context.budget
    scores = []
    for group in context.groups:
        weights = magnitude(context.dense, group).sort(descending=True).values.numpy()
        scores.append(weights / np.maximum(weights.cumsum(), 1e-30))
    thresholds = np.sort(np.concatenate(scores))
    widths = np.stack([np.searchsorted(-x, -thresholds, side="right") for x in scores], axis=1)
    fits = budget.usage(np.maximum(widths, budget.min_widths)) <= scale
    return widths[fits.argmax() if fits.any() else -1] / budget.sizes
