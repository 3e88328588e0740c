"""Pictures in a folder, with a folder inside it for each class, or with none."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.pruning.sources.preprocessing import Preprocessing

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
BATCH = 32


class Folder:
    """Batches in a fixed random order. Pictures are read as they are needed."""

    def __init__(
        self, path: Path, preprocessing: Preprocessing, classes: Mapping[str, int], seed: int
    ) -> None:
        preprocessing.check_stated(path)
        files = _pictures(path)
        if not files:
            raise InputError(f"{path} holds no pictures. They must end in {', '.join(SUFFIXES)}.")
        loose = [file for file in files if file.parent == path]
        if 0 < len(loose) < len(files):
            raise InputError(f"{loose[0]} is in no class's folder, and others are. Move it.")
        self._files = [files[index] for index in rng_for(seed, "files").permutation(len(files))]
        self._path, self._preprocessing = path, preprocessing
        self._classes = {} if loose else classes

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        for start in range(0, len(self._files), BATCH):
            files = self._files[start : start + BATCH]
            names = [file.relative_to(self._path).parts[0] for file in files]
            labels = torch.tensor([self._classes[n] for n in names]) if self._classes else None
            yield self._preprocessing.of_pictures([_read(file) for file in files]), labels


def class_numbers(paths: Sequence[Path], known: Mapping[str, int] | None) -> dict[str, int]:
    """By the model's `known` labels, else by numbers as names, else in sorted order.

    It is empty where the folders cannot be the classes, so that the pictures go without labels.
    """
    folders = [path for path in paths if path.is_dir()]
    names = sorted(
        {f.relative_to(p).parts[0] for p in folders for f in _pictures(p) if f.parent != p}
    )
    spellings = {
        _plain(spelling): number
        for label, number in (known or {}).items()
        for spelling in (*label.split(","), label)
    }
    if all(_plain(name) in spellings for name in names):
        return {name: spellings[_plain(name)] for name in names}
    if all(name.isdecimal() for name in names):
        return {name: int(name) for name in names}
    if len(names) < 2 or (known and len(names) != len(known)):
        return {}
    return {name: number for number, name in enumerate(names)}


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", " ")


def _pictures(path: Path) -> list[Path]:
    """Hidden files, and the copies that macOS leaves in archives, are passed over."""
    found = []
    for entry in sorted(path.iterdir()):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir() and entry.resolve() not in (path.resolve(), *path.resolve().parents):
            found += _pictures(entry)
        elif entry.suffix.lower() in SUFFIXES:
            found.append(entry)
    return found


def _read(file: Path) -> Image.Image:
    try:
        with Image.open(file) as picture:
            return ImageOps.exif_transpose(picture)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as a picture: {error}. Remove it.") from None
