"""Groups of coupled channels, from Torch-Pruning's DepGraph (Fang et al. 2023)."""

import math
from collections import Counter
from collections.abc import Collection, Container, Sequence
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn

from surefoot.base.errors import InputError
from surefoot.pruning import layers, tree
from surefoot.pruning.blocks import stream_of
from surefoot.pruning.layers import RunModel, temporary_hooks
from surefoot.pruning.structure import IGNORED, RESIDUAL_STREAM, Group, Member
from surefoot.pruning.verification import check_groups

MAX_INDICES = 3_000_000
"""How many channel indices the graph may pass along its edges for one group."""


class _SkipError(Exception):
    """A group has to be skipped, for the reason given."""


def find_groups(
    model: nn.Module,
    run: RunModel,
    names: Sequence[str],
    ignored: Container[str],
    min_ratio: float | None,
    attention: Collection[str],
) -> tuple[list[Group], dict[str, str]]:
    """The groups that the named layers produce, in order, and why each other layer is skipped.

    The graph does not look inside the `attention` modules, in which it could wander for ever.
    """
    if not names:
        return [], {}
    graph = _DependencyGraph(model, run, attention)
    groups = []
    reasons: dict[str, str] = {}
    grouped: dict[tuple[str, str], set[int]] = {}  # The channels in `groups`, by layer and side.
    for name in names:
        is_depthwise = layers.is_depthwise(model.get_submodule(name))
        if is_depthwise or name in reasons or (name, "out") in grouped:
            continue
        members: list[Member] = []
        try:
            graph.add_members(name, members)
            group = _make_group(model, name, members)
            for layer, side, _, indices in members:
                if side != "in" and layer in ignored:
                    raise _SkipError(IGNORED)
                if grouped.get((layer, side), set()).intersection(indices.flatten().tolist()):
                    raise _SkipError(f"it shares channels of {layer} with another group")
            if reason := check_groups(model, [group], run, min_ratio):
                raise _SkipError(reason)
        except _SkipError as error:
            coupled = (m.layer for m in members if m.side == "out" and m.indices.numel() == m.width)
            reasons |= dict.fromkeys([name, *coupled], str(error))
            continue
        groups.append(group)
        for layer, side, _, indices in members:
            grouped.setdefault((layer, side), set()).update(indices.flatten().tolist())
    return groups, {n: reasons[n] for n in names if n in reasons and (n, "out") not in grouped}


class _DependencyGraph:
    def __init__(self, model: nn.Module, run: RunModel, attention: Collection[str]) -> None:
        self._model, self._attention = model, attention
        opaque = [model.get_submodule(name) for name in attention]
        pruners = dict.fromkeys(_custom_norm_types(model), _CustomNormPruner())
        pruners |= dict.fromkeys(map(type, opaque), _OpaquePruner())
        self._layer_names = {layer: name for name, layer in model.named_modules()}
        self._parameter_names = {id(p): name for name, p in model.named_parameters()}
        self._uses = layers.parameter_uses(model)
        try:
            with temporary_hooks(m.register_forward_hook(_hide, with_kwargs=True) for m in opaque):
                self._graph = torch_pruning.DependencyGraph().build_dependency(
                    model,
                    example_inputs=None,
                    forward_fn=lambda model, _: _run_all_heads(model, run),
                    output_transform=lambda out: [x for x in tree.leaves(out) if x.grad_fn],
                    customized_pruners=pruners,
                    verbose=False,
                )
        except Exception as error:
            raise InputError(
                f"Torch-Pruning cannot trace this model: {type(error).__name__}: {error}. "
                "Try pruning a part of it, such as its backbone."
            ) from error
        edges = [edge for node in self._graph.module2node.values() for edge in node.dependencies]
        self._limit = _WorkLimit(len(edges))
        for edge in edges:
            edge.index_mapping.append(self._limit)

    def add_members(self, name: str, members: list[Member]) -> None:
        """Add all that depends on a layer's output channels. An error leaves what was found."""
        root = self._model.get_submodule(name)
        if root not in self._graph.module2node:
            raise _SkipError("no gradient leads from it to the output")
        size = layers.width(root, "out")
        prune_outputs = self._graph.get_pruner_of_module(root).prune_out_channels
        self._limit.restart()
        try:
            items = self._graph.get_pruning_group(root, prune_outputs, list(range(size)))
        except _SkipError:
            raise
        except Exception as error:
            raise _SkipError(f"Torch-Pruning cannot follow its channels: {error!r}") from None
        for item in items:
            if (target := self._target(item.dep)) is None:
                continue
            layer, side = target
            counts = Counter(item.root_idxs)
            if set(counts) != set(range(size)) or len(set(counts.values())) > 1:
                members.clear()  # A narrower layer among them may still start a group.
                raise _SkipError(f"only some of its channels reach {layer}")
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
        if name in self._attention:
            raise _SkipError(RESIDUAL_STREAM)
        if not (isinstance(layer, layers.Prunable) or layers.is_custom_norm(layer)):
            raise _SkipError(f"its channels reach {name}, a {type(layer).__name__}")
        weight = getattr(layer, "weight", None)
        is_buffer = any(weight is buffer for buffer in layer.buffers(recurse=False))
        if weight is not None and not is_buffer and self._uses[id(weight)] != 1:
            raise _SkipError(f"the weight of {name} is shared or computed")
        return name, "out" if self._graph.is_out_channel_pruning_fn(dependency.handler) else "in"


