"""Removing channels from single layers, and applying all the cuts of a model."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from surefoot.pruning import attention, blocks
from surefoot.pruning.tree import TensorTree

TransposedConv: TypeAlias = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
Conv: TypeAlias = nn.Conv1d | nn.Conv2d | nn.Conv3d | TransposedConv
ConvOrLinear: TypeAlias = Conv | nn.Linear
BatchNorm: TypeAlias = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
InstanceNorm: TypeAlias = nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d
CrossChannelNorm: TypeAlias = nn.GroupNorm | nn.LayerNorm
"""Their statistics span channels, so removing one channel changes the others."""
Prunable: TypeAlias = ConvOrLinear | BatchNorm | InstanceNorm | CrossChannelNorm | nn.PReLU

KeepIndices: TypeAlias = Mapping[tuple[str, str], Tensor]
"""What is kept, by name and side: a layer's "in" or "out", a bare parameter's axis, an attention
module's "heads", or a stack's "blocks"."""
RunModel: TypeAlias = Callable[[nn.Module], TensorTree]
"""Returns a model's outputs for a few example inputs."""


def is_depthwise(layer: nn.Module) -> bool:
    return isinstance(layer, Conv) and 1 < layer.groups == layer.in_channels == layer.out_channels


def is_transposed_linear(layer: nn.Module) -> bool:
    """The Conv1D of transformers, as in GPT-2: a linear layer whose weight is inputs by outputs."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def is_norm(layer: nn.Module) -> bool:
    return isinstance(layer, CrossChannelNorm | nn.RMSNorm) or is_custom_norm(layer)


def is_custom_norm(layer: nn.Module) -> bool:
    """A normalisation of the user's own, such as a frozen BatchNorm or an RMSNorm.

    It has no inner layers, and each of its tensors has one entry for each channel.
    """
    if isinstance(layer, Prunable) or next(layer.children(), None) is not None:
        return False
    shapes = {x.squeeze().shape for x in _channelwise_tensors(layer).values()}
    is_norm = "norm" in type(layer).__name__.lower() or hasattr(layer, "running_var")
    return is_norm and len(shapes) == 1 and len(shapes.pop()) == 1


def _channelwise_tensors(layer: nn.Module) -> dict[str, Tensor]:
    named = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return {name: x for name, x in named if x.numel() > 1}


def channel_axis(layer: nn.Module) -> int:
    return -1 if isinstance(layer, nn.Linear | nn.LayerNorm) else 1


def width(layer: nn.Module | Tensor, side: str) -> int:
    """The number of channels on one side of a layer, or along one axis of a parameter."""
    if isinstance(layer, Tensor):
        return layer.shape[int(side)]
    if isinstance(layer, nn.LayerNorm):
        return layer.normalized_shape[-1]
    if is_custom_norm(layer):
        return next(iter(_channelwise_tensors(layer).values())).numel()
    return int(getattr(layer, _width_attribute(layer, side)))


def num_groups(layer: nn.Module | Tensor) -> int:
    """The number of blocks of channels that must keep equal sizes."""
    if isinstance(layer, nn.GroupNorm):
        return layer.num_groups
    return layer.groups if isinstance(layer, Conv) and not is_depthwise(layer) else 1


def get_layer_or_parameter(model: nn.Module, name: str, side: str) -> nn.Module | Tensor:
    return model.get_parameter(name) if side.isdigit() else model.get_submodule(name)


def get_conv_or_linear(model: nn.Module, name: str) -> ConvOrLinear:
    return cast(ConvOrLinear, model.get_submodule(name))


def parameter_uses(model: nn.Module) -> Counter[int]:
    """How many layers hold each parameter, by its `id`."""
    return Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))


def embedding_weights(model: nn.Module) -> list[Tensor]:
    """They are large, and nothing changes them."""
    return [layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)]


def copy_model(model: nn.Module, *, shared: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy, even of a model that stores tensors which belong to an autograd graph."""
    memo = {id(x): x for x in shared}
    for layer in model.modules():
        for value in vars(layer).values():
            if isinstance(value, dict):
                value = list(value.values())
            for x in value if isinstance(value, list | tuple) else [value]:
                if isinstance(x, Tensor) and not x.is_leaf:
                    memo[id(x)] = x.detach().clone()
    return copy.deepcopy(model, memo)


