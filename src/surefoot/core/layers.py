"""Layers over any leading batch axes.

Weights are drawn with NumPy: JAX would compile a program for each shape first, which takes
longer than a short run trains.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from surefoot.core.arrays import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
    "silu": jax.nn.silu,
}


def orthogonal(rng: np.random.Generator, rows: int, columns: int, gain: float) -> Any:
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
        bias: Any = np.zeros(outputs, np.float32)
        return cls(orthogonal(rng, outputs, inputs, gain), bias)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return x @ self.weight.T + self.bias

    def apply_transposed(self, x: Float[Array, "inputs batch"]) -> Any:
        """The faster layout on a CPU, whose vectors then run along the batch."""
        if x.shape[1] <= 16:  # Too short to fill them, as when a few environments act.
            return self(x.T).T
        return _product(self.weight, x) + self.bias[:, None]


@jax.custom_vjp
def _product(weight: Array, x: Array) -> Array:
    return weight @ x


def _product_gradient(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """The usual gradient. XLA on a CPU takes twice as long over a product whose left side is
    transposed, so the barrier makes it transpose that small matrix first."""
    weight, x = saved
    transposed, cotangent = jax.lax.optimization_barrier((weight.T, cotangent))
    return cotangent @ x.T, transposed @ cotangent


_product.defvjp(lambda weight, x: (weight @ x, (weight, x)), _product_gradient)


def dense_stack(rng: np.random.Generator, sizes: Sequence[int]) -> tuple[Dense, ...]:
    return tuple(Dense.create(rng, inputs, outputs) for inputs, outputs in pairwise(sizes))


class LSTM(NamedTuple):
    """An LSTM whose memory is one row, the output and then the cell. Gates go i, f, g, o."""

    input: Dense
    recurrent: Float[Array, "gates size"]

    @classmethod
    def create(cls, rng: np.random.Generator, inputs: int, size: int) -> Self:
        # A gain of 2 gives each of the four gates the spread of a square orthogonal matrix.
        return cls(Dense.create(rng, inputs, 4 * size, 2.0), orthogonal(rng, 4 * size, size, 1.0))

    def __call__(
        self,
        x: Float[Array, "*batch inputs"],
        memory: Float[Array, "*envs memory"],
        ended: Bool[Array, "time *envs"] | None = None,
    ) -> tuple[Float[Array, "*batch size"], Float[Array, "*envs memory"]]:
        """One step; or, given `ended`, a sequence whose memory is wiped after each episode."""
        drive = self.input(x)  # For all of a sequence at once, outside the loop.
        state = tuple(jnp.split(memory, 2, axis=-1))
        if ended is None:
            state = self._cell(state, drive)
            return state[0], jnp.concatenate(state, axis=-1)

        def step(state: tuple[Array, ...], now: tuple[Array, Array]) -> tuple[Any, Array]:
            state = self._cell(state, now[0])
            return tuple(reset_carry(part, now[1]) for part in state), state[0]

        state, outputs = jax.lax.scan(step, state, (drive, ended))
        return outputs, jnp.concatenate(state, axis=-1)

    def _cell(self, state: tuple[Array, ...], drive: Array) -> tuple[Array, Array]:
        output, cell = state
        i, f, g, o = jnp.split(drive + output @ self.recurrent.T, 4, axis=-1)
        cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(cell), cell


def reset_carry(
    memory: Float[Array, "*envs memory"], ended: Bool[Array, "*envs"]
) -> Float[Array, "*envs memory"]:
    return jnp.where(ended[..., None], 0.0, memory)


class ConvNet(NamedTuple):
    """Two strided convolutions and a dense layer, all ReLU, sized as in Mnih et al. 2013."""

    kernels: tuple[Dense, ...]
    """Weights have shape (height, width, inputs, outputs); the stride is half the height."""
    output: Dense

    @classmethod
    def create(cls, rng: np.random.Generator, shape: tuple[int, ...], features: int = 128) -> Self:
        height, width, channels = shape
        kernels = []
        for side, outputs in ((8 if min(height, width) >= 48 else 4, 16), (4, 32)):
            flat = Dense.create(rng, side * side * channels, outputs)
            kernels.append(Dense(flat.weight.T.reshape(side, side, channels, outputs), flat.bias))
            height, width = ((length - side) // (side // 2) + 1 for length in (height, width))
            channels = outputs
        return cls(tuple(kernels), Dense.create(rng, height * width * channels, features))

    def __call__(
        self, image: Float[Array, "*batch height width channels"]
    ) -> Float[Array, "*batch features"]:
        x = image.reshape(-1, *image.shape[-3:])
        for kernel in self.kernels:
            x = jax.nn.relu(_convolve(kernel, x))
        return jax.nn.relu(self.output(x.reshape(*image.shape[:-3], -1)))


def _convolve(kernel: Dense, x: Float[Array, "batch height width channels"]) -> Array:
    """As one matrix product, since XLA's convolutions on a CPU are ten times slower in a loop.

    The image is cut into tiles of one stride, so that every window is two by two tiles.
    """
    stride, outputs = len(kernel.weight) // 2, len(kernel.bias)
    count, rows, columns = len(x), x.shape[1] // stride, x.shape[2] // stride
    tiles = x[:, : rows * stride, : columns * stride].reshape(count, rows, stride, columns, -1)
    tiles = tiles.swapaxes(2, 3).reshape(count, rows, columns, -1)
    corners = [tiles[:, i : rows - 1 + i, j : columns - 1 + j] for i in (0, 1) for j in (0, 1)]
    weight = kernel.weight.reshape(2, stride, 2, -1, outputs).swapaxes(1, 2).reshape(-1, outputs)
    windows = jnp.concatenate(corners, axis=-1)
    products = windows.reshape(-1, len(weight)) @ weight
    return products.reshape(*windows.shape[:-1], outputs) + kernel.bias
