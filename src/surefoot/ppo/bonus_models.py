"""The models whose surprise is paid as a bonus. Each maps arrays to (bonus, loss) per sample."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array
from surefoot.core.layers import Dense, dense_stack
from surefoot.core.statistics import masked_mean
from surefoot.core.trees import ArraysOnly, build_module

ModelLike = eqx.Module | Callable[[int, int, Any], eqx.Module] | str
"""A module, a function `(features, actions, key)` that builds one, or the name of either."""


class Lesson(NamedTuple):
    """What a model scores and learns from."""

    arrays: tuple[Float[Array, "*batch _"], ...]
    valid: Bool[Array, "*batch"]


class Regressor(NamedTuple):
    """A ReLU network; its bonus is its error, ½‖f(x) − y‖² divided by the length of y."""

    layers: tuple[Dense, ...]

    @classmethod
    def create(cls, rng: np.random.Generator, sizes: Sequence[int]) -> Self:
        return cls(
            (*dense_stack(rng, sizes[:-1]), Dense.create(rng, sizes[-2], sizes[-1], gain=1.0))
        )

    def predict(self, x: Float[Array, "samples inputs"]) -> Float[Array, "outputs samples"]:
        x = x.T
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer.apply_transposed(x))
        return self.layers[-1].apply_transposed(x)

    def __call__(self, x: Array, y: Array) -> tuple[Array, Array]:
        error = 0.5 * jnp.mean((self.predict(x) - y.T) ** 2, axis=0)
        return error, error


class Ensemble(NamedTuple):
    """Regressors that are paid for disagreeing (Pathak, Gandhi and Gupta 2019).

    On pure noise each learns the mean, so the error stays but the disagreement goes.
    """

    members: Regressor
    """Stacked along a first axis."""

    @classmethod
    def create(cls, rng: np.random.Generator, sizes: Sequence[int], count: int) -> Self:
        members = [Regressor.create(rng, sizes) for _ in range(count)]
        return cls(jax.tree.map(lambda *leaves: np.stack(leaves), *members))

    def __call__(self, x: Array, y: Array) -> tuple[Array, Array]:
        guesses = jax.lax.map(lambda member: member.predict(x), self.members)
        return jnp.var(guesses, axis=0).mean(axis=0), 0.5 * jnp.mean((guesses - y.T) ** 2, (0, 1))


class UserModel(ArraysOnly):
    """A module that maps one `(observation, action, successor)` to `(bonus, loss)`."""

    @classmethod
    def adopt(
        cls, model: Any, features: int, actions: int, rng: np.random.Generator
    ) -> "UserModel":
        module = build_module(
            model, "curiosity_model", {"features": features, "actions": actions}, rng
        )
        sample = (np.zeros(size, np.float32) for size in (features, actions, features))
        shapes = jax.tree.map(jnp.shape, eqx.filter_eval_shape(module, *sample))
        if shapes != ((), ()):
            raise InputError(
                "For one transition, curiosity_model must return two numbers, (bonus, loss), but "
                f"it returns shapes {shapes}."
            )
        return cls(module)  # type: ignore[call-arg]

    def __call__(self, *transition: Array) -> Any:
        return jax.vmap(self.module)(*transition)


BonusModel = Regressor | Ensemble | UserModel


def apply_model(model: BonusModel, lesson: Lesson) -> tuple[Array, Array]:
    bonus, loss = model(*(x.reshape(lesson.valid.size, -1) for x in lesson.arrays))
    return bonus.reshape(lesson.valid.shape), loss.reshape(lesson.valid.shape)


def model_loss(model: BonusModel, lesson: Lesson) -> Float[Array, ""]:
    return masked_mean(apply_model(model, lesson)[1], lesson.valid)
