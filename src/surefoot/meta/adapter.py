"""Fitting a policy to one task, an update at a time."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from surefoot.base.errors import InputError, NonFiniteError
from surefoot.base.seeds import rng_for
from surefoot.core.compiler import Compiler
from surefoot.meta.config import MetaConfig
from surefoot.meta.learner import Learner
from surefoot.meta.objective import Lesson
from surefoot.meta.recorded import read_episodes
from surefoot.meta.rule import Rule
from surefoot.meta.weights import Scales, Start, Vector
from surefoot.ppo.batch import Batch
from surefoot.ppo.policy import Policy

SLACK = 3.0
"""An update that was trained for may go this many times as far, in KL, as it did on average."""
SHRINK = 0.5
"""The cap on later updates is multiplied by this whenever the return has fallen."""


class Adapter:
    """Updates a policy from episodes that you recorded, for a task that cannot be simulated.

    Play episodes with `adapter.policy.predict(obs, deterministic=False)`, pass them to `update`,
    and repeat. The policy that was given is never changed.

    Args:
        policy: A meta-trained policy, which brings its own rule for updates, or any other.
        learning_rate: In place of the rule's inner learning rate, or of its learned ones.
        max_kl: In place of the rule's caps on how far an update may move the policy.
    """

    def __init__(
        self, policy: Policy, *, learning_rate: float | None = None, max_kl: float | None = None
    ) -> None:
        if not isinstance(policy, Policy):
            raise InputError(f"policy={policy!r} must be a Policy. Try surefoot.load(path).")
        self.policy = policy
        """The policy after the updates so far."""
        self.mean_returns: list[float] = []
        """Of the episodes that each update was given."""
        rule = Rule.of(policy)
        if learning_rate is not None:
            MetaConfig(learning_rate=learning_rate)  # Checked under the name that it was given by.
            config = dataclasses.replace(rule.config, inner_learning_rate=learning_rate)
            rule = rule._replace(config=config, rates=None)
        if max_kl is not None:
            rule = Rule(dataclasses.replace(rule.config, max_kl=max_kl), rule.rates, [])
        self._rule = rule
        self._learner = Learner(policy.agent, rule.config, Compiler())
        weights = self._learner.objective.flattener.flatten(policy.agent)
        rates = np.full_like(weights, rule.config.inner_learning_rate)
        scales = Scales(policy.agent.moments, policy.agent.return_moments)
        self._start = Start(weights, rates if rule.rates is None else rule.rates, scales)

    def update(self, episodes: Iterable[Mapping[str, Any]]) -> Policy:
        """Learn from whole episodes that the current policy played, and return the next policy.

        Each is a mapping with `observations`, `actions` and `rewards`, one of each a step. It may
        also hold `terminated`, `action_masks`, and a last observation after the last step.
        """
        rng = rng_for(0, "clipped actions", len(self.mean_returns))
        return self._learn(read_episodes(episodes, self._learner, self._start, rng))

    def _learn(self, batch: Batch, mean: float | None = None) -> Policy:
        config, rates, trained = self._rule
        mean = (
            float(batch.reward.sum(dtype=float)) / batch.reward.shape[1] if mean is None else mean
        )
        if self.mean_returns and mean < self.mean_returns[-1]:
            config = dataclasses.replace(config, max_kl=max(SHRINK * config.max_kl, 1e-4))
        cap = max(config.max_kl, SLACK * trained[0]) if trained else config.max_kl
        lesson = self._learner.prepare(self._start, batch)
        self._start = self._start._replace(weights=self._capped_step(lesson, cap))
        self._rule = Rule(config, rates, trained[1:])
        self.mean_returns = [*self.mean_returns, mean]
        self.policy = self._rule.attach(self._learner.agent(self._start), self.policy.attached)
        return self.policy

    def _capped_step(self, lesson: Lesson, cap: float) -> Vector:
        start = self._start
        change = self._learner.step(start, lesson) - start.weights
        if not np.isfinite(change).all():
            raise NonFiniteError(
                "The update is not finite. Check that observations and actions are not enormous."
            )
        for _ in range(50):
            kl = self._learner.divergence(start, start.weights + change, lesson)
            if kl <= cap:
                return start.weights + change
            # KL grows as the square of a short step, and in any way beyond that.
            change *= max(0.95 * math.sqrt(cap / kl), 0.3) if math.isfinite(kl) else 0.3
        return start.weights
