"""Philox 4x32 (Salmon et al. 2011), with the same bits as JAX's, for sharded programs.

JAX's own uses `mulhi`, which XLA's partitioner rejects.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_INCREMENTS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
_ROUNDS = 10


def _wide_product(constant: int, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The high and low words, by long multiplication on 16-bit halves."""
    (a, b), (c, d) = map(np.uint32, divmod(constant, 1 << 16)), (x >> 16, x & 0xFFFF)
    middle = a * d + (b * d >> 16)
    carry = (b * c + (middle & 0xFFFF)) >> 16
    return a * c + (middle >> 16) + carry, np.uint32(constant) * x


def _hash(key: jax.Array, counter: jax.Array, place: int) -> Sequence[jax.Array]:
    """Of the four words that are zero, but for `counter` at `place`."""

    def one_round(index: jax.Array, words: Sequence[jax.Array]) -> Sequence[jax.Array]:
        first, second = key + index.astype(jnp.uint32) * _KEY_INCREMENTS
        (high_0, low_0), (high_2, low_2) = map(_wide_product, _MULTIPLIERS, words[::2])
        return high_2 ^ words[1] ^ first, low_2, high_0 ^ words[3] ^ second, low_0

    words = tuple(counter if i == place else jnp.zeros_like(counter) for i in range(4))
    return jax.lax.fori_loop(0, _ROUNDS, one_round, words)


def _count(shape: Sequence[int]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _fold_in(key: jax.Array, data: jax.Array | int) -> jax.Array:
    return jnp.stack(_hash(key, jnp.asarray(data, jnp.uint32), 3)[:2], axis=-1)


def _random_bits(key: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    words = _hash(key, _count(shape), 1)
    if width == 64:
        return words[0].astype(jnp.uint64) << 32 | words[1]
    return (words[0] ^ words[1] ^ words[2] ^ words[3]).astype(f"uint{width}")


SHARDABLE_PHILOX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl="philox4x32")),
    split=lambda key, shape: _fold_in(key, _count(shape)),
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="shardable_philox4x32",
    tag="phx4s",
)
