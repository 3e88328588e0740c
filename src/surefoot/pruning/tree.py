"""Tensors nested in tuples, lists, mappings and dataclasses, as models take and return them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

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
        return {key: map_tensors(fn, *(each[key] for each in trees)) for key in tree}
    if isinstance(tree, tuple | list):
        items = [map_tensors(fn, *children) for children in zip(*trees, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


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
