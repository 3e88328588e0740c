"""Observations of any fixed-size space, packed into one row each.

Without images a row is a float32 vector: Boxes and bits flattened, and choices one-hot. With
images it is uint8: the bytes of that vector, then the pixels. Either way collectors, workers and
batches handle one plain array, and pixels never take four times their room.
"""

import math
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from surefoot.base.errors import InputError
from surefoot.envs.spaces import Part, Path, dotted, get_leaf, leaves, options

MIN_IMAGE_SIDE = 16
MAX_FEATURES = 1_000_000


class ObservationLayout:
    """Where each part of an observation lies in its row."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.parts = list(leaves(space, "observation"))
        self.image_parts = [(path, part) for path, part in self.parts if image_shape(part)]
        self.vector_parts = [(path, part) for path, part in self.parts if not image_shape(part)]
        self.image_shapes = [image_shape(part) for _, part in self.image_parts]
        self.image_maxima = [max(float(part.high.max()), 1.0) for _, part in self.image_parts]  # type: ignore[union-attr]
        widths = [_width(part) for _, part in self.vector_parts]
        self.features = sum(widths)
        edges = pairwise(accumulate(widths, initial=0))
        self.columns = {path: slice(*next(edges)) for path, _ in self.vector_parts}
        pixels = sum(map(math.prod, self.image_shapes))
        if self.features > MAX_FEATURES or self.features + pixels == 0:
            raise InputError(
                f"The observation space {space} makes {self.features:,} features (a choice makes "
                f"one for each of its values), and must make from 1 to {MAX_FEATURES:,}."
            )
        self.size = 4 * self.features + pixels if pixels else self.features
        self.dtype = np.dtype(np.uint8 if pixels else np.float32)
        # Rare bits and choices would only be blown up by normalisation.
        boxes = [isinstance(part, Box) for _, part in self.vector_parts]
        self.is_continuous = np.repeat(np.array(boxes, bool), widths)
        self.one_hots = {
            path: _one_hot(part)
            for path, part in self.parts
            if isinstance(part, Discrete | MultiDiscrete)
        }
        """For each feature of a discrete part: the choice it reads and the value it marks."""
        self._flat = isinstance(space, Box) and len(space.shape) == 1

    def pack(self, observation: Any, batch: tuple[int, ...] = (), xp: ModuleType = np) -> Any:
        """The row of one observation, or the rows of a batch. `xp` is NumPy or `jax.numpy`."""
        if self._flat and getattr(observation, "shape", None) == (*batch, self.size):
            return observation.astype(np.float32)
        columns = [
            self._features(observation, path, part, batch, xp) for path, part in self.vector_parts
        ]
        vector = xp.concatenate([xp.zeros((*batch, 0), np.float32), *columns], axis=-1)
        if not self.image_parts:
            return vector
        rows = [vector.view(np.uint8)] if self.features else []
        for path, part in self.image_parts:
            image = self._array(observation, path, part, batch, xp).astype(np.uint8)
            image = image.transpose(*range(len(batch)), *(len(batch) + a for a in image_axes(part)))
            rows.append(image.reshape(*batch, -1))
        return xp.concatenate(rows, axis=-1)

    def vector(self, rows: Any) -> Any:
        """The float32 features of packed rows."""
        if not self.image_parts:
            return rows
        head = rows[..., : 4 * self.features]
        return head.copy().view(np.float32) if self.features else head.astype(np.float32)

    def images(self, rows: Any) -> tuple[Any, ...]:
        """The uint8 images of packed rows, channels last."""
        images, start = [], 4 * self.features
        for shape in self.image_shapes:
            end = start + math.prod(shape)
            images.append(rows[..., start:end].reshape(*rows.shape[:-1], *shape))
            start = end
        return tuple(images)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        """() for one observation, (n,) for a batch."""
        path, part = self.parts[0]
        shape = np.shape(_part_of(observation, path))
        return shape[:1] if len(shape) == len(part.shape or ()) + 1 else ()

    def feature_name(self, index: int) -> str:
        path, own = next(item for item in self.columns.items() if index < item[1].stop)
        return f"{dotted('observation', path)}[{index - own.start}]"

    def _features(
        self, observation: Any, path: Path, part: Part, batch: tuple[int, ...], xp: ModuleType
    ) -> Any:
        array = self._array(observation, path, part, batch, xp)
        flat = array.reshape(*batch, math.prod(part.shape or ()))
        if path not in self.one_hots:
            return flat.astype(np.float32)
        choices, values = self.one_hots[path]
        hot = flat[..., choices] == values
        if xp is np and np.count_nonzero(hot) != flat.size:
            raise InputError(
                f"{dotted('observation', path)} is {array}, outside its space, {part}."
            )
        return hot.astype(np.float32)

    @staticmethod
    def _array(
        observation: Any, path: Path, part: Part, batch: tuple[int, ...], xp: ModuleType
    ) -> Any:
        array = xp.asarray(_part_of(observation, path))
        shape = (*batch, *(part.shape or ()))
        # A number for a one-element Box, or the reverse, is common and cannot be misread.
        fits = array.shape == shape or array.size == math.prod(shape) == 1
        if not fits or array.dtype.kind not in "biuf":
            raise InputError(
                f"{dotted('observation', path)} has shape {array.shape} and dtype {array.dtype}, "
                f"but its space, {part}, asks for numbers of shape {shape}."
            )
        return array.reshape(shape)


def image_axes(part: Part) -> tuple[int, ...]:
    """If `part` is an image, its axes as (height, width, *channels); else ().

    A stack of frames counts as more channels.
    """
    shape = part.shape or ()
    if not (isinstance(part, Box) and part.dtype == np.uint8 and 2 <= len(shape) <= 4):
        return ()
    channels_last = len(shape) > 2 and shape[-1] <= min(shape[-3:-1])
    height = len(shape) - 2 - channels_last
    sides = height, height + 1
    others = (axis for axis in range(len(shape)) if axis not in sides)
    return (*sides, *others) if min(shape[height : height + 2]) >= MIN_IMAGE_SIDE else ()


def image_shape(part: Part) -> tuple[int, ...]:
    """(height, width, channels) if `part` is an image, else ()."""
    lengths = [(part.shape or ())[axis] for axis in image_axes(part)]
    return (*lengths[:2], math.prod(lengths[2:])) if lengths else ()


def _part_of(observation: Any, path: Path) -> Any:
    try:
        return get_leaf(observation, path)
    except (KeyError, IndexError, TypeError):
        raise InputError(
            f"{dotted('observation', path)} is in the observation space, but not in the "
            f"{type(observation).__name__} that was given."
        ) from None


def _width(part: Part) -> int:
    if isinstance(part, Discrete | MultiDiscrete):
        return int(options(part)[1].sum())
    return math.prod(part.shape)


def _one_hot(part: Discrete | MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    starts, counts = options(part)
    values = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])
    return np.repeat(np.arange(len(counts)), counts), values
