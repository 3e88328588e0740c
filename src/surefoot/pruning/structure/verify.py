"""Verifying a pruned model: it must equal the dense model with the removed channels masked."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from surefoot.pruning import tree
from surefoot.pruning.structure.layers import (
    CrossChannelNorm,
    KeepIndices,
    RunModel,
    apply_pruning,
    channel_axis,
    temporary_hooks,
)

TOLERANCE = 1e-3
"""Relative to a tensor's largest entry. Rounding is far below it, and a wrong channel far above."""


@torch.no_grad()
def check_masked_equivalence(model: nn.Module, kept: KeepIndices, run: RunModel) -> str | None:
    """The reason why `model` cannot be pruned to `kept`, or None if it can."""
    # Consumers' outputs are compared too, as an error can fade before it reaches the output.
    consumers = [name for name, side in kept if side == "in" and (name, "out") not in kept]
    try:
        pruned = apply_pruning(model, kept, share_parameters=True)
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


def is_close(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> bool:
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
        elif side == "out" and isinstance(layer := model.get_submodule(name), CrossChannelNorm):
            hook = partial(_normalize_kept, pruned.get_submodule(name), indices)
            yield layer.register_forward_hook(hook)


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
    channels_first = getattr(layer, "data_format", "") == "channels_first" or (
        isinstance(layer, nn.LayerNorm) and x.shape[-1] != layer.normalized_shape[-1]
    )
    axis = 1 if channels_first else channel_axis(layer)
    return torch.zeros_like(output).index_copy(axis, indices, pruned(x.index_select(axis, indices)))
