"""Checkpoints and policies: named arrays and JSON notes in one safetensors file. No pickle."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from surefoot.base.errors import InputError
from surefoot.runs.files import FORMAT_VERSION, CorruptFileError, check_format, replace_file
from surefoot.runs.migrations import upgrade_arrays


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in checkpoint.arrays.items()}
    notes = json.dumps({"format": FORMAT_VERSION} | checkpoint.metadata)
    # One entry, as safetensors would write several in a random order.
    metadata = {"surefoot": f"{_digest(arrays, notes)} {notes}"}
    replace_file(path, safetensors.numpy.save(arrays, metadata))


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with safe_open(path, "np") as file:
            digest, _, notes = (file.metadata() or {}).get("surefoot", "").partition(" ")
            if not notes:
                raise CorruptFileError(path, "it has no Surefoot notes")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError) as error:
        raise CorruptFileError(path, error) from None
    if digest != _digest(arrays, notes):
        raise CorruptFileError(path, "its checksum does not match")
    parsed = json.loads(notes)
    check_format(path, parsed.get("format"))
    return Checkpoint(upgrade_arrays(arrays, parsed.pop("format")), parsed)


def _digest(arrays: dict[str, np.ndarray], notes: str) -> str:
    digest = hashlib.sha256(notes.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
