"""Observations of any fixed-size space, packed into one row each.

Without images a row is a float32 vector: Boxes and bits flattened, and choices one-hot. With
images it is uint8: the bytes of that vector, then the pixels. Either way collectors, workers and
batches handle one plain array, and pixels never take four times their memory.
"""

import math
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from surefoot.base.errors import InputError
from surefoot.envs.spaces import Array, KeyPath, Part, PyTree, dotted, get_leaf, leaves, options

MASK_KEY = "action_mask"
MIN_IMAGE_SIDE = 16
MAX_FEATURES = 1_000_000


class ObservationLayout:
    """Where each leaf of an observation lies in its row."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.parts = list(leaves(space, "observation"))
        self.image_leaves = [
            (path, leaf) for path, leaf in self.parts if isinstance(leaf, Box) and image_shape(leaf)
        ]
        self.vector_parts = [(path, leaf) for path, leaf in self.parts if not image_shape(leaf)]
        self.image_shapes = [image_shape(leaf) for _, leaf in self.image_leaves]
        self.image_maxima = [max(float(leaf.high.max()), 1.0) for _, leaf in self.image_leaves]
        widths = [_feature_count(leaf) for _, leaf in self.vector_parts]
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
        boxes = [isinstance(leaf, Box) for _, leaf in self.vector_parts]
        self.is_continuous = np.repeat(np.array(boxes, bool), widths)
        self.one_hots = {
            path: _one_hot(leaf)
            for path, leaf in self.parts
            if isinstance(leaf, Discrete | MultiDiscrete)
        }
        """For each feature of a discrete leaf: the choice it reads and the value it marks."""
        self._bright: set[KeyPath] = set()
        self._flat_shape = space.shape if isinstance(space, Box) and len(space.shape) == 1 else ()

    def pack(self, observation: PyTree, batch: tuple[int, ...] = (), xp: ModuleType = np) -> Array:
        """The row of one observation, or the rows of a batch. `xp` is NumPy or `jax.numpy`."""
        if self._flat_shape and getattr(observation, "shape", None) == batch + self._flat_shape:
            try:
                return observation.astype(self.dtype)
            except (AttributeError, TypeError, ValueError):
                pass  # The general path converts it, or says what is wrong.
        columns = [
            self._features(observation, path, leaf, batch, xp) for path, leaf in self.vector_parts
        ]
        vector = xp.concatenate([xp.zeros((*batch, 0), np.float32), *columns], axis=-1)
        if not self.image_leaves:
            return vector
        rows = [vector.view(np.uint8)] if self.features else []
        for path, leaf in self.image_leaves:
            image = _checked_leaf(observation, path, leaf, batch, xp)
            if xp is np:
                check_pixels(image, path, leaf, self._bright)
            image = image.astype(np.uint8)
            image = image.transpose(*range(len(batch)), *(len(batch) + a for a in image_axes(leaf)))
            rows.append(image.reshape(*batch, -1))
        return xp.concatenate(rows, axis=-1)

    def vector(self, rows: Array) -> Array:
        """The float32 features of packed rows."""
        if not self.image_leaves:
            return rows
        head = rows[..., : 4 * self.features]
        return head.copy().view(np.float32) if self.features else head.astype(np.float32)

    def images(self, rows: Array) -> tuple[Array, ...]:
        """The uint8 images of packed rows, channels last."""
        images, start = [], 4 * self.features
        for shape in self.image_shapes:
            end = start + math.prod(shape)
            images.append(rows[..., start:end].reshape(*rows.shape[:-1], *shape))
            start = end
        return tuple(images)

    def batch_shape(self, observation: object) -> tuple[int, ...]:
        """The batch axes of `observation`: () if it is one, and (n,) if it is a batch."""
        path, leaf = self.parts[0]
        shape = leaf_array(observation, path).shape
        return shape[:1] if len(shape) == len(leaf.shape or ()) + 1 else ()

    def find_mask(self, options: int) -> KeyPath | None:
        """The leaf that is an action mask with so many flags, as in RLlib and PettingZoo."""
        for path, leaf in self.vector_parts:
            is_flags = isinstance(leaf, Box | MultiBinary) and _feature_count(leaf) == options
            if path[-1:] == (MASK_KEY,) and is_flags:
                return path
        return None

    def feature_name(self, index: int) -> str:
        path = next(path for path, columns in self.columns.items() if index < columns.stop)
        return f"{dotted('observation', path)}[{index - self.columns[path].start}]"

    def _features(
        self, observation: object, path: KeyPath, leaf: Part, batch: tuple[int, ...], xp: ModuleType
    ) -> Array:
        array = _checked_leaf(observation, path, leaf, batch, xp)
        flat = array.reshape(*batch, math.prod(leaf.shape or ()))
        if path not in self.one_hots:
            return flat.astype(np.float32)
        choices, values = self.one_hots[path]
        one_hot = flat[..., choices] == values
        if xp is np and np.count_nonzero(one_hot) != flat.size:
            raise InputError(
                f"{dotted('observation', path)} is {array}, outside its space, {leaf}."
            )
        return one_hot.astype(np.float32)


def leaf_array(observation: object, path: KeyPath, xp: ModuleType = np) -> Array:
    """The leaf of `observation` at `path`, as an array."""
    try:
        value = get_leaf(observation, path)
    except (KeyError, IndexError, TypeError):
        raise InputError(
            f"{dotted('observation', path)} is in the observation space, but not in the "
            f"{type(observation).__name__} that was given."
        ) from None
    try:
        array = xp.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind == "O":
        raise InputError(
            f"{dotted('observation', path)} must be an array of numbers, not {value!r:.200}."
        )
    return array


def check_pixels(image: Array, path: KeyPath, leaf: Box, bright: set[KeyPath]) -> None:
    """Refuse values that a cast to uint8 would turn black or wrap around.

    `bright` collects the images that have passed 1, so that their dark frames are known as such.
    """
    if image.dtype in (np.uint8, bool):
        return
    low, high = image.min(), image.max()
    is_from_0_to_1 = high <= 1 and path not in bright and (image % 1).any()
    if is_from_0_to_1 or not (low > -1 and high < 256):
        raise InputError(
            f"{dotted('observation', path)} holds {image.dtype} from {low:.3g} to {high:.3g}, but "
            f"its space, {leaf}, is an image of bytes. Give pixels from 0 to 255; they are scaled "
            "to 1 for the network."
        )
    if high > 1:
        bright.add(path)


def image_axes(leaf: Part) -> tuple[int, ...]:
    """The axes of an image as (height, width, *channels), or () if `leaf` is no image.

    A stack of frames counts as more channels.
    """
    shape = leaf.shape or ()
    if not (isinstance(leaf, Box) and leaf.dtype == np.uint8 and 2 <= len(shape) <= 4):
        return ()
    channels_last = len(shape) > 2 and shape[-1] <= min(shape[-3:-1])
    height = len(shape) - (3 if channels_last else 2)
    sides = height, height + 1
    others = (axis for axis in range(len(shape)) if axis not in sides)
    return (*sides, *others) if min(shape[height : height + 2]) >= MIN_IMAGE_SIDE else ()


def image_shape(leaf: Part) -> tuple[int, ...]:
    """The shape of an image as (height, width, channels), or () if `leaf` is no image."""
    lengths = [(leaf.shape or ())[axis] for axis in image_axes(leaf)]
    return (*lengths[:2], math.prod(lengths[2:])) if lengths else ()


def _checked_leaf(
    observation: object, path: KeyPath, leaf: Part, batch: tuple[int, ...], xp: ModuleType
) -> Array:
    array = leaf_array(observation, path, xp)
    shape = (*batch, *(leaf.shape or ()))
    # A number for a one-element Box, or the reverse, is common and cannot be misread.
    fits = array.shape == shape or array.size == math.prod(shape) == 1
    if not fits or array.dtype.kind not in "biuf":
        raise InputError(
            f"{dotted('observation', path)} has shape {array.shape} and dtype {array.dtype}, "
            f"but its space, {leaf}, asks for numbers of shape {shape}."
        )
    return array.reshape(shape)


def _feature_count(leaf: Part) -> int:
    if isinstance(leaf, Discrete | MultiDiscrete):
        return int(options(leaf)[1].sum())
    return math.prod(leaf.shape)


def _one_hot(leaf: Discrete | MultiDiscrete) -> tuple[np.ndarray, np.ndarray]:
    starts, counts = options(leaf)
    values = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])
    return np.repeat(np.arange(len(counts)), counts), values
