"""Counting parameters and multiply-accumulates (MACs).

MACs are read from the operators that PyTorch runs, so they do not depend on the layers' classes.
"""

import math
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from surefoot.pruning import tree
from surefoot.pruning.layers import ConvOrLinear, RunModel, temporary_hooks


class ModelStats(NamedTuple):
    """A model's size, and the work in the forward pass of one sample."""

    params: int
    macs: int
    module_macs: dict[str, int]
    """Those that each module runs itself, and not through a child."""
    layer_shapes: dict[str, tuple[torch.Size, torch.Size]]
    """The input and output of each convolution and linear layer, in the order in which they run."""
    largest_activation_bytes: int


@torch.no_grad()
def model_stats(model: nn.Module, run: RunModel, batch_size: int) -> ModelStats:
    """Count the work in one call of `run`, which passes `batch_size` samples through the model."""
    counter = _MacCounter()
    shapes: dict[str, tuple[torch.Size, torch.Size]] = {}

    def enter(name: str, module: nn.Module, args: object, kwargs: object) -> None:
        counter.running.append((name, module))
        if isinstance(module, nn.RNNBase):  # Its fused kernels differ from device to device.
            weights = sum(p.numel() for p in module.parameters() if p.ndim == 2)
            steps = tree.float_leaves((args, kwargs))[0].numel() // module.input_size
            counter.macs[name] += weights * steps

    def leave(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        counter.running.pop()
        if isinstance(module, ConvOrLinear) and inputs and isinstance(output, Tensor):
            shapes.setdefault(name, (inputs[0].shape, output.shape))

    modules = [
        (n, m) for n, m in model.named_modules() if not isinstance(m, torch.jit.ScriptModule)
    ]
    entries = (m.register_forward_pre_hook(partial(enter, n), with_kwargs=True) for n, m in modules)
    exits = (m.register_forward_hook(partial(leave, name)) for name, m in modules)
    # Under any function mode, PyTorch's transformer layers run as separate operators.
    with temporary_hooks(entries), temporary_hooks(exits), BaseTorchFunctionMode(), counter:
        run(model)
    module_macs = {name: macs // batch_size for name, macs in counter.macs.items()}
    largest = max((output.numel() for _, output in shapes.values()), default=0) // batch_size
    params = sum(p.numel() for p in model.parameters())
    return ModelStats(params, sum(module_macs.values()), module_macs, shapes, 4 * max(largest, 1))


class _MacCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.macs: Counter[str] = Counter()
        self.running: list[tuple[str, nn.Module | None]] = [("", None)]

    def __torch_dispatch__(
        self, operator: Any, _types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result = operator(*args, **(kwargs or {}))
        name, module = self.running[-1]
        kind = operator.overloadpacket
        if isinstance(module, nn.RNNBase):
            return result
        if kind.__name__.startswith("_scaled_dot_product"):
            query, key, value = args[:3]
            pairs = math.prod(query.shape[:-1]) * key.shape[-2]
            self.macs[name] += pairs * (key.shape[-1] + value.shape[-1])
        elif kind in (torch.ops.aten.mv, torch.ops.aten.addmv):
            self.macs[name] += args[-2].numel()
        elif kind in flop_registry:
            self.macs[name] += flop_registry[kind](*args, **(kwargs or {}), out_val=result) // 2
        return result
