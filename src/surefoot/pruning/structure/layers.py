"""Cutting channels out of single layers."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

CONVS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
MIXERS = (*CONVS, nn.Linear)
"""The layers with input channels of their own."""
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
SHARED_NORMS = (nn.GroupNorm, nn.LayerNorm)
"""Their statistics span channels, so removing one changes the others."""
_WIDTH_NAMES: dict[Any, str] = {
    (*BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d): "num_features",
    (nn.GroupNorm,): "num_channels",
    (nn.PReLU,): "num_parameters",
}
CUTTABLE = (*MIXERS, nn.LayerNorm, *(kind for kinds in _WIDTH_NAMES for kind in kinds))

Cuts = Mapping[tuple[str, str], Tensor]
"""The indices that stay, by layer and side: "in", "out", or the axis of a loose parameter."""


def is_depthwise(layer: Any) -> bool:
    return isinstance(layer, CONVS) and 1 < layer.groups == layer.in_channels == layer.out_channels


def channel_axis(layer: nn.Module) -> int:
    return -1 if isinstance(layer, nn.Linear | nn.LayerNorm) else 1


def width(layer: Any, side: str) -> int:
    if isinstance(layer, Tensor):
        return layer.shape[int(side)]
    if isinstance(layer, MIXERS):
        return int(
            getattr(layer, f"{side}_{'channels' if isinstance(layer, CONVS) else 'features'}")
        )
    if isinstance(layer, nn.LayerNorm):
        return layer.normalized_shape[-1]
    return next(getattr(layer, name) for k, name in _WIDTH_NAMES.items() if isinstance(layer, k))


def parts(layer: Any) -> int:
    """How many equal blocks of channels must stay equal."""
    if isinstance(layer, nn.GroupNorm):
        return layer.num_groups
    return layer.groups if isinstance(layer, CONVS) and not is_depthwise(layer) else 1


def find(model: nn.Module, name: str, side: str) -> Any:
    return model.get_parameter(name) if side.isdigit() else model.get_submodule(name)


def copied(model: nn.Module, *, share: bool = False) -> nn.Module:
    """A deep copy, even of a model that keeps tensors with their gradient's graph."""
    memo: dict[int, Any] = {id(p): p for p in model.parameters() if share}
    for value in (value for layer in model.modules() for value in vars(layer).values()):
        held = value.values() if isinstance(value, dict) else value
        for x in held if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(x, Tensor) and not x.is_leaf:
                memo[id(x)] = x.detach().clone()
    return copy.deepcopy(model, memo)


def narrowed(model: nn.Module, cuts: Cuts, *, share: bool = False) -> nn.Module:
    """A copy of `model` with only the channels that stay. It may `share` the uncut tensors."""
    model = copied(model, share=share)
    for (name, side), keep in cuts.items():
        if side.isdigit():
            owner, _, leaf = name.rpartition(".")
            _select(model.get_submodule(owner), leaf, int(side), keep)
        else:
            _cut(model.get_submodule(name), side, keep)
    return model


@contextlib.contextmanager
def hooked(handles: Iterable[RemovableHandle]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for handle in handles:
            stack.enter_context(handle)
        yield


def _cut(layer: Any, side: str, keep: Tensor) -> None:
    if isinstance(layer, MIXERS):
        _cut_mixer(layer, side, keep)
        return
    for name in ("weight", "bias", "running_mean", "running_var"):
        _select(layer, name, -1, keep)
    if isinstance(layer, nn.LayerNorm):
        layer.normalized_shape = (*layer.normalized_shape[:-1], len(keep))
    else:
        name = next(name for kinds, name in _WIDTH_NAMES.items() if isinstance(layer, kinds))
        setattr(layer, name, len(keep))


def _cut_mixer(layer: Any, side: str, keep: Tensor) -> None:
    if side == "out":
        _select(layer, "bias", 0, keep)
    if is_depthwise(layer):
        _select(layer, "weight", 0, keep)
        layer.groups = layer.in_channels = layer.out_channels = len(keep)
        return
    if (side == "out") != getattr(layer, "transposed", False):
        _select(layer, "weight", 0, keep)
    else:  # The second axis counts within a group, and each group may keep different channels.
        local = (keep % layer.weight.shape[1]).reshape(parts(layer), -1)

        def within_groups(weight: Tensor) -> Tensor:
            blocks = zip(weight.chunk(len(local)), local, strict=True)
            return torch.cat([block[:, own.to(block.device)] for block, own in blocks])

        _replace(layer, "weight", within_groups)
    setattr(layer, f"{side}_{'channels' if isinstance(layer, CONVS) else 'features'}", len(keep))


def _select(layer: nn.Module, name: str, axis: int, keep: Tensor) -> None:
    _replace(layer, name, lambda x: x.index_select(axis, keep.to(x.device)))


def _replace(layer: nn.Module, name: str, change: Callable[[Tensor], Tensor]) -> None:
    if (old := getattr(layer, name, None)) is not None:
        new = change(old.detach()).contiguous()
        is_parameter = isinstance(old, nn.Parameter)
        setattr(layer, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
