"""The search for widths, a step at a time: candidates are ranked by their loss once repaired."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.pruning.search import proposers
from surefoot.pruning.workbench import Workbench
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics

TRAINING_SHARE = 0.6
"""Of the agent's time. The rest goes to ranking what it proposes."""


class Trial(NamedTuple):
    ratios: list[float]
    widths: list[int]
    loss: float


class Search:
    def __init__(self, bench: Workbench, scales: Sequence[float], seed: int) -> None:
        self._bench, self._config, self._seed = bench, bench.config, seed
        self.trials: list[Trial] = []
        self._coach: Any = None
        self._minimizer = proposers.Minimizer(bench, seed) if self._is("minimize") else None
        if self._is("agent"):
            from surefoot.pruning.search.coach import Coach  # JAX takes a second to import.

            self._coach = Coach(bench, scales, seed)

    @property
    def finished(self) -> bool:
        most = {"uniform": 0, "lamp": 0}.get(self._config.search, self._config.candidates)
        return len(self.trials) >= most

    @property
    def starved(self) -> bool:
        return not (self.trials or self.finished)

    def step(self, progress: float) -> Metrics:
        """`progress` is the share of the search's time that has passed."""
        if self._coach is not None and not self.trials:
            done = max(progress / TRAINING_SHARE, self._coach.updates / self._config.agent_updates)
            if done < 1:
                return self._coach.train(done)
        ratios = self._propose(len(self.trials))
        widths = self._bench.budget.fit(ratios)
        known = (trial.loss for trial in self.trials if trial.widths == widths.tolist())
        loss = next(known, None) or self._bench.trial(widths)
        self._add(Trial(ratios.tolist(), widths.tolist(), loss if math.isfinite(loss) else 1e30))
        return {"trial_loss": loss, "best_loss": min(trial.loss for trial in self.trials)}

    def widths(self, scale: float = 1.0) -> np.ndarray:
        """The best found; for another budget, the agent's choice, or else the best one shifted."""
        bench = self._bench
        if self._is("lamp"):
            ratios = proposers.lamp(bench, scale)
        elif self._coach is not None and (scale != 1 or not self.trials):
            ratios = self._coach.ratios(scale)
        elif self.trials:
            ratios = np.array(self._best.ratios)
        else:
            ratios = proposers.uniform(bench)
        return bench.budget.fit(ratios, scale)

    def to_checkpoint(self) -> Checkpoint:
        arrays, notes = ({}, {}) if self._coach is None else self._coach.to_checkpoint()
        return Checkpoint(arrays, notes | {"trials": self.trials})

    def restore(self, saved: Checkpoint) -> None:
        if self._coach is not None:
            self._coach.restore(saved)
        for trial in saved.metadata["trials"]:
            if self._minimizer is not None:
                self._minimizer.ask()
            self._add(Trial(*trial))

    @property
    def _best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.loss)

    def _propose(self, index: int) -> np.ndarray:
        if self._minimizer is not None:
            return self._minimizer.ask()
        if self._coach is None:
            return (
                proposers.at_random(self._bench, self._seed, index)
                if index
                else proposers.uniform(self._bench)
            )
        noise = rng_for(self._seed, "finalists", index).standard_normal(len(self._bench.groups))
        return self._coach.ratios(noise=0.5 * noise * bool(index))

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        if self._minimizer is not None:
            self._minimizer.tell(np.array(trial.ratios), trial.loss)

    def _is(self, search: str) -> bool:
        return self._config.search == search
