"""Channel importance, by weight magnitude, by Taylor expansion or by reconstruction error.

Each criterion gives a score for every channel of a group, and the lowest are removed first.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from surefoot.pruning import layers, reconstruction
from surefoot.pruning.data import Samples
from surefoot.pruning.layers import ConvOrLinear, get_conv_or_linear
from surefoot.pruning.reconstruction import as_rows, damped_cholesky, gram_matrix, weight_matrix
from surefoot.pruning.structure import Group, Member
from surefoot.pruning.task import Task
from surefoot.pruning.tree import TensorTree

ROWS_PER_WEIGHT = 30
MAX_ELIMINATION_STEPS = 48
"""A wider group loses several channels in each step."""


def magnitude(model: nn.Module, group: Group) -> Float[Tensor, " channels"]:
    """The sum of a channel's squared weights in every layer that produces, scales or reads it."""
    total = torch.zeros(group.size)
    for member in group.members:
        layer = layers.get_layer_or_parameter(model, member.layer, member.side)
        if isinstance(layer, ConvOrLinear):
            squares = weight_matrix(layer).square()
            if member.side == "in":
                squares = squares.movedim(-1, 1)
            total += squares.flatten(2).sum(2).flatten().cpu()[member.indices].sum(1)
        elif isinstance(layer, layers.BatchNorm) and layer.weight is not None:
            total += layer.weight.detach().square().cpu()[member.indices].sum(1)
    return total


def taylor(model: nn.Module, task: Task, groups: Sequence[Group], samples: Samples) -> list[Tensor]:
    """The squared first-order change in each sample's loss without the channel, summed.

    This follows Molchanov et al. (2019), with the gate at the inputs of the channel's consumers.
    """
    chunks = defaultdict(list)

    def record(name: str, x: Tensor, output_gradient: Tensor) -> None:
        layer = model.get_submodule(name)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(layer.forward(x.requires_grad_()), x, output_gradient)
        chunks[name].append(as_rows(layer, gradient * x.detach()).sum(1).cpu())

    names = {member.layer for group in groups for member in group.consumers}
    _backpropagate(model, task, samples, names, task.taylor_loss, record)
    changes = {name: torch.cat(parts) for name, parts in chunks.items()}
    scores = []
    for group in groups:
        # A layer that runs twice, or whose rows are not samples, is squared on its own.
        by_length: dict[int, Tensor] = {}
        for member in group.consumers:
            if member.layer in changes:
                change = changes[member.layer][:, member.indices].sum(2)
                by_length[len(change)] = by_length.get(len(change), 0) + change
        scores.append(sum((x.square().sum(0) for x in by_length.values()), torch.zeros(group.size)))
    return scores


def reconstruction_error(
    model: nn.Module,
    task: Task,
    groups: Sequence[Group],
    refittable: Container[str],
    samples: Samples,
) -> list[Tensor]:
    """The error that remains without a channel, once its consumers have been refitted.

    This is the Optimal Brain Surgeon of Hassibi and Stork (1993), for blocks of weights, with a
    consumer's errors weighted by the Fisher information of its outputs. A group that has a
    consumer which cannot be refitted is scored by `magnitude`.
    """
    names = {m.layer for group in groups for m in group.consumers if m.layer in refittable}
    stats: dict[str, _LayerStats] = {}

    def record(name: str, x: Tensor, gradient: Tensor) -> None:
        if name not in stats:
            stats[name] = _LayerStats(get_conv_or_linear(model, name), samples.size)
        stats[name].add(x, gradient)

    if names:
        _backpropagate(model, task, samples, names, lambda out, _: task.fisher_probe(out), record)
    return [
        _eliminate_greedily(group, stats)
        if all(member.layer in stats for member in group.consumers)
        else magnitude(model, group)
        for group in groups
    ]


class _LayerStats:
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

    def add(self, x: Tensor, gradient: Tensor) -> None:
        positions = reconstruction.sample_positions(self.layer, gradient, self._per_sample)
        patches = reconstruction.im2col(self.layer, x, gradient, positions)
        by_group = as_rows(self.layer, gradient).flatten(0, 1).unflatten(1, (len(patches), -1))
        self.rows += patches.shape[1]
        self.total += patches.sum(1)
        self.gram += gram_matrix(patches)
        self.fisher += gram_matrix(by_group.transpose(0, 1)) / self._num_samples


