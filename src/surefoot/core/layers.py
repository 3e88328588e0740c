"""Layers over any leading batch axes.

Weights are drawn with NumPy: JAX would compile a program for each shape first, which takes
longer than a short run trains.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from surefoot.core.arrays import Array, namespace

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
    "silu": jax.nn.silu,
}


def orthogonal(rng: np.random.Generator, rows: int, columns: int, gain: float) -> np.ndarray:
    """A uniformly drawn matrix with orthogonal rows or columns (Saxe et al. 2014)."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= gain * np.sign(np.diag(r))
    return np.ascontiguousarray(q if rows >= columns else q.T, np.float32)


class Dense(NamedTuple):
    weight: Float[Array, "outputs inputs"]
    bias: Float[Array, " outputs"]

    @classmethod
    def create(
        cls, rng: np.random.Generator, inputs: int, outputs: int, gain: float = math.sqrt(2)
    ) -> Self:
        return cls(orthogonal(rng, outputs, inputs, gain), np.zeros(outputs, np.float32))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return x @ self.weight.T + self.bias

    def apply_transposed(self, x: Float[Array, "inputs batch"]) -> Float[Array, "outputs batch"]:
        """The faster layout on a CPU, whose vectors then run along the batch."""
        if x.shape[1] < 16:  # Too short to fill them, as when a few environments act.
            return self(x.T).T
        return _product(self.weight, x) + self.bias[:, None]

    def rows_to_columns(self, x: Float[Array, "batch inputs"]) -> Float[Array, "outputs batch"]:
        """For a first layer, which starts that layout. It transposes whichever side is smaller."""
        outputs, inputs = self.weight.shape
        if inputs <= outputs or len(x) < 16:
            return self.apply_transposed(x.T)
        return _product_of_rows(self.weight, x.T) + self.bias[:, None]


@jax.custom_vjp
def _product(weight: Array, x: Array) -> Array:
    return weight @ x


def _product_gradient(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """The usual gradient. XLA on a CPU takes twice as long over a product whose left side is
    transposed, so the barrier makes it transpose that small matrix first."""
    weight, x = saved
    transposed, cotangent = jax.lax.optimization_barrier((weight.T, cotangent))
    if len(cotangent) < 16:  # It also repacks the right side, which had better be the narrow one.
        return jax.lax.optimization_barrier(x @ cotangent.T).T, transposed @ cotangent
    return cotangent @ x.T, transposed @ cotangent


_product.defvjp(lambda weight, x: (weight @ x, (weight, x)), _product_gradient)


@jax.custom_vjp
def _product_of_rows(weight: Array, x: Array) -> Array:
    """`weight @ x`, where `x` is a transposed view. The barriers keep XLA from undoing this."""
    return jax.lax.optimization_barrier(x.T @ jax.lax.optimization_barrier(weight.T)).T


_product_of_rows.defvjp(lambda w, x: (_product_of_rows(w, x), (w, x)), _product_gradient)


def dense_stack(rng: np.random.Generator, sizes: Sequence[int]) -> tuple[Dense, ...]:
    return tuple(Dense.create(rng, inputs, outputs) for inputs, outputs in pairwise(sizes))


class MLP(NamedTuple):
    """Dense layers with a ReLU between them."""

    layers: tuple[Dense, ...]

    @classmethod
    def create(cls, rng: np.random.Generator, sizes: Sequence[int], gain: float = 1.0) -> Self:
        """`gain` is that of the output layer."""
        return cls((*dense_stack(rng, sizes[:-1]), Dense.create(rng, sizes[-2], sizes[-1], gain)))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        for layer in self.layers[:-1]:
            x = namespace(x, layer.weight).maximum(layer(x), 0)
        return self.layers[-1](x)

    def apply_transposed(self, x: Float[Array, "inputs batch"]) -> Float[Array, "outputs batch"]:
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer.apply_transposed(x))
        return self.layers[-1].apply_transposed(x)


class LSTM(NamedTuple):
    """An LSTM whose recurrent state is one row, h and then c. Gates go i, f, g, o."""

    input: Dense
    recurrent: Float[Array, "gates size"]

    @classmethod
    def create(cls, rng: np.random.Generator, inputs: int, size: int) -> Self:
        # A gain of 2 gives each of the four gates the scale of a square orthogonal matrix.
        return cls(Dense.create(rng, inputs, 4 * size, 2.0), orthogonal(rng, 4 * size, size, 1.0))

    def __call__(
        self,
        x: Float[Array, "*batch inputs"],
        carry: Float[Array, "*envs carry"],
        done: Bool[Array, "time *envs"] | None = None,
    ) -> tuple[Float[Array, "*batch size"], Float[Array, "*envs carry"]]:
        """One step; or, given `done`, a sequence whose carry is reset after each episode."""
        input_gates = self.input(x)  # For all of a sequence at once, outside the loop.
        state: tuple[Array, ...] = tuple(jnp.split(carry, 2, axis=-1))
        if done is None:
            state = self._cell(state, input_gates)
            return state[0], jnp.concatenate(state, axis=-1)

        def step(
            state: tuple[Array, ...], inputs: tuple[Array, Array]
        ) -> tuple[tuple[Array, ...], Array]:
            input_gates, done = inputs
            state = self._cell(state, input_gates)
            return tuple(reset_carry(part, done) for part in state), state[0]

        state, outputs = jax.lax.scan(step, state, (input_gates, done))
        return outputs, jnp.concatenate(state, axis=-1)

    def _cell(self, state: tuple[Array, ...], input_gates: Array) -> tuple[Array, Array]:
        output, cell = state
        i, f, g, o = jnp.split(input_gates + output @ self.recurrent.T, 4, axis=-1)
        cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(cell), cell


def reset_carry(
    carry: Float[Array, "*envs carry"], done: Bool[Array, "*envs"]
) -> Float[Array, "*envs carry"]:
    return jnp.where(done[..., None], 0.0, carry)
