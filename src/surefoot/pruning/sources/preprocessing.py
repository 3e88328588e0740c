"""From pixels to a model's inputs. Nothing is guessed: a wrong scale spoils all without a sign."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from surefoot.base.checks import require
from surefoot.base.errors import InputError

MAX_SIZE = 4096


@dataclass(frozen=True)
class Preprocessing:
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    size: int | None = None
    resize: int | None = None
    gray: bool = False
    processor: Any = None
    """A Hugging Face model's own."""

    def __post_init__(self) -> None:
        if bool(self.mean) != bool(self.std):
            raise InputError("mean and std go together. Give both, as in --mean 0 --std 1.")
        require(all(0 < x < np.inf for x in self.std), "std", self.std, "be above 0", 1)
        require(all(np.isfinite(self.mean)), "mean", self.mean, "be finite", 0)
        size, rule = self.size, f"be from 1 to {MAX_SIZE}"
        require(size is None or 1 <= size <= MAX_SIZE, "size", size, rule, 224)
        fits = self.resize is None or (size is not None and size <= self.resize <= MAX_SIZE)
        require(fits, "resize", self.resize, f"go with a size, and be from that to {MAX_SIZE}", 256)

    def or_else(self, processor: Any) -> Self:
        if processor is None or self.mean:
            return self
        if self.size or self.gray:
            raise InputError("size and gray replace the model's preprocessing. Add mean and std.")
        return replace(self, processor=processor)

    def check_stated(self, source: object) -> None:
        if not (self.mean or self.processor):
            raise InputError(
                f"{source} holds pixels, so say how the model expects them. They are divided by "
                "255, then normalised: give --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225 for "
                "ImageNet's constants, or --mean 0 --std 1 for none."
            )

    def of_pictures(self, pictures: Sequence[Image.Image]) -> Tensor:
        pictures = [_eight_bits(x).convert("L" if self.gray else "RGB") for x in pictures]
        if self.processor is not None:
            return self.processor(pictures, return_tensors="pt")["pixel_values"]
        if self.size is not None:
            pictures = [self._fit(picture, self.size) for picture in pictures]
        if len(sizes := {picture.size for picture in pictures}) > 1:
            raise InputError(f"The pictures differ in size: {sorted(sizes)[:2]}. Give --size 224.")
        pixels = np.stack([np.atleast_3d(np.asarray(picture)) for picture in pictures])
        return self.normalized(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)

    def normalized(self, x: Tensor) -> Tensor:
        """Channels are on the second axis."""
        if not self.mean:
            return x
        for name in ("mean", "std"):
            given, rule = (
                getattr(self, name),
                f"hold one number, or {x.shape[1]} as the channels do",
            )
            require(len(given) in (1, x.shape[1]), name, given, rule, given[0])
        mean, std = (
            torch.tensor(v).reshape(-1, *[1] * (x.ndim - 2)) for v in (self.mean, self.std)
        )
        return (x - mean) / std

    def _fit(self, picture: Image.Image, size: int) -> Image.Image:
        """The short side scaled to `resize`, and the central square of `size` cut out."""
        side = self.resize or size
        square, edge = (
            ImageOps.fit(picture, (side, side), Image.Resampling.BILINEAR),
            (side - size) // 2,
        )
        return square.crop((edge, edge, edge + size, edge + size))


def _eight_bits(picture: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit values, not scale them."""
    if not picture.mode.startswith("I;16"):
        return picture
    return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
