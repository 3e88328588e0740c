"""Reading a Stable-Baselines3 zip: its JSON and its weights, and none of its pickles."""

import io
import json
import math
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra

MAX_BYTES = 1 << 30


class Archive(NamedTuple):
    data: dict[str, Any]
    """Beside each pickled object, SB3 lists its attributes as text. Only those are used."""
    weights: dict[str, np.ndarray]


def read_archive(path: Path) -> Archive:
    if not path.is_file():  # SB3 adds the ending by itself, so people leave it out.
        path = path.with_name(f"{path.name}.zip") if Path(f"{path}.zip").is_file() else path
    try:
        with zipfile.ZipFile(path) as file:
            # Unpacking and packing again puts the files in a folder.
            members = {Path(m.filename).name: m for m in file.infolist() if not m.is_dir()}
            text, tensors = (_read(file, members, name) for name in ("data", "policy.pth"))
        data = json.loads(text)
        torch = import_extra("torch", extra="sb3", purpose="Reading Stable-Baselines3's weights")
        state = torch.load(io.BytesIO(tensors), map_location="cpu", weights_only=True)
        return Archive(dict(data), {name: value.float().numpy() for name, value in state.items()})
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than weights in policy.pth, so it was not loaded."
        ) from None
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        AttributeError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"{path} is not a sound zip from a Stable-Baselines3 `save`: {error}."
        ) from None


def read_space(data: dict[str, Any], role: str) -> Space[Any]:
    fields = data.get(f"{role}_space") or {}
    try:
        kind = re.findall(r"\w+", fields[":type:"])[-1]
        shape = tuple(int(n) for n in _numbers(fields.get("_shape", fields.get("shape"))))
        if kind == "Box":
            low, high = (_numbers(fields[side], shape, fields["dtype"]) for side in ("low", "high"))
            return Box(low, high, shape, fields["dtype"])
        if kind == "Discrete":
            return Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
        if kind == "MultiDiscrete":
            return MultiDiscrete(_numbers(fields["nvec"], shape, int))
        if kind == "MultiBinary":
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
    except (KeyError, IndexError, TypeError, ValueError):
        pass
    raise InputError(
        f"The {role} space cannot be read from the file's JSON alone. Name the environment: "
        "env=... in Python, or --env."
    )


def _read(file: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo], name: str) -> bytes:
    if name not in members:
        raise ValueError(f"it has no {name}")
    if members[name].file_size > MAX_BYTES:
        raise InputError(f"{name} in {file.filename} is over 1 GiB, the limit.")
    return file.read(members[name])


def _numbers(
    printed: object, shape: tuple[int, ...] | None = None, dtype: Any = float
) -> np.ndarray:
    """An array from its printed form. NumPy shortens long ones, which is fine if all are equal."""
    words = re.split(r"[\s,\[\]()]+", str(printed))
    values = np.array([float(word) for word in words if word not in ("", "...")])
    if shape is None:
        return values
    if len(values) != math.prod(shape) and len(set(values)) == 1:
        return np.full(shape, values[0]).astype(dtype)
    return values.reshape(shape).astype(dtype)
