"""PolicyOutputs for a group's channels from their weights, or from the slope of the loss."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.pruning.data import Samples
from surefoot.pruning.repair import patches
from surefoot.pruning.repair.observing import watch_gradients
from surefoot.pruning.structure import layers
from surefoot.pruning.structure.groups import Group
from surefoot.pruning.task import Task


def magnitude(model: nn.Module, group: Group) -> Tensor:
    """The squared weights of each channel, over every layer that makes, scales or reads it."""
    total = torch.zeros(group.size)
    for member in group.members:
        layer = layers.find(model, *member[:2])
        if isinstance(layer, layers.MIXERS):
            squares = patches.matrix(layer).square()
            squares = squares.movedim(-1, 1) if member.side == "in" else squares
            total += squares.flatten(2).sum(2).flatten().cpu()[member.places].sum(1)
        elif isinstance(layer, layers.BATCH_NORMS) and layer.weight is not None:
            total += layer.weight.detach().square().cpu()[member.places].sum(1)
    return total


def taylor(model: nn.Module, task: Task, groups: Sequence[Group], samples: Samples) -> list[Tensor]:
    """The squared first-order change in each sample's loss without the channel, summed.

    After Molchanov et al. (2019), with the gate at the inputs of the layers that read it.
    """
    effects = defaultdict(list)

    def watch(name: str, x: Tensor, gradient: Tensor) -> None:
        layer: Any = model.get_submodule(name)
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(layer.forward(x.requires_grad_()), x, gradient)
        effects[name].append(patches.rows_of(layer, slope * x.detach()).sum(1).cpu())

    names = {member.layer for group in groups for member in group.readers}
    watch_gradients(model, task, samples, names, task.slope, watch)
    by_sample = {name: torch.cat(parts) for name, parts in effects.items()}
    scores = []
    for group in groups:
        # A layer that runs twice, or on other rows than samples, is scored on its own.
        sums: dict[int, Any] = defaultdict(int)
        for member in (member for member in group.readers if member.layer in by_sample):
            effect = by_sample[member.layer][:, member.places].sum(2)
            sums[len(effect)] += effect
        scores.append(sum((x.square().sum(0) for x in sums.values()), torch.zeros(group.size)))
    return scores
