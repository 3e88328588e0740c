"""Actions of any fixed-size space, to and from the float32 rows that a policy samples.

A row holds the entries of every Box, unclipped and in the policy's own units, and then the
index of every discrete choice.
"""

import math
from collections.abc import Callable
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from surefoot.base.errors import InputError
from surefoot.envs.spaces import Array, Part, PyTree, dotted, get_leaf, leaves, options, unflatten

MAX_OUTPUTS = 1_000_000
_NO_BOUND = 1e9
"""People write "unbounded" as a huge number; scaling to one would make every action absurd."""


class Slot(NamedTuple):
    """One leaf of the action. Its value is `offset + scale · row[columns]`, within the bounds."""

    space: Part
    columns: slice
    offset: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def decode(self, rows: Array, xp: ModuleType) -> Array:
        values = rows[..., self.columns]
        dtype = self.space.dtype
        assert dtype is not None
        if xp is not np:  # JAX works in 32 bits.
            dtype = np.dtype(f"{dtype.kind}{min(dtype.itemsize, 4)}")
        if isinstance(self.space, Box):
            values = self.offset + self.scale * values
            values = values if dtype.kind == "f" else xp.round(values)
            values = xp.minimum(xp.maximum(values, self.low), self.high)
        else:
            values = values.astype(int) + self.offset
        return values.astype(dtype).reshape(rows.shape[:-1] + (self.space.shape or ()))


class ActionLayout:
    """Where each leaf of an action lies in its row. `rescale` maps ±1 onto each Box's bounds."""

    def __init__(self, space: Space[Any], *, rescale: bool) -> None:
        self.space = space
        found = list(leaves(space, "action"))
        boxes = [(path, leaf) for path, leaf in found if isinstance(leaf, Box)]
        choices = [(path, leaf) for path, leaf in found if not isinstance(leaf, Box)]
        self.continuous = sum(math.prod(leaf.shape) for _, leaf in boxes)
        """How many entries the Boxes have in all."""
        self.counts = [int(count) for _, leaf in choices for count in options(leaf)[1]]
        """How many options each discrete choice has."""
        self.options = sum(self.counts)
        self.size = self.continuous + len(self.counts)
        self.max_options = max(self.counts, default=1)
        if not 0 < self.continuous + len(self.counts) * self.max_options <= MAX_OUTPUTS:
            raise InputError(
                f"The action space {space} must have from 1 to {MAX_OUTPUTS:,} entries and options."
            )
        self.slots = {}
        start = 0
        for path, leaf in [*boxes, *choices]:
            stop = start + math.prod(leaf.shape or ())
            self.slots[path] = _make_slot(leaf, slice(start, stop), rescale)
            start = stop

    def decode(self, rows: Array, xp: ModuleType = np) -> PyTree:
        """Valid actions from rows, nested as the space is. `xp` is NumPy or `jax.numpy`."""
        return unflatten(self.space, lambda path: self.slots[path].decode(rows, xp))

    def decode_each(self, rows: np.ndarray) -> list[PyTree]:
        """One valid action for each row, as `env.step` takes it."""
        if () in self.slots:
            return _decode_each(self.slots[()], rows)
        values = [_decode_each(slot, rows) for slot in self.slots.values()]
        actions = (dict(zip(self.slots, own, strict=True)) for own in zip(*values, strict=True))
        return [unflatten(self.space, action.__getitem__) for action in actions]

    def encode(self, action: object, batch: tuple[int, ...]) -> np.ndarray:
        """The rows that give `action`."""
        rows = np.empty((*batch, self.size), np.float32)
        for path, slot in self.slots.items():
            try:
                values = np.reshape(get_leaf(action, path), (*batch, len(slot.offset)))
                inside = np.all((slot.low <= values) & (values <= slot.high) & (values % 1 == 0))
            except (KeyError, IndexError, TypeError, ValueError):
                values = None
            if values is None or not (inside or isinstance(slot.space, Box)):
                raise InputError(
                    f"{dotted('action', path)} must hold one value of {slot.space} for each "
                    f"observation, but the action is {action!r}."
                )
            rows[..., slot.columns] = (values - slot.offset) / slot.scale
        return rows

    def translator(self, source: Self) -> Callable[[np.ndarray], np.ndarray]:
        """A function from the rows of `source`, whose bounds may differ, to equal rows here."""
        if source.space == self.space:
            return lambda rows: rows
        return lambda rows: self.encode(source.decode(rows), rows.shape[:-1])

    def as_applied(self, rows: Array, xp: ModuleType = np) -> Array:
        """The actions as the environment got them: clipped entries, then one-hot choices."""
        entries = [
            (slot.decode(rows, xp).reshape(*rows.shape[:-1], -1) - slot.offset) / slot.scale
            for slot in self.slots.values()
            if isinstance(slot.space, Box)
        ]
        one_hots = [
            rows[..., column, None] == np.arange(n)
            for column, n in enumerate(self.counts, self.continuous)
        ]
        return xp.concatenate([*entries, *one_hots], axis=-1, dtype=np.float32)

    @property
    def log_volume(self) -> float:
        """The log of the factor by which decoding stretches the continuous entries."""
        return sum(float(np.log(slot.scale).sum()) for slot in self.slots.values())

    @cached_property
    def option_table(self) -> np.ndarray:
        """Indices that arrange a flat list of options with a row for each choice, padded by -1."""
        counts = np.array(self.counts, np.int32)[:, None]
        within = np.arange(self.max_options, dtype=np.int32)
        return np.where(within < counts, np.cumsum(counts, axis=0) - counts + within, -1)

    def draw_noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> np.ndarray:
        """Normal noise for the continuous entries, then Gumbel noise for every option."""
        normal = rng.standard_normal((*batch, self.continuous), np.float32)
        options_shape = (*batch, len(self.counts) * self.max_options)
        # Several times quicker than `rng.gumbel`.
        gumbel = -np.log(rng.standard_exponential(options_shape, np.float32) + np.float32(1e-30))
        return np.concatenate([normal, gumbel], axis=-1)

    def draw_uniform(
        self, rng: np.random.Generator, count: int, masks: np.ndarray | None
    ) -> np.ndarray:
        """Rows of random actions: uniform where the space is bounded, among the allowed options."""
        rows = rng.standard_normal((count, self.size))
        for slot in self.slots.values():
            if isinstance(slot.space, Box):
                low, high = (np.clip(b, -_NO_BOUND, _NO_BOUND) for b in (slot.low, slot.high))
                uniform = (rng.uniform(low, high, (count, len(low))) - slot.offset) / slot.scale
                bounded = np.maximum(-low, high) < _NO_BOUND
                rows[:, slot.columns] = np.where(bounded, uniform, rows[:, slot.columns])
        table = self.option_table
        allowed = table >= 0
        if masks is not None:
            allowed = allowed & masks[:, table]
        scores = np.where(allowed, rng.random((count, *table.shape)), -1)
        rows[:, self.continuous :] = scores.argmax(axis=2)
        return rows.astype(np.float32)

    def zero_noise(self, batch: tuple[int, ...]) -> np.ndarray:
        """The noise that gives deterministic actions."""
        return np.zeros((*batch, self.continuous + len(self.counts) * self.max_options), np.float32)


