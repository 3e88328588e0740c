"""Sums over the episodes in progress, which outlast a rollout."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from surefoot.core.advantages import running_sum
from surefoot.core.arrays import Array, Scalar, namespace
from surefoot.ppo.batch import Batch


class EpisodeStats(NamedTuple):
    """For each environment, sums over its episode so far."""

    returns: Float[Array, " envs"]
    lengths: Float[Array, " envs"]
    discounted: Float[Array, " envs"]
    """Kept only where rewards are normalised."""

    @classmethod
    def empty(cls, envs: int) -> Self:
        return cls(np.zeros(envs), np.zeros(envs), np.zeros(envs, np.float32))

    def add(self, batch: Batch) -> tuple[Self, dict[str, Array]]:
        """The sums after `batch`, and means over the episodes that finished: NaN if none did."""
        xp, done = namespace(batch.reward), batch.ended
        steps = xp.stack([batch.reward, xp.ones_like(batch.reward)], axis=1)
        before = xp.stack([self.returns, self.lengths])
        after, sums = running_sum(before, steps.astype(before.dtype), done[:, None])
        returns, lengths = sums[:, 0], sums[:, 1]
        finished = done & batch.valid  # An episode that was cut by a crash is not counted.
        count = finished.sum()
        metrics = {
            "episodes": count,
            "episode_return": xp.where(finished, returns, 0).sum() / count,
            "episode_length": xp.where(finished, lengths, 0).sum() / count,
        }
        return self._replace(returns=after[0], lengths=after[1]), metrics

    def discounted_returns(
        self, batch: Batch, gamma: Scalar
    ) -> tuple[Self, Float[Array, "time envs"]]:
        """The discounted sum up to each step, whose standard deviation normalises the rewards."""
        carry, sums = running_sum(self.discounted, batch.reward, batch.ended, discount=gamma)
        return self._replace(discounted=carry), sums
