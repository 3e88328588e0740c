"""Groups: the channels, heads, MLP units or blocks among which one width is chosen."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from surefoot.pruning.layers import KeepIndices

DEFAULT_MIN_RATIOS = {"channels": 0.1, "heads": 0.01, "units": 0.01, "blocks": 0.1}
"""The residual stream passes around heads and MLP units, so almost all of those may go."""
IGNORED = "it is ignored, or shares its channels with a layer that is"
RESIDUAL_STREAM = "it writes to a transformer's residual stream, whose width is kept"


class Member(NamedTuple):
    """One side of one layer that a group's channels pass through."""

    layer: str
    side: str
    width: int
    indices: Tensor
    """A row for each channel of the group, with its indices here: several after a flatten."""


class Group(NamedTuple):
    name: str
    """The first layer that produces these channels, the attention module, or the stack."""
    size: int
    num_parts: int
    """Grouped convolutions, GroupNorm and grouped-query attention split it into equal parts."""
    members: tuple[Member, ...]
    kind: Literal["channels", "heads", "units", "blocks"] = "channels"

    @property
    def consumers(self) -> list[Member]:
        """The layers that take these channels as inputs."""
        return [member for member in self.members if member.side == "in"]

    @property
    def is_sublayer(self) -> bool:
        """Attention or an MLP, which one linear layer reads as a whole."""
        return self.kind in ("heads", "units")

    def min_width(self, ratio: float | None) -> int:
        ratio = DEFAULT_MIN_RATIOS[self.kind] if ratio is None else ratio
        return self.num_parts * max(math.ceil(ratio * self.size / self.num_parts - 1e-9), 1)

    def rank(self, importance: Tensor) -> Tensor:
        """The channels, most important first, taking one from each part in turn."""
        parts = importance.cpu().reshape(self.num_parts, -1)
        starts = torch.arange(self.num_parts)[:, None] * parts.shape[1]
        return (parts.argsort(dim=1, descending=True, stable=True) + starts).T.flatten()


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