def _decode_each(slot: Slot, rows: np.ndarray) -> list[object]:
    if type(slot.space) is Discrete:  # Python's ints, which environments check quickest.
        start = int(slot.offset[0])
        return [start + int(index) for index in rows[:, slot.columns.start].tolist()]
    batch = slot.decode(rows, np)
    return [batch[i, ...] for i in range(len(batch))]


def _make_slot(leaf: Part, columns: slice, rescale: bool) -> Slot:
    """The slot's arrays are float64 for a Box and int64 for choices."""
    if not isinstance(leaf, Box):
        starts, counts = options(leaf)
        scale = np.ones_like(counts)
        return Slot(leaf, columns, offset=starts, scale=scale, low=starts, high=starts + counts - 1)
    # Keep within what the dtype holds, and what float64 rounds back into it.
    limit = float(np.finfo(leaf.low.dtype.name).max) if leaf.low.dtype.kind == "f" else 2.0**53
    low = np.clip(leaf.low.ravel().astype(np.float64), -limit, limit)
    high = np.clip(leaf.high.ravel().astype(np.float64), -limit, limit)
    if not rescale:
        return Slot(leaf, columns, np.zeros_like(low), np.ones_like(low), low, high)
    has_low = leaf.bounded_below.ravel() & (low > -_NO_BOUND)
    has_high = leaf.bounded_above.ravel() & (high < _NO_BOUND)
    # An open side is put 2 from the other, which leaves the scale at 1.
    bottom = np.where(has_low, low, np.where(has_high, high - 2, -1.0))
    top = np.where(has_high, high, bottom + 2)
    scale = np.where(top > bottom, (top - bottom) / 2, 1.0)
    return Slot(leaf, columns, (top + bottom) / 2, scale, low, high)
