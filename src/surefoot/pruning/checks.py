"""Checks on the user's model, labels and functions. Each fails before the search begins."""

import contextlib
import dataclasses
import fnmatch
import math
from collections.abc import Callable, Iterable, Iterator
from typing import SupportsFloat

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from surefoot.base.errors import InputError, did_you_mean
from surefoot.pruning import padding, tree
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.objectives import IGNORE_INDEX, Classes, Tokens
from surefoot.pruning.samples import Samples, SampleSet
from surefoot.pruning.task import Task
from surefoot.pruning.tree import is_close


def check_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            f"model must be a torch.nn.Module that is not scripted, and is a "
            f"{type(model).__name__}. Pass the network itself, with its weights loaded."
        )
    if hasattr(model, "_orig_mod"):
        raise InputError("model is compiled. Pass it as it was before torch.compile.")
    return model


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


def check_runs_on(model: nn.Module, task: Task, batch: Samples) -> None:
    try:
        outputs = tree.float_leaves(task.run(model, batch.inputs))
        repeated = tree.float_leaves(task.run(model, batch.inputs))
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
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


def check_stands_alone(copy: nn.Module, original: nn.Module, task: Task) -> None:
    """A closure is not copied with its layer, so it would go on running the original's weights."""
    watcher = _WeightWatcher(original)
    with (
        copy.register_forward_pre_hook(lambda *_: setattr(watcher, "is_active", True)),
        copy.register_forward_hook(lambda *_: setattr(watcher, "is_active", False)),
        watcher,
    ):
        task.run_example(copy)
    if watcher.used:
        raise InputError(
            f"A copy of the model still uses the original's {watcher.used[0]}, as a forward or a "
            "hook there is a closure over its layer, such as activation checkpointing leaves. "
            "Prune the model before wrapping it, or undo that with `del layer.forward`."
        )


class _WeightWatcher(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self.is_active = False
        self.used: list[str] = []

    def __torch_function__(
        self,
        function: Callable[..., object],
        _types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        if self.is_active and isinstance(result, torch.Tensor):  # Reading a dtype is no use of it.
            given = (id(each) for each in (*args, *(kwargs or {}).values()))
            self.used += [self._names[key] for key in given if key in self._names]
        return result


def check_finite(outputs: list[torch.Tensor]) -> None:
    if not all(x.isfinite().all() for x in outputs):
        raise InputError(
            "The model's outputs are not finite. Check its weights and inputs; if it masks with "
            "-inf, clamp that with forward=."
        )


def check_labels(task: Task, samples: SampleSet, name: str) -> None:
    objective = task.objective
    uses_labels = task.labelled and task.metric in ("accuracy", "token accuracy", "perplexity")
    if not (uses_labels and isinstance(objective, Classes | Tokens)):
        return
    labels = torch.cat([tree.leaves(each.labels)[0].long().flatten() for each in samples.buckets])
    if (
        isinstance(objective, Tokens)
        and task.loss is None
        and all(padding.is_run_of_ones(tree.leaves(each.labels)[0]) for each in samples.buckets)
    ):
        raise InputError(
            f"The labels in {name} look like an attention mask, as a pair is read as (inputs, "
            "labels). Give each batch as a dict, or as ((ids, mask),)."
        )
    wrong = labels[((labels < 0) | (labels >= objective.count)) & (labels != IGNORE_INDEX)]
    if len(wrong) and task.loss is None:
        raise InputError(
            f"{name} holds the label {wrong[0].item()}, which is out of range: the model "
            f"has {objective.count} classes, numbered 0 to {objective.count - 1}. "
            f"Renumber the labels, and give {IGNORE_INDEX} to those that should be ignored."
        )
    if (labels == IGNORE_INDEX).all():
        raise InputError(f"Every label in {name} is {IGNORE_INDEX}, so nothing can be scored.")


def check_functions(task: Task, config: PruneConfig, train: SampleSet, scored: SampleSet) -> None:
    """Call the user's loss and score on the dense outputs of the samples that are `scored`."""
    if task.loss is not None:
        _check_loss(task, config, train, max(scored.buckets, key=lambda bucket: bucket.size))
    if task.score is not None:

        def score(outputs: object, labels: object) -> float:
            assert task.score is not None
            return finite_result("score", task.score(outputs, labels))

        with _wrap_user_error("score"):
            dataclasses.replace(task, score=score).evaluate(None, scored, interval=False)


def _check_loss(task: Task, config: PruneConfig, train: SampleSet, held_out: Samples) -> None:
    assert task.loss is not None
    dense = held_out.dense_outputs
    with _wrap_user_error("loss"):
        finite_result("loss", task.mean_loss(dense, held_out))
        alike = [bucket for bucket in train.buckets if bucket.shapes == held_out.shapes]
        for bucket in alike if task.labelled else ():
            for chunk in bucket.chunks(max(held_out.size, 16)):
                # Any outputs will do to find a label that the loss refuses.
                rows = torch.arange(chunk.size) % held_out.size
                labels = tree.map_tensors(lambda x: x.to(task.device), chunk.labels)
                task.loss(tree.take(dense, rows), labels)
    if config.importance == "taylor" or config.finetune_seconds:
        traced = tree.map_tensors(lambda x: x.clone().requires_grad_(x.is_floating_point()), dense)
        with _wrap_user_error("loss, whose gradient is needed,"), torch.enable_grad():
            loss = task.mean_loss(traced, held_out)
        if config.importance == "taylor" and not loss.requires_grad:
            raise InputError('importance="taylor" needs a loss with a gradient. Choose another.')


@contextlib.contextmanager
def _wrap_user_error(function: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError, LookupError) as error:
        raise InputError(
            f"Your {function} fails on the dense model's outputs: {error} "
            "Check it, and that the labels are in its range."
        ) from error


def finite_result(name: str, value: SupportsFloat) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if math.isfinite(number := float(value)):
            return number
    raise InputError(f"{name} must return one finite number, and gave {value!r:.200}.")
