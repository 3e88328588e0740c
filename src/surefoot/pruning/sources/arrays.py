"""Samples in an .npz file."""

import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.pruning.sources.preprocessing import Preprocessing

MAX_BYTES = 8 << 30
BATCH = 64
_INPUTS = ("images", "inputs", "x", "data", "features", "image", "x_train", "train_images", "arr_0")
_LABELS = ("labels", "y", "targets", "label", "target", "y_train", "train_labels", "arr_1")


@dataclass(frozen=True)
class Arrays:
    """Batches in a fixed random order, as a file is often sorted by class."""

    inputs: np.ndarray
    labels: np.ndarray | None
    preprocessing: Preprocessing
    seed: int

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        order = rng_for(self.seed, "rows").permutation(len(self.inputs))
        for start in range(0, len(order), BATCH):
            rows = order[start : start + BATCH]
            labels = None if self.labels is None else torch.from_numpy(self.labels[rows])
            yield self._prepare(self.inputs[rows]), labels

    def _prepare(self, x: np.ndarray) -> Tensor:
        steps = self.preprocessing
        if not _holds_pixels(x):
            numbers = torch.from_numpy(x.astype(np.float32 if x.dtype.kind == "f" else np.int64))
            return steps.normalized(numbers)
        if steps.processor or steps.size or steps.gray:
            planes = x[:, 0] if x.shape[1] == 1 else np.moveaxis(x, 1, -1)
            return steps.of_pictures([Image.fromarray(picture) for picture in planes])
        return steps.normalized(torch.from_numpy(x) / 255)


def read(path: Path, preprocessing: Preprocessing, seed: int) -> Arrays:
    inputs, labels = _read_arrays(path)
    if inputs.ndim < 2 or inputs.dtype.kind not in "biuf":
        raise InputError(f"The inputs in {path} must be numbers, with a row for each sample.")
    if inputs.dtype == np.uint8 and inputs.ndim == 3:
        inputs = inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] in (1, 3, 4) and inputs.shape[1] > 4:
        inputs = np.moveaxis(inputs, 3, 1)
    if inputs.ndim == 4 and inputs.dtype.kind in "iu" and inputs.size:
        inputs = inputs.astype(np.uint8) if 0 <= inputs.min() <= inputs.max() <= 255 else inputs
    if _holds_pixels(inputs):
        preprocessing.check_stated(path)
    elif preprocessing.size or preprocessing.gray:
        raise InputError(f"size and gray are for 8-bit pixels, and {path} holds {inputs.dtype}.")
    if labels is not None:
        labels = _as_labels(labels, len(inputs), path)
    return Arrays(inputs, labels, preprocessing, seed)


def _holds_pixels(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.ndim == 4


def _read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > MAX_BYTES:
            raise InputError(f"{path} unpacks to over 8 GiB. Save a part: 10,000 samples do well.")
        with np.load(path, allow_pickle=False) as file:
            names = {name.lower(): name for name in file.files}
            only = file.files[0] if len(names) == 1 else None
            inputs = next((names[name] for name in _INPUTS if name in names), only)
            labels = next((names[name] for name in _LABELS if name in names), None)
            if inputs is None:
                raise InputError(
                    f"{path} has no array called images, inputs or x, but "
                    f"{', '.join(file.files[:6]) or 'nothing'}. Save it with "
                    "np.savez(path, images=..., labels=...), or give a folder of pictures."
                )
            return np.asarray(file[inputs]), None if labels is None else np.asarray(file[labels])
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"{path} cannot be read as an .npz file of numbers: {error}. "
            "Save it with np.savez(path, images=..., labels=...)."
        ) from None


def _as_labels(labels: Any, count: int, path: Path) -> np.ndarray:
    if labels.dtype.kind not in "biuf" or labels.shape[:1] != (count,):
        raise InputError(
            f"The labels in {path} must be numbers, a row for each of the {count:,} samples, and "
            f"are {labels.dtype} of shape {labels.shape}. Give classes by their numbers."
        )
    binary = labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all()
    if binary and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    whole = labels.dtype.kind != "f" or (labels.size == count and (labels % 1 == 0).all())
    return labels.astype(np.int64 if whole else np.float32)
