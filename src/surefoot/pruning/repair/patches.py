"""Any convolution or linear layer as one matrix product for each of its groups."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.pruning.structure.layers import channel_axis


def rows_of(layer: nn.Module, x: Tensor) -> Tensor:
    """An input or output as (samples, positions, channels)."""
    x = x.movedim(channel_axis(layer), -1)
    return x.reshape(len(x), -1, x.shape[-1])


def rows_at(layer: nn.Module, x: Tensor, spots: Tensor) -> Tensor:
    """(rows, channels), from the positions that `spots` gives for each sample."""
    samples = torch.arange(len(x), device=x.device)[:, None]
    return rows_of(layer, x)[samples, spots].flatten(0, 1)


def draw_spots(layer: nn.Module, output: Tensor, count: int) -> Tensor:
    """For each sample, at most `count` different positions of the output."""
    positions = output[0].numel() // output.shape[channel_axis(layer)]
    noise = torch.rand(len(output), positions)
    return noise.topk(min(count, positions), sorted=False).indices.to(output.device)


def patches(layer: Any, x: Tensor, output: Tensor, spots: Tensor) -> Tensor:
    """What the layer reads for those rows of its output: (groups, rows, taps × channels)."""
    if isinstance(layer, nn.Linear):
        return rows_at(layer, x, spots)[None]
    taps = _taps(layer, x.shape[2:], output.shape[2:]).to(x.device)[spots]
    read = rows_at(layer, x, taps.clamp(min=0).flatten(1)).mul_((taps >= 0).reshape(-1, 1))
    read = read.reshape(spots.numel(), taps.shape[-1], layer.groups, -1)
    return read.permute(2, 0, 1, 3).flatten(2)


def matrix(layer: Any) -> Tensor:
    """A view of the weight as (groups, outputs, *taps, channels). Writing to it changes it."""
    weight = layer.weight.detach().unflatten(0, (getattr(layer, "groups", 1), -1))
    return (weight.transpose(1, 2) if getattr(layer, "transposed", False) else weight).movedim(
        2, -1
    )


def fan_in(layer: nn.Module) -> int:
    return math.prod(matrix(layer).shape[2:])


def _taps(layer: Any, inputs: torch.Size, outputs: torch.Size) -> Tensor:
    """For each output position and tap, the input position that it reads, or -1 for padding."""
    table = torch.zeros(1, 1, dtype=torch.long)
    for axis, (length, count) in enumerate(zip(inputs, outputs, strict=True)):
        own = _taps_along(layer, axis, length, count)[None, :, None, :]
        outer = table[:, None, :, None]
        table = torch.where((outer >= 0) & (own >= 0), outer * length + own, -1)
        table = table.flatten(2).flatten(0, 1)
    return table


def _taps_along(layer: Any, axis: int, length: int, count: int) -> Tensor:
    stride, offsets = (
        layer.stride[axis],
        torch.arange(layer.kernel_size[axis]) * layer.dilation[axis],
    )
    span = int(offsets[-1])
    named = {"valid": 0, "same": span // 2}
    before = named[layer.padding] if isinstance(layer.padding, str) else layer.padding[axis]
    outputs = torch.arange(count)[:, None]
    if layer.transposed:
        spread = outputs + before - offsets
        hit = (spread % stride == 0) & (spread >= 0) & (spread < length * stride)
        return torch.where(hit, spread // stride, -1)
    after = max((count - 1) * stride + span + 1 - before - length, 0)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = functional.pad(torch.arange(1.0, length + 1)[None], (before, after), mode)[0]
    return padded.long()[outputs * stride + offsets] - 1
