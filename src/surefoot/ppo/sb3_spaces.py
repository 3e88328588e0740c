"""The spaces of a Stable-Baselines3 model, from the JSON in its zip. No pickle is loaded."""

import base64
import contextlib
import itertools
import math
import pickletools
import re
from typing import Any, Literal

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from numpy.typing import DTypeLike

from surefoot.base.console import warn
from surefoot.base.errors import InputError

Settings = dict[str, Any]
"""The zip's JSON. Beside each pickled object, SB3 lists its attributes as text, which we read."""


def read_space(data: Settings, role: Literal["observation", "action"]) -> Space[Any]:
    fields = data.get(f"{role}_space") or {}
    try:
        kind = re.findall(r"\w+", fields[":type:"])[-1]
        shape = tuple(int(n) for n in _parse_array(fields.get("_shape", fields.get("shape"))))
        if kind == "Box":
            return Box(*_bounds(fields, shape), shape, fields["dtype"])
        if kind == "Discrete":
            return Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
        if kind == "MultiDiscrete":
            start = _parse_array(fields["start"], shape, int) if "start" in fields else None
            return MultiDiscrete(_parse_array(fields["nvec"], shape, int), start=start)
        if kind == "MultiBinary":
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
    except (KeyError, IndexError, TypeError, ValueError):
        pass
    raise InputError(
        f"The {role} space cannot be read from the file's JSON alone. Name the environment: "
        "env=... in Python, or --env."
    )


def counted_from_zero(space: Space[Any]) -> Space[Any]:
    """SB3 ignores the `start` of a discrete space, so that is the space which it learned."""
    if isinstance(space, Dict):
        return Dict([(key, counted_from_zero(part)) for key, part in space.items()])
    if not isinstance(space, Discrete | MultiDiscrete) or not np.any(space.start):
        return space
    warn(f"Stable-Baselines3 ignores the start of {space}, so this policy counts from 0 too.")
    return Discrete(space.n) if isinstance(space, Discrete) else MultiDiscrete(space.nvec)


def saved_key_order(data: Settings, space: Dict) -> list[str]:
    """The keys of `space` in the order that the model joined them in."""
    text = str((data.get("observation_space") or {}).get("spaces"))
    saved = [key for _, key in re.findall(r"""(['"])([^'"]*)\1[:,] [A-Z]\w+\(""", text)]
    if set(saved) != set(space):
        raise InputError(
            f"The model observes the keys {saved}, but the environment has {list(space)}."
        )
    return saved


def _bounds(fields: Settings, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Printing rounds floats, so their bytes are picked out of the pickle's opcodes, unexecuted."""
    dtype = np.dtype(fields["dtype"])
    with contextlib.suppress(KeyError, ValueError):
        opcodes = pickletools.genops(base64.b64decode(fields[":serialized:"]))
        size = math.prod(shape) * dtype.itemsize
        found = (x for _, x, _ in opcodes if isinstance(x, bytes | bytearray) and len(x) == size)
        low, high = (np.frombuffer(x, dtype).reshape(shape) for x in itertools.islice(found, 2))
        if dtype.kind == "f" and (low <= high).all():
            return low, high
    return _parse_array(fields["low"], shape, dtype), _parse_array(fields["high"], shape, dtype)


def _parse_array(
    printed: object, shape: tuple[int, ...] | None = None, dtype: DTypeLike = float
) -> np.ndarray:
    """An array from its printed form. NumPy shortens long ones, which is fine if all are equal."""
    words = re.split(r"[\s,\[\]()]+", str(printed))
    values = np.array([float(word) for word in words if word not in ("", "...")])
    if shape is None:
        return values
    if len(values) != math.prod(shape) and len(set(values)) == 1:
        return np.full(shape, values[0]).astype(dtype)
    return values.reshape(shape).astype(dtype)
