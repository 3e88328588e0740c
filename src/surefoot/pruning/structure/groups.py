"""Channels that can only be removed together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.pruning.structure.layers import Cuts


class Member(NamedTuple):
    """One side of one layer."""

    layer: str
    side: str
    width: int
    places: Tensor
    """A row for each channel of the group: its indices on this side. A flatten gives it several."""


class Group(NamedTuple):
    name: str
    """The first layer that makes these channels."""
    size: int
    parts: int
    """It is so many equal blocks, which must stay equal, for grouped layers and GroupNorm."""
    members: tuple[Member, ...]

    @property
    def readers(self) -> list[Member]:
        return [member for member in self.members if member.side == "in"]

    def least(self, ratio: float) -> int:
        return self.parts * max(math.ceil(ratio * self.size / self.parts - 1e-9), 1)

    def order(self, scores: Tensor) -> Tensor:
        """Its channels, best first, such that every `parts` of them hold one from each block."""
        blocks = scores.cpu().reshape(self.parts, -1)
        starts = torch.arange(self.parts)[:, None] * blocks.shape[1]
        return (blocks.argsort(dim=1, descending=True, stable=True) + starts).T.flatten()


def cuts_of(groups: Sequence[Group], dropped: Sequence[Tensor]) -> Cuts:
    stays: dict[tuple[str, str], Tensor] = {}
    for group, channels in zip(groups, dropped, strict=True):
        for layer, side, width, places in group.members if len(channels) else ():
            stays.setdefault((layer, side), torch.ones(width, dtype=torch.bool))
            stays[layer, side][places[channels].flatten()] = False
    return {key: mask.nonzero()[:, 0] for key, mask in stays.items()}
