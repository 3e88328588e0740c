"""Reading a Stable-Baselines3 zip: its JSON and its weights, and none of its pickles."""

import io
import json
import math
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from numpy.typing import DTypeLike

from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra
from surefoot.base.paths import wrap_read_error

MAX_BYTES = 1 << 30
PARSE_ERRORS = (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged zip raises, once the file is open."""


class Archive(NamedTuple):
    data: dict[str, Any]
    """Beside each pickled object, SB3 lists its attributes as text. Only those are used."""
    weights: dict[str, np.ndarray]


def read_archive(path: Path) -> Archive:
    with wrap_read_error(path):
        # SB3 adds the suffix by itself, so people leave it out.
        if not path.is_file() and Path(f"{path}.zip").is_file():
            path = Path(f"{path}.zip")
        if not path.exists():
            raise InputError(f"There is no file {path}.")
        file = path.open("rb")
    try:
        with file, zipfile.ZipFile(file) as archive:
            data = json.loads(_read_member(archive, "data"))
            tensors = _read_member(archive, "policy.pth")
        torch = import_extra("torch", extra="sb3", purpose="Reading Stable-Baselines3's weights")
        state = torch.load(io.BytesIO(tensors), map_location="cpu", weights_only=True)
        return Archive(dict(data), {name: value.float().numpy() for name, value in state.items()})
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than weights in policy.pth, so it was not loaded."
        ) from None
    except (*PARSE_ERRORS, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a valid zip from a Stable-Baselines3 `save`: {error}."
        ) from None


def read_space(data: dict[str, Any], role: Literal["observation", "action"]) -> Space[Any]:
    fields = data.get(f"{role}_space") or {}
    try:
        kind = re.findall(r"\w+", fields[":type:"])[-1]
        shape = tuple(int(n) for n in _parse_array(fields.get("_shape", fields.get("shape"))))
        if kind == "Box":
            low, high = (
                _parse_array(fields[side], shape, fields["dtype"]) for side in ("low", "high")
            )
            return Box(low, high, shape, fields["dtype"])
        if kind == "Discrete":
            return Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
        if kind == "MultiDiscrete":
            return MultiDiscrete(_parse_array(fields["nvec"], shape, int))
        if kind == "MultiBinary":
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
    except (KeyError, IndexError, TypeError, ValueError):
        pass
    raise InputError(
        f"The {role} space cannot be read from the file's JSON alone. Name the environment: "
        "env=... in Python, or --env."
    )


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    # Unpacking and packing again puts the files in a folder.
    members = {Path(info.filename).name: info for info in archive.infolist() if not info.is_dir()}
    if name not in members:
        raise ValueError(f"it has no {name}")
    if members[name].file_size > MAX_BYTES:
        raise InputError(f"{name} in {archive.filename} is over 1 GiB, the limit.")
    return archive.read(members[name])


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
