"""A network and its training. A whole fit is one compiled loop."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from surefoot.blackbox.neural import exploration
from surefoot.blackbox.neural.config import EGLConfig
from surefoot.blackbox.neural.networks import FullyConnected, Network, Spline
from surefoot.blackbox.neural.replay import partners

TABLE_RATE = 0.1


class Recipe(NamedTuple):
    """What is compiled in."""

    explicit: bool
    """EGL learns the gradient itself; IGL learns values, and differentiates them."""
    spline: bool
    huber: bool
    second_order: bool


class Minibatch(NamedTuple):
    first: Any
    second: Any
    weight: Any
    jitter: Any


class Model:
    def __init__(
        self, config: EGLConfig, dim: int, explicit: bool, rng: np.random.Generator
    ) -> None:
        spline = config.network == "spline"
        self._config, self._rng = config, rng
        self.recipe = Recipe(explicit, spline, config.loss == "huber", config.second_order)
        kind = Spline if spline else FullyConnected
        self._initial = kind.create(rng, dim, config.hidden_sizes, dim if explicit else 1)
        self._capacity = config.replay * config.batch
        self._size = min(config.minibatch_size, self._capacity)
        self.reset()

    def reset(self) -> None:
        """Back to the first weights, with no memory in the optimiser."""
        self.network: Network = self._initial
        blank = jax.eval_shape(_adam(self.recipe).init, self._initial)
        self._moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), blank)

    def fit(
        self, free: np.ndarray, targets: np.ndarray, blocks: np.ndarray, radius: float
    ) -> float:
        """Passes over the replay in minibatches. Returns the last one's loss."""
        config, rng, count = self._config, self._rng, len(targets)
        size = min(self._size, count)
        steps = config.passes * (count // size)
        shuffled = rng.permuted(np.tile(np.arange(count), (config.passes, 1)), axis=1)
        first = shuffled[:, : count // size * size].reshape(steps, size)
        second = partners(first, blocks, rng) if self.recipe.explicit else first
        weight = np.ones(first.shape)
        if config.optimistic:
            weight = np.minimum(targets[first], targets[second]) <= np.median(targets)
        jitter = None
        if config.perturbation and self.recipe.explicit:
            jitter = exploration.ball(rng, first.size, free.shape[1]).reshape(steps, size, -1)
            jitter *= config.perturbation * radius

        # Padded to the shapes of a full replay, so that it is compiled once.
        full = config.passes * (self._capacity // self._size), self._size
        plan = jax.tree.map(partial(_padded, shape=full), Minibatch(first, second, weight, jitter))
        data = (_padded(each, (self._capacity,)) for each in (free, targets))
        self.network, self._moments, loss = _fit(
            self.recipe, self.network, self._moments, *data, plan, steps, config.learning_rate
        )
        return float(loss)

    def gradient(self, free: np.ndarray, network: Network | None = None) -> np.ndarray:
        """For rows of points; a component that is not finite reads as 0."""
        found = np.asarray(_gradient(self.recipe, network or self.network, free.astype("f")), float)
        return np.where(np.isfinite(found), found, 0.0)

    def value(self, free: np.ndarray, network: Network | None = None) -> np.ndarray:
        """IGL's prediction, normalised."""
        return np.asarray(_output(network or self.network, free.astype("f")), float)[:, 0]


def errors(recipe: Recipe, network: Network, free: Any, targets: Any, batch: Minibatch) -> Any:
    here = free[batch.first]
    if not recipe.explicit:
        return _output(network, here)[:, 0] - targets[batch.first]
    step = free[batch.second] - here
    anchor = here + step / 2 if recipe.second_order else here
    anchor = anchor if batch.jitter is None else anchor + batch.jitter
    predicted = (_output(network, anchor) * step).sum(axis=1)
    return predicted - (targets[batch.second] - targets[batch.first])


@jax.jit
def _output(network: Network, free: Any) -> Any:
    return network(jnp.tanh(free))


@partial(jax.jit, static_argnums=0)
def _gradient(recipe: Recipe, network: Network, free: Any) -> Any:
    if recipe.explicit:
        return _output(network, free)
    return jax.grad(lambda free: _output(network, free).sum())(free)


@partial(jax.jit, static_argnums=0)
def _fit(
    recipe: Recipe,
    network: Network,
    moments: Any,
    free: Any,
    targets: Any,
    plan: Minibatch,
    steps: int,
    rate: float,
) -> Any:
    def loss(network: Network, batch: Minibatch) -> Any:
        error = errors(recipe, network, free, targets, batch)
        total = (batch.weight * (optax.huber_loss(error) if recipe.huber else error**2)).sum()
        return total if recipe.spline else total / jnp.maximum(batch.weight.sum(), 1)

    def step(index: Any, carry: Any) -> Any:
        network, moments, _ = carry
        value, gradient = jax.value_and_grad(loss)(network, jax.tree.map(lambda x: x[index], plan))
        change: Any
        new: Any
        change, new = _adam(recipe).update(gradient, moments)
        moved = jax.tree.map(lambda x, dx: x - rate * dx, network, change)
        if recipe.spline:  # Sparse Adam: a knot that the minibatch did not touch stays as it was.
            keep: Any = partial(jnp.where, (gradient.tables == 0).all(axis=-1, keepdims=True))
            moved = moved._replace(tables=network.tables - TABLE_RATE * keep(0, change.tables))
            mu = new.mu._replace(tables=keep(moments.mu.tables, new.mu.tables))
            nu = new.nu._replace(tables=keep(moments.nu.tables, new.nu.tables))
            new = new._replace(mu=mu, nu=nu)
        return moved, new, value

    return jax.lax.fori_loop(0, steps, step, (network, moments, jnp.zeros((), jnp.float32)))


def _adam(recipe: Recipe) -> optax.GradientTransformation:
    if recipe.spline:
        return optax.scale_by_adam(eps=1e-4)
    return optax.flatten(optax.scale_by_adam(eps=1.5e-4))


def _padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    dtype = np.int32 if array.dtype.kind == "i" else np.float32
    padded = np.zeros(shape + array.shape[len(shape) :], dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
