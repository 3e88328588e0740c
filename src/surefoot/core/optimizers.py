"""Optax optimisers with gradient clipping, over one group of weights or several."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from surefoot.base.errors import InputError

UserOptimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[float], optax.GradientTransformation]
)
"""A ready optimiser, or a function from a learning rate to one, such as `optax.adamw`."""


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimiser by value, so that equal ones share their compiled code."""

    learning_rate: float
    max_gradient_norm: float | None
    critic_learning_rate: float | None = None
    """If set, weights under an attribute named `critic` get their own optimiser and clipping."""
    user: UserOptimizer | None = None

    def init(self, weights: Any) -> optax.OptState:
        init = self.build().init
        if self.user is not None:
            return jax.jit(init)(weights)
        # Adam starts from zeros, which is not worth a compilation.
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(init, weights))

    def build(self) -> optax.GradientTransformation:
        if self.critic_learning_rate is None:
            return self._group(self.learning_rate)
        if isinstance(self.user, optax.GradientTransformation):
            raise InputError(
                f"critic_learning_rate={self.critic_learning_rate} cannot apply to an optimizer "
                "whose rate is already set. Pass a function of the rate, such as optax.adamw."
            )
        rates = {"policy": self.learning_rate, "critic": self.critic_learning_rate}
        return optax.partition({name: self._group(rate) for name, rate in rates.items()}, _labels)

    def _group(self, rate: float) -> optax.GradientTransformation:
        norm = self.max_gradient_norm
        clip = optax.identity() if norm is None else optax.clip_by_global_norm(norm)
        if self.user is None:
            # Adam is elementwise, so one long vector does: it halves the compile time.
            return optax.flatten(optax.chain(clip, optax.adam(rate, eps=1e-5)))
        optimizer = self.user(rate) if callable(self.user) else self.user
        if not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(
                f"optimizer={self.user!r} must be an Optax optimiser or a function from a "
                "learning rate to one. Try optimizer=optax.adamw."
            )
        return optax.chain(clip, optimizer)


def _labels(weights: Any) -> Any:
    def label(path: tuple[Any, ...], _: Any) -> str:
        return "critic" if jax.tree_util.GetAttrKey("critic") in path else "policy"

    labels = jax.tree.map_with_path(label, weights)
    if "critic" not in jax.tree.leaves(labels):
        raise InputError(
            "critic_learning_rate is set, but the network has no attribute named `critic`. "
            "Keep the value function's weights under that name, or leave the rate unset."
        )
    return labels
