"""Groups of coupled channels, which can only be removed together."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.pruning.structure.layers import KeepIndices


class Member(NamedTuple):
    """One side of one layer that a group's channels pass through."""

    layer: str
    side: str
    width: int
    indices: Tensor
    """A row for each channel of the group, with its indices here: several after a flatten."""


class Group(NamedTuple):
    name: str
    """The first layer that produces these channels."""
    size: int
    num_blocks: int
    """Grouped convolutions and GroupNorm split the channels into blocks that must stay equal."""
    members: tuple[Member, ...]

    @property
    def consumers(self) -> list[Member]:
        """The layers that take these channels as inputs."""
        return [member for member in self.members if member.side == "in"]

    def min_width(self, ratio: float) -> int:
        return self.num_blocks * max(math.ceil(ratio * self.size / self.num_blocks - 1e-9), 1)

    def rank(self, importance: Tensor) -> Tensor:
        """The channels, most important first, taking one from each block in turn."""
        blocks = importance.cpu().reshape(self.num_blocks, -1)
        starts = torch.arange(self.num_blocks)[:, None] * blocks.shape[1]
        return (blocks.argsort(dim=1, descending=True, stable=True) + starts).T.flatten()


def keep_indices(
    groups: Sequence[Group], rankings: Sequence[Tensor], widths: Iterable[int]
) -> KeepIndices:
    """What each layer keeps if every group is cut down to the first `width` of its ranking."""
    masks: dict[tuple[str, str], Tensor] = {}
    for group, ranking, width in zip(groups, rankings, widths, strict=True):
        if width >= group.size:
            continue
        for member in group.members:
            key = (member.layer, member.side)
            mask = masks.setdefault(key, torch.ones(member.width, dtype=torch.bool))
            mask[member.indices[ranking[width:]].flatten()] = False
    return {key: mask.nonzero()[:, 0] for key, mask in masks.items()}
