"""Finding groups with Torch-Pruning's DepGraph (Fang et al. 2023), and verifying each of them."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import torch
import torch_pruning
from torch import nn

from surefoot.base.errors import InputError
from surefoot.pruning import tree
from surefoot.pruning.structure import layers
from surefoot.pruning.structure.groups import Group, Member, keep_indices
from surefoot.pruning.structure.layers import RunModel
from surefoot.pruning.structure.verify import check_masked_equivalence
from surefoot.pruning.tree import TensorTree

Assigned = dict[tuple[str, str], set[int]]
"""The channels that already belong to a group, by layer and side."""


class _UnprunableError(Exception):
    """A group has to be skipped, for the reason given."""


def find_groups(
    model: nn.Module, run: RunModel, names: Sequence[str], ignored: Container[str], min_ratio: float
) -> tuple[list[Group], dict[str, str]]:
    """The groups that the named layers produce, in order, and why each other layer is skipped."""
    graph = _DependencyGraph(model, run)
    groups = []
    reasons: dict[str, str] = {}
    assigned: Assigned = {}
    for name in names:
        layer = model.get_submodule(name)
        if layers.is_depthwise(layer) or name in reasons or assigned.get((name, "out")):
            continue
        members: list[Member] = []
        try:
            graph.add_members(name, members)
            group = _make_group(model, name, members)
            _check_available(group, assigned, ignored)
            _verify(model, group, run, min_ratio)
        except _UnprunableError as error:
            coupled = (m.layer for m in members if m.side == "out" and m.indices.numel() == m.width)
            reasons |= dict.fromkeys([name, *coupled], str(error))
            continue
        groups.append(group)
        for member in members:
            channels = assigned.setdefault((member.layer, member.side), set())
            channels.update(member.indices.flatten().tolist())
    return groups, {n: reasons[n] for n in names if n in reasons and (n, "out") not in assigned}


class _DependencyGraph:
    def __init__(self, model: nn.Module, run: RunModel) -> None:
        self._model = model
        self._layer_names = {layer: name for name, layer in model.named_modules()}
        self._parameter_names = {id(p): name for name, p in model.named_parameters()}
        self._uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        try:
            self._graph = torch_pruning.DependencyGraph().build_dependency(
                model,
                example_inputs=None,
                forward_fn=lambda model, _: _run_all_heads(model, run),
                output_transform=lambda out: [x for x in tree.leaves(out) if x.grad_fn],
                verbose=False,
            )
        except Exception as error:
            raise InputError(
                f"Torch-Pruning cannot trace this model: {type(error).__name__}: {error}. "
                "Try pruning a part of it, such as its backbone."
            ) from error

    def add_members(self, name: str, members: list[Member]) -> None:
        """Add all that depends on a layer's output channels. An error leaves what was found."""
        root = self._model.get_submodule(name)
        if root not in self._graph.module2node:
            raise _UnprunableError("no gradient leads from it to the output")
        size = layers.width(root, "out")
        prune_outputs = self._graph.get_pruner_of_module(root).prune_out_channels
        try:
            items = self._graph.get_pruning_group(root, prune_outputs, list(range(size)))
        except Exception as error:
            raise _UnprunableError(f"Torch-Pruning cannot follow its channels: {error!r}") from None
        for item in items:
            if (target := self._target(item.dep)) is None:
                continue
            layer, side = target
            counts = Counter(item.root_idxs)
            if set(counts) != set(range(size)) or len(set(counts.values())) > 1:
                members.clear()  # A narrower layer among them may still start a group.
                raise _UnprunableError(f"only some of its channels reach {layer}")
            by_root = torch.tensor(item.root_idxs).argsort(stable=True)
            indices = torch.tensor(item.idxs)[by_root].reshape(size, -1)
            members.append(Member(layer, side, layers.width(item.dep.target.module, side), indices))

    def _target(self, dependency: Any) -> tuple[str, str] | None:
        """The layer and side that a dependency prunes, or None for an operation without weights."""
        layer = dependency.target.module
        if isinstance(layer, nn.Parameter):
            return self._parameter_names[id(layer)], str(dependency.target.pruning_dim)
        name = self._layer_names.get(layer)
        if name is None or (isinstance(layer, nn.PReLU) and layer.num_parameters == 1):
            return None
        if not isinstance(layer, layers.Prunable):
            raise _UnprunableError(f"its channels reach {name}, a {type(layer).__name__}")
        weight = getattr(layer, "weight", None)
        if weight is not None and self._uses[id(weight)] != 1:
            raise _UnprunableError(f"the weight of {name} is shared or computed")
        return name, "out" if self._graph.is_out_channel_pruning_fn(dependency.handler) else "in"


def _run_all_heads(model: nn.Module, run: RunModel) -> list[TensorTree]:
    """A head that the user's `forward` drops still runs, so it has to fit the narrower trunk."""
    outputs: list[TensorTree] = []
    with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        return [run(model), *outputs]


def _make_group(model: nn.Module, name: str, members: list[Member]) -> Group:
    size = len(members[0].indices)
    if all(member.side != "in" for member in members):
        raise _UnprunableError("its channels are part of the output")
    num_blocks = 1
    for member in members:
        if not 0 <= member.indices.min() <= member.indices.max() < member.width:
            raise _UnprunableError(
                "it is joined to layers of other widths, as by attention or a padded shortcut"
            )
        blocks = layers.num_groups(layers.get_layer_or_parameter(model, member.layer, member.side))
        if blocks > 1 and not torch.equal(member.indices.flatten(), torch.arange(member.width)):
            raise _UnprunableError(f"it fills only part of {member.layer}, which works in groups")
        num_blocks = math.lcm(num_blocks, blocks)
    if size == 1:
        raise _UnprunableError("it has no channel to spare")
    if size % num_blocks or size == num_blocks:
        raise _UnprunableError("it has no channel to spare in each of its groups")
    return Group(name, size, num_blocks, tuple(members))


def _check_available(group: Group, assigned: Assigned, ignored: Container[str]) -> None:
    for member in group.members:
        if member.side != "in" and member.layer in ignored:
            raise _UnprunableError("it is ignored, or shares its channels with a layer that is")
        taken = assigned.get((member.layer, member.side), set())
        if taken.intersection(member.indices.flatten().tolist()):
            raise _UnprunableError(f"it shares channels of {member.layer} with another group")


def _verify(model: nn.Module, group: Group, run: RunModel, min_ratio: float) -> None:
    """Prune a random half of the group, and compare the result with the masked model."""
    ranking = group.rank(torch.rand(group.size, generator=torch.Generator().manual_seed(0)))
    widths = {min(group.min_width(max(0.5, min_ratio)), group.size - group.num_blocks)}
    # Code can also break at the narrowest width, as where it squeezes an axis of one channel.
    if group.min_width(min_ratio) == group.num_blocks:
        widths.add(group.num_blocks)
    for width in sorted(widths, reverse=True):
        kept = keep_indices([group], [ranking], [width])
        if reason := check_masked_equivalence(model, kept, run):
            raise _UnprunableError(reason)