def _eliminate_greedily(group: Group, stats: dict[str, _LayerStats]) -> Float[Tensor, " channels"]:
    """Remove the cheapest channels in turn, and score each by the total error when it goes."""
    surgeons = [
        _BrainSurgeon(member, stats[member.layer], index)
        for member in group.consumers
        for index in range(len(stats[member.layer].gram))
    ]
    scores = torch.full((group.size,), math.nan, dtype=torch.float64)
    total = 0.0
    block_size = group.size // group.num_blocks
    starts = torch.arange(group.num_blocks)[:, None] * block_size
    per_step = math.ceil(block_size / MAX_ELIMINATION_STEPS)
    for remaining in range(block_size, 0, -per_step):
        saliency = torch.where(scores.isnan(), 0, math.inf).double()
        for surgeon in surgeons:
            saliency.index_add_(0, surgeon.channels, surgeon.saliency())
        by_block = saliency.reshape(group.num_blocks, -1)
        lowest = by_block.topk(min(per_step, remaining), largest=False)
        removed = (lowest.indices + starts).T.flatten()
        # The small terms keep the scores strictly increasing.
        scores[removed] = total + (lowest.values.T.flatten() + 1e-12 * total + 1e-30).cumsum(0)
        total = scores[removed[-1]].item()
        for surgeon in surgeons:
            surgeon.remove(removed)
    return scores


class _BrainSurgeon:
    """The weights and inverse Hessian of one consumer, or of one group of a grouped convolution.

    Each channel owns a block of adjacent columns.
    """

    def __init__(self, member: Member, stats: _LayerStats, index: int) -> None:
        weight = weight_matrix(stats.layer)[index]
        inputs = weight.shape[-1]
        self.channels = (member.indices[:, 0] // inputs == index).nonzero()[:, 0]
        kernel_offsets = torch.arange(0, weight[0].numel(), inputs)
        columns = member.indices[self.channels, :, None] % inputs + kernel_offsets
        columns = columns.flatten().to(weight.device)
        self._block_size = len(columns) // len(self.channels)
        dtype = torch.float64 if len(columns) <= 2000 else torch.float32
        mean = stats.total[index, columns].to(dtype) / stats.rows
        gram = stats.gram[index][columns[:, None], columns].to(dtype)
        factor = damped_cholesky(gram.addr_(mean, mean, alpha=-stats.rows), stats.rows)
        self._inverse = torch.cholesky_inverse(factor).mul_(stats.rows)
        values, vectors = torch.linalg.eigh(stats.fisher[index].double())
        fisher_root = vectors * (values.clamp(min=0) + 0.01 * values.mean()).sqrt()
        self._weight = fisher_root.T.to(dtype) @ weight.flatten(1)[:, columns].to(dtype)

    def saliency(self) -> Float[Tensor, " channels"]:
        """The error that the removal of each channel would add."""
        shape = (len(self.channels), self._block_size)
        blocks = self._inverse.unflatten(0, shape).unflatten(2, shape).diagonal(dim1=0, dim2=2)
        weights = self._weight.T.unflatten(0, shape)
        errors = torch.linalg.solve(blocks.movedim(-1, 0), weights @ weights.mT)
        return errors.diagonal(dim1=1, dim2=2).sum(1).double().clamp(min=0).cpu()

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


@torch.enable_grad()
def _backpropagate(
    model: nn.Module,
    task: Task,
    samples: Samples,
    names: Iterable[str],
    loss: Callable[[TensorTree, Samples], Tensor],
    hook: Callable[[str, Tensor, Tensor], None],
) -> None:
    """Call `hook(name, input, output_gradient)` for the named layers of a frozen model."""
    zero = torch.zeros((), device=task.device, requires_grad=True)

    def attach(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not output.requires_grad:
            output = output + zero
        output.register_hook(partial(hook, name, inputs[0].detach()))
        return output

    handles = (model.get_submodule(n).register_forward_hook(partial(attach, n)) for n in names)
    with layers.temporary_hooks(handles):
        for chunk in samples.chunks(task.chunk_size):
            loss(task.run(model, chunk.inputs), chunk).backward()
