"""The networks that learn a gradient or a value from a point in [-1, 1]^D."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.core.arrays import Array
from surefoot.core.layers import Dense, dense_stack

KNOTS, EMBEDDING = 21, 32


class FullyConnected(NamedTuple):
    layers: tuple[Dense, ...]

    @classmethod
    def create(cls, rng: np.random.Generator, dim: int, widths: tuple[int, ...], out: int) -> Self:
        return cls((*dense_stack(rng, (dim, *widths)), Dense.create(rng, widths[-1], out, 0.1)))

    def __call__(self, x: Float[Array, "batch dim"]) -> Float[Array, "batch out"]:
        x = x.T
        for layer in self.layers[:-1]:
            x = jax.nn.relu(layer.apply_transposed(x))
        return self.layers[-1].apply_transposed(x).T


class Spline(NamedTuple):
    """Each variable picks an embedding from its own table, and attention mixes them."""

    tables: Float[Array, "dim knots embedding"]
    attention: tuple[Dense, ...]
    """Query, key, value and output."""
    first: Dense
    blocks: tuple[tuple[Dense, ...], ...]
    last: Dense

    @classmethod
    def create(cls, rng: np.random.Generator, dim: int, widths: tuple[int, ...], out: int) -> Self:
        tables: Any = rng.standard_normal((dim, KNOTS, EMBEDDING), np.float32)
        width = widths[0]
        return cls(
            tables,
            tuple(Dense.create(rng, EMBEDDING, EMBEDDING, 1.0) for _ in range(4)),
            Dense.create(rng, EMBEDDING + dim, width, 1.0),
            tuple(tuple(Dense.create(rng, width, width, 1.0) for _ in "ab") for _ in "ab"),
            Dense.create(rng, width, out, 0.1),
        )

    def embed(self, x: Float[Array, "batch dim"]) -> Float[Array, "batch dim embedding"]:
        place = (jnp.minimum(x, 0.999) + 1) * (KNOTS - 1) / 2
        knot, rows = jnp.floor(place).astype(int), jnp.arange(x.shape[1])
        share, tables = (place - knot)[..., None], jnp.asarray(self.tables)
        return (1 - share) * tables[rows, knot] + share * tables[rows, knot + 1]

    def __call__(self, x: Float[Array, "batch dim"]) -> Float[Array, "batch out"]:
        relu, embedded = jax.nn.relu, self.embed(x)
        query, key, value = (layer(relu(embedded)) for layer in self.attention[:3])
        mixed = jax.nn.softmax(query @ key.mT / math.sqrt(EMBEDDING)) @ value
        pooled = (embedded + self.attention[3](relu(mixed))).mean(axis=1)
        hidden = self.first(jnp.concatenate([pooled, x], axis=1))
        for inner, outer in self.blocks:
            hidden = hidden + outer(relu(inner(relu(hidden))))
        return self.last(relu(hidden))


Network = FullyConnected | Spline
