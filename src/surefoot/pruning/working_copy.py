"""Checking the user's model, and making the private copy that pruning works on."""

import fnmatch
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from surefoot.base.errors import InputError, did_you_mean
from surefoot.pruning import tree
from surefoot.pruning.data import Samples
from surefoot.pruning.structure.cost import ModelStats, model_stats
from surefoot.pruning.structure.layers import Prunable, copy_model, to_channels_last
from surefoot.pruning.structure.verify import is_close
from surefoot.pruning.task import Task, check_finite
from surefoot.pruning.tree import TensorTree

CHUNK_BYTES = 1 << 22
"""The size of the largest activation in one forward pass, small enough to stay in the cache."""
MAX_OUTPUT_BYTES = 512 << 20


class WorkingCopy:
    """A frozen float32 copy of the model in evaluation mode, with example inputs to run it on."""

    def __init__(self, model: nn.Module, task: Task, samples: Samples) -> None:
        self.model = _frozen_copy(model)
        self.example = samples.first(3)
        self.task = replace(task, device=next(self.model.parameters()).device)
        self.check_runs_on(samples)
        self._try_channels_last()
        self.stats = self.stats_of(self.model)
        if not self.stats.layer_macs:
            raise InputError("Nothing can be pruned: no convolution or linear layer runs.")
        chunk_size = min(max(CHUNK_BYTES // self.stats.largest_activation_bytes, 8), 256)
        self.task = replace(self.task, chunk_size=chunk_size)

    def run(self, model: nn.Module) -> TensorTree:
        return self.task.run(model, self.example.inputs)

    def stats_of(self, model: nn.Module) -> ModelStats:
        return model_stats(model, self.run, self.example.size)

    def max_samples(self, seconds: float, limit: int) -> int:
        """How many samples fit into a pass of so many seconds whose outputs stay in memory."""
        bytes_per_sample = tree.size_in_bytes(self.run(self.model)) / self.example.size
        in_time = max(seconds / self.stats.seconds, 128)
        return max(int(min(in_time, limit, MAX_OUTPUT_BYTES / bytes_per_sample)), 4)

    @torch.no_grad()
    def check_runs_on(self, samples: Samples) -> None:
        batch = samples.first(3)
        try:
            outputs = tree.float_leaves(self.task.run(self.model, batch.inputs))
            repeated = tree.float_leaves(self.task.run(self.model, batch.inputs))
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            given = [f"{x.dtype} {tuple(x.shape)}" for x in tree.leaves(batch.inputs)]
            raise InputError(
                f"The model cannot run on inputs of {', '.join(given)}: {error}. "
                "Check their shape and type, or say how to call it with forward=."
            ) from error
        if not outputs or any(len(x) != batch.size for x in outputs):
            raise InputError(
                "The model's outputs must be floating-point tensors with a row for each sample. "
                "Select or reshape them with forward=."
            )
        check_finite(outputs)
        if not all(map(is_close, outputs, repeated)):
            raise InputError(
                "The model's outputs are random, even in evaluation mode, so pruning cannot be "
                "verified. Turn off its sampling or dropout, for example with forward=."
            )

    @torch.no_grad()
    def _try_channels_last(self) -> None:
        """That layout is faster, unless the model's code relies on the usual one."""
        task = replace(self.task, channels_last=True)
        try:
            model = to_channels_last(copy_model(self.model))
            task.run(model, self.example.inputs)
        except RuntimeError:
            return
        self.model = model
        self.task = task


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            f"model must be a torch.nn.Module that is not scripted, and is a "
            f"{type(model).__name__}. Pass the network itself, with its weights loaded."
        )
    if hasattr(model, "_orig_mod"):
        raise InputError("model is compiled. Pass it as it was before torch.compile.")


def ignored_names(model: nn.Module, ignore: object) -> list[str]:
    """The names of all layers and parameters inside the modules, names or patterns of `ignore`."""
    modules = dict(model.named_modules())
    if isinstance(ignore, str | nn.Module) or not isinstance(ignore, Iterable):
        ignore = [ignore]
    found = []
    for item in ignore:
        if isinstance(item, str):
            names = [item] if item in modules else fnmatch.filter(modules, item)
        else:
            names = [name for name, module in modules.items() if module is item]
        if not names:
            hint = did_you_mean(item, modules) if isinstance(item, str) else ""
            raise InputError(f"ignore holds {item!r}, which is no layer of the model.{hint}")
        for name in names:
            found += [inner for inner, _ in modules[name].named_modules(prefix=name)]
            found += [inner for inner, _ in modules[name].named_parameters(prefix=name)]
    return found


def _frozen_copy(model: nn.Module) -> nn.Module:
    if next(model.parameters(), None) is None:
        raise InputError("Nothing can be pruned: the model has no parameters.")
    try:
        model = copy_model(model).float().eval().requires_grad_(False)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model cannot be copied: {error}. Remove what it holds besides its layers, "
            "such as hooks, masks or stored activations."
        ) from error
    for layer in model.modules():
        if isinstance(layer, Prunable):
            layer.register_forward_pre_hook(_make_input_positional, with_kwargs=True)
    return model


def _make_input_positional(
    _layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    """Other hooks do not see an input that is given by keyword."""
    return (tuple(kwargs.values()), {}) if not args and len(kwargs) == 1 else None
