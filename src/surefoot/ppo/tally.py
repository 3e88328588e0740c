"""Sums over the episodes in progress, which outlast a rollout."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from surefoot.core.advantages import running_sum
from surefoot.ppo.batch import Batch


class Tally(NamedTuple):
    sums: Float[ArrayLike, "envs 3"]
    """For each environment: the return, the length and the discounted return so far."""

    @classmethod
    def empty(cls, envs: int) -> Self:
        return cls(np.zeros((envs, 3), np.float32))

    def add(self, batch: Batch, gamma: float) -> tuple[Self, Float[Array, "time envs"], dict[str, Array]]:
        """The new tally, the discounted return at each step, and totals over finished episodes."""
        steps = jnp.stack([batch.reward, jnp.ones_like(batch.reward), batch.reward], axis=-1)
        discount = jnp.array([1.0, 1.0, gamma])
        sums, totals = running_sum(self.sums, steps, batch.ended[..., None], discount=discount)
        finished = batch.ended & batch.valid  # An episode cut by a crash is not counted.
        count = jnp.sum(finished)
        means = jnp.sum(jnp.where(finished[..., None], totals, 0.0), (0, 1)) / jnp.maximum(count, 1)
        metrics = {"episodes": count, "episode_return": means[0], "episode_length": means[1]}
        return type(self)(sums), totals[..., 2], metrics
