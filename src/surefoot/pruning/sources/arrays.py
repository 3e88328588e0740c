"""Samples in an .npz file."""

import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surefoot.base.errors import InputError
from surefoot.base.paths import wrap_read_error
from surefoot.base.seeds import rng_for
from surefoot.pruning.sources.preprocessing import Batch, Preprocessing

MAX_BYTES = 8 << 30
BATCH_SIZE = 64
_INPUTS = ("images", "inputs", "x", "data", "features", "image", "x_train", "train_images", "arr_0")
_LABELS = ("labels", "y", "targets", "label", "target", "y_train", "train_labels", "arr_1")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError)


@dataclass(frozen=True)
class ArrayLoader:
    """Batches in a fixed random order, as a file is often sorted by class."""

    inputs: np.ndarray
    labels: np.ndarray | None
    preprocessing: Preprocessing
    seed: int

    def __iter__(self) -> Iterator[Batch]:
        order = rng_for(self.seed, "rows").permutation(len(self.inputs))
        for start in range(0, len(order), BATCH_SIZE):
            rows = order[start : start + BATCH_SIZE]
            labels = None if self.labels is None else torch.from_numpy(self.labels[rows])
            yield self._transform(self.inputs[rows]), labels

    def _transform(self, x: np.ndarray) -> Tensor:
        preprocessing = self.preprocessing
        if not _holds_pixels(x):
            dtype = np.float32 if x.dtype.kind == "f" else np.int64
            return preprocessing.normalize(torch.from_numpy(x.astype(dtype)))
        if preprocessing.processor or preprocessing.size or preprocessing.gray:
            images = x[:, 0] if x.shape[1] == 1 else np.moveaxis(x, 1, -1)
            return preprocessing.transform_images([Image.fromarray(image) for image in images])
        return preprocessing.normalize(torch.from_numpy(x) / 255)


def read_npz(path: Path, preprocessing: Preprocessing, seed: int) -> ArrayLoader:
    with wrap_read_error(path), path.open("rb") as file:
        try:
            inputs, labels = _read_arrays(file, path)
        except InputError:
            raise
        except (*_ZIP_ERRORS, ValueError, MemoryError, RuntimeError) as error:
            raise InputError(
                f"{path} cannot be read as an .npz file of numbers: {error}. "
                "Save it with np.savez(path, images=..., labels=...)."
            ) from None
    if inputs.ndim < 2 or inputs.dtype.kind not in "biuf":
        raise InputError(f"The inputs in {path} must be numbers, with a row for each sample.")
    if inputs.dtype == np.uint8 and inputs.ndim == 3:
        inputs = inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] in (1, 3, 4) and inputs.shape[1] > 4:
        inputs = np.moveaxis(inputs, 3, 1)
    integer_images = inputs.ndim == 4 and inputs.dtype.kind in "iu" and inputs.size > 0
    if integer_images and 0 <= inputs.min() <= inputs.max() <= 255:
        inputs = inputs.astype(np.uint8)
    if _holds_pixels(inputs):
        preprocessing.require_normalization(path)
    elif preprocessing.size or preprocessing.gray:
        raise InputError(f"size and gray are for 8-bit pixels, and {path} holds {inputs.dtype}.")
    if labels is not None:
        labels = _convert_labels(labels, len(inputs), path)
    return ArrayLoader(inputs, labels, preprocessing, seed)


def _holds_pixels(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 and x.ndim == 4


def _read_arrays(file: BinaryIO, path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    with zipfile.ZipFile(file) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise InputError(f"{path} unpacks to over 8 GiB. Save a part: 10,000 samples do well.")
    file.seek(0)
    with np.load(file, allow_pickle=False) as arrays:
        names = {name.lower(): name for name in arrays.files}
        only_name = arrays.files[0] if len(names) == 1 else None
        inputs = next((names[name] for name in _INPUTS if name in names), only_name)
        labels = next((names[name] for name in _LABELS if name in names), None)
        if inputs is None:
            raise InputError(
                f"{path} has no array called images, inputs or x, but "
                f"{', '.join(arrays.files[:6]) or 'nothing'}. Save it with "
                "np.savez(path, images=..., labels=...), or give a folder of images."
            )
        return np.asarray(arrays[inputs]), None if labels is None else np.asarray(arrays[labels])


def _convert_labels(labels: np.ndarray, count: int, path: Path) -> np.ndarray:
    """One-hot rows and whole numbers become class indices, and anything else float32."""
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
