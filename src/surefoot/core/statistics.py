"""Means and variances: over a padded batch, and running over a whole run."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from surefoot.core.arrays import Array, namespace

Valid = Bool[Array, "*batch"] | None
"""False where a sample is padding; None if there is no padding."""

ROUNDING = 1e-5
"""A standard deviation below this fraction of the mean may be only float32's rounding error."""
CONSTANT_VARIANCE = 1e-8
"""Stands in for the variance of what has never varied."""
_TINY = 1e-37
NORM_CLIP = 10.0
"""Normalised observations and rewards are clipped to plus or minus this."""


def masked_mean(values: Float[Array, "*batch"], valid: Valid = None) -> Float[Array, ""]:
    """The mean of the valid entries; 0 if there are none."""
    if valid is None:
        return values.sum() / values.size
    xp = namespace(values, valid)
    return xp.where(valid, values, 0).sum() / xp.maximum(valid.sum(dtype=values.dtype), 1)


def masked_variance(values: Float[Array, "*batch"], valid: Valid = None) -> Float[Array, ""]:
    return masked_mean((values - masked_mean(values, valid)) ** 2, valid)


def standardize(values: Float[Array, "*batch"], valid: Valid = None) -> Float[Array, "*batch"]:
    """Zero mean and unit variance. A lone sample is left alone: centring would erase it."""
    xp = namespace(values, valid)
    count = values.size if valid is None else valid.sum(dtype=values.dtype)
    mean = masked_mean(values, valid)
    std = xp.maximum(xp.sqrt(masked_variance(values, valid) + _TINY), ROUNDING * xp.abs(mean))
    return xp.where(count > 1, (values - mean) / std, values)


def explained_variance(
    prediction: Float[Array, "*batch"], target: Float[Array, "*batch"], valid: Valid = None
) -> Float[Array, ""]:
    """1 for a perfect prediction, 0 for a constant one, and 0 where the target does not vary."""
    xp = namespace(prediction, target, valid)
    total, left = masked_variance(target, valid), masked_variance(target - prediction, valid)
    return xp.where(total > 0, 1 - left / xp.maximum(total, _TINY), 0)


class RunningMeanStd(NamedTuple):
    """The mean and variance of everything seen so far."""

    count: Float[Array, ""]  # type: ignore[assignment]
    mean: Float[Array, "*feature"]
    variance: Float[Array, "*feature"]

    @classmethod
    def empty(cls, *shape: int) -> Self:
        """Statistics that change nothing until the first samples replace them."""
        zeros = np.zeros(shape, np.float32)
        return cls(np.zeros((), np.float32), zeros, np.ones_like(zeros))

    def update(self, samples: Float[Array, "..."], valid: Bool[Array, "*batch"]) -> Self:
        """Take in a batch."""
        xp = namespace(samples, valid, self.mean)
        weights = valid.reshape(-1).astype(samples.dtype)
        count = weights.sum()
        weights = weights / xp.maximum(count, 1)
        offsets = samples.reshape(valid.size, *self.mean.shape) - self.mean
        shift = weights @ offsets
        return self._pooled(count, shift, weights @ (offsets - shift) ** 2)

    def merge(self, other: "RunningMeanStd") -> Self:
        """Take in all that `other` has seen."""
        count, mean, variance = (x.astype(self.mean.dtype) for x in other)
        return self._pooled(count, mean - self.mean, variance)

    def _pooled(self, count: Array, shift: Array, variance: Array) -> Self:
        """The pairwise formula of Chan, Golub and LeVeque (1979)."""
        xp = namespace(count, shift, self.mean)
        weight = count / xp.maximum(self.count + count, 1)
        variance = (1 - weight) * self.variance + weight * (variance + (1 - weight) * shift**2)
        return type(self)(
            *map(xp.asarray, (self.count + count, self.mean + weight * shift, variance))
        )

    @property
    def std(self) -> Float[Array, "*feature"]:
        """Never 0. Its floor is relative to the mean, so that no unit is too small."""
        xp = namespace(self.variance, self.mean)
        floor = xp.minimum((ROUNDING * self.mean) ** 2, CONSTANT_VARIANCE)
        return (
            xp.where(self.variance > _TINY, xp.maximum(self.variance, floor), CONSTANT_VARIANCE)
            ** 0.5
        )

    def normalize(self, values: Array) -> Array:
        return self.scale(values - self.mean)

    def scale(self, values: Array) -> Array:
        """Divide by the standard deviation. Centring would change what a reward asks for."""
        return (values / self.std).clip(-NORM_CLIP, NORM_CLIP)
