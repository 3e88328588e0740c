"""Setting up a run from its job. Every error about the inputs is raised here, before any search."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

from surefoot.base.errors import InputError
from surefoot.pruning import tree
from surefoot.pruning.context import PruningContext
from surefoot.pruning.data import Samples, iterate_batches, read_samples
from surefoot.pruning.distillation import shuffled_batches
from surefoot.pruning.spec import Job
from surefoot.pruning.structure.layers import KeepIndices, apply_pruning
from surefoot.pruning.task import Task
from surefoot.pruning.working_copy import WorkingCopy

MAX_HELD_OUT = 5000


class Setup(NamedTuple):
    context: PruningContext
    held_out: Samples
    finetune_batches: Iterator[Samples]
    """It never ends."""
    notes: list[str]


def set_up(job: Job) -> Setup:
    samples, complete = read_samples(job.batches, "batches", job.seed)
    task = Task(
        forward=job.function("forward"), loss=job.function("loss"), score=job.function("score")
    )
    working_copy = WorkingCopy(job.model, task, samples)
    train, held_out = _split(job, samples, working_copy)

    measure_cost = None if job.cost is None else partial(_measure_cost, job)
    context = PruningContext(working_copy, train, job.config, job.ignore, measure_cost)
    task = context.task
    task.check_labels(samples, "batches")
    task.check_labels(held_out, "validation")
    held_out = task.with_dense_outputs(context.dense, held_out)
    _check_user_functions(context, train, held_out)

    notes = []
    if not complete:
        notes.append(f"Only the first {samples.size:,} samples were read.")
    if task.labelled and task.metric == "fidelity":
        notes.append(
            "The labels went unused: they do not each name one output. Give loss= or score=."
        )
    if task.metric == "agreement":
        notes.append(
            "The outputs were taken for class scores. If they are not, give loss= or score=."
        )
    # Without validation data, a second pass over the loader would show the held-out samples.
    if complete or job.validation is None:
        finetune_batches = shuffled_batches(train, min(32, 2 * task.chunk_size))
    else:
        finetune_batches = _cycle_loader(job)
    return Setup(context, held_out, finetune_batches, notes)


def _split(job: Job, samples: Samples, working_copy: WorkingCopy) -> tuple[Samples, Samples]:
    """The samples to prune with, and the held-out ones to report on."""
    limit = working_copy.max_samples(0.02 * job.config.seconds, MAX_HELD_OUT)
    if job.validation is None:
        count = min(max(round(job.config.held_out * samples.size), 1), samples.size - 3, limit)
        return samples.take(slice(count, None)), samples.first(count)
    validation, _ = read_samples(job.validation, "validation", job.seed)
    if (validation.labels is None) != (samples.labels is None):
        raise InputError("Only one of batches and validation has labels. Give both or neither.")
    working_copy.check_runs_on(validation)
    return samples, validation.first(working_copy.max_samples(math.inf, validation.size))


def _cycle_loader(job: Job) -> Iterator[Samples]:
    while True:
        yield from (batch for batch in iterate_batches(job.batches, "batches") if batch.size > 1)


def _measure_cost(job: Job, kept: KeepIndices) -> float:
    return _finite_number("cost", job.function("cost")(apply_pruning(job.model, kept).eval()))


def _check_user_functions(context: PruningContext, train: Samples, held_out: Samples) -> None:
    """Call the user's score and loss on the dense outputs, so that a failure comes early."""
    task, config, search_set = context.task, context.config, context.search_set
    if task.score is not None:
        with _wrap_user_error("score"):
            outputs = tree.map_tensors(torch.clone, held_out.dense_outputs)
            _finite_number("score", task.score(outputs, task.targets(held_out)))
    if task.loss is None:
        return
    with _wrap_user_error("loss"):
        _finite_number("loss", task.mean_loss(held_out.dense_outputs, held_out))
        if task.labelled:
            for chunk in train.chunks(search_set.size):
                # Any outputs will do to find a label that the loss refuses.
                rows = torch.arange(chunk.size) % search_set.size
                labels = tree.map_tensors(lambda x: x.to(task.device), chunk.labels)
                task.loss(tree.take(search_set.dense_outputs, rows), labels)
    if config.importance == "taylor" or config.finetune_seconds:
        with _wrap_user_error("loss, whose gradient is needed,"), torch.enable_grad():
            loss = task.mean_loss(tree.map_tensors(_with_grad, held_out.dense_outputs), held_out)
        if config.importance == "taylor" and not loss.requires_grad:
            raise InputError('importance="taylor" needs a loss with a gradient. Choose another.')


def _with_grad(x: Tensor) -> Tensor:
    return x.clone().requires_grad_(x.is_floating_point())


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


def _finite_number(name: str, value: SupportsFloat) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if math.isfinite(number := float(value)):
            return number
    raise InputError(f"{name} must return one finite number, and gave {value!r:.200}.")
