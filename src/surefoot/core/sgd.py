"""Many gradient steps in one compiled loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import ArrayLike, Integer

from surefoot.core.arrays import Array

Loss = Callable[[Any, Any], tuple[tuple[Any, ...], Any]]
"""From weights and a minibatch to figures, the loss first, and whether to stop (None for never)."""


class SGDState(NamedTuple):
    weights: Any
    optimizer: optax.OptState
    seen: Any
    """Minibatches looked at. One that stops the descent is among them, but takes no step."""
    stopped: Any
    sums: Any
    """Of each figure over the minibatches seen."""

    def means(self) -> np.ndarray:
        return np.asarray(self.sums) / int(self.seen)


def minibatch_indices(
    rng: np.random.Generator, shape: tuple[int, ...], *, size: int, epochs: int, length: int = 0
) -> np.ndarray:
    """For each gradient step, `size` indices into a flattened (time, envs) rollout.

    Each epoch uses every sample once. With a `length`, a minibatch has shape (length, sequences),
    and each column is consecutive steps of one environment.
    """
    span = length or 1
    indices = np.arange(shape[0] * shape[1], dtype=np.uint32).reshape(-1, span, shape[1])
    order = rng.permuted(np.tile(indices[:, 0].ravel(), (epochs, 1)), axis=1)
    order = order.reshape(-1, size // span)
    return order[:, None, :] + indices[0, :, :1] if length else order


def minibatch_sgd(
    loss: Loss,
    weights: Any,
    transform: optax.GradientTransformation,
    state: optax.OptState,
    rollout: Any,
    order: Integer[Array, "steps *minibatch"],
    *,
    figures: int,
    lr_scale: ArrayLike = 1.0,
) -> SGDState:
    """A step for each minibatch in `order`. The leaves of `rollout` start with (time, envs)."""
    samples = jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), rollout)

    def objective(weights: Any, minibatch: Any) -> tuple[Array, Any]:
        measured, stop = loss(weights, minibatch)
        return measured[0], (jnp.stack(measured), stop)

    def step(now: SGDState) -> SGDState:
        minibatch = jax.tree.map(lambda x: x[order[now.seen]], samples)
        gradient, (measured, stop) = jax.grad(objective, has_aux=True)(now.weights, minibatch)
        change, state = transform.update(gradient, now.optimizer, now.weights)
        weights = jax.tree.map(lambda w, c: w + lr_scale * c, now.weights, change)
        if stop is not None:
            weights, state = optax.tree.where(stop, (now.weights, now.optimizer), (weights, state))
        stopped = now.stopped if stop is None else stop
        return SGDState(weights, state, now.seen + 1, stopped, now.sums + measured)

    start = SGDState(weights, state, jnp.uint32(0), False, jnp.zeros(figures))
    return jax.lax.while_loop(lambda now: (now.seen < len(order)) & ~now.stopped, step, start)
