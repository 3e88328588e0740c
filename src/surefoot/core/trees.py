"""Pytrees as `jax.jit` and as files want them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array, PyTree

Tree = TypeVar("Tree")
ModuleLike = eqx.Module | Callable[[int, int, jax.Array], eqx.Module]
"""A user's module, or a function of two sizes and a key that builds one."""


class ArraysOnly(eqx.Module):
    """Holds any module so that only its arrays are leaves, and plain `jax.jit` accepts it."""

    arrays: PyTree
    rest: tuple[Any, ...] = eqx.field(static=True)

    def __init__(self, module: eqx.Module) -> None:
        self.arrays, others = eqx.partition(module, eqx.is_array)
        leaves, structure = jax.tree.flatten(others)
        self.rest = (structure, tuple(leaves))

    @property
    def module(self) -> Any:
        return eqx.combine(self.arrays, jax.tree.unflatten(*self.rest))


def build_module(source: object, name: str, sizes: dict[str, int], rng: np.random.Generator) -> Any:
    """A user's module: `source` itself, or what it returns given `sizes` and a key."""
    if callable(source) and not isinstance(source, eqx.Module):
        source = source(*sizes.values(), jax.random.key(rng.integers(2**31)))
    if not isinstance(source, eqx.Module) or not callable(source):
        raise InputError(
            f"{name}={source!r} must be a callable Equinox module, or a function "
            f"({', '.join(sizes)}, key) that returns one."
        )
    # Dropout would make the model that is updated differ from the one that acted.
    return eqx.nn.inference_mode(source)


def to_arrays(tree: PyTree, prefix: str) -> dict[str, np.ndarray]:
    """The leaves of `tree` by dotted path."""
    return {
        _name(prefix, path): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def from_arrays(like: Tree, arrays: Mapping[str, np.ndarray], prefix: str) -> Tree:
    """A tree shaped as `like` with the leaves that `to_arrays` saved, all of them and no others."""
    wanted = {name: array.shape for name, array in to_arrays(like, prefix).items()}
    saved = {name: array.shape for name, array in arrays.items() if name.startswith(f"{prefix}.")}
    for name in sorted(wanted.keys() | saved.keys()):
        if wanted.get(name) != saved.get(name):
            raise InputError(
                f"The saved {name} is {saved.get(name, 'absent')}, but here it is "
                f"{wanted.get(name, 'absent')}. Pass the same network, optimizer and environment "
                "that it was trained with."
            )

    def restore(path: KeyPath, leaf: Array) -> Array:
        array = arrays[_name(prefix, path)]
        if _is_key(leaf):
            return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(leaf))
        return array

    return jax.tree.map_with_path(restore, like)


def _name(prefix: str, path: KeyPath) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}"


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
