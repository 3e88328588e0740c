"""Means and variances: over a padded batch, and running over a whole run."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

Valid = Bool[Array, "*batch"] | None
"""False where a sample is padding; None if there is no padding."""

EPSILON = 1e-8
LIMIT = 10.0
"""Normalised observations and rewards are clipped to plus or minus this."""


def masked_mean(values: Float[Array, "*batch"], valid: Valid = None) -> Float[Array, ""]:
    """The mean of the valid entries; 0 if there are none."""
    if valid is None:
        return jnp.mean(values)
    return jnp.sum(jnp.where(valid, values, 0.0)) / jnp.maximum(jnp.sum(valid), 1)


def masked_variance(values: Float[Array, "*batch"], valid: Valid = None) -> Float[Array, ""]:
    return masked_mean(jnp.square(values - masked_mean(values, valid)), valid)


def standardize(values: Float[Array, "*batch"], valid: Valid = None) -> Float[Array, "*batch"]:
    """Zero mean and unit variance. A lone sample is left alone: centring would erase it."""
    count = values.size if valid is None else jnp.sum(valid)
    spread = jnp.sqrt(masked_variance(values, valid)) + EPSILON
    return jnp.where(count > 1, (values - masked_mean(values, valid)) / spread, values)


def explained_variance(
    prediction: Float[Array, "*batch"], target: Float[Array, "*batch"], valid: Valid = None
) -> Float[Array, ""]:
    """1 for a perfect prediction, 0 for a constant one, and 0 where the target does not vary."""
    total = masked_variance(target, valid)
    return jnp.where(total > 0, 1 - masked_variance(target - prediction, valid) / total, 0.0)


class Moments(NamedTuple):
    """The mean and variance of everything seen so far."""

    count: Float[ArrayLike, ""]
    mean: Float[ArrayLike, "*feature"]
    variance: Float[ArrayLike, "*feature"]

    @classmethod
    def empty(cls, *shape: int) -> Self:
        """Moments that change nothing until the first samples replace them."""
        zeros = np.zeros(shape, np.float32)
        return cls(np.zeros((), np.float32), zeros, np.ones_like(zeros))

    def merge(self, samples: Float[Array, "*batch_feature"], valid: Bool[Array, "*batch"]) -> Self:
        """Take in a batch, by the pairwise formula of Chan, Golub and LeVeque (1979)."""
        axes = tuple(range(valid.ndim))
        keep = valid.reshape(valid.shape + (1,) * (samples.ndim - valid.ndim))
        count = jnp.sum(valid).astype(samples.dtype)

        def average(values: Array) -> Array:
            return jnp.sum(jnp.where(keep, values, 0.0), axes) / jnp.maximum(count, 1)

        shift = average(samples - self.mean)
        variance = average(jnp.square(samples - self.mean - shift))
        share = count / jnp.maximum(self.count + count, 1)
        return type(self)(
            self.count + count,
            self.mean + share * shift,
            (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2,
        )

    @property
    def std(self) -> Float[Array, "*feature"]:
        return jnp.sqrt(self.variance + EPSILON)

    def normalize(self, values: Array) -> Array:
        return jnp.clip((values - self.mean) / self.std, -LIMIT, LIMIT)

    def scale(self, values: Array) -> Array:
        """Divide by the spread without centring, which would change what a reward asks for."""
        return jnp.clip(values / self.std, -LIMIT, LIMIT)
