"""The search for widths: each method proposes keep ratios, which are ranked by their real loss."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.blackbox.optimizer import Optimizer
from surefoot.pruning import sensitivity
from surefoot.pruning.context import PruningContext
from surefoot.pruning.importance import magnitude
from surefoot.pruning.isolation import seeded
from surefoot.pruning.masks import MaskedModel
from surefoot.pruning.objectives import Tokens
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.intervals import mean_and_margin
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
    margin: float = 0.0
    """It is ranked as if its loss were higher by this."""

    @property
    def upper_bound(self) -> float:
        return self.loss + self.margin


class WidthSearch:
    """`sensitivity` tries its allocation at fewer and fewer blocks, for as long as that helps.

    The agent does the same, and starts from the best of those. Where there are no blocks to
    remove, it tries uniform widths as well.
    """

    def __init__(self, context: PruningContext, allocator: "Allocator") -> None:
        self._allocator = allocator
        self._context, self._config, self._method = context, context.config, context.schedule.method
        self.uniform_widths = context.budget.fit(context.budget.uniform_ratios())
        self.scales = context.budget.curve_scales(self._config.curve)
        self.starts: list[Trial] = []
        self.trials: list[Trial] = []
        self._losses: dict[tuple[int, ...], np.ndarray] = {}
        self._optimizer: Optimizer | None = None
        self._agent: AgentSearch | None = None
        if self._method == "minimize":
            start = context.budget.uniform_ratios()
            self._optimizer = Optimizer(start, [(0, 1)] * len(start), context.seed, noisy=True)
        elif self._method == "agent":
            from surefoot.pruning import agent  # JAX takes a second to import.

            self._agent = agent.AgentSearch(context, allocator.masked, self.scales)

    @property
    def finished(self) -> bool:
        nothing_to_prune = np.array_equal(self.uniform_widths, self._context.budget.sizes)
        if nothing_to_prune or self._method in ("uniform", "lamp"):
            return True
        if self._method == "sensitivity":
            return not self._context.budget.costs.has_depth or self._next_start() is None
        return len(self.trials) >= self._config.candidates

    def step(self, progress: float) -> Metrics:
        """Update the agent or run one trial. `progress` is the fraction of the time used."""
        has_begun = self.trials or (self._agent is not None and self._agent.updates)
        if not has_begun and (start := self._next_start()) is not None:
            self.starts.append(trial := self._try(start()))
            self._set_agents_start()
            return {"trial_loss": trial.loss, "best_loss": self._best_trial().loss}
        if self._agent is not None and not self.trials:
            by_updates = self._agent.updates / self._config.agent_updates
            by_time = progress / TRAINING_FRACTION
            if max(by_time, by_updates) < 1:  # The clock has a say only if it is well ahead.
                return self._agent.train(by_time if by_time > by_updates + 0.1 else by_updates)
        self._add(trial := self._try(self._propose(len(self.trials))))
        return {"trial_loss": trial.loss, "best_loss": self._best_trial().loss}

    def widths(self, scale: float = 1.0) -> np.ndarray:
        """The best widths found. For a scaled budget, the agent's choice or the best, shifted."""
        best = self._best_trial() if self.starts or self.trials else None
        if self._agent is not None and self._agent.updates and scale != 1:
            ratios = self._agent.ratios(scale)
        elif best is not None and (scale == 1 or self._method in ("random", "minimize")):
            ratios = np.array(best.ratios)
        else:
            ratios = self._allocator.ratios(scale)
        return self._context.budget.fit(ratios, scale)

    def to_checkpoint(self) -> Checkpoint:
        agent = Checkpoint({}, {}) if self._agent is None else self._agent.to_checkpoint()
        return agent | Checkpoint({}, {"starts": list(self.starts), "trials": list(self.trials)})

    def restore(self, saved: Checkpoint) -> None:
        if self._agent is not None:
            self._agent.restore(saved)
        self.starts = [Trial(*trial) for trial in saved.metadata.get("starts", ())]
        self._set_agents_start()
        for trial in saved.metadata["trials"]:
            if self._optimizer is not None:
                self._optimizer.ask()  # Replaying the trials rebuilds its state.
            self._add(Trial(*trial))

    def _next_start(self) -> Callable[[], np.ndarray] | None:
        """What gives the ratios of the next start, if there is one."""
        budget = self._context.budget
        if self._method not in ("agent", "sensitivity"):
            return None
        # The allocation comes first, as the time may run out after one trial.
        if not self.starts:
            return self._allocator.ratios
        if not budget.costs.has_depth:
            is_due = self._method == "agent" and len(self.starts) == 1
            return budget.uniform_ratios if is_due else None
        has_helped = self.starts[-1] is self._best_start()
        depth = self.starts[-1].widths[-1] - math.ceil(budget.sizes[-1] / 16)
        if has_helped and depth >= budget.min_widths[-1]:
            return partial(self._allocator.ratios, depth=depth)
        return None

    def _set_agents_start(self) -> None:
        if self._agent is not None and self.starts:
            self._agent.start = np.array(self._best_start().ratios)

    def _propose(self, index: int) -> np.ndarray:
        """The agent and random search both begin with a proposal that has no noise."""
        count, seed = len(self._context.groups), self._context.seed
        if self._optimizer is not None:
            return self._optimizer.ask()[0]
        if self._agent is not None:
            noise = 0.5 * rng_for(seed, "finalists", index).standard_normal(count)
            return self._agent.ratios(noise=noise if index else None)
        noise = rng_for(seed, "random", index).uniform(-RANDOM_RADIUS, RANDOM_RADIUS, count)
        return self._context.budget.uniform_ratios() + (noise if index else 0)

    def _try(self, ratios: np.ndarray) -> Trial:
        widths = self._context.budget.fit(ratios).tolist()
        earlier = (t.loss for t in (*self.starts, *self.trials) if t.widths == widths)
        loss = next(earlier, None) or float(self._losses_of(widths).mean())
        loss = loss if math.isfinite(loss) else 1e30
        return Trial(ratios.tolist(), widths, loss, self._margin(widths, loss))

    def _margin(self, widths: list[int], loss: float) -> float:
        """On a transformer, a trial has to beat the best start by their paired 95% margin.

        The trials have so few samples there that the lowest loss is mostly the luckiest.
        """
        if not self._context.structure.in_lockstep or not self.starts:
            return 0.0
        start = self._best_start()
        if loss >= start.loss:
            return start.margin
        differences = self._losses_of(widths) - self._losses_of(start.widths)
        return start.margin + float(np.nan_to_num(mean_and_margin(differences)[1]))

    def _losses_of(self, widths: list[int]) -> np.ndarray:
        if tuple(widths) not in self._losses:
            self._losses[tuple(widths)] = self._context.trial_losses(np.array(widths))
        return self._losses[tuple(widths)]

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        if self._optimizer is not None:
            self._optimizer.tell(np.array(trial.ratios), trial.loss)

    def _best_start(self) -> Trial:
        return min(self.starts, key=lambda trial: trial.upper_bound)

    def _best_trial(self) -> Trial:
        return min((*self.starts, *self.trials), key=lambda trial: trial.upper_bound)


class Allocator:
    """What the search's method chooses before any trial."""

    def __init__(self, context: PruningContext) -> None:
        self._context = context

    def ratios(self, scale: float = 1.0, depth: int | None = None) -> np.ndarray:
        context = self._context
        if context.schedule.method == "lamp":
            return lamp_ratios(context, scale)
        if context.schedule.method in ("agent", "sensitivity"):
            return sensitivity.allocate(context.budget, self._losses, scale, depth)
        return context.budget.uniform_ratios(scale)

    @cached_property
    def masked(self) -> MaskedModel:
        return MaskedModel(self._context)

    @cached_property
    def _losses(self) -> list[np.ndarray]:
        with seeded(self._context.seed):  # A resumed run may come here at another point.
            if isinstance(self._context.task.objective, Tokens):  # Nothing pools its errors.
                return self._context.importance.sensitivities
            return sensitivity.measured_losses(self._context, self.masked)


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
    if budget.costs.has_depth:
        widths[:, -1] = budget.max_depth(scale)
    fits = budget.usage(np.maximum(widths, budget.min_widths)) <= scale
    return widths[fits.argmax() if fits.any() else -1] / budget.sizes
