"""Fitting a policy to one task, an update at a time."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from surefoot.base.errors import NonFiniteError
from surefoot.base.seeds import rng_for
from surefoot.meta.config import MetaConfig
from surefoot.meta.inner_loop import InnerLoop
from surefoot.meta.maml import TaskBatch, TaskLearner
from surefoot.meta.offline_episodes import read_episodes
from surefoot.meta.params import MetaParams, Normalizers, Vector
from surefoot.ppo.batch import Batch
from surefoot.ppo.policy import Policy, require_policy

SLACK = 3.0
"""An update that was trained for may go this many times as far, in KL, as it did on average."""
SHRINK = 0.5
"""The cap on later updates is multiplied by this whenever the return has fallen."""


class Adapter:
    """Updates a policy from episodes that you recorded, for a task that cannot be simulated.

    Collect episodes with `adapter.policy.predict(obs, deterministic=False)`, pass them to `update`,
    and repeat. The policy that was given is never changed.

    Args:
        policy: A meta-trained policy, which brings its own inner loop, or any other.
        learning_rate: In place of the policy's inner learning rate, or of its learned ones.
        max_kl: In place of the policy's own limits on the KL divergence of an update.
    """

    def __init__(
        self, policy: Policy, *, learning_rate: float | None = None, max_kl: float | None = None
    ) -> None:
        self.policy = require_policy(policy)
        """The policy after the updates so far."""
        self.mean_returns: list[float] = []
        """Of the episodes that each update was given."""
        inner_loop = InnerLoop.of(policy)
        if learning_rate is not None:
            MetaConfig(learning_rate=learning_rate)  # Checked under the name that it was given by.
            config = dataclasses.replace(inner_loop.config, inner_learning_rate=learning_rate)
            inner_loop = inner_loop._replace(config=config, rates=None)
        if max_kl is not None:
            inner_loop = InnerLoop(
                dataclasses.replace(inner_loop.config, max_kl=max_kl), inner_loop.rates, []
            )
        self._inner_loop = inner_loop
        self._learner = TaskLearner(policy.agent, inner_loop.config)
        weights = self._learner.loss.flattener.flatten(policy.agent)
        rates = np.full_like(weights, inner_loop.config.inner_learning_rate)
        normalizers = Normalizers(policy.agent.moments, policy.agent.return_moments)
        self._params = MetaParams(
            weights, rates if inner_loop.rates is None else inner_loop.rates, normalizers
        )

    def update(self, episodes: Iterable[Mapping[str, Any]]) -> Policy:
        """Learn from whole episodes that the current policy collected, and return the next policy.

        Each is a mapping with `observations`, `actions` and `rewards`, one of each a step. It may
        also hold `terminated`, `action_masks`, and a last observation after the last step.
        """
        rng = rng_for(0, "clipped actions", len(self.mean_returns))
        return self._learn(read_episodes(episodes, self._learner, self._params, rng))

    def _copy(self, policy: Policy | None = None, mean_returns: Sequence[float] = ()) -> Self:
        """A copy that shares the compiled code; given `policy`, as it was after making that."""
        other = copy.copy(self)
        if policy is not None:
            weights = self._learner.loss.flattener.flatten(policy.agent)
            other.policy, other.mean_returns = policy, list(mean_returns)
            other._inner_loop = InnerLoop.of(policy)
            other._params = self._params._replace(weights=weights)
        return other

    def _learn(self, batch: Batch, mean: float | None = None) -> Policy:
        config, rates, trained = self._inner_loop
        if mean is None:
            mean = float(batch.reward.sum(dtype=float)) / batch.reward.shape[1]
        if self.mean_returns and mean < self.mean_returns[-1]:
            config = dataclasses.replace(config, max_kl=max(SHRINK * config.max_kl, 1e-4))
        cap = max(config.max_kl, SLACK * trained[0]) if trained else config.max_kl
        (task_batch,) = self._learner.prepare((self._params, batch))
        self._params = self._params._replace(weights=self._capped_step(task_batch, cap))
        self._inner_loop = InnerLoop(config, rates, trained[1:])
        self.mean_returns = [*self.mean_returns, mean]
        self.policy = self._inner_loop.attach(
            self._learner.agent(self._params), self.policy.attached
        )
        return self.policy

    def _capped_step(self, task_batch: TaskBatch, cap: float) -> Vector:
        params = self._params
        change = self._learner.step((params, task_batch))[0] - params.weights
        if not np.isfinite(change).all():
            raise NonFiniteError(
                "The update is not finite. Check that observations and actions are not enormous."
            )
        for _ in range(50):
            (kl,) = self._learner.divergence((params, params.weights + change, task_batch))
            if kl <= cap:
                return params.weights + change
            # KL grows as the square of a short step, and in any way beyond that.
            change *= max(0.95 * math.sqrt(cap / kl), 0.3) if math.isfinite(kl) else 0.3
        return params.weights
