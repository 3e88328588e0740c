"""Setting an environment's attributes by name, such as `length` or `model.opt.gravity[2]`."""

import re
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple, Self

import numpy as np

from surefoot.base.errors import InputError, did_you_mean
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.spaces import GymEnv

_INDEX = re.compile(r"(\[\s*-?\d+\s*(,\s*-?\d+\s*)*\])+$")


class Attribute(NamedTuple):
    """One number: an attribute, or an entry of an attribute that is an array."""

    owner: object
    name: str
    entry: tuple[int, ...]

    @classmethod
    def find(cls, env: GymEnv, name: str, label: str) -> Self:
        found: Any = getattr(env.unwrapped, "compiled", env.unwrapped)
        if isinstance(found, CompiledEnv):
            raise InputError(
                f"{label} is compiled, so only its keyword arguments can vary, and {name!r} is "
                "not one."
            )
        path = without_index(name)
        for part in path.split("."):
            if not hasattr(found, part):
                hint = did_you_mean(part, dir(found))
                raise InputError(f"{label} has no keyword argument or attribute {name!r}.{hint}")
            owner, found = found, getattr(found, part)
        entry = tuple(map(int, re.findall(r"-?\d+", name[len(path) :])))
        shape = _shape(found)
        if not entry and isinstance(found, np.ndarray) and found.size == 1:
            entry = (0,) * found.ndim
        if len(entry) != len(shape) or any(
            not -n <= i < n for i, n in zip(entry, shape, strict=True)
        ):
            example = f"{path}[{','.join(str(n - 1) for n in shape)}]" if shape else path
            kind = f"an array of shape {shape}" if shape else "no array"
            raise InputError(f"{path} of {label} is {kind}. Name one number, such as {example}.")
        return cls(owner, part, entry)

    def set(self, value: float) -> None:
        old = getattr(self.owner, self.name)
        if not self.entry:
            setattr(self.owner, self.name, value)
        elif hasattr(old, "at"):  # JAX's arrays cannot be changed.
            setattr(self.owner, self.name, old.at[self.entry].set(value))
        elif not isinstance(old, np.ndarray):
            new = np.array(list(old), object)
            new[self.entry] = value
            setattr(self.owner, self.name, (list if isinstance(old, list) else tuple)(new.tolist()))
        elif old.dtype.kind == "f" or value == int(value):
            new = old.copy()  # Other copies of the environment may share the array.
            new[self.entry] = value
            setattr(self.owner, self.name, new)
        else:
            raise InputError(f"{self.name} is an array of {old.dtype}, which cannot hold {value}.")


def without_index(name: str) -> str:
    return _INDEX.sub("", name)


def by_entry(task: Mapping[str, Any]) -> dict[str, Any]:
    """With each array replaced by its entries: `{"a": [1, 2]}` as `{"a[0]": 1, "a[1]": 2}`."""
    entries: dict[str, Any] = {}
    for name, value in task.items():
        if isinstance(value, list | tuple) or np.ndim(value):
            entries |= by_entry({f"{name}[{index}]": x for index, x in enumerate(value)})
        else:
            entries[name] = value
    return entries


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return tuple(shape)
    is_list = isinstance(value, Sized) and not isinstance(value, str | Mapping)
    return np.array(list(value), object).shape if is_list else ()
