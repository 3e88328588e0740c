"""The networks of EGL and IGL, and their training. A whole fit is one compiled loop.

A network's input is tanh(u), which is the point's position in the trust region, in [-1, 1]^dim.
"""

import math
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, Int

from surefoot.blackbox.config import EGLConfig
from surefoot.core.arrays import Array, PyTree
from surefoot.core.layers import MLP, Dense, dense_stack

KNOTS = 21
EMBEDDING_SIZE = 32
SPLINE_LEARNING_RATE = 0.1


class SplineNetwork(NamedTuple):
    """Each variable is embedded by a linear spline of its own, and attention mixes them."""

    tables: Float[Array, "dim knots embedding"]
    attention: tuple[Dense, ...]
    """The query, key, value and output projections."""
    first: Dense
    residual_blocks: tuple[tuple[Dense, Dense], ...]
    last: Dense

    @classmethod
    def create(cls, rng: np.random.Generator, dim: int, width: int, outputs: int) -> Self:
        dense = partial(Dense.create, rng, gain=1.0)
        return cls(
            tables=rng.standard_normal((dim, KNOTS, EMBEDDING_SIZE), np.float32),
            attention=tuple(dense(EMBEDDING_SIZE, EMBEDDING_SIZE) for _ in range(4)),
            first=dense(EMBEDDING_SIZE + dim, width),
            residual_blocks=tuple((dense(width, width), dense(width, width)) for _ in range(2)),
            last=dense(width, outputs, gain=0.1),
        )

    def embed(self, x: Float[Array, "batch dim"]) -> Float[Array, "batch dim embedding"]:
        position = (jnp.minimum(x, 0.999) + 1) * (KNOTS - 1) / 2
        knot = jnp.floor(position).astype(int)
        fraction = (position - knot)[..., None]
        tables, variable = jnp.asarray(self.tables), jnp.arange(x.shape[1])
        return (1 - fraction) * tables[variable, knot] + fraction * tables[variable, knot + 1]

    def __call__(self, x: Float[Array, "batch dim"]) -> Float[Array, "batch outputs"]:
        relu = jax.nn.relu
        embedded = self.embed(x)
        *projections, output = self.attention
        query, key, value = (projection(relu(embedded)) for projection in projections)
        attended = jax.nn.softmax(query @ key.mT / math.sqrt(EMBEDDING_SIZE)) @ value
        pooled = (embedded + output(relu(attended))).mean(axis=1)
        hidden = self.first(jnp.concatenate([pooled, x], axis=1))
        for inner, outer in self.residual_blocks:
            hidden = hidden + outer(relu(inner(relu(hidden))))
        return self.last(relu(hidden))


Network = MLP | SplineNetwork


class Minibatches(NamedTuple):
    """Pairs of indices into the replay buffer, for each step of a fit or for one step."""

    first: Int[Array, "*steps pairs"]
    second: Int[Array, "*steps pairs"]
    weight: Float[Array, "*steps pairs"]
    perturbation: Float[Array, "*steps pairs dim"] | None


