"""Optax optimisers with gradient clipping, over one group of weights or two."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self, TypeAlias

import jax
import numpy as np
import optax

from surefoot.base.errors import InputError
from surefoot.core.arrays import PyTree, Scalar

UserOptimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[float], optax.GradientTransformation]
)
"""A ready optimiser, or a function from a learning rate to one, such as `optax.adamw`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OptimizerSpec:
    """An optimiser as a pytree, so that its hyperparameters can be traced. By default, Adam."""

    learning_rate: Scalar
    max_gradient_norm: Scalar | None
    critic_learning_rate: Scalar | None = None
    """If set, weights under an attribute named `critic` get their own optimiser and clipping."""
    custom: tuple[optax.GradientTransformation, ...] = field(default=(), metadata={"static": True})
    """The user's optimiser for each group. Their code needs a plain number, so its rate is set."""

    @classmethod
    def of(
        cls,
        learning_rate: float,
        max_gradient_norm: float | None,
        critic_learning_rate: float | None = None,
        *,
        user: UserOptimizer | None,
    ) -> Self:
        rates = [rate for rate in (learning_rate, critic_learning_rate) if rate is not None]
        if len(rates) > 1 and isinstance(user, optax.GradientTransformation):
            raise InputError(
                f"critic_learning_rate={critic_learning_rate} cannot apply to an optimizer "
                "whose rate is already set. Pass a function of the rate, such as optax.adamw."
            )
        custom = () if user is None else tuple(_user_optimizer(user, rate) for rate in rates)
        return cls(learning_rate, max_gradient_norm, critic_learning_rate, custom)

    def init(self, weights: PyTree) -> optax.OptState:
        init = self.build().init
        if self.custom:
            return jax.jit(init)(weights)
        # Adam starts from zeros, which is not worth a compilation.
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(init, weights))

    def build(self) -> optax.GradientTransformation:
        policy = self._group(0, self.learning_rate)
        if self.critic_learning_rate is None:
            return policy
        critic = self._group(1, self.critic_learning_rate)
        return optax.partition({"policy": policy, "critic": critic}, _group_labels)

    def _group(self, index: int, rate: Scalar) -> optax.GradientTransformation:
        norm = self.max_gradient_norm
        clip = optax.identity() if norm is None else optax.clip_by_global_norm(norm)
        if self.custom:
            return optax.chain(clip, self.custom[index])
        # Adam is elementwise, so one long vector does: it halves the compile time.
        return optax.flatten(optax.chain(clip, optax.adam(rate, eps=1e-5)))


def _user_optimizer(user: object, rate: float) -> optax.GradientTransformation:
    optimizer = _call_once(user, rate) if callable(user) else user
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"optimizer={user!r} must be an Optax optimiser or a function from a "
            "learning rate to one. Try optimizer=optax.adamw."
        )
    return optimizer


@lru_cache(maxsize=64)
def _call_once(factory: Callable[[float], object], rate: float) -> object:
    """Optimisers compare by identity, so only the same object shares its compiled code."""
    return factory(rate)


def _group_labels(weights: PyTree) -> PyTree:
    def label(path: tuple[object, ...], _: object) -> str:
        return "critic" if jax.tree_util.GetAttrKey("critic") in path else "policy"

    labels = jax.tree.map_with_path(label, weights)
    if "critic" not in jax.tree.leaves(labels):
        raise InputError(
            "critic_learning_rate is set, but the network has no attribute named `critic`. "
            "Keep the value function's weights under that name, or leave the rate unset."
        )
    return labels
