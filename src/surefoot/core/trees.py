"""Pytrees as `jax.jit` and as files want them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Raveled:
    """A pytree as one vector for each dtype. XLA compiles a kernel for each array that it moves."""

    vectors: dict[str, Array]
    layout: tuple[tuple[str, tuple[int, ...]], ...] = field(metadata={"static": True})
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "Raveled":
        leaves, structure = jax.tree.flatten(tree)
        layout = tuple((leaf.dtype.name, leaf.shape) for leaf in leaves)
        parts = defaultdict(list)
        for leaf in leaves:
            parts[leaf.dtype.name].append(leaf.ravel())
        return cls({name: jnp.concatenate(each) for name, each in parts.items()}, layout, structure)

    def unravel(self) -> PyTree:
        """Any axes that the vectors have gained in front stay in front."""
        leaves, starts = [], dict.fromkeys(self.vectors, 0)
        for name, shape in self.layout:
            vector, size = self.vectors[name], math.prod(shape)
            part = vector[..., starts[name] : starts[name] + size]
            leaves.append(part.reshape(*vector.shape[:-1], *shape))
            starts[name] += size
        return jax.tree.unflatten(self.structure, leaves)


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


def stack(trees: Sequence[Tree]) -> Tree:
    """One tree of NumPy arrays, whose first axis runs over `trees`."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack(tree: Tree) -> list[Tree]:
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]


def to_arrays(tree: PyTree, prefix: str) -> dict[str, np.ndarray]:
    """The leaves of `tree` by dotted path."""
    return {
        _name(prefix, path): np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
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
        if is_key(leaf):
            return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(leaf))
        return array

    return jax.tree.map_with_path(restore, like)


def _name(prefix: str, path: KeyPath) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}"


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
