"""Gymnasium spaces as JSON, and as a flat list of their leaves."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import VectorEnv

from surefoot.base.errors import InputError

if TYPE_CHECKING:
    from surefoot.core.arrays import Array, PyTree
else:  # That module imports jaxtyping, which would slow the start of every worker.
    Array = PyTree = object

GymEnv = Env[Any, Any]
GymVectorEnv = VectorEnv[Any, Any, Any]
KeyPath = tuple[str | int, ...]
"""The keys and indices that lead to a leaf of a Dict or Tuple space."""
Part = Box | Discrete | MultiDiscrete | MultiBinary
"""A leaf of a space: one whose values are single arrays."""


def leaves(space: Space[Any], role: str, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Part]]:
    """The leaves of `space` in order, each with its path. `role` names the space in an error."""
    if isinstance(space, Dict | Tuple):
        children = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from leaves(child, role, (*path, key))
    elif isinstance(space, Part):
        yield path, space
    else:
        raise InputError(
            f"{dotted(role, path)} is a {type(space).__name__} space, which has no fixed size. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple; "
            "a Gymnasium wrapper can convert or drop that part."
        )


def dotted(root: str, path: KeyPath) -> str:
    return ".".join(map(str, (root, *path)))


def get_leaf(value: PyTree, path: KeyPath) -> PyTree:
    for key in path:
        value = value[key]
    return value


def unflatten(space: Space[Any], make: Callable[[KeyPath], object], path: KeyPath = ()) -> PyTree:
    """A value nested as `space` is, with `make(path)` for each leaf."""
    if isinstance(space, Dict):
        return {key: unflatten(child, make, (*path, key)) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(unflatten(child, make, (*path, key)) for key, child in enumerate(space.spaces))
    return make(path)


def options(leaf: Discrete | MultiDiscrete | MultiBinary) -> tuple[np.ndarray, np.ndarray]:
    """For each choice in a discrete leaf, its first value and how many values it has."""
    if isinstance(leaf, MultiBinary):
        size = int(np.prod(leaf.shape))
        return np.zeros(size, np.int64), np.full(size, 2)
    counts = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    return np.ravel(leaf.start).astype(np.int64), np.ravel(counts).astype(np.int64)


def space_to_json(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "items": [[key, space_to_json(space[key])] for key in space]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "items": [space_to_json(child) for child in space]}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    fields: dict[str, Any]
    if isinstance(space, Box):
        low, high = _bound_to_json(space.low), _bound_to_json(space.high)
        fields = {"type": "Box", "shape": list(space.shape), "low": low, "high": high}
    elif isinstance(space, Discrete):
        fields = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    else:
        assert isinstance(space, MultiDiscrete)
        fields = {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    return fields | {"dtype": str(space.dtype)}


def space_from_json(fields: dict[str, Any]) -> Space[Any]:
    match fields["type"]:
        case "Dict":  # From pairs, which keeps the order; a mapping would be sorted.
            keys: Any = [tuple(key) if isinstance(key, list) else key for key, _ in fields["items"]]
            children = (space_from_json(child) for _, child in fields["items"])
            return Dict(list(zip(keys, children, strict=True)))
        case "Tuple":
            return Tuple(space_from_json(child) for child in fields["items"])
        case "MultiBinary":
            return MultiBinary(fields["n"])
        case "Discrete":
            # Older Gymnasium releases take no dtype, and know only this one.
            dtype = {} if fields["dtype"] == "int64" else {"dtype": fields["dtype"]}
            return Discrete(fields["n"], start=fields["start"], **dtype)
        case "MultiDiscrete":
            return MultiDiscrete(fields["n"], start=fields["start"], dtype=fields["dtype"])
    low, high = (
        np.resize(np.array(fields[side], fields["dtype"]), fields["shape"])
        for side in ("low", "high")
    )
    return Box(low, high, tuple(fields["shape"]), fields["dtype"])


def _bound_to_json(bound: np.ndarray) -> list[float | str]:
    """A flat list, of one entry if all are equal. JSON has no infinity, so that is text."""
    flat = bound.ravel()
    entries = (flat[:1] if np.all(flat == flat[:1]) else flat).tolist()
    return [str(entry) if abs(entry) == np.inf else entry for entry in entries]
