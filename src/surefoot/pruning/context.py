"""What is computed once for the dense model, from which any widths give a repaired model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError
from surefoot.pruning import importance
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.data import Samples
from surefoot.pruning.reconstruction import (
    LeastSquaresReconstruction,
    find_refit_points,
    reestimate_batchnorm,
)
from surefoot.pruning.structure.budget import Budget
from surefoot.pruning.structure.cost import CostModel
from surefoot.pruning.structure.discovery import find_groups
from surefoot.pruning.structure.groups import keep_indices
from surefoot.pruning.structure.layers import KeepIndices, apply_pruning, to_channels_last
from surefoot.pruning.working_copy import WorkingCopy

MAX_ACTIVATION_BYTES = 600 << 20
"""The limit on one layer's output for the whole calibration set, which is passed at once."""
FULL_ROWS_PER_WEIGHT = 100
QUICK_ROWS_PER_WEIGHT = 16


class PruningContext:
    """The dense model with its channel groups, their importance, the budget and the data.

    A repair is whatever `config.repair` names. The search makes quick ones, on a small
    calibration set, and the result gets a `full` one.
    """

    def __init__(
        self,
        working_copy: WorkingCopy,
        samples: Samples,
        config: PruneConfig,
        ignored: Sequence[str] = (),
        measure_cost: Callable[[KeepIndices], float] | None = None,
    ) -> None:
        self.working_copy = working_copy
        self.dense = working_copy.model
        self.config = config
        with _recording_gradients(self.dense):
            names = list(working_copy.stats.layer_macs)
            self.groups, self.skipped = find_groups(
                self.dense, working_copy.run, names, set(ignored), config.min_ratio
            )
            self._refit_points = find_refit_points(self.dense, working_copy.run)
        if not self.groups:
            reasons = [f"\n  {name}: {reason}" for name, reason in self.skipped.items()]
            raise InputError(f"Nothing can be pruned in this model.{''.join(reasons[:10])}")

        self._measure_cost = measure_cost
        self._user_costs: dict[tuple[int, ...], float] = {}
        costs = CostModel(self.dense, self.groups, working_copy.stats)
        self.budget = Budget(self.groups, costs, config, self.user_cost if measure_cost else None)

        samples = samples.first(working_copy.max_samples(0.015 * config.seconds, 4096))
        self.search_set = working_copy.task.with_dense_outputs(self.dense, samples)
        """The samples for importance, calibration and the search."""
        self.task = working_copy.task.inferred_from(self.search_set)
        self._reconstructions: dict[bool, LeastSquaresReconstruction] = {}

    def user_cost(self, widths: np.ndarray) -> float:
        """The user's cost function, measured once for each set of widths."""
        assert self._measure_cost is not None
        key = tuple(widths.tolist())
        if key not in self._user_costs:
            # The cost depends only on shapes, so any ranking will do.
            rankings = [group.rank(torch.zeros(group.size)) for group in self.groups]
            self._user_costs[key] = self._measure_cost(keep_indices(self.groups, rankings, key))
        return self._user_costs[key]

    @cached_property
    def importances(self) -> list[Tensor]:
        """For each group, a score for each channel."""
        if self.config.importance == "magnitude":
            return [importance.magnitude(self.dense, group) for group in self.groups]
        samples = self.search_set.first(max(self.search_set.size // 4, 256))
        if self.config.importance == "taylor":
            return importance.taylor(self.dense, self.task, self.groups, samples)
        layers = {point.layer for point in self._refit_points}
        return importance.reconstruction_error(self.dense, self.task, self.groups, layers, samples)

    @cached_property
    def rankings(self) -> list[Tensor]:
        """For each group, its channels from the most important to the least."""
        return [group.rank(x) for group, x in zip(self.groups, self.importances, strict=True)]

    def keep_indices(self, widths: np.ndarray) -> KeepIndices:
        return keep_indices(self.groups, self.rankings, widths)

    def prune(self, widths: np.ndarray) -> nn.Module:
        model = apply_pruning(self.dense, self.keep_indices(widths))
        return to_channels_last(model) if self.task.channels_last else model

    def prune_and_repair(self, widths: np.ndarray, *, full: bool) -> nn.Module:
        model = self.prune(widths)
        kept = self.keep_indices(widths)
        if kept and self.config.repair == "least-squares":
            self.calibrate(full=full)
            self._reconstructions[full](model, kept)
        elif kept and self.config.repair == "batchnorm":
            with reestimate_batchnorm(model):
                self.task.run(model, self._calibration_set(full=full).inputs)
        return model

    def calibrate(self, *, full: bool) -> None:
        """Record the targets of least-squares reconstruction, if they are needed and missing."""
        if self.config.repair == "least-squares" and full not in self._reconstructions:
            self._reconstructions[full] = LeastSquaresReconstruction(
                self.dense,
                self.task,
                self._refit_points,
                self._calibration_set(full=full),
                FULL_ROWS_PER_WEIGHT if full else QUICK_ROWS_PER_WEIGHT,
            )

    def trial_loss(self, widths: np.ndarray) -> float:
        """The loss after a quick repair, on samples outside its calibration set."""
        samples = self.search_set.take(slice(-max(self.search_set.size // 4, 1), None))
        outputs = self.task.predict(self.prune_and_repair(widths, full=False), samples)
        return self.task.mean_loss(outputs, samples).item()

    def _calibration_set(self, *, full: bool) -> Samples:
        size = self.search_set.size
        wanted = size if full else max(size // 8, min(size // 2, 96))
        in_memory = MAX_ACTIVATION_BYTES // self.working_copy.stats.largest_activation_bytes
        return self.search_set.first(max(min(wanted, in_memory), 2))


@contextlib.contextmanager
def _recording_gradients(model: nn.Module) -> Iterator[None]:
    """The model's structure is read from autograd, which records nothing of a frozen model."""
    model.requires_grad_(True)
    with torch.enable_grad():
        yield
    model.requires_grad_(False)
