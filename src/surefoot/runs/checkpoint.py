"""Checkpoints and policies: named arrays and JSON metadata in one safetensors file. No pickle."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from surefoot.base.errors import InputError
from surefoot.base.paths import wrap_read_error
from surefoot.runs.files import FORMAT_VERSION, CorruptFileError, check_format, replace_file
from surefoot.runs.migrations import upgrade_arrays


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]

    def __or__(self, other: "Checkpoint") -> "Checkpoint":
        return Checkpoint(self.arrays | other.arrays, self.metadata | other.metadata)

    def nested(self, name: str) -> "Checkpoint":
        """The same contents under `name`, as a part of another checkpoint."""
        arrays = {f"{name}.{key}": array for key, array in self.arrays.items()}
        return Checkpoint(arrays, {name: self.metadata})

    def part(self, name: str) -> "Checkpoint":
        """What was `nested` under `name`; empty if nothing was."""
        prefix = f"{name}."
        arrays = {k.removeprefix(prefix): x for k, x in self.arrays.items() if k.startswith(prefix)}
        return Checkpoint(arrays, self.metadata.get(name, {}))


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in checkpoint.arrays.items()}
    text = json.dumps({"format": FORMAT_VERSION} | checkpoint.metadata)
    # One entry, as safetensors would write several in a random order.
    metadata = {"surefoot": f"{_digest(arrays, text)} {text}"}
    replace_file(path, safetensors.numpy.save(arrays, metadata))


def read_checkpoint(path: Path) -> Checkpoint:
    with wrap_read_error(path):
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        path.open("rb").close()  # safetensors would call a file that may not be read missing.
    try:
        with safe_open(path, "np") as file:
            digest, _, text = (file.metadata() or {}).get("surefoot", "").partition(" ")
            if not text:
                raise CorruptFileError(path, "it has no Surefoot metadata")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError) as error:
        raise CorruptFileError(path, error) from None
    if digest != _digest(arrays, text):
        raise CorruptFileError(path, "its checksum does not match")
    parsed = json.loads(text)
    check_format(path, parsed.get("format"))
    return Checkpoint(upgrade_arrays(arrays, parsed.pop("format")), parsed)


def _digest(arrays: dict[str, np.ndarray], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
