"""Finding the groups with Torch-Pruning's dependency graph, and trusting none until it is tried."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import torch
import torch_pruning
from torch import nn

from surefoot.base.errors import InputError
from surefoot.pruning import nests
from surefoot.pruning.structure import layers
from surefoot.pruning.structure.groups import Group, Member, cuts_of
from surefoot.pruning.structure.twin import Run, fault

Claims = dict[tuple[str, str], set[int]]


class _UnusableError(Exception):
    """Why a group has to be left alone."""


def find_groups(
    model: nn.Module, run: Run, order: Sequence[str], ignored: Container[str], min_ratio: float
) -> tuple[list[Group], dict[str, str]]:
    """The groups in the `order` in which layers run; and for each other layer, why it stays."""
    graph = _Graph(model, run)
    groups = []
    reasons: dict[str, str] = {}
    claims: Claims = {}
    for name in order:
        layer = model.get_submodule(name)
        if layers.is_depthwise(layer) or name in reasons or claims.get((name, "out")):
            continue
        members: list[Member] = []
        try:
            graph.collect(name, members)
            group = _group(model, name, members)
            _check(group, claims, ignored)
            _try(model, group, run, min_ratio)
        except _UnusableError as error:
            whole = (m.layer for m in members if m.side == "out" and m.places.numel() == m.width)
            reasons |= dict.fromkeys([name, *whole], str(error))
            continue
        groups.append(group)
        for member in members:
            claims.setdefault(member[:2], set()).update(member.places.flatten().tolist())
    return groups, {n: reasons[n] for n in order if n in reasons and (n, "out") not in claims}


class _Graph:
    def __init__(self, model: nn.Module, run: Run) -> None:
        self._model = model
        self._names: dict[Any, str] = {layer: name for name, layer in model.named_modules()}
        self._loose = {id(p): name for name, p in model.named_parameters()}
        self._uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        try:
            self._graph = torch_pruning.DependencyGraph().build_dependency(
                model,
                None,
                forward_fn=lambda model, _: _all_heads(model, run),
                output_transform=lambda out: [x for x in nests.tensors(out) if x.grad_fn],
                verbose=False,
            )
        except Exception as error:
            raise InputError(
                f"Torch-Pruning cannot trace this model: {type(error).__name__}: {error}. "
                "Try pruning a part of it, such as its backbone."
            ) from error

    def collect(self, name: str, members: list[Member]) -> None:
        """Add to `members` all that depends on the layer's output channels."""
        graph, root = self._graph, self._model.get_submodule(name)
        if root not in graph.module2node:
            raise _UnusableError("no gradient leads from it to the output")
        size, cut = layers.width(root, "out"), graph.get_pruner_of_module(root).prune_out_channels
        try:
            items = graph.get_pruning_group(root, cut, list(range(size)))
        except Exception as error:
            raise _UnusableError(f"Torch-Pruning cannot follow its channels: {error!r}") from None
        for item in items:
            if (place := self._place(item.dep)) is None:
                continue
            if set(counts := Counter(item.root_idxs)) != set(range(size)) or (
                len(set(counts.values())) > 1
            ):
                members.clear()  # A narrower layer among them may still lead a group.
                raise _UnusableError(f"only some of its channels reach {place[0]}")
            by_root = torch.tensor(item.root_idxs).argsort(stable=True)
            places = torch.tensor(item.idxs)[by_root].reshape(size, -1)
            members.append(Member(*place, layers.width(item.dep.target.module, place[1]), places))

    def _place(self, dependency: Any) -> tuple[str, str] | None:
        """The layer and side that a dependency cuts; None for an operation without weights."""
        layer = dependency.target.module
        if isinstance(layer, nn.Parameter):
            return self._loose[id(layer)], str(dependency.target.pruning_dim)
        if layer not in self._names or (isinstance(layer, nn.PReLU) and layer.num_parameters == 1):
            return None
        name = self._names[layer]
        if not isinstance(layer, layers.CUTTABLE):
            raise _UnusableError(f"its channels reach {name}, a {type(layer).__name__}")
        weight = getattr(layer, "weight", None)
        if weight is not None and self._uses[id(weight)] != 1:
            raise _UnusableError(f"the weight of {name} is shared or computed")
        return name, "out" if self._graph.is_out_channel_pruning_fn(dependency.handler) else "in"


def _all_heads(model: nn.Module, run: Run) -> list[Any]:
    """A head that the user's `forward` drops still runs, so it has to fit the narrower trunk."""
    outputs: list[Any] = []
    with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        return [run(model), *outputs]


def _group(model: nn.Module, name: str, members: list[Member]) -> Group:
    size, parts = len(members[0].places), 1
    if all(member.side != "in" for member in members):
        raise _UnusableError("its channels are part of the output")
    for member in members:
        if not 0 <= member.places.min() <= member.places.max() < member.width:
            raise _UnusableError(
                "it is joined to layers of other widths, as by attention or a padded shortcut"
            )
        own = layers.parts(layers.find(model, *member[:2]))
        if own > 1 and not torch.equal(member.places.flatten(), torch.arange(member.width)):
            raise _UnusableError(f"it fills only part of {member.layer}, which works in groups")
        parts = math.lcm(parts, own)
    if size % parts or size == parts:
        raise _UnusableError("it has no channel to spare" + " in each of its groups" * (size > 1))
    return Group(name, size, parts, tuple(members))


def _check(group: Group, claims: Claims, ignored: Container[str]) -> None:
    for member in group.members:
        if member.side != "in" and member.layer in ignored:
            raise _UnusableError("it is ignored, or shares its channels with a layer that is")
        if claims.get(member[:2], set()).intersection(member.places.flatten().tolist()):
            raise _UnusableError(f"it shares channels of {member.layer} with another group")


def _try(model: nn.Module, group: Group, run: Run, min_ratio: float) -> None:
    order = group.order(torch.rand(group.size, generator=torch.Generator().manual_seed(0)))
    half = min(group.least(max(0.5, min_ratio)), group.size - group.parts)
    # Code can also break at the narrowest, as where it squeezes an axis of one channel.
    least = group.least(min_ratio)
    for width in sorted({half, least} if least <= group.parts else {half}, reverse=True):
        if why := fault(model, cuts_of([group], [order[width:]]), run):
            raise _UnusableError(why)