class _WorkLimit:
    """The last index mapping of every edge. It ends a traversal whose indices never settle."""

    def __init__(self, num_edges: int) -> None:
        self._max_steps, self._max_indices = 4 * num_edges + 100, MAX_INDICES
        self.restart()

    def restart(self) -> None:
        self._steps = self._indices = 0

    def __call__(self, indices: list[object]) -> list[object]:
        self._steps += 1
        self._indices += len(indices)
        if self._steps > self._max_steps or self._indices > self._max_indices:
            # Where one traversal is endless, there are many.
            self._max_indices = max(self._max_indices // 2, MAX_INDICES // 32)
            raise _SkipError("its channels are split and joined too often to be followed")
        return indices


class _CustomNormPruner(torch_pruning.pruner.BasePruningFunc):
    """Tells the graph that such a layer's inputs and outputs are the same channels."""

    def prune_out_channels(self, layer: nn.Module, idxs: Sequence[int]) -> nn.Module:
        raise AssertionError("The graph is only read. Layers are cut by apply_pruning.")

    def get_out_channels(self, layer: nn.Module) -> int:
        return layers.width(layer, "out")

    prune_in_channels, get_in_channels = prune_out_channels, get_out_channels


class _OpaquePruner(_CustomNormPruner):
    def get_out_channels(self, layer: nn.Module) -> None:  # type: ignore[override]
        return None

    get_in_channels = get_out_channels  # type: ignore[assignment]


def _hide(_module: nn.Module, args: object, kwargs: object, output: tree.TensorTree) -> object:
    """The same output, which autograd now sees as an elementwise function of the first input."""
    x, first = stream_of(args, kwargs), stream_of(output)

    def hidden(y: Tensor) -> Tensor:
        return y.detach() + 0 * x if y is first and y.shape == x.shape else y.detach()

    return tree.map_tensors(hidden, output)


def _custom_norm_types(model: nn.Module) -> set[type]:
    others = {type(layer) for layer in model.modules() if not layers.is_custom_norm(layer)}
    return {type(layer) for layer in model.modules()} - others


def _run_all_heads(model: nn.Module, run: RunModel) -> list[tree.TensorTree]:
    """A head that the user's `forward` drops still runs, so it has to fit the narrower trunk."""
    outputs: list[tree.TensorTree] = []
    with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        return [run(model), *outputs]


def _make_group(model: nn.Module, name: str, members: list[Member]) -> Group:
    size = len(members[0].indices)
    if all(member.side != "in" for member in members):
        raise _SkipError("its channels are part of the output")
    num_parts = 1
    for member in members:
        if not 0 <= member.indices.min() <= member.indices.max() < member.width:
            raise _SkipError(
                "it is joined to layers of other widths, as by attention or a padded shortcut"
            )
        blocks = layers.num_groups(layers.get_layer_or_parameter(model, member.layer, member.side))
        if blocks > 1 and not torch.equal(member.indices.flatten(), torch.arange(member.width)):
            raise _SkipError(f"it fills only part of {member.layer}, which works in groups")
        num_parts = math.lcm(num_parts, blocks)
    if size == 1:
        raise _SkipError("it has no channel to spare")
    if size % num_parts or size == num_parts:
        raise _SkipError("it has no channel to spare in each of its groups")
    return Group(name, size, num_parts, tuple(members))
