"""A private copy of the user's model, ready to be run, counted and taken apart."""

import fnmatch
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from surefoot.base.errors import InputError, did_you_mean
from surefoot.pruning import nests
from surefoot.pruning.data import Samples
from surefoot.pruning.structure.cost import Census, count
from surefoot.pruning.structure.layers import CUTTABLE, copied
from surefoot.pruning.structure.twin import is_same
from surefoot.pruning.task import Task, check_finite

CHUNK_BYTES = 1 << 22
"""Of the largest activation in one forward pass: small enough to stay in the cache."""
MAX_OUTPUT_BYTES = 512 << 20


class Subject:
    def __init__(self, model: Any, task: Task, samples: Samples) -> None:
        self.model = _working_copy(model)
        self.example = samples.first(3)
        self.task = replace(task, device=next(self.model.parameters()).device)
        self.check_runs(samples)
        self._try_channels_last()
        self.census = self.count(self.model)
        if not self.census.layer_macs:
            raise InputError("Nothing can be pruned: no convolution or linear layer runs.")
        chunk = min(max(CHUNK_BYTES // (4 * max(self.census.outputs)), 8), 256)
        self.task = replace(self.task, chunk=chunk)

    def run(self, model: nn.Module) -> Any:
        return self.task.run(model, self.example.inputs)

    def count(self, model: nn.Module) -> Census:
        return count(model, self.run, self.example.size)

    def affordable(self, seconds: float, most: int) -> int:
        """How many samples to use, if a pass over them may take so long and is kept."""
        each = nests.size_in_bytes(self.run(self.model)) / self.example.size
        in_time = max(seconds / self.census.seconds, 128)
        return max(int(min(in_time, most, MAX_OUTPUT_BYTES / each)), 4)

    @torch.no_grad()
    def check_runs(self, samples: Samples) -> None:
        few = samples.first(3)
        try:
            outputs, again = (nests.floats(self.task.run(self.model, few.inputs)) for _ in range(2))
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            given = [f"{x.dtype} {tuple(x.shape)}" for x in nests.tensors(few.inputs)]
            raise InputError(
                f"The model cannot run on inputs of {', '.join(given)}: {error}. "
                "Check their shape and type, or say how to call it with forward=."
            ) from error
        if not outputs or any(len(x) != few.size for x in outputs):
            raise InputError(
                "The model's outputs must be floating-point tensors with a row for each sample. "
                "Pick or reshape them with forward=."
            )
        check_finite(outputs)
        if not all(map(is_same, outputs, again)):
            raise InputError(
                "The model's outputs are random, even in evaluation mode, so no cut can be tried. "
                "Turn off its sampling or dropout, as with forward=."
            )

    @torch.no_grad()
    def _try_channels_last(self) -> None:
        """It is faster, unless the model's code counts on the usual layout."""
        task = replace(self.task, channels_last=True)
        try:
            model = copied(self.model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            task.run(model, self.example.inputs)
        except RuntimeError:
            return
        self.model, self.task = model, task


def ignored_names(model: nn.Module, ignore: Any) -> list[str]:
    """The layers and parameters in `ignore`: modules, names or patterns, and all inside them."""
    modules = dict(model.named_modules())
    found = []
    several = isinstance(ignore, Iterable) and not isinstance(ignore, str | nn.Module)
    for item in ignore if several else [ignore]:
        if isinstance(item, str):
            names = [item] if item in modules else fnmatch.filter(modules, item)
            hint = did_you_mean(item, modules)
        else:
            names, hint = [name for name, module in modules.items() if module is item], ""
        if not names:
            raise InputError(f"ignore holds {item!r}, which is no layer of the model.{hint}")
        for name in names:
            found += [inner for inner, _ in modules[name].named_modules(prefix=name)]
            found += [inner for inner, _ in modules[name].named_parameters(prefix=name)]
    return found


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            f"model must be a torch.nn.Module that is not scripted, and is a "
            f"{type(model).__name__}. Pass the network itself, with its weights loaded."
        )
    if hasattr(model, "_orig_mod"):
        raise InputError("model is compiled. Pass it as it was before torch.compile.")


def _working_copy(model: nn.Module) -> nn.Module:
    if next(model.parameters(), None) is None:
        raise InputError("Nothing can be pruned: the model has no parameters.")
    try:
        model = copied(model).float().eval().requires_grad_(False)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model cannot be copied: {error}. Remove what it holds besides its layers, "
            "such as hooks, masks or kept activations."
        ) from error
    for layer in (layer for layer in model.modules() if isinstance(layer, CUTTABLE)):
        layer.register_forward_pre_hook(_by_position, with_kwargs=True)
    return model


def _by_position(_layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Hooks do not see an input that is given by keyword."""
    return (tuple(kwargs.values()), {}) if not args and len(kwargs) == 1 else None
