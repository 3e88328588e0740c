"""Groups of coupled channels, which can only be removed together.

They are found with Torch-Pruning's DepGraph (Fang et al. 2023). Each is then verified: the pruned
model must equal the dense model with the removed channels masked.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_pruning
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from surefoot.base.errors import InputError
from surefoot.pruning import layers, tree
from surefoot.pruning.layers import KeepIndices, RunModel, channel_axis, temporary_hooks


class Member(NamedTuple):
    """One side of one layer that a group's channels pass through."""

    layer: str
    side: str
    width: int
    indices: Tensor
    """A row for each channel of the group, with its indices here: several after a flatten."""


class Group(NamedTuple):
    name: str
    """The first layer that produces these channels."""
    size: int
    num_blocks: int
    """Grouped convolutions and GroupNorm split the channels into blocks that must stay equal."""
    members: tuple[Member, ...]

    @property
    def consumers(self) -> list[Member]:
        """The layers that take these channels as inputs."""
        return [member for member in self.members if member.side == "in"]

    def min_width(self, ratio: float) -> int:
        return self.num_blocks * max(math.ceil(ratio * self.size / self.num_blocks - 1e-9), 1)

    def rank(self, importance: Tensor) -> Tensor:
        """The channels, most important first, taking one from each block in turn."""
        blocks = importance.cpu().reshape(self.num_blocks, -1)
        starts = torch.arange(self.num_blocks)[:, None] * blocks.shape[1]
        return (blocks.argsort(dim=1, descending=True, stable=True) + starts).T.flatten()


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


class _SkipError(Exception):
    """A group has to be skipped, for the reason given."""


def find_groups(
    model: nn.Module, run: RunModel, names: Sequence[str], ignored: Container[str], min_ratio: float
) -> tuple[list[Group], dict[str, str]]:
    """The groups that the named layers produce, in order, and why each other layer is skipped."""
    graph = _DependencyGraph(model, run)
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
                    raise _SkipError("it is ignored, or shares its channels with a layer that is")
                if grouped.get((layer, side), set()).intersection(indices.flatten().tolist()):
                    raise _SkipError(f"it shares channels of {layer} with another group")
            _verify(model, group, run, min_ratio)
        except _SkipError as error:
            coupled = (m.layer for m in members if m.side == "out" and m.indices.numel() == m.width)
            reasons |= dict.fromkeys([name, *coupled], str(error))
            continue
        groups.append(group)
        for layer, side, _, indices in members:
            grouped.setdefault((layer, side), set()).update(indices.flatten().tolist())
    return groups, {n: reasons[n] for n in names if n in reasons and (n, "out") not in grouped}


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
                customized_pruners=dict.fromkeys(_custom_norm_types(model), _CustomNormPruner()),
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
            raise _SkipError("no gradient leads from it to the output")
        size = layers.width(root, "out")
        prune_outputs = self._graph.get_pruner_of_module(root).prune_out_channels
        try:
            items = self._graph.get_pruning_group(root, prune_outputs, list(range(size)))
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
        if not (isinstance(layer, layers.Prunable) or layers.is_custom_norm(layer)):
            raise _SkipError(f"its channels reach {name}, a {type(layer).__name__}")
        weight = getattr(layer, "weight", None)
        is_buffer = any(weight is buffer for buffer in layer.buffers(recurse=False))
        if weight is not None and not is_buffer and self._uses[id(weight)] != 1:
            raise _SkipError(f"the weight of {name} is shared or computed")
        return name, "out" if self._graph.is_out_channel_pruning_fn(dependency.handler) else "in"


