"""The private copy of the user's model, in which every linear map is an `nn.Linear`."""

from collections.abc import Container
from dataclasses import replace

import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError
from surefoot.pruning import attention, checks, layers, tree
from surefoot.pruning.samples import Samples
from surefoot.pruning.task import Task


def working_copy(model: nn.Module, task: Task, example: Samples) -> tuple[nn.Module, Task]:
    """A frozen float32 copy in evaluation mode, and the task with its device and memory layout."""
    if next(model.parameters(), None) is None:
        raise InputError("Nothing can be pruned: the model has no parameters.")
    try:
        model = layers.copy_model(model).float().eval().requires_grad_(False)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The model cannot be copied: {error}. Remove what it holds besides its layers, "
            "such as hooks, masks or stored activations."
        ) from error
    disable_cache(model)
    for name, layer in list(model.named_modules()):
        if layers.is_transposed_linear(layer):
            weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
            model.set_submodule(name, attention.linear_layer(weight.T, bias, trainable=False))
    for layer in model.modules():
        if isinstance(layer, layers.Prunable):
            layer.register_forward_pre_hook(_make_input_positional, with_kwargs=True)
    task = replace(task, example=example, device=next(model.parameters()).device)
    checks.check_runs_on(model, task, example)
    if all(weight.ndim != 4 for weight in model.parameters()):
        return model, task
    try:  # Channels last is faster, unless the model's code relies on the usual layout.
        converted = layers.to_channels_last(layers.copy_model(model))
        replace(task, channels_last=True).run_example(converted)
    except RuntimeError:
        return model, task
    return converted, replace(task, channels_last=True)


def with_unpacked_attention(model: nn.Module, task: Task, ignored: Container[str]) -> nn.Module:
    """With each `nn.MultiheadAttention` replaced, unless the model's code needs the original."""
    names = [n for n, m in model.named_modules() if attention.can_unpack(m) and n not in ignored]
    if not names:
        return model
    unpacked = layers.copy_model(model, shared=model.parameters())
    try:
        for name in names:
            attention.unpack(unpacked, name)
        actual = task.run_example(unpacked)
    except Exception:  # It may read the packed weights, for example.
        return model
    with torch.enable_grad():  # The fused kernel, which this turns off, treats padding otherwise.
        expected = task.run_example(model.requires_grad_(True))
    model.requires_grad_(False)
    is_same = all(map(tree.is_close, tree.float_leaves(actual), tree.float_leaves(expected)))
    return unpacked if is_same else model


def disable_cache(model: nn.Module) -> None:
    """A Hugging Face decoder would return the keys and values of every layer."""
    for module in model.modules():
        if getattr(config := getattr(module, "config", None), "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]


def weights_in_layout_of(model: nn.Module, original: nn.Module) -> dict[str, Tensor]:
    """The state of a working `model`, as a pruned copy of the `original` loads it."""
    # Removing blocks has renamed layers, so their indices say nothing.
    names = (n for n, layer in original.named_modules() if layers.is_transposed_linear(layer))
    transposed = {_without_indices(f"{name}.weight") for name in names}
    return {
        name: x.T if _without_indices(name) in transposed else x
        for name, x in model.state_dict().items()
    }


def _without_indices(name: str) -> str:
    return ".".join(part for part in name.split(".") if not part.isdigit())


def _make_input_positional(
    _layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    """Other hooks do not see an input that is given by keyword."""
    return (tuple(kwargs.values()), {}) if not args and len(kwargs) == 1 else None
