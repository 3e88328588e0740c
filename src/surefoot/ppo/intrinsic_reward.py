"""The models behind intrinsic rewards. Each gives a bonus and a loss for every sample."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array
from surefoot.core.layers import MLP
from surefoot.core.statistics import masked_mean
from surefoot.core.trees import ArraysOnly, ModuleLike, build_module, stack


class CuriosityBatch(NamedTuple):
    arrays: tuple[Float[Array, "*batch _"], ...]
    """The model's arguments: inputs and targets, or for a user's model the transition."""
    valid: Bool[Array, "*batch"]


class Ensemble(NamedTuple):
    """Dynamics models whose disagreement is the bonus (Pathak, Gandhi and Gupta 2019).

    On pure noise each learns the mean, so the error stays but the disagreement goes.
    """

    members: MLP
    """Stacked along a first axis."""

    @classmethod
    def create(cls, rng: np.random.Generator, sizes: Sequence[int], count: int) -> Self:
        return cls(stack([MLP.create(rng, sizes) for _ in range(count)]))

    def __call__(
        self, x: Float[Array, "samples inputs"], y: Float[Array, "samples outputs"]
    ) -> tuple[Float[Array, " samples"], Float[Array, " samples"]]:
        predictions = jax.lax.map(lambda member: member.apply_transposed(x.T), self.members)
        error = 0.5 * jnp.mean((predictions - y.T) ** 2, (0, 1))
        return jnp.var(predictions, axis=0).mean(axis=0), error


class UserModel(ArraysOnly):
    """A module that maps one `(observation, action, successor)` to `(bonus, loss)`."""

    @classmethod
    def create(
        cls, model: ModuleLike, features: int, actions: int, rng: np.random.Generator
    ) -> Self:
        sizes = {"features": features, "actions": actions}
        module = build_module(model, "curiosity_model", sizes, rng)
        sample = (np.zeros(size, np.float32) for size in (features, actions, features))
        shapes = jax.tree.map(jnp.shape, eqx.filter_eval_shape(module, *sample))
        if shapes != ((), ()):
            raise InputError(
                "For one transition, curiosity_model must return two numbers, (bonus, loss), but "
                f"it returns shapes {shapes}."
            )
        return cls(module)  # type: ignore[call-arg]

    def __call__(self, *transition: Array) -> tuple[Array, Array]:
        return jax.vmap(self.module)(*transition)


BonusModel = MLP | Ensemble | UserModel
"""An MLP's bonus is its prediction error, ½‖f(x) − y‖² divided by the length of y."""


def bonus_and_loss(
    model: BonusModel, batch: CuriosityBatch
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    samples = [x.reshape(batch.valid.size, -1) for x in batch.arrays]
    bonus, loss = _prediction_error(model, *samples) if isinstance(model, MLP) else model(*samples)
    return bonus.reshape(batch.valid.shape), loss.reshape(batch.valid.shape)


def _prediction_error(model: MLP, x: Array, y: Array) -> tuple[Array, Array]:
    error = 0.5 * jnp.mean((model.apply_transposed(x.T) - y.T) ** 2, axis=0)
    return error, error


def model_loss(model: BonusModel, batch: CuriosityBatch) -> Float[Array, ""]:
    return masked_mean(bonus_and_loss(model, batch)[1], batch.valid)
