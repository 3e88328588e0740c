"""Action distributions over any leading batch axes.

Sampling takes its noise as an argument. The noise for a whole rollout is then drawn in one NumPy
call, and the compiled step holds no generator.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from surefoot.core.arrays import Array

MASKED_LOGIT = -1e30
"""The logit of a masked action. It is finite, so that 0 · log 0 stays 0."""

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Gaussian(NamedTuple):
    """Independent normal variables. `log_std` broadcasts against `mean`."""

    mean: Float[Array, "*batch size"]
    log_std: Float[Array, "... size"]

    def sample(self, normal: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return self.mean + jnp.exp(self.log_std) * normal

    def log_prob(self, action: Float[Array, "*batch size"]) -> Float[Array, "*batch"]:
        deviation = (action - self.mean) * jnp.exp(-self.log_std)
        return jnp.sum(-0.5 * deviation**2 - self.log_std - _LOG_ROOT_TWO_PI, axis=-1)

    def entropy(self) -> Float[Array, "*batch"]:
        entropy = jnp.sum(self.log_std + 0.5 + _LOG_ROOT_TWO_PI, axis=-1)
        return jnp.broadcast_to(entropy, self.mean.shape[:-1])

    def kl(self, other: "Gaussian") -> Float[Array, "*batch"]:
        """KL(self ‖ other)."""
        shift = (self.mean - other.mean) * jnp.exp(-other.log_std)
        log_ratio = self.log_std - other.log_std
        return jnp.sum(0.5 * (shift**2 + jnp.expm1(2 * log_ratio)) - log_ratio, axis=-1)


class Categorical(NamedTuple):
    """Independent choices, one a row of `logits`. Actions are indices, held as floats."""

    logits: Float[Array, "*batch choices options"]

    def sample(
        self, gumbel: Float[Array, "*batch choices options"]
    ) -> Float[Array, "*batch choices"]:
        return jnp.argmax(self.logits + gumbel, axis=-1).astype(self.logits.dtype)

    def log_prob(self, action: Float[Array, "*batch choices"]) -> Float[Array, "*batch"]:
        chosen = jax.nn.one_hot(action.astype(int), self.logits.shape[-1], dtype=bool)
        return jnp.sum(jnp.where(chosen, jax.nn.log_softmax(self.logits), 0.0), axis=(-2, -1))

    def entropy(self) -> Float[Array, "*batch"]:
        log_probs = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(log_probs) * log_probs, axis=(-2, -1))

    def kl(self, other: "Categorical") -> Float[Array, "*batch"]:
        ours, theirs = jax.nn.log_softmax(self.logits), jax.nn.log_softmax(other.logits)
        return jnp.sum(jnp.exp(ours) * (ours - theirs), axis=(-2, -1))


class Joint(NamedTuple):
    """A Gaussian and a categorical side by side, either of which may be empty.

    Actions and noise hold the Gaussian's entries first. Zero noise gives the deterministic action.
    """

    gaussian: Gaussian
    categorical: Categorical

    def sample(self, noise: Float[Array, "*batch noise"]) -> Float[Array, "*batch action"]:
        normal, gumbel = self._split(noise)
        choice = self.categorical.sample(gumbel.reshape(self.categorical.logits.shape))
        return jnp.concatenate([self.gaussian.sample(normal), choice], axis=-1)

    def log_prob(self, action: Float[Array, "*batch action"]) -> Float[Array, "*batch"]:
        continuous, choice = self._split(action)
        return self.gaussian.log_prob(continuous) + self.categorical.log_prob(choice)

    def entropy(self) -> Float[Array, "*batch"]:
        return self.gaussian.entropy() + self.categorical.entropy()

    def kl(self, other: "Joint") -> Float[Array, "*batch"]:
        return self.gaussian.kl(other.gaussian) + self.categorical.kl(other.categorical)

    def _split(self, row: Array) -> tuple[Array, Array]:
        size = self.gaussian.mean.shape[-1]
        return row[..., :size], row[..., size:]
