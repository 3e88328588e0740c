"""Data named on the command line: an .npz file, or a folder of images."""

import stat
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader

from surefoot.base.checks import require
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import wrap_read_error
from surefoot.base.seeds import rng_for

MAX_SIZE = 4096
MAX_BYTES = 8 << 30
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_INPUTS = ("images", "inputs", "x", "data", "features", "image", "x_train", "train_images", "arr_0")
_LABELS = ("labels", "y", "targets", "label", "target", "y_train", "train_labels", "arr_1")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError)

Batch: TypeAlias = tuple[Tensor, Tensor | None]
"""Inputs, and their labels if there are any."""
ImageProcessor: TypeAlias = Callable[..., Mapping[str, Tensor]]
"""The preprocessing that comes with a Hugging Face model."""


@dataclass(frozen=True)
class Preprocessing:
    """From pixels to a model's inputs. Nothing is guessed: a wrong scale would go unnoticed."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    size: int | None = None
    resize: int | None = None
    gray: bool = False
    processor: ImageProcessor | None = None

    def __post_init__(self) -> None:
        if bool(self.mean) != bool(self.std):
            raise InputError("mean and std go together. Give both, as in --mean 0 --std 1.")
        require(all(0 < x < np.inf for x in self.std), "std", self.std, "be above 0", 1)
        require(all(np.isfinite(self.mean)), "mean", self.mean, "be finite", 0)
        size = self.size
        fits = size is None or 1 <= size <= MAX_SIZE
        require(fits, "size", size, f"be from 1 to {MAX_SIZE}", 224)
        fits = self.resize is None or (size is not None and size <= self.resize <= MAX_SIZE)
        require(fits, "resize", self.resize, f"go with a size, and be from that to {MAX_SIZE}", 256)
        if self.processor and (size or self.gray):
            raise InputError("size and gray replace the model's preprocessing. Add mean and std.")

    def require_normalization(self, source: Path) -> None:
        if not (self.mean or self.processor):
            raise InputError(
                f"{source} holds pixels, so say how the model expects them. They are divided by "
                "255, then normalised: give --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225 for "
                "ImageNet's constants, or --mean 0 --std 1 for none."
            )

    def transform_images(self, images: Sequence[Image.Image]) -> Tensor:
        images = [_to_8_bits(image).convert("L" if self.gray else "RGB") for image in images]
        if self.processor is not None:
            return self.processor(images, return_tensors="pt")["pixel_values"]
        if self.size is not None:
            side = self.resize or self.size
            margin = (side - self.size) // 2
            center = (margin, margin, margin + self.size, margin + self.size)
            squares = (ImageOps.fit(x, (side, side), Image.Resampling.BILINEAR) for x in images)
            images = [square.crop(center) for square in squares]
        if len(sizes := {image.size for image in images}) > 1:
            raise InputError(f"The images differ in size: {sorted(sizes)[:2]}. Give --size 224.")
        pixels = np.stack([np.atleast_3d(np.asarray(image)) for image in images])
        return self.normalize(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)

    def normalize(self, x: Tensor) -> Tensor:
        """Standardise the channels, which are on the second axis."""
        if not self.mean:
            return x
        rule = f"hold one number, or {x.shape[1]} as the channels do"
        for name, values in {"mean": self.mean, "std": self.std}.items():
            require(len(values) in (1, x.shape[1]), name, values, rule, values[0])
        shape = (-1,) + (1,) * (x.ndim - 2)
        return (x - torch.tensor(self.mean).reshape(shape)) / torch.tensor(self.std).reshape(shape)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit values, not scale them."""
    if not image.mode.startswith("I;16"):
        return image
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


def _loader(load: Callable[[list[int]], Batch], order: np.ndarray, batch_size: int) -> DataLoader:
    """`order` is shuffled, as data are often sorted by class. The global generator is not used."""
    return DataLoader(order.tolist(), batch_size, collate_fn=load, generator=torch.Generator())


