"""The gradient at chosen layers, without any gradient of the weights."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.pruning.data import Samples
from surefoot.pruning.structure.layers import hooked
from surefoot.pruning.task import Task

Watch = Callable[[str, Tensor, Tensor], None]
"""Gets a layer's name, its input and the gradient at its output."""


@torch.enable_grad()
def watch_gradients(
    model: nn.Module,
    task: Task,
    samples: Samples,
    names: Iterable[str],
    objective: Callable[[Any, Samples], Tensor],
    watch: Watch,
) -> None:
    zero = torch.zeros((), device=task.device, requires_grad=True)

    def tap(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        output = output if output.requires_grad else output + zero
        output.register_hook(partial(watch, name, inputs[0].detach()))
        return output

    with hooked(model.get_submodule(n).register_forward_hook(partial(tap, n)) for n in names):
        for part in samples.chunks(task.chunk):
            objective(task.run(model, part.inputs), part).backward()
