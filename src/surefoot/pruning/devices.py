"""Where accelerators differ from the CPU."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

TF32_TOLERANCE = 1e-2
"""CUDA may multiply float32 with ten bits of mantissa, and does so in convolutions by default."""


def rounding_tolerance(device: torch.device) -> float:
    """The least relative difference that a check may call an error."""
    return TF32_TOLERANCE if device.type == "cuda" else 0.0


def float64_device(device: torch.device) -> torch.device:
    """Apple's MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def to_float64(x: Tensor) -> Tensor:
    return x.to(float64_device(x.device)).double()


def allow_recurrent_gradients(model: nn.Module) -> None:
    """cuDNN has no backward pass in evaluation mode. Without dropout, the two modes are equal."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.dropout = 0.0
            layer.train()


def time_call(call: Callable[[], object], device: torch.device | str = "cpu") -> float:
    """Its seconds, with those of the work that it queues on `device`."""
    start = time.perf_counter()
    call()
    if torch.device(device).type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start
