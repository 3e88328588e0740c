"""From pixels to a model's inputs. Nothing is guessed, as a wrong scale would go unnoticed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from surefoot.base.checks import require
from surefoot.base.errors import InputError

MAX_SIZE = 4096

Batch: TypeAlias = tuple[Tensor, Tensor | None]
"""Inputs, and their labels if there are any."""


class ImageProcessor(Protocol):
    """The preprocessing that comes with a Hugging Face model."""

    def __call__(
        self, images: list[Image.Image], *, return_tensors: str
    ) -> Mapping[str, Tensor]: ...


@dataclass(frozen=True)
class Preprocessing:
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
        require(
            size is None or 1 <= size <= MAX_SIZE, "size", size, f"be from 1 to {MAX_SIZE}", 224
        )
        fits = self.resize is None or (size is not None and size <= self.resize <= MAX_SIZE)
        require(fits, "resize", self.resize, f"go with a size, and be from that to {MAX_SIZE}", 256)

    def with_default(self, processor: ImageProcessor | None) -> Self:
        """Use the model's own `processor`, unless the user gave a mean."""
        if processor is None or self.mean:
            return self
        if self.size or self.gray:
            raise InputError("size and gray replace the model's preprocessing. Add mean and std.")
        return replace(self, processor=processor)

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
            images = [_center_crop(image, self.resize or self.size, self.size) for image in images]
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


def _center_crop(image: Image.Image, resize: int, size: int) -> Image.Image:
    """Scale the short side to `resize`, and crop the central square of `size`."""
    square = ImageOps.fit(image, (resize, resize), Image.Resampling.BILINEAR)
    margin = (resize - size) // 2
    return square.crop((margin, margin, margin + size, margin + size))


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit values, not scale them."""
    if not image.mode.startswith("I;16"):
        return image
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
