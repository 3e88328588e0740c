"""Tensors nested in tuples, lists, mappings and dataclasses, as models take and return them."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from surefoot.pruning.devices import rounding_tolerance

TensorTree: TypeAlias = Any
"""Tensors nested in the user's own containers, for which there is no static type."""
Rows: TypeAlias = slice | Tensor | np.ndarray


def map_tensors(fn: Callable[..., Tensor], tree: TensorTree, *others: TensorTree) -> TensorTree:
    """Apply `fn` to each tensor of `tree`, together with those at the same place in `others`."""
    trees = (tree, *others)
    if isinstance(tree, Tensor):
        return fn(*trees)
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf":
        return fn(torch.from_numpy(tree.copy()), *others)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        mapped = copy.copy(tree)
        for field in dataclasses.fields(tree):
            value = map_tensors(fn, *(getattr(each, field.name) for each in trees))
            object.__setattr__(mapped, field.name, value)
            if isinstance(mapped, dict) and field.name in mapped:  # As transformers' outputs are.
                mapped[field.name] = value
        return mapped
    if isinstance(tree, Mapping):
        return like_mapping(tree, {k: map_tensors(fn, *(each[k] for each in trees)) for k in tree})
    if isinstance(tree, tuple | list):
        items = [map_tensors(fn, *children) for children in zip(*trees, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def like_mapping(original: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """`items` in the class of `original`, whose users may read its keys as attributes."""
    with contextlib.suppress(TypeError):
        rebuilt = type(original)(items)  # type: ignore[call-arg]
        if rebuilt.keys() == items.keys():
            return rebuilt
    return items


def leaves(tree: TensorTree) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, tree)
    return found


def float_leaves(tree: TensorTree) -> list[Tensor]:
    """The floating-point tensors that have a batch axis."""
    return [x for x in leaves(tree) if x.is_floating_point() and x.ndim]


def take(tree: TensorTree, rows: Rows) -> TensorTree:
    return map_tensors(lambda x: x[rows] if x.ndim else x, tree)


def concatenate(trees: Sequence[TensorTree]) -> TensorTree:
    return map_tensors(lambda *parts: torch.cat(parts) if parts[0].ndim else parts[0], *trees)


def size_in_bytes(tree: TensorTree) -> int:
    return sum(x.nbytes for x in leaves(tree))


def is_close(actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Relative to the largest entry. Rounding is far below 1e-3, and a wrong channel far above."""
    if actual.shape != expected.shape:
        return False
    tolerance = max(tolerance, rounding_tolerance(actual.device))
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())
