"""Sums over the episodes in progress, which outlast a rollout."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from surefoot.core.arrays import Array
from surefoot.ppo.batch import Batch
from surefoot.runs.metrics import Metrics


class EpisodeStats(NamedTuple):
    """For each environment, sums over its episode so far."""

    returns: Float[Array, " envs"]
    lengths: Float[Array, " envs"]
    discounted: Float[Array, " envs"]
    """Kept only where rewards are normalised."""

    @classmethod
    def empty(cls, envs: int) -> Self:
        return cls(np.zeros(envs), np.zeros(envs), np.zeros(envs, np.float32))

    def add(self, batch: Batch) -> tuple[Self, Metrics]:
        """The new tally, and means over the episodes that finished."""
        totals = np.cumsum(batch.reward, axis=0, dtype=float) + self.returns
        # What `totals` and the clock read when each environment's current episode began.
        spent, began = [0.0] * len(self.returns), (-self.lengths).tolist()
        returns, lengths = [], []
        for time, env in np.argwhere(batch.ended).tolist():
            total = totals.item(time, env)
            if batch.valid.item(time, env):  # An episode that was cut by a crash is not counted.
                returns.append(total - spent[env])
                lengths.append(time + 1 - began[env])
            spent[env], began[env] = total, time + 1
        count = len(returns)
        metrics = {
            "episodes": count,
            "episode_return": sum(returns) / count if count else None,
            "episode_length": sum(lengths) / count if count else None,
        }
        return self._replace(
            returns=totals[-1] - spent, lengths=len(totals) - np.array(began, float)
        ), metrics
