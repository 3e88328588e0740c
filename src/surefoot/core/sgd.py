"""Minibatch stochastic gradient descent: many steps in one compiled loop."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Bool, Float, Integer

from surefoot.base.seeds import rng_for
from surefoot.core.arrays import Array, PyTree, Scalar
from surefoot.core.devices import replicate, shard

Loss = Callable[[PyTree, PyTree], tuple[Sequence[Array], Array | None]]
"""From weights and a minibatch to metrics, the loss first, and whether to stop (None for never)."""


class HostKey(NamedTuple):
    """In place of a JAX key, it draws with NumPy, which on a CPU is faster and compiles nothing."""

    seed: int
    counter: int


Key = jax.Array | HostKey


class SGDState(NamedTuple):
    weights: PyTree
    optimizer: optax.OptState
    minibatches: Integer[Array, ""]
    """How many were evaluated. One that stops the descent is among them, but takes no step."""
    stopped: Bool[Array, ""]
    metric_sums: Float[Array, " metrics"]


def minibatch_indices(
    key: Key, purpose: str, shape: tuple[int, ...], *, size: int, epochs: int, length: int = 0
) -> Integer[Array, "steps *minibatch"]:
    """For each gradient step, `size` indices into a flattened (time, envs) rollout.

    Each epoch uses every sample once. With a `length`, a minibatch has shape (length, sequences),
    and each column is consecutive steps of one environment.
    """
    span, (time, envs) = length or 1, shape
    indices = np.arange(time * envs, dtype=np.uint32).reshape(-1, span, envs)
    starts = np.tile(indices[:, 0].ravel(), (epochs, 1))
    order: Array
    if isinstance(key, HostKey):
        order = rng_for(key.seed, purpose, key.counter).permuted(starts, axis=1)
    else:
        key = jax.random.fold_in(key, np.uint32(zlib.crc32(purpose.encode())))
        order = jax.random.permutation(key, starts, axis=1, independent=True)
    order = order.reshape(-1, size // span)
    return order[:, None, :] + indices[0, :, :1] if length else order


def minibatch_sgd(
    loss: Loss,
    weights: PyTree,
    optimizer: optax.GradientTransformation,
    optimizer_state: optax.OptState,
    rollout: PyTree,
    indices: Integer[Array, "steps *minibatch"],
    *,
    metric_count: int,
    lr_scale: Scalar = 1.0,
) -> SGDState:
    """A step for each minibatch in `indices`. The leaves of `rollout` start with (time, envs)."""
    # Under several devices, each takes a part of every minibatch, and their gradients are summed.
    rollout = replicate(rollout)
    samples = jax.tree.map(lambda x: jnp.reshape(x, (len(x) * x.shape[1], *x.shape[2:])), rollout)

    def objective(weights: PyTree, minibatch: PyTree) -> tuple[Array, tuple[Array, Array | None]]:
        metrics, stop = loss(weights, minibatch)
        return metrics[0], (jnp.stack(metrics), stop)

    def step(now: SGDState) -> SGDState:
        chosen = jnp.asarray(indices)[now.minibatches]
        minibatch = shard(jax.tree.map(lambda x: x[chosen], samples), axis=chosen.ndim - 1)
        gradient, (metrics, stop) = jax.grad(objective, has_aux=True)(now.weights, minibatch)
        change, state = optimizer.update(gradient, now.optimizer, now.weights)
        weights = jax.tree.map(lambda w, c: (w + lr_scale * c).astype(w.dtype), now.weights, change)
        if stop is not None:
            weights, state = optax.tree.where(stop, (now.weights, now.optimizer), (weights, state))
        stopped = now.stopped if stop is None else stop
        return SGDState(weights, state, now.minibatches + 1, stopped, now.metric_sums + metrics)

    def continues(now: SGDState) -> Array:
        return (now.minibatches < len(indices)) & ~now.stopped

    start = SGDState(
        weights, optimizer_state, jnp.uint32(0), jnp.bool(False), jnp.zeros(metric_count)
    )
    return jax.lax.while_loop(continues, step, start)
