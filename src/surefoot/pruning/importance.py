"""Importance, by weight magnitude, by Taylor expansion or by reconstruction error.

Each criterion gives a score for every channel, head or unit of a group, and the lowest are removed
first. A group's sensitivity is the loss that is then expected at each width.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from surefoot.pruning import layers
from surefoot.pruning.blocks import Stack, stream_of
from surefoot.pruning.clock import Clock
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.layers import ConvOrLinear, get_conv_or_linear
from surefoot.pruning.reconstruction import as_rows, weight_matrix
from surefoot.pruning.samples import Mask, Samples, SampleSet, token_rows
from surefoot.pruning.structure import Group
from surefoot.pruning.sublayers import NestedFit, SublayerStats
from surefoot.pruning.surgeon import LayerStats, eliminate_greedily
from surefoot.pruning.task import Task
from surefoot.pruning.tree import TensorTree

Loss = Callable[[TensorTree, Samples], Tensor]


class Importance:
    """The ranking of each group, and what was learned of the dense model along the way.

    Only `scored` has dense outputs. A group with a consumer that is not `refittable` has no
    reconstruction error, and is scored by magnitude instead.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        config: PruneConfig,
        groups: Sequence[Group],
        refittable: Container[str],
        samples: SampleSet,
        scored: SampleSet,
        stack: Stack | None,
        clock: Clock,
    ) -> None:
        self._model, self._task, self._groups, self._scored = model, task, groups, scored
        by_error, repairs = config.importance == "reconstruction", config.repair == "least-squares"
        measured = [
            group
            for group in groups
            if all(member.layer in refittable for member in group.consumers)
            and (by_error or (repairs and group.is_sublayer))
        ]
        stats, count = _layer_stats(model, task, measured, samples, clock)
        if config.importance == "taylor":
            by_taylor = taylor(model, task, groups, scored.first(samples.size), task.taylor_loss)
        self.scores: list[Tensor] = []
        self.rankings: list[Tensor] = []
        """For each group, its channels from the most important to the least."""
        self.fits: dict[str, NestedFit] = {}
        """For each layer that reads heads or MLP units, if it is to be refitted."""
        self._errors: dict[int, Tensor] = {}
        for index, group in enumerate(clock.track("Ranking", groups)):
            own = [stats[m.layer] for m in group.consumers if m.layer in stats]
            has_stats = 0 < len(own) == len(group.consumers)
            if stack is not None and group.kind == "blocks":
                scores = block_fisher(model, task, stack, samples.first(max(samples.size // 16, 2)))
            elif by_error and has_stats:
                scores = eliminate_greedily(group, own)
            else:
                scores = (
                    by_taylor[index] if config.importance == "taylor" else magnitude(model, group)
                )
            self.scores.append(scores)
            self.rankings.append(ranking := group.rank(scores))
            if has_stats and repairs and isinstance(own[0], SublayerStats):
                (member,) = group.consumers
                fit = NestedFit.of(own[0], member.indices[ranking], count)
                self.fits[member.layer] = fit
                self._errors[index] = _from_the_end(fit.errors.reshape(group.size, -1).sum(1))
                del stats[member.layer]
            elif has_stats and by_error and not group.is_sublayer:
                self._errors[index] = scores[ranking].flip(0).cummax(0).values.flip(0)

    @cached_property
    def sensitivities(self) -> list[Float[np.ndarray, " widths"]]:
        """For each group and each width from 0 up, the Fisher approximation of the loss.

        Where the reconstruction error is unknown, it is the Fisher information of the masks.
        """
        unknown = [i for i in range(len(self._groups)) if i not in self._errors]
        groups, samples = [self._groups[i] for i in unknown], self._scored.first(256)
        masks = taylor(self._model, self._task, groups, samples, self._task.fisher_probe)
        errors = self._errors | {
            index: _from_the_end(fisher[self.rankings[index]] / samples.size)
            for index, fisher in zip(unknown, masks, strict=True)
        }
        return [np.append(errors[index].double().numpy(), 0) for index in sorted(errors)]


def _from_the_end(errors: Tensor) -> Tensor:
    return errors.flip(0).cumsum(0).flip(0)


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


def taylor(
    model: nn.Module, task: Task, groups: Sequence[Group], samples: SampleSet, loss: Loss
) -> list[Tensor]:
    """The squared first-order change in each sample's loss without the channel, summed.

    This follows Molchanov et al. (2019), with the gate at the inputs of the channel's consumers.
    """
    chunks = defaultdict(list)

    def record(name: str, x: Tensor, output_gradient: Tensor, _mask: Mask) -> None:
        layer = model.get_submodule(name)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(layer.forward(x.requires_grad_()), x, output_gradient)
        chunks[name].append(as_rows(layer, gradient * x.detach()).sum(1).cpu())

    names = {member.layer for group in groups for member in group.consumers}
    if names:
        _backpropagate(model, task, task.chunks(samples), names, loss, record)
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


def block_fisher(
    model: nn.Module, task: Task, stack: Stack, samples: SampleSet
) -> Float[Tensor, " blocks"]:
    """The Fisher information of a gate between each block's output and its input."""
    scores = torch.zeros(len(stack.blocks))

    def record(name: str, change: Tensor, gradient: Tensor, mask: Mask) -> None:
        by_token = token_rows(gradient * change, mask).sum(1)
        scores[stack.blocks.index(name)] += by_token.square().sum().item()

    def change(inputs: object, output: Tensor) -> Tensor:
        return output - stream_of(inputs)

    _backpropagate(
        model, task, task.chunks(samples), stack.blocks, task.fisher_probe, record, change
    )
    return scores


def _layer_stats(
    model: nn.Module, task: Task, groups: Sequence[Group], samples: SampleSet, clock: Clock
) -> tuple[dict[str, LayerStats | SublayerStats], int]:
    """The statistics of the groups' consumers, and how many samples there was time for."""
    sublayers = {group.consumers[0].layer for group in groups if group.is_sublayer}
    stats: dict[str, LayerStats | SublayerStats] = {}

    def record(name: str, x: Tensor, gradient: Tensor, mask: Mask) -> None:
        if name not in stats:
            layer = get_conv_or_linear(model, name)
            is_sublayer = name in sublayers
            stats[name] = (
                SublayerStats(cast(nn.Linear, layer))
                if is_sublayer
                else LayerStats(layer, samples.size)
            )
        stats[name].add(x, gradient, mask)

    names = {member.layer for group in groups for member in group.consumers}
    chunks = list(task.chunks(samples)) if names else []
    chunks = [chunks[i] for i in np.random.default_rng(0).permutation(len(chunks))]
    timed = clock.track("Measuring importance", chunks, until=clock.importance_deadline)
    return stats, _backpropagate(model, task, timed, names, task.fisher_probe, record)


@torch.enable_grad()
def _backpropagate(
    model: nn.Module,
    task: Task,
    chunks: Iterable[Samples],
    names: Iterable[str],
    loss: Loss,
    hook: Callable[[str, Tensor, Tensor, Mask], None],
    saved: Callable[[object, Tensor], Tensor] = lambda inputs, _: stream_of(inputs),
) -> int:
    """Call `hook(name, saved(inputs, output), output_gradient, mask)` for the named modules.

    The model is frozen, so no weight's gradient is computed. Returns the number of samples.
    """
    zero = torch.zeros((), device=task.device, requires_grad=True)
    count = 0

    def attach(
        name: str, _module: nn.Module, args: object, kwargs: object, output: object
    ) -> object:
        first = stream_of(output)
        traced = first if first.requires_grad else first + zero
        held = [saved((args, kwargs), first).detach()]  # It is freed as soon as it has been used.
        traced.register_hook(lambda gradient: hook(name, held.pop(), gradient, chunk.mask))
        return (traced, *output[1:]) if isinstance(output, tuple) else traced

    modules = ((name, model.get_submodule(name)) for name in names)
    handles = (m.register_forward_hook(partial(attach, n), with_kwargs=True) for n, m in modules)
    with layers.temporary_hooks(handles):
        for chunk in chunks:
            loss(task.run(model, chunk.inputs), chunk).backward()
            count += chunk.size
    return count
