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
        time, envs = np.arange(len(done) + 1)[:, None], np.arange(done.shape[1])
        # Row t of each is read after t steps. An episode's sum is a difference between two rows.
        zeros = xp.zeros((1, len(envs)), int)
        began = xp.concatenate([zeros, xp.maximum.accumulate(xp.where(done, time[1:], 0), axis=0)])
        totals = xp.concatenate([zeros, xp.cumsum(batch.reward, 0, dtype=float) + self.returns])
        returns = totals[1:] - totals[began[:-1], envs]
        lengths = time[1:] - xp.where(began[:-1] > 0, began[:-1], -self.lengths)
        finished = done & batch.valid  # An episode that was cut by a crash is not counted.
        count = finished.sum()
        metrics = {
            "episodes": count,
            "episode_return": xp.where(finished, returns, 0).sum() / count,
            "episode_length": xp.where(finished, lengths, 0).sum() / count,
        }
        return self._replace(
            returns=xp.where(done[-1], 0, returns[-1]), lengths=xp.where(done[-1], 0, lengths[-1])
        ), metrics

    def discounted_returns(
        self, batch: Batch, gamma: Scalar
    ) -> tuple[Self, Float[Array, "time envs"]]:
        """The discounted sum up to each step, whose standard deviation normalises the rewards."""
        carry, sums = running_sum(self.discounted, batch.reward, batch.ended, discount=gamma)
        return self._replace(discounted=carry), sums
