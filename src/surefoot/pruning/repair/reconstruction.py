"""Ranking channels by what is lost once the others have made up for them.

Channels go one by one, each time that whose removal costs least after its readers are refitted:
the Optimal Brain Surgeon of Hassibi and Stork (1993), for blocks of weights. A reader's error is
weighed by how much the model's output depends on it.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.pruning.data import Samples
from surefoot.pruning.repair import patches
from surefoot.pruning.repair.observing import watch_gradients
from surefoot.pruning.repair.refit import damped_factor, gram_matrix
from surefoot.pruning.structure.groups import Group, Member
from surefoot.pruning.task import Task

ROWS_FOR_EACH_WEIGHT = 30
MOST_STEPS = 48
"""A wide group loses several channels at a time."""


@dataclass
class Moments:
    """Sums over a layer's rows, for each of its groups."""

    rows: int = 0
    total: Any = 0
    gram: Any = 0
    sensitivity: Any = 0
    """Of the gradient at its outputs, times itself."""


def measure(
    model: nn.Module, task: Task, groups: Sequence[Group], plain: Container[str], samples: Samples
) -> dict[str, Moments]:
    """For the readers that are `plain` matrix products."""
    moments = {m.layer: Moments() for group in groups for m in group.readers if m.layer in plain}

    def watch(name: str, x: Tensor, gradient: Tensor) -> None:
        layer, sums = model.get_submodule(name), moments[name]
        wanted = ROWS_FOR_EACH_WEIGHT * max(patches.fan_in(layer), 100) / samples.size
        spots = patches.draw_spots(layer, gradient, math.ceil(wanted))
        read = patches.patches(layer, x, gradient, spots)
        slopes = patches.rows_of(layer, gradient).flatten(0, 1).unflatten(1, (len(read), -1))
        sums.rows += read.shape[1]
        sums.total += read.sum(1)
        sums.gram += gram_matrix(read)
        sums.sensitivity += gram_matrix(slopes.transpose(0, 1)) / samples.size

    if moments:
        watch_gradients(model, task, samples, moments, lambda out, _: task.probe(out), watch)
    return {name: sums for name, sums in moments.items() if sums.rows}


def eliminate(model: nn.Module, group: Group, moments: dict[str, Moments]) -> Tensor | None:
    """For each channel, all that is lost by the time it goes. None if a reader was not measured."""
    if any(member.layer not in moments for member in group.readers):
        return None
    readers = [
        _Reader(model.get_submodule(member.layer), member, moments[member.layer], part)
        for member in group.readers
        for part in range(len(moments[member.layer].gram))
    ]
    lost, total = torch.full((group.size,), math.nan, dtype=torch.float64), 0.0
    block = group.size // group.parts
    starts, stride = torch.arange(group.parts)[:, None] * block, math.ceil(block / MOST_STEPS)
    for left in range(block, 0, -stride):
        costs = torch.where(lost.isnan(), 0, math.inf).double()
        for reader in readers:
            costs.index_add_(0, reader.channels, reader.costs())
        cheapest = costs.reshape(group.parts, -1).topk(min(stride, left), largest=False)
        going = (cheapest.indices + starts).T.flatten()
        lost[going] = total + (cheapest.values.T.flatten() + 1e-12 * total + 1e-30).cumsum(0)
        total = lost[going[-1]].item()
        for reader in readers:
            reader.remove(going)
    return lost


class _Reader:
    """One group of one layer, with its columns in order of the channels that they belong to."""

    def __init__(self, layer: nn.Module, member: Member, sums: Moments, part: int) -> None:
        weight = patches.matrix(layer)[part]
        inputs, places = weight.shape[-1], member.places
        self.channels = (places[:, 0] // inputs == part).nonzero()[:, 0]
        taps = torch.arange(0, weight[0].numel(), inputs)
        columns = (places[self.channels, :, None] % inputs + taps).flatten().to(weight.device)
        self._block = len(columns) // len(self.channels)
        precise = torch.float64 if len(columns) <= 2000 else torch.float32
        mean = sums.total[part, columns].to(precise) / sums.rows
        gram = sums.gram[part][columns[:, None], columns].to(precise)
        factor = damped_factor(gram.addr_(mean, mean, alpha=-sums.rows), sums.rows)
        self._inverse = torch.cholesky_inverse(factor).mul_(sums.rows)
        values, vectors = torch.linalg.eigh(sums.sensitivity[part].double())
        root = vectors * (values.clamp(min=0) + 0.01 * values.mean()).sqrt()
        self._weight = root.T.to(precise) @ weight.flatten(1)[:, columns].to(precise)

    def costs(self) -> Tensor:
        shape = len(self.channels), self._block
        blocks = self._inverse.unflatten(0, shape).unflatten(2, shape).diagonal(dim1=0, dim2=2)
        weights = self._weight.T.unflatten(0, shape)
        shares = torch.linalg.solve(blocks.movedim(-1, 0), weights @ weights.mT)
        return shares.diagonal(dim1=1, dim2=2).sum(1).double().clamp(min=0).cpu()

    def remove(self, going: Tensor) -> None:
        own = torch.isin(self.channels, going).nonzero()
        columns = (own * self._block + torch.arange(self._block)).flatten().to(self._weight.device)
        rows = self._inverse[columns]
        spread = torch.linalg.solve(rows[:, columns], rows)
        self._weight.addmm_(self._weight[:, columns], spread, alpha=-1)
        self._inverse.addmm_(rows.T, spread, alpha=-1)
        self._inverse[columns] = 0
        self._inverse[:, columns] = 0
        self._inverse[columns, columns] = 1  # Keeps the blocks of the channels gone invertible.
