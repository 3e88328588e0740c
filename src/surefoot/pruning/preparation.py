"""From a job to a workbench. Every error about the inputs is raised here, before any search."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from surefoot.base.errors import InputError
from surefoot.pruning import nests
from surefoot.pruning.data import Samples, each_batch, read_samples
from surefoot.pruning.job import Job
from surefoot.pruning.repair.finetune import shuffled
from surefoot.pruning.structure.layers import Cuts, narrowed
from surefoot.pruning.subject import Subject
from surefoot.pruning.task import Task
from surefoot.pruning.workbench import Workbench

MOST_HELD_OUT = 5000


class Prepared(NamedTuple):
    bench: Workbench
    held_out: Samples
    lessons: Iterator[Samples]
    """Batches for fine-tuning, without end."""
    notes: list[str]


def prepare(job: Job) -> Prepared:
    samples, whole = read_samples(job.batches, "batches", job.seed)
    task = Task(*map(job.function, ("forward", "loss", "score")))
    subject = Subject(job.model, task, samples)
    most = subject.affordable(0.02 * job.config.seconds, MOST_HELD_OUT)
    if job.validation is None:
        count = min(max(round(job.config.held_out * samples.size), 1), samples.size - 3, most)
        held_out, rest = samples.first(count), samples.take(slice(count, None))
    else:
        held_out, rest = read_samples(job.validation, "validation", job.seed)[0], samples
        if (held_out.labels is None) != (rest.labels is None):
            raise InputError("Only one of batches and validation has labels. Give both or neither.")
        subject.check_runs(held_out)
        held_out = held_out.first(subject.affordable(math.inf, held_out.size))

    cost = job.cost and partial(_measure, job)
    bench = Workbench(subject, rest, job.config, job.ignore, cost)
    bench.task.check_labels(samples, "batches")
    bench.task.check_labels(held_out, "validation")
    held_out = bench.task.with_dense(bench.dense, held_out)
    _try_functions(bench, held_out, rest)

    notes = [f"Only the first {samples.size:,} samples were read."] * (not whole)
    if bench.task.labelled and bench.task.metric == "fidelity":
        notes.append(
            "The labels went unused: they do not each name one output. Give loss= or score=."
        )
    if bench.task.metric == "agreement":
        notes.append(
            "The outputs were taken for class scores. If they are not, give loss= or score=."
        )
    # Without validation data, a second pass over the loader would show the held-out samples.
    streams = not whole and job.validation is not None
    lessons = _passes(job) if streams else shuffled(rest, min(32, 2 * bench.task.chunk))
    return Prepared(bench, held_out, lessons, notes)


def _passes(job: Job) -> Iterator[Samples]:
    while True:
        yield from (batch for batch in each_batch(job.batches, "batches") if batch.size > 1)


def _measure(job: Job, cuts: Cuts) -> float:
    return _number("cost", job.function("cost")(narrowed(job.model, cuts).eval()))


def _try_functions(bench: Workbench, held_out: Samples, rest: Samples) -> None:
    task, config = bench.task, bench.config
    if task.score is not None:
        with _blaming("score"):
            outputs = nests.each(torch.clone, held_out.dense)
            _number("score", task.score(outputs, task.truth(held_out)))
    if task.loss is None:
        return
    with _blaming("loss"):
        _number("loss", task.mean_loss(held_out.dense, held_out))
        for part in rest.chunks(bench.pool.size) if task.labelled else ():
            # Any outputs will do to find a label that it refuses.
            outputs = nests.take(bench.pool.dense, torch.arange(part.size) % bench.pool.size)
            task.loss(outputs, nests.each(lambda x: x.to(task.device), part.labels))
    if config.importance == "taylor" or config.finetune_seconds:
        with _blaming("loss, whose gradient is needed,"), torch.enable_grad():
            tracked = nests.each(_tracked, held_out.dense)
            loss = task.mean_loss(tracked, held_out)
        if config.importance == "taylor" and not loss.requires_grad:
            raise InputError('importance="taylor" needs a loss with a gradient. Choose another.')


def _tracked(x: torch.Tensor) -> torch.Tensor:
    return x.clone().requires_grad_(x.is_floating_point())


@contextlib.contextmanager
def _blaming(function: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError, LookupError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"Your {function} fails on the dense model's outputs: {error} "
            "Check it, and that the labels are in its range."
        ) from error


def _number(name: str, value: object) -> float:
    try:
        if math.isfinite(number := float(value)):  # type: ignore[arg-type]
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"{name} must return one finite number, and gave {value!r:.200}.")