def read_npz(path: Path, preprocessing: Preprocessing, seed: int) -> Iterable[Batch]:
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
    holds_pixels = inputs.dtype == np.uint8 and inputs.ndim == 4
    if holds_pixels:
        preprocessing.require_normalization(path)
    elif preprocessing.size or preprocessing.gray:
        raise InputError(f"size and gray are for 8-bit pixels, and {path} holds {inputs.dtype}.")
    if labels is not None:
        labels = _convert_labels(labels, len(inputs), path)

    def load(rows: list[int]) -> Batch:
        x, y = inputs[rows], None if labels is None else torch.from_numpy(labels[rows])
        if not holds_pixels:
            dtype = np.float32 if x.dtype.kind == "f" else np.int64
            return preprocessing.normalize(torch.from_numpy(x.astype(dtype))), y
        if preprocessing.processor or preprocessing.size or preprocessing.gray:
            images = x[:, 0] if x.shape[1] == 1 else np.moveaxis(x, 1, -1)
            return preprocessing.transform_images([Image.fromarray(image) for image in images]), y
        return preprocessing.normalize(torch.from_numpy(x) / 255), y

    return _loader(load, rng_for(seed, "rows").permutation(len(inputs)), batch_size=64)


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
        if unused := [name for name in arrays.files if name not in (inputs, labels)]:
            log_message(f"{path}: these arrays are not used: {', '.join(unused[:20])}.")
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


def read_folder(
    path: Path, preprocessing: Preprocessing, classes: Mapping[str, int], seed: int
) -> Iterable[Batch]:
    """Images that are loose, or in a subfolder for each class. They are read as they are needed."""
    preprocessing.require_normalization(path)
    files = _find_images(path)
    if not files:
        raise InputError(f"{path} holds no images. They must end in {', '.join(SUFFIXES)}.")
    loose = [file for file in files if file.parent == path]
    if 0 < len(loose) < len(files):
        raise InputError(f"{loose[0]} is in no class's folder, and others are. Move it.")

    def load(rows: list[int]) -> Batch:
        images = preprocessing.transform_images([_read_image(files[row]) for row in rows])
        if loose or not classes:
            return images, None
        folders = [files[row].relative_to(path).parts[0] for row in rows]
        return images, torch.tensor([classes[folder] for folder in folders])

    return _loader(load, rng_for(seed, "files").permutation(len(files)), batch_size=32)


def class_indices(paths: Sequence[Path], model_labels: Sequence[str] | None) -> dict[str, int]:
    """Number the subfolders by the model's labels, by numeric names, or else in sorted order.

    The result is empty if they cannot be the classes, so that the images go without labels.
    """
    folders = [path for path in paths if path.is_dir()]
    names = sorted(
        {f.relative_to(p).parts[0] for p in folders for f in _find_images(p) if f.parent != p}
    )
    matches = {name: _matching_classes(name, model_labels or ()) for name in names}
    if not all(matches.values()):
        matches = {k: [int(k)] if k.isdecimal() else found for k, found in matches.items()}
    if all(matches.values()):
        for name, found in matches.items():
            if len(found) > 1:
                raise InputError(
                    f"The folder {name!r} could be the model's class "
                    f"{' or '.join(map(str, found))}. Rename it to the right number."
                )
        return {name: found[0] for name, found in matches.items()}
    if len(names) < 2 or (model_labels and len(names) != len(model_labels)):
        if names:
            log_message("The folders do not match the model's classes, so images get no labels.")
        return {}
    return {name: index for index, name in enumerate(names)}


def _matching_classes(name: str, labels: Sequence[str]) -> list[int]:
    """Those whose label it is; or else whose first synonym; or else any. Exact case comes first."""
    for count in (0, 1, None):
        for normalize in (lambda text: text.strip().replace("_", " "), _normalize_name):
            spellings = ([label] if count == 0 else label.split(",")[:count] for label in labels)
            wanted = normalize(name)
            if found := [i for i, each in enumerate(spellings) if wanted in map(normalize, each)]:
                return found
    return []


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace("_", " ")


def _find_images(folder: Path) -> list[Path]:
    """Search recursively, except in hidden files and the copies that macOS leaves in archives."""
    images = []
    with wrap_read_error(folder):
        ancestors = (folder.resolve(), *folder.resolve().parents)
        for entry in sorted(folder.iterdir()):
            if entry.name.startswith((".", "__MACOSX")):
                continue
            # Unlike `is_dir`, `stat` raises for what cannot be reached, such as a broken link.
            if stat.S_ISDIR(entry.stat().st_mode) and entry.resolve() not in ancestors:
                images += _find_images(entry)
            elif entry.suffix.lower() in SUFFIXES:
                images.append(entry)
    return images


def _read_image(path: Path) -> Image.Image:
    with wrap_read_error(path), path.open("rb") as file:
        try:
            with Image.open(file) as image:
                return ImageOps.exif_transpose(image)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            unknown = isinstance(error, Image.UnidentifiedImageError)
            reason = "its format is unknown" if unknown else error
            raise InputError(f"{path} cannot be read as an image: {reason}. Remove it.") from None
