"""Checking each cut: the pruned model must equal the dense model with masks."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from surefoot.pruning import layers, tree
from surefoot.pruning.blocks import Stack
from surefoot.pruning.layers import KeepIndices, RunModel, channel_axis, temporary_hooks
from surefoot.pruning.structure import Group, keep_indices
from surefoot.pruning.tree import is_close


def check_groups(
    model: nn.Module, groups: Sequence[Group], run: RunModel, min_ratio: float | None
) -> str | None:
    """The reason why a random half of each group cannot be pruned, or None if it can."""
    generator = torch.Generator().manual_seed(0)
    rankings = [group.rank(torch.rand(group.size, generator=generator)) for group in groups]
    half = max(0.5, min_ratio or 0)
    trials = [[min(group.min_width(half), group.size - group.num_parts) for group in groups]]
    # Code can also break at the narrowest width, as where it squeezes an axis of one channel.
    narrowest = [
        group.num_parts if group.min_width(min_ratio) == group.num_parts else width
        for group, width in zip(groups, trials[0], strict=True)
    ]
    for widths in trials if narrowest in trials else [*trials, narrowest]:
        if reason := check_masked_equivalence(model, keep_indices(groups, rankings, widths), run):
            return reason
    return None


@torch.no_grad()
def check_block_removal(model: nn.Module, stack: Stack, kept: Tensor, run: RunModel) -> str | None:
    """The reason why the model without the other blocks differs from one that bypasses them."""
    removed = [index for index in range(len(stack.blocks)) if index not in kept]
    try:
        cut = {(stack.name, "blocks"): kept}
        actual = tree.float_leaves(run(layers.apply_pruning(model, cut, shared=model.parameters())))
        with stack.bypassing(model, removed):
            expected = tree.float_leaves(run(model))
    except Exception as error:
        return f"the shallower model raises {_first_line(error)}"
    if len(actual) != len(expected):
        return "the model has an output for each block, as with output_hidden_states"
    if not all(map(is_close, actual, expected)):
        return "the shallower model differs from one that bypasses those blocks"
    return None


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).splitlines()[0][:160] if str(error) else ''}"


@torch.no_grad()
def check_masked_equivalence(model: nn.Module, kept: KeepIndices, run: RunModel) -> str | None:
    """The reason why `model` cannot be pruned to `kept`, or None if it can."""
    # Consumers' outputs are compared too, as an error can fade before it reaches the output.
    consumers = [name for name, side in kept if side == "in" and (name, "out") not in kept]
    try:
        pruned = layers.apply_pruning(model, kept, shared=model.parameters())
        actual = _activations(pruned, consumers, run)
    except Exception as error:  # The user's forward may raise anything at other widths.
        return f"the narrower model raises {_first_line(error)}"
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