def to_channels_last(model: nn.Module) -> nn.Module:
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def apply_pruning(
    model: nn.Module, kept: KeepIndices, *, shared: Iterable[Tensor] = ()
) -> nn.Module:
    """A copy of `model` that has only what is `kept`. Of `shared`, only what is cut is copied."""
    model = copy_model(model, shared=shared)
    # Heads are found by their layers' old sizes, and the removal of blocks renames layers.
    for name, side in sorted(kept, key=lambda key: {"heads": 0, "blocks": 2}.get(key[1], 1)):
        indices = kept[name, side]
        if side.isdigit():
            owner, _, parameter = name.rpartition(".")
            _select(model.get_submodule(owner), parameter, int(side), indices)
        elif side == "heads":
            if attention.can_unpack(model.get_submodule(name)):
                attention.unpack(model, name)
            attention.set_head_count(model.get_submodule(name), len(indices))
        elif side == "blocks":
            blocks.remove_blocks(model, name, indices.tolist())
        elif isinstance(layer := model.get_submodule(name), ConvOrLinear):
            _prune_conv_or_linear(layer, side, indices)
        elif is_transposed_linear(layer):
            _prune_transposed_linear(layer, side, indices)
        elif is_custom_norm(layer):
            _prune_custom_norm(layer, indices)
        else:
            _prune_channelwise(layer, indices)
    return model


@contextlib.contextmanager
def temporary_hooks(handles: Iterable[RemovableHandle]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for handle in handles:
            stack.enter_context(handle)
        yield


def _width_attribute(layer: nn.Module, side: str) -> str:
    if isinstance(layer, Conv):
        return f"{side}_channels"
    if isinstance(layer, nn.Linear):
        return f"{side}_features"
    if isinstance(layer, BatchNorm | InstanceNorm):
        return "num_features"
    if isinstance(layer, nn.GroupNorm):
        return "num_channels"
    if isinstance(layer, nn.PReLU):
        return "num_parameters"
    raise AttributeError(f"a {type(layer).__name__} has no channels to remove")


def _prune_channelwise(layer: nn.Module, indices: Tensor) -> None:
    for name in ("weight", "bias", "running_mean", "running_var"):
        _select(layer, name, -1, indices)
    if isinstance(layer, nn.LayerNorm):
        layer.normalized_shape = (*layer.normalized_shape[:-1], len(indices))
    else:
        setattr(layer, _width_attribute(layer, "out"), len(indices))


def _prune_custom_norm(layer: nn.Module, indices: Tensor) -> None:
    old, new = width(layer, "out"), len(indices)
    for name, x in _channelwise_tensors(layer).items():
        _select(layer, name, x.shape.index(old), indices)
    for name in ("num_features", "num_channels", "normalized_shape", "hidden_size", "dim"):
        if (value := vars(layer).get(name)) in (old, (old,), [old]):
            setattr(layer, name, new if isinstance(value, int) else (new,))


def _prune_conv_or_linear(layer: ConvOrLinear, side: str, indices: Tensor) -> None:
    if side == "out":
        _select(layer, "bias", 0, indices)
    if isinstance(layer, Conv) and is_depthwise(layer):
        _select(layer, "weight", 0, indices)
        layer.groups = layer.in_channels = layer.out_channels = len(indices)
        return
    first_axis = "in" if isinstance(layer, TransposedConv) else "out"
    if side == first_axis:
        _select(layer, "weight", 0, indices)
    else:  # The second axis counts within a group, and each group may keep different channels.
        by_group = (indices % layer.weight.shape[1]).reshape(num_groups(layer), -1)

        def select_within_groups(weight: Tensor) -> Tensor:
            blocks = zip(weight.chunk(len(by_group)), by_group, strict=True)
            return torch.cat([block[:, columns.to(block.device)] for block, columns in blocks])

        _replace(layer, "weight", select_within_groups)
    setattr(layer, _width_attribute(layer, side), len(indices))


def _prune_transposed_linear(layer: nn.Module, side: str, indices: Tensor) -> None:
    if side == "out":
        _select(layer, "bias", 0, indices)
    _select(layer, "weight", int(side == "out"), indices)
    setattr(layer, "nf" if side == "out" else "nx", len(indices))


def _select(layer: nn.Module, name: str, axis: int, indices: Tensor) -> None:
    _replace(layer, name, lambda x: x.index_select(axis, indices.to(x.device)))


def _replace(layer: nn.Module, name: str, change: Callable[[Tensor], Tensor]) -> None:
    if (old := getattr(layer, name, None)) is not None:
        new = change(old.detach()).contiguous()
        is_parameter = isinstance(old, nn.Parameter)
        setattr(layer, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
