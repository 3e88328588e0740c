"""The built-in convolutional networks, from an image to its features."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.base.checks import require
from surefoot.core.arrays import Array
from surefoot.core.convolution import convolve
from surefoot.core.layers import Dense

NATURE_MIN_SIDE = 36
_SAME = ((1, 1), (1, 1))

Image = Float[Array, "*batch height width channels"]


class ConvNet(NamedTuple):
    """Strided convolutions and a dense layer, all ReLU."""

    kernels: tuple[Dense, ...]
    """Weights have shape (height, width, inputs, outputs). The stride is half the height."""
    output: Dense

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        layers: Sequence[tuple[int, int]],
        features: int,
    ) -> Self:
        """`layers` has each kernel's side and its number of outputs."""
        height, width, channels = shape
        kernels = []
        for side, outputs in layers:
            kernels.append(_kernel(rng, side, channels, outputs))
            height, width = ((length - side) // (side // 2) + 1 for length in (height, width))
            channels = outputs
        return cls(tuple(kernels), Dense.create(rng, height * width * channels, features))

    def __call__(self, image: Image) -> Float[Array, "*batch features"]:
        x = image.reshape(-1, *image.shape[-3:])
        for weight, bias in self.kernels:
            x = jax.nn.relu(convolve(x, weight, (len(weight) // 2,) * 2) + bias)
        return jax.nn.relu(self.output(x.reshape(*image.shape[:-3], -1)))


class ImpalaNet(NamedTuple):
    """The residual network of Espeholt et al. (2018), without its LSTM."""

    stages: tuple[tuple[Dense, ...], ...]
    """Each has a convolution, which is max-pooled, and two for each of two residual blocks."""
    output: Dense

    @classmethod
    def create(cls, rng: np.random.Generator, shape: tuple[int, ...]) -> Self:
        height, width, channels = shape
        stages = []
        for outputs in (16, 32, 32):
            first = _kernel(rng, 3, channels, outputs, gain=1.0)
            # With no normalisation, each block has to start close to the identity.
            blocks = (_kernel(rng, 3, outputs, outputs, gain) for gain in (math.sqrt(2), 0.1) * 2)
            stages.append((first, *blocks))
            height, width, channels = math.ceil(height / 2), math.ceil(width / 2), outputs
        return cls(tuple(stages), Dense.create(rng, height * width * channels, 256))

    def __call__(self, image: Image) -> Float[Array, "*batch features"]:
        def same(layer: Dense, x: Array) -> Array:
            return convolve(x, layer.weight, (1, 1), _SAME) + layer.bias

        x = image.reshape(-1, *image.shape[-3:])
        for first, *blocks in self.stages:
            x = _max_pool(same(first, x))
            for inner, outer in zip(blocks[::2], blocks[1::2], strict=True):
                x = x + same(outer, jax.nn.relu(same(inner, jax.nn.relu(x))))
        return jax.nn.relu(self.output(jax.nn.relu(x).reshape(*image.shape[:-3], -1)))


Encoder = ConvNet | ImpalaNet


def create_encoder(rng: np.random.Generator, cnn: str, shape: tuple[int, ...]) -> Encoder:
    """The small one is sized after Mnih et al. (2013), and nature is that of Mnih et al. (2015)."""
    side = min(shape[:2])
    if cnn == "impala":
        return ImpalaNet.create(rng, shape)
    if cnn == "small":
        return ConvNet.create(rng, shape, [(8 if side >= 48 else 4, 16), (4, 32)], 128)
    rule = f"have images of {NATURE_MIN_SIDE} pixels a side or more, not {shape[0]} x {shape[1]}"
    require(side >= NATURE_MIN_SIDE, "cnn", cnn, rule, "small")
    return ConvNet.create(rng, shape, [(8, 32), (4, 64), (3, 64)], 512)


def _kernel(
    rng: np.random.Generator, side: int, inputs: int, outputs: int, gain: float = math.sqrt(2)
) -> Dense:
    flat = Dense.create(rng, side * side * inputs, outputs, gain)
    return Dense(flat.weight.T.reshape(side, side, inputs, outputs), flat.bias)


def _max_pool(x: Array) -> Array:
    """Over 3 x 3 pixels with a stride of 2. The gradient of XLA's own is slow on a CPU."""
    x = jnp.pad(x, ((0, 0), *_SAME, (0, 0)), constant_values=-np.inf)
    for axis in (1, 2):
        end = x.shape[axis] - 2
        shifted = [jax.lax.slice_in_dim(x, shift, end + shift, 2, axis) for shift in range(3)]
        x = jnp.maximum(jnp.maximum(shifted[0], shifted[1]), shifted[2])
    return x
