"""Sums over the episodes in progress, which outlast a rollout."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from surefoot.core.advantages import running_sum
from surefoot.core.arrays import Array
from surefoot.ppo.batch import Batch
from surefoot.runs.metrics import Row


class Tally(NamedTuple):
    sums: Float[Array, "3 envs"]
    """The return, the length and the discounted return so far."""

    @classmethod
    def empty(cls, envs: int) -> Self:
        return cls(np.zeros((3, envs), np.float32))

    def add(self, batch: Batch, gamma: float) -> tuple[Self, Float[Array, "time envs"], Row]:
        """The new tally, the discounted return at each step, and means over finished episodes."""
        steps = np.stack([batch.reward, np.ones_like(batch.reward), batch.reward], axis=1)
        discount = np.array([[1], [1], [gamma]], np.float32)
        sums, totals = running_sum(self.sums, steps, batch.ended[:, None], discount=discount)
        returns, lengths, discounted = np.moveaxis(totals, 1, 0)
        finished = batch.ended & batch.valid  # An episode cut by a crash is not counted.
        count = int(finished.sum())
        metrics = {
            "episodes": count,
            "episode_return": float(returns[finished].mean()) if count else None,
            "episode_length": float(lengths[finished].mean()) if count else None,
        }
        return type(self)(sums), discounted, metrics