class NeuralModel:
    """If `explicit`, the network predicts the gradient (EGL); otherwise the value (IGL)."""

    def __init__(
        self, config: EGLConfig, dim: int, explicit: bool, rng: np.random.Generator
    ) -> None:
        self._config, self.explicit, self._rng = config, explicit, rng
        widths, outputs = config.hidden_sizes, dim if explicit else 1
        self._initial_network: Network
        if config.network == "spline":
            self._initial_network = SplineNetwork.create(rng, dim, widths[0], outputs)
        else:
            hidden = dense_stack(rng, (dim, *widths))
            last = Dense.create(rng, widths[-1], outputs, gain=0.1)
            self._initial_network = MLP((*hidden, last))
        self._capacity = config.replay * config.batch
        self._minibatch_size = min(config.minibatch_size, self._capacity)
        self.reset()

    def reset(self) -> None:
        """Go back to the initial weights, and clear Adam's moments."""
        self.network = self._initial_network
        shapes = jax.eval_shape(_adam(self.network).init, self.network)
        self._adam_state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    def fit(
        self,
        u: Float[np.ndarray, "points dim"],
        targets: Float[np.ndarray, " points"],
        batch_sizes: Int[np.ndarray, " batches"],
        radius: float,
    ) -> float:
        """Train on the replay buffer for some epochs, and return the last minibatch's loss."""
        config, rng, count = self._config, self._rng, len(targets)
        size = min(self._minibatch_size, count)
        steps = config.passes * (count // size)
        shuffled = rng.permuted(np.tile(np.arange(count), (config.passes, 1)), axis=1)
        first = shuffled[:, : count // size * size].reshape(steps, size)
        second = sample_partners(first, batch_sizes, rng) if self.explicit else first
        weight = np.ones(first.shape)
        if config.optimistic:
            weight = np.minimum(targets[first], targets[second]) <= np.median(targets)
        perturbation = None
        if config.perturbation and self.explicit:
            perturbation = sample_ball(rng, first.size, u.shape[1]).reshape(steps, size, -1)
            perturbation *= config.perturbation * radius

        # Everything is padded to the shapes of a full buffer, so that the fit is compiled once.
        max_steps = config.passes * (self._capacity // self._minibatch_size)
        pad = partial(_pad, shape=(max_steps, self._minibatch_size))
        self.network, self._adam_state, loss = _train(
            self.network,
            self._adam_state,
            _pad(u, (self._capacity,)),
            _pad(targets, (self._capacity,)),
            jax.tree.map(pad, Minibatches(first, second, weight, perturbation)),
            steps,
            config.learning_rate,
            explicit=self.explicit,
            huber=config.loss == "huber",
            second_order=config.second_order,
        )
        return float(loss)

    def gradient(self, u: Float[np.ndarray, "points dim"]) -> Float[np.ndarray, "points dim"]:
        """The gradient of the normalised value over u. What is not finite reads as 0."""
        predict = _forward if self.explicit else _value_gradient
        gradient = np.asarray(predict(self.network, u.astype(np.float32)), float)
        return np.where(np.isfinite(gradient), gradient, 0.0)

    def value(self, u: Float[np.ndarray, "points dim"]) -> Float[np.ndarray, " points"]:
        """IGL's prediction of the normalised value."""
        return np.asarray(_forward(self.network, u.astype(np.float32)), float)[:, 0]


def sample_partners(
    indices: np.ndarray, batch_sizes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """For each of `indices`, a random index from the same batch of the replay buffer."""
    starts = np.repeat(np.cumsum(batch_sizes) - batch_sizes, batch_sizes)[indices]
    sizes = np.repeat(batch_sizes, batch_sizes)[indices]
    return starts + (rng.random(indices.shape) * sizes).astype(int)


def sample_ball(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    """Offsets in the unit ball, which are uniform in radius and not in volume."""
    return rng.random((count, 1)) * unit_vectors(rng.standard_normal((count, dim)))


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@jax.jit
def _forward(network: Network, u: Float[Array, "points dim"]) -> Float[Array, "points outputs"]:
    x = jnp.tanh(u)
    return network.apply_transposed(x.T).T if isinstance(network, MLP) else network(x)


@jax.jit
def _value_gradient(network: Network, u: Float[Array, "points dim"]) -> Float[Array, "points dim"]:
    return jax.grad(lambda u: _forward(network, u).sum())(u)


@partial(jax.jit, static_argnames=("explicit", "huber", "second_order"))
def _train(
    network: Network,
    adam_state: PyTree,
    u: Float[Array, "points dim"],
    targets: Float[Array, " points"],
    minibatches: Minibatches,
    steps: int,
    learning_rate: float,
    explicit: bool,
    huber: bool,
    second_order: bool,
) -> tuple[Network, PyTree, Float[Array, ""]]:
    def loss(network: Network, batch: Minibatches) -> jax.Array:
        here = u[batch.first]
        if explicit:  # The gradient must predict the difference within each pair.
            offset = u[batch.second] - here
            anchor = here + offset / 2 if second_order else here
            if batch.perturbation is not None:
                anchor = anchor + batch.perturbation
            predicted = (_forward(network, anchor) * offset).sum(axis=1)
            error = predicted - (targets[batch.second] - targets[batch.first])
        else:
            error = _forward(network, here)[:, 0] - targets[batch.first]
        total = (batch.weight * (optax.huber_loss(error) if huber else error**2)).sum()
        return total / jnp.maximum(batch.weight.sum(), 1) if isinstance(network, MLP) else total

    def step(index: int, carry: PyTree) -> PyTree:
        network, state, _ = carry
        batch = jax.tree.map(lambda x: x[index], minibatches)
        value, gradient = jax.value_and_grad(loss)(network, batch)
        updates: PyTree
        new_state: PyTree
        updates, new_state = _adam(network).update(gradient, state)
        new_network = jax.tree.map(lambda x, dx: x - learning_rate * dx, network, updates)
        if isinstance(network, SplineNetwork):  # Sparse Adam: untouched knots stay as they were.
            untouched = (gradient.tables == 0).all(axis=-1, keepdims=True)
            tables = network.tables - SPLINE_LEARNING_RATE * jnp.where(untouched, 0, updates.tables)
            mu = jnp.where(untouched, state.mu.tables, new_state.mu.tables)
            nu = jnp.where(untouched, state.nu.tables, new_state.nu.tables)
            new_network = new_network._replace(tables=tables)
            new_state = new_state._replace(
                mu=new_state.mu._replace(tables=mu), nu=new_state.nu._replace(tables=nu)
            )
        return new_network, new_state, value

    return jax.lax.fori_loop(0, steps, step, (network, adam_state, jnp.zeros((), jnp.float32)))


def _adam(network: Network) -> optax.GradientTransformation:
    if isinstance(network, SplineNetwork):
        return optax.scale_by_adam(eps=1e-4)
    return optax.flatten(optax.scale_by_adam(eps=1.5e-4))


def _pad(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A 32-bit copy whose leading axes are filled up to `shape` with zeros."""
    dtype = np.int32 if array.dtype.kind == "i" else np.float32
    padded = np.zeros(shape + array.shape[len(shape) :], dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