class _CustomNormPruner(torch_pruning.pruner.BasePruningFunc):
    """Tells the graph that such a layer's inputs and outputs are the same channels."""

    def prune_out_channels(self, layer: nn.Module, idxs: Sequence[int]) -> nn.Module:
        raise AssertionError("The graph is only read. Layers are cut by apply_pruning.")

    def get_out_channels(self, layer: nn.Module) -> int:
        return layers.width(layer, "out")

    prune_in_channels, get_in_channels = prune_out_channels, get_out_channels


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
    num_blocks = 1
    for member in members:
        if not 0 <= member.indices.min() <= member.indices.max() < member.width:
            raise _SkipError(
                "it is joined to layers of other widths, as by attention or a padded shortcut"
            )
        blocks = layers.num_groups(layers.get_layer_or_parameter(model, member.layer, member.side))
        if blocks > 1 and not torch.equal(member.indices.flatten(), torch.arange(member.width)):
            raise _SkipError(f"it fills only part of {member.layer}, which works in groups")
        num_blocks = math.lcm(num_blocks, blocks)
    if size == 1:
        raise _SkipError("it has no channel to spare")
    if size % num_blocks or size == num_blocks:
        raise _SkipError("it has no channel to spare in each of its groups")
    return Group(name, size, num_blocks, tuple(members))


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
            raise _SkipError(reason)


@torch.no_grad()
def check_masked_equivalence(model: nn.Module, kept: KeepIndices, run: RunModel) -> str | None:
    """The reason why `model` cannot be pruned to `kept`, or None if it can."""
    # Consumers' outputs are compared too, as an error can fade before it reaches the output.
    consumers = [name for name, side in kept if side == "in" and (name, "out") not in kept]
    try:
        pruned = layers.apply_pruning(model, kept, share_parameters=True)
        actual = _activations(pruned, consumers, run)
    except Exception as error:  # The user's forward may raise anything at other widths.
        first_line = str(error).partition("\n")[0][:160]
        return f"the narrower model raises {type(error).__name__}: {first_line}"
    with temporary_hooks(_masking_hooks(model, pruned, kept)):
        expected = _activations(model, consumers, run)
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return "its channels are part of the output"
    if not all(map(is_close, actual, expected)):
        return (
            "the narrower model differs from the masked one: its channels are moved or "
            "mixed, as by attention, a shuffle, a split or a padded shortcut"
        )
    return None


def is_close(actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Relative to the largest entry. Rounding is far below 1e-3, and a wrong channel far above."""
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())


def _activations(model: nn.Module, names: list[str], run: RunModel) -> list[Tensor]:
    """The outputs of the named layers, followed by those of the model."""
    activations: list[Tensor] = []

    def record(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        activations.append(output.clone())

    with temporary_hooks(model.get_submodule(n).register_forward_hook(record) for n in names):
        outputs = tree.float_leaves(run(model))
    return activations + outputs


def _masking_hooks(
    model: nn.Module, pruned: nn.Module, kept: KeepIndices
) -> Iterator[RemovableHandle]:
    for (name, side), indices in kept.items():
        if side == "in":
            yield model.get_submodule(name).register_forward_pre_hook(partial(_mask, indices))
        elif side == "out" and _may_mix_channels(model.get_submodule(name)):
            hook = partial(_normalize_kept, pruned.get_submodule(name), indices)
            yield model.get_submodule(name).register_forward_hook(hook)


def _may_mix_channels(layer: nn.Module) -> bool:
    is_batchnorm = hasattr(layer, "running_var")
    return isinstance(layer, layers.CrossChannelNorm) or (
        layers.is_custom_norm(layer) and not is_batchnorm
    )


def _mask(indices: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    x, *others = inputs
    axis = channel_axis(layer)
    indices = indices.to(x.device)
    return torch.zeros_like(x).index_copy(axis, indices, x.index_select(axis, indices)), *others


def _normalize_kept(
    pruned: nn.Module, indices: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    """Replace a norm's output by that of its `pruned` copy, which sees only the kept channels."""
    x = inputs[0]
    indices = indices.to(output.device)
    channels_first = (
        isinstance(layer, nn.GroupNorm)
        or getattr(layer, "data_format", "") == "channels_first"
        or x.shape[-1] != layers.width(layer, "out")
        or (x.shape[1] == x.shape[-1] and type(layer).__name__.lower().endswith("2d"))
    )
    axis = 1 if channels_first else -1
    return torch.zeros_like(output).index_copy(axis, indices, pruned(x.index_select(axis, indices)))
