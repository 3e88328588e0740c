"""What is computed once for the dense model, from which any widths give a repaired model."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError
from surefoot.pruning import checks, importance, layers, reconstruction, tree
from surefoot.pruning.budget import Budget, model_stats
from surefoot.pruning.data import Samples, iterate_batches, read_samples
from surefoot.pruning.distillation import shuffled_batches
from surefoot.pruning.spec import PruneSpec
from surefoot.pruning.structure import find_groups, keep_indices
from surefoot.pruning.task import Task

MAX_HELD_OUT = 5000
MAX_OUTPUT_BYTES = 512 << 20
MAX_ACTIVATION_BYTES = 600 << 20
"""The limit on one layer's output for the whole calibration set, which is passed at once."""
CHUNK_BYTES = 1 << 22
"""The size of the largest activation in one forward pass, small enough to stay in the cache."""


class PruningContext:
    """A private copy of the dense model, its channel groups, the budget and the data.

    A repair is whatever `config.repair` names. The search makes quick ones, on a small
    calibration set, and the result gets a `full` one.
    """

    def __init__(
        self, spec: PruneSpec, model: nn.Module, task: Task, batches: object, validation: object
    ) -> None:
        self.original, self.config, self.seed = model, spec.config, spec.seed
        samples, complete = read_samples(batches, "batches", spec.seed)
        self.dense, task = _working_copy(model, task, samples.first(3))
        checks.check_stands_alone(self.dense, model, task)
        self.stats = model_stats(self.dense, task.run_example, task.example.size)
        if not self.stats.layer_macs:
            raise InputError("Nothing can be pruned: no convolution or linear layer runs.")
        chunk_size = min(max(CHUNK_BYTES // self.stats.largest_activation_bytes, 8), 256)
        self.task = replace(task, chunk_size=chunk_size)
        self.train_set, held_out = self._split(samples, validation)
        self._find_structure(set(spec.ignore))
        self._user_costs: dict[tuple[int, ...], float] = {}
        self._reconstructions: dict[bool, reconstruction.LeastSquaresReconstruction] = {}
        user_cost = None if task.cost is None else self.user_cost
        self.budget = Budget(self.dense, self.groups, self.stats, self.config, user_cost)

        first = self.train_set.first(self._max_samples(0.015 * self.config.seconds, 4096))
        self.search_set = self.task.with_dense_outputs(self.dense, first)
        """The samples for importance, calibration and the search."""
        self.task = task = self.task.inferred_from(self.search_set)
        checks.check_labels(task, samples, "batches")
        checks.check_labels(task, held_out, "validation")
        self.held_out = task.with_dense_outputs(self.dense, held_out)
        checks.check_functions(task, self.config, self.train_set, self.held_out)

        self.notes = [] if complete else [f"Only the first {samples.size:,} samples were read."]
        if task.labelled and task.metric == "fidelity":
            self.notes.append(
                "The labels went unused: they do not each name one output. Give loss= or score=."
            )
        if task.metric == "agreement":
            self.notes.append(
                "The outputs were taken for class scores. If they are not, give loss= or score=."
            )
        # Without validation data, a second pass over the loader would show the held-out samples.
        if complete or validation is None:
            self.finetune_batches = shuffled_batches(self.train_set, min(32, 2 * chunk_size))
        else:
            self.finetune_batches = _cycle(batches)

    def _split(self, samples: Samples, validation: object) -> tuple[Samples, Samples]:
        """The samples to prune with, and the held-out ones to report on."""
        if validation is None:
            limit = self._max_samples(0.02 * self.config.seconds, MAX_HELD_OUT)
            count = min(max(round(self.config.held_out * samples.size), 1), samples.size - 3, limit)
            return samples.take(slice(count, None)), samples.first(count)
        held_out, _ = read_samples(validation, "validation", self.seed)
        if (held_out.labels is None) != (samples.labels is None):
            raise InputError("Only one of batches and validation has labels. Give both or neither.")
        checks.check_runs_on(self.dense, self.task, held_out.first(3))
        return samples, held_out.first(self._max_samples(math.inf, held_out.size))

    def _max_samples(self, seconds: float, limit: int) -> int:
        """How many samples fit into a pass of so many seconds whose outputs stay in memory."""
        outputs = self.task.run_example(self.dense)
        bytes_per_sample = tree.size_in_bytes(outputs) / self.task.example.size
        in_time = max(seconds / self.stats.seconds, 128)
        return max(int(min(in_time, limit, MAX_OUTPUT_BYTES / bytes_per_sample)), 4)

    @torch.enable_grad()
    def _find_structure(self, ignored: set[str]) -> None:
        """It is read from autograd, which records nothing of a frozen model."""
        model, run = self.dense.requires_grad_(True), self.task.run_example
        names = list(self.stats.layer_macs)
        self.groups, self.skipped = find_groups(model, run, names, ignored, self.config.min_ratio)
        self._refit_points = reconstruction.find_refit_points(model, run)
        model.requires_grad_(False)
        if not self.groups:
            reasons = [f"\n  {name}: {reason}" for name, reason in self.skipped.items()]
            raise InputError(f"Nothing can be pruned in this model.{''.join(reasons[:10])}")

    def user_cost(self, widths: np.ndarray) -> float:
        """The user's cost function, measured once for each set of widths."""
        assert self.task.cost is not None
        key = tuple(widths.tolist())
        if key not in self._user_costs:
            # The cost depends only on shapes, so any ranking will do.
            rankings = [group.rank(torch.zeros(group.size)) for group in self.groups]
            model = layers.apply_pruning(self.original, keep_indices(self.groups, rankings, key))
            self._user_costs[key] = checks.finite_number("cost", self.task.cost(model.eval()))
        return self._user_costs[key]

    @cached_property
    def importances(self) -> list[Tensor]:
        """For each group, a score for each channel."""
        if self.config.importance == "magnitude":
            return [importance.magnitude(self.dense, group) for group in self.groups]
        samples = self.search_set.first(max(self.search_set.size // 4, 256))
        if self.config.importance == "taylor":
            return importance.taylor(self.dense, self.task, self.groups, samples)
        names = {point.layer for point in self._refit_points}
        return importance.reconstruction_error(self.dense, self.task, self.groups, names, samples)

    @cached_property
    def rankings(self) -> list[Tensor]:
        """For each group, its channels from the most important to the least."""
        return [group.rank(x) for group, x in zip(self.groups, self.importances, strict=True)]

    def keep_indices(self, widths: np.ndarray) -> layers.KeepIndices:
        return keep_indices(self.groups, self.rankings, widths)

    def prune(self, widths: np.ndarray) -> nn.Module:
        model = layers.apply_pruning(self.dense, self.keep_indices(widths))
        return layers.to_channels_last(model) if self.task.channels_last else model

    def prune_and_repair(self, widths: np.ndarray, *, full: bool) -> nn.Module:
        model, kept = self.prune(widths), self.keep_indices(widths)
        if kept and self.config.repair == "least-squares":
            self.calibrate(full=full)
            self._reconstructions[full](model, kept)
        elif kept and self.config.repair == "batchnorm":
            with reconstruction.reestimate_batchnorm(model):
                self.task.run(model, self._calibration_set(full=full).inputs)
        return model

    def calibrate(self, *, full: bool) -> None:
        """Record the targets of least-squares reconstruction, if they are needed and missing."""
        if self.config.repair == "least-squares" and full not in self._reconstructions:
            samples, rows_per_weight = self._calibration_set(full=full), 100 if full else 16
            self._reconstructions[full] = reconstruction.LeastSquaresReconstruction(
                self.dense, self.task, self._refit_points, samples, rows_per_weight
            )

    def trial_loss(self, widths: np.ndarray) -> float:
        """The loss after a quick repair, on samples outside its calibration set."""
        samples = self.search_set.take(slice(-max(self.search_set.size // 4, 1), None))
        outputs = self.task.predict(self.prune_and_repair(widths, full=False), samples)
        return self.task.mean_loss(outputs, samples).item()

    def _calibration_set(self, *, full: bool) -> Samples:
        size = self.search_set.size
        wanted = size if full else max(size // 8, min(size // 2, 96))
        in_memory = MAX_ACTIVATION_BYTES // self.stats.largest_activation_bytes
        return self.search_set.first(max(min(wanted, in_memory), 2))


def _working_copy(model: nn.Module, task: Task, example: Samples) -> tuple[nn.Module, Task]:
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
    for layer in model.modules():
        if isinstance(layer, layers.Prunable):
            layer.register_forward_pre_hook(_make_input_positional, with_kwargs=True)
    task = replace(task, example=example, device=next(model.parameters()).device)
    checks.check_runs_on(model, task, example)
    try:  # Channels last is faster, unless the model's code relies on the usual layout.
        converted = layers.to_channels_last(layers.copy_model(model))
        replace(task, channels_last=True).run_example(converted)
    except RuntimeError:
        return model, task
    return converted, replace(task, channels_last=True)


def _make_input_positional(
    _layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    """Other hooks do not see an input that is given by keyword."""
    return (tuple(kwargs.values()), {}) if not args and len(kwargs) == 1 else None


def _cycle(batches: object) -> Iterator[Samples]:
    while True:
        yield from (batch for batch in iterate_batches(batches, "batches") if batch.size > 1)
