"""The Optimal Brain Surgeon of Hassibi and Stork (1993), for blocks of weights.

A channel is scored by the error that remains without it, once its consumers have been refitted.
Their errors are weighted by the Fisher information of their outputs.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from surefoot.pruning import reconstruction
from surefoot.pruning.devices import to_float64
from surefoot.pruning.layers import ConvOrLinear
from surefoot.pruning.reconstruction import as_rows, damped_cholesky, gram_matrix, weight_matrix
from surefoot.pruning.samples import Mask
from surefoot.pruning.structure import Group, Member
from surefoot.pruning.sublayers import RANKING_RIDGE_STRENGTH, SublayerStats

ROWS_PER_WEIGHT = 30
MAX_ELIMINATION_STEPS = 48
"""A wider group loses several channels in each step."""
MAX_FLOAT64_COLUMNS = 2000


class LayerStats:
    """Sums over a layer's input patches, and over the gradients at its outputs."""

    def __init__(self, layer: ConvOrLinear, num_samples: int) -> None:
        self.layer, self._num_samples = layer, num_samples
        weight = weight_matrix(layer).flatten(2)
        groups, outputs, fan_in = weight.shape
        self._per_sample = math.ceil(ROWS_PER_WEIGHT * max(fan_in, 100) / num_samples)
        self.rows = 0
        self.total = weight.new_zeros(groups, fan_in)
        self.gram = weight.new_zeros(groups, fan_in, fan_in)
        self.fisher = weight.new_zeros(groups, outputs, outputs)

    def add(self, x: Tensor, gradient: Tensor, mask: Mask) -> None:
        positions = reconstruction.sample_positions(self.layer, gradient, self._per_sample, mask)
        patches = reconstruction.im2col(self.layer, x, gradient, positions)
        by_group = as_rows(self.layer, gradient).flatten(0, 1).unflatten(1, (len(patches), -1))
        self.rows += patches.shape[1]
        self.total += patches.sum(1)
        self.gram += gram_matrix(patches)
        self.fisher += gram_matrix(by_group.transpose(0, 1)) / self._num_samples


def eliminate_greedily(
    group: Group, stats: Sequence[LayerStats | SublayerStats]
) -> Float[Tensor, " channels"]:
    """Remove the cheapest channels in turn, and score each by the total error when it goes.

    `stats` are those of the group's consumers.
    """
    pairs = zip(group.consumers, stats, strict=True)
    surgeons = [surgeon for member, own in pairs for surgeon in _surgeons(member, own)]
    scores = torch.full((group.size,), math.nan, dtype=torch.float64)
    total = 0.0
    part_size = group.size // group.num_parts
    starts = torch.arange(group.num_parts)[:, None] * part_size
    per_step = math.ceil(part_size / MAX_ELIMINATION_STEPS)
    for remaining in range(part_size, 0, -per_step):
        saliency = torch.where(scores.isnan(), 0, math.inf).double()
        for surgeon in surgeons:
            saliency.index_add_(0, surgeon.channels, surgeon.saliency() * surgeon.corrections)
        by_part = saliency.reshape(group.num_parts, -1)
        lowest = by_part.topk(min(per_step, remaining), largest=False)
        removed = (lowest.indices + starts).T.flatten()
        # The small terms keep the scores strictly increasing.
        scores[removed] = total + (lowest.values.T.flatten() + 1e-12 * total + 1e-30).cumsum(0)
        total = scores[removed[-1]].item()
        for surgeon in surgeons:
            surgeon.remove(removed)
    return scores


def _surgeons(member: Member, stats: LayerStats | SublayerStats) -> Iterator["_BrainSurgeon"]:
    """One for the consumer, or for each group of a grouped convolution."""
    if isinstance(stats, SublayerStats):
        channels, factor = (
            torch.arange(len(member.indices)),
            stats.inputs.cholesky(RANKING_RIDGE_STRENGTH),
        )
        corrections = stats.corrections(member.indices.shape[1]).cpu()
        yield _BrainSurgeon(channels, stats.layer.weight, factor, stats.fisher, corrections)
        return
    for index, weight in enumerate(weight_matrix(stats.layer)):
        inputs = weight.shape[-1]
        channels = (member.indices[:, 0] // inputs == index).nonzero()[:, 0]
        kernel_offsets = torch.arange(0, weight[0].numel(), inputs)
        columns = member.indices[channels, :, None] % inputs + kernel_offsets
        columns = columns.flatten().to(weight.device)
        gram, total = stats.gram[index][columns[:, None], columns], stats.total[index, columns]
        if len(columns) <= MAX_FLOAT64_COLUMNS:
            gram, total = to_float64(gram), to_float64(total)
        factor = damped_cholesky(gram.addr_(total, total, alpha=-1 / stats.rows), stats.rows)
        factor /= stats.rows**0.5
        yield _BrainSurgeon(channels, weight.flatten(1)[:, columns], factor, stats.fisher[index])


class _BrainSurgeon:
    """A consumer's weights and inverse Hessian. Each channel owns a block of adjacent columns."""

    def __init__(
        self,
        channels: Int[Tensor, " channels"],
        weight: Float[Tensor, "outputs columns"],
        covariance_factor: Float[Tensor, "columns columns"],
        fisher: Float[Tensor, "outputs outputs"],
        corrections: Float[Tensor, " channels"] | float = 1.0,
    ) -> None:
        self.channels, self.corrections = channels, corrections
        self._block_size = weight.shape[1] // len(channels)
        self._inverse = torch.cholesky_inverse(covariance_factor).contiguous()
        fisher = to_float64(fisher).clone()
        ridge = 0.01 * fisher.diagonal().mean() + 1e-30
        fisher_root = reconstruction.cholesky_with_ridge(fisher, ridge)
        self._weight = fisher_root.T.to(self._inverse) @ weight.to(self._inverse)

    def saliency(self) -> Float[Tensor, " channels"]:
        """The error that the removal of each channel would add."""
        if self._block_size == 1:
            errors = self._weight.square().sum(0) / self._inverse.diagonal()
            return errors.cpu().double().clamp(min=0)
        shape = (len(self.channels), self._block_size)
        blocks = self._inverse.unflatten(0, shape).unflatten(2, shape).diagonal(dim1=0, dim2=2)
        weights = self._weight.T.unflatten(0, shape)
        errors = torch.linalg.solve(blocks.movedim(-1, 0), weights @ weights.mT)
        return errors.diagonal(dim1=1, dim2=2).sum(1).cpu().double().clamp(min=0)

    def remove(self, channels: Tensor) -> None:
        """Compensate for `channels` with the other weights, and downdate the inverse Hessian."""
        starts = torch.isin(self.channels, channels).nonzero() * self._block_size
        columns = (starts + torch.arange(self._block_size)).flatten().to(self._weight.device)
        rows = self._inverse[columns]
        update = torch.linalg.solve(rows[:, columns], rows)
        self._weight.addmm_(self._weight[:, columns], update, alpha=-1)
        self._inverse.addmm_(rows.T, update, alpha=-1)
        self._inverse[columns] = 0
        self._inverse[:, columns] = 0
        self._inverse[columns, columns] = 1  # This keeps the removed channels' blocks invertible.
