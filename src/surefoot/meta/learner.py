"""What is done with one task's batches: preparing them, stepping, and the meta-gradient."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from surefoot.core.compiler import Compiler
from surefoot.meta import baseline
from surefoot.meta.config import MetaConfig
from surefoot.meta.episodes import lengthen
from surefoot.meta.objective import Decisions, Lesson, Objective, Weighting
from surefoot.meta.weights import Start, Vector
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.loss import Targets


class Learner:
    """An `Objective`, compiled, that takes and returns NumPy arrays. It holds no state."""

    def __init__(self, agent: Agent, config: MetaConfig, compiler: Compiler) -> None:
        self.objective = objective = Objective(agent, config)
        self.config, self._layout = config, agent.spec.observations
        self._scores = compiler.for_any_shape(jax.jit(objective.scores))
        self._step = compiler.for_any_shape(jax.jit(lambda *a: objective.step(*a)[0]))
        self._divergence = compiler.for_any_shape(jax.jit(objective.divergence))
        self._gradient = compiler.for_any_shape(jax.jit(objective.gradient))

    def agent(self, start: Start) -> Agent:
        return self.objective.flattener.agent(start.weights, start.scales)

    def prepare(self, start: Start, batch: Batch) -> Lesson:
        """A lesson from a batch that the weights of `start` played."""
        config, valid = self.config, batch.valid
        decisions = Decisions(batch.observation, batch.action_mask, batch.action)
        scores = jax.tree.map(np.asarray, self._scores(start.weights, start.scales, decisions))
        returns, unit = baseline.discounted_returns(batch, config.gamma), 1.0
        ends = valid.sum(axis=0) - 1, np.arange(valid.shape[1])
        if config.baseline == "linear":
            seen, after = map(self._layout.vector, (batch.observation, batch.successor[ends]))
            value, last = baseline.linear_values(batch, returns, seen, after, config)
        else:
            unit = float(start.scales.returns.std)
            value, last = unit * scores.value.astype(float), np.zeros(valid.shape[1])
            if not config.finite_horizon:
                last = unit * self._values_after(start, batch)[ends]
        advantage = baseline.advantages(batch, returns, value, last, config)
        target = ((value + advantage) / unit).astype(np.float32)
        advantage = baseline.standard_advantages(advantage, returns, valid)
        return Lesson(decisions, Targets(scores.log_prob, scores.value, advantage, target, valid))

    def step(self, start: Start, lesson: Lesson) -> Vector:
        return np.asarray(self._step(start, lesson))

    def divergence(self, start: Start, weights: Vector, lesson: Lesson) -> float:
        return float(self._divergence(start, weights, lesson))

    def gradient(self, start: Start, lessons: Sequence[Lesson], weighting: Weighting) -> Any:
        return np.asarray(self._gradient(start, lessons, weighting))

    def _values_after(self, start: Start, batch: Batch) -> np.ndarray:
        """The value of each successor. The episode is replayed whole, for a policy with memory."""
        seen = np.concatenate([batch.observation[:1], batch.successor])
        decisions = Decisions(seen, None, lengthen(batch.action, len(seen)))
        return np.asarray(self._scores(start.weights, start.scales, decisions).value)[1:]
