"""Tensors inside tuples, lists, mappings and dataclasses, as models take and return them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def each(change: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """`nest` with `change` applied to every tensor, and to those at its place in `others`."""
    if isinstance(nest, Tensor):
        return change(nest, *others)
    if isinstance(nest, np.ndarray) and nest.dtype.kind in "biuf":
        return change(torch.from_numpy(nest.copy()), *others)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        changed = copy.copy(nest)
        for name in (field.name for field in dataclasses.fields(nest)):
            value = each(change, *(getattr(one, name) for one in (nest, *others)))
            object.__setattr__(changed, name, value)
            if isinstance(changed, dict) and name in changed:  # As transformers' outputs are.
                changed[name] = value
        return changed
    if isinstance(nest, Mapping):
        return {key: each(change, *(one[key] for one in (nest, *others))) for key in nest}
    if isinstance(nest, tuple | list):
        items = [each(change, *same) for same in zip(nest, *others, strict=True)]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return nest


def tensors(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    each(note, nest)
    return found


def floats(nest: Any) -> list[Tensor]:
    """The tensors that can be compared by their distance, sample by sample."""
    return [x for x in tensors(nest) if x.is_floating_point() and x.ndim]


def take(nest: Any, rows: Any) -> Any:
    return each(lambda x: x[rows] if x.ndim else x, nest)


def join(nests: Sequence[Any]) -> Any:
    return each(lambda *parts: torch.cat(parts) if parts[0].ndim else parts[0], *nests)


def size_in_bytes(nest: Any) -> int:
    return sum(x.nbytes for x in tensors(nest))
