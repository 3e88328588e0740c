"""The proof that a cut is right: the smaller model must equal the dense one, masked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.pruning import nests
from surefoot.pruning.structure.layers import SHARED_NORMS, Cuts, channel_axis, hooked, narrowed

Run = Callable[[nn.Module], Any]
"""Gives a model's outputs for a few samples."""
TOLERANCE = 1e-3
"""Of a tensor's largest entry. Rounding stays far below it, and a misplaced channel far above."""


@torch.no_grad()
def fault(model: nn.Module, cuts: Cuts, run: Run) -> str | None:
    """Why `cuts` cannot be made, if they cannot."""
    # Readers are compared too, as a mistake can fade before it reaches the output.
    readers = [name for name, side in cuts if side == "in" and (name, "out") not in cuts]
    try:
        small = narrowed(model, cuts, share=True)
        ours = _observe(small, readers, run)
    except Exception as error:  # Whatever the user's forward makes of other widths.
        return f"the narrower model raises {type(error).__name__}: {_first_line(error)}"
    with hooked(_masks(model, small, cuts)):
        theirs = _observe(model, readers, run)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return "its channels are part of the output"
    if not all(map(is_same, ours, theirs)):
        return (
            "the narrower model differs from the masked one: its channels are moved or "
            "mixed, as by attention, a shuffle, a split or a padded shortcut"
        )
    return None


def is_same(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() <= TOLERANCE * b.abs().max())


def _observe(model: nn.Module, layers: list[str], run: Run) -> list[Tensor]:
    seen: list[Tensor] = []

    def note(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        seen.append(output.clone())

    with hooked(model.get_submodule(name).register_forward_hook(note) for name in layers):
        outputs = nests.floats(run(model))
    return seen + outputs


def _masks(model: nn.Module, small: nn.Module, cuts: Cuts) -> Any:
    for (name, side), keep in cuts.items():
        if side == "in":
            yield model.get_submodule(name).register_forward_pre_hook(partial(_mask, keep))
        elif side == "out" and isinstance(layer := model.get_submodule(name), SHARED_NORMS):
            yield layer.register_forward_hook(partial(_norm, small.get_submodule(name), keep))


def _mask(keep: Tensor, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    x, axis, keep = inputs[0], channel_axis(layer), keep.to(inputs[0].device)
    return torch.zeros_like(x).index_copy(axis, keep, x.index_select(axis, keep)), *inputs[1:]


def _norm(small: nn.Module, keep: Tensor, layer: Any, inputs: Any, output: Tensor) -> Tensor:
    """Normalise over the channels that stay."""
    x, keep = inputs[0], keep.to(output.device)
    first = getattr(layer, "data_format", "") == "channels_first" or (
        isinstance(layer, nn.LayerNorm) and x.shape[-1] != layer.normalized_shape[-1]
    )
    axis = 1 if first else channel_axis(layer)
    return torch.zeros_like(output).index_copy(axis, keep, small(x.index_select(axis, keep)))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:160]
