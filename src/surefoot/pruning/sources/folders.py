"""Images in a folder, either loose or in a subfolder for each class."""

import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageOps

from surefoot.base.errors import InputError
from surefoot.base.paths import wrap_read_error
from surefoot.base.seeds import rng_for
from surefoot.pruning.sources.preprocessing import Batch, Preprocessing

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
BATCH_SIZE = 32


class ImageFolder:
    """Batches in a fixed random order. Images are read as they are needed."""

    def __init__(
        self, path: Path, preprocessing: Preprocessing, classes: Mapping[str, int], seed: int
    ) -> None:
        preprocessing.require_normalization(path)
        files = _find_images(path)
        if not files:
            raise InputError(f"{path} holds no images. They must end in {', '.join(SUFFIXES)}.")
        loose = [file for file in files if file.parent == path]
        if 0 < len(loose) < len(files):
            raise InputError(f"{loose[0]} is in no class's folder, and others are. Move it.")
        self._path = path
        self._preprocessing = preprocessing
        self._files = [files[index] for index in rng_for(seed, "files").permutation(len(files))]
        self._classes = {} if loose else classes

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, len(self._files), BATCH_SIZE):
            files = self._files[start : start + BATCH_SIZE]
            names = [file.relative_to(self._path).parts[0] for file in files]
            labels = torch.tensor([self._classes[n] for n in names]) if self._classes else None
            yield self._preprocessing.transform_images([_read_image(f) for f in files]), labels


def class_indices(paths: Sequence[Path], model_labels: Mapping[str, int] | None) -> dict[str, int]:
    """Number the subfolders by the model's labels, by numeric names, or else in sorted order.

    The result is empty if they cannot be the classes, so that the images go without labels.
    """
    folders = [path for path in paths if path.is_dir()]
    names = sorted(
        {f.relative_to(p).parts[0] for p in folders for f in _find_images(p) if f.parent != p}
    )
    synonyms = {
        _normalize_name(synonym): index
        for label, index in (model_labels or {}).items()
        for synonym in (*label.split(","), label)
    }
    if all(_normalize_name(name) in synonyms for name in names):
        return {name: synonyms[_normalize_name(name)] for name in names}
    if all(name.isdecimal() for name in names):
        return {name: int(name) for name in names}
    if len(names) < 2 or (model_labels and len(names) != len(model_labels)):
        return {}
    return {name: index for index, name in enumerate(names)}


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
            reason = (
                "its format is unknown" if type(error) is Image.UnidentifiedImageError else error
            )
            raise InputError(f"{path} cannot be read as an image: {reason}. Remove it.") from None
