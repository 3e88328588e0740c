"""From any widths to a repaired model."""

import contextlib
import math
from functools import cached_property
from typing import cast

import numpy as np
from torch import Tensor, nn

from surefoot.pruning import layers, reconstruction
from surefoot.pruning.importance import Importance
from surefoot.pruning.lockstep import LockstepReconstruction
from surefoot.pruning.preparation import MIN_TOKENS, Preparation
from surefoot.pruning.samples import Samples, SampleSet
from surefoot.pruning.structure import keep_indices

Reconstruction = reconstruction.LeastSquaresReconstruction | LockstepReconstruction
MIN_ENLARGEMENT = 1.1


class PruningContext(Preparation):
    """What is computed once for the dense model, when it is first needed.

    A repair is whatever `config.repair` names. The search makes quick ones, on a small
    calibration set, and the result gets a `full` one. In the models made here, a removed block is
    only bypassed, until they are `finalized`.
    """

    enlargement = 1.0
    """How many times larger the full calibration set is than it was for the uniform baseline."""

    @cached_property
    def _reconstructions(self) -> dict[bool, Reconstruction]:
        return {}

    @cached_property
    def importance(self) -> Importance:
        started = self.clock.elapsed
        importance = Importance(
            self.dense,
            self.task,
            self.config,
            self.groups,
            self.structure.refittable,
            self.train_set.first(self.schedule.importance),
            self.search_set,
            self.structure.stack,
            self.clock,
        )
        if self.structure.stack is not None:
            self._costs.rank_blocks(importance.rankings[-1].numpy())
            self._user_costs.clear()
        expected = self.workload.importance(self.schedule.importance)
        self._slowdown = max((self.clock.elapsed - started) / (expected + 2), 1)
        return importance

    @property
    def rankings(self) -> list[Tensor]:
        return self.importance.rankings

    def keep_indices(self, widths: np.ndarray) -> layers.KeepIndices:
        rankings = self.rankings
        if self.structure.stack is not None:  # What goes with its block needs no cut of its own.
            widths = np.where(self._costs.is_present(widths[-1]), widths, self.budget.sizes)
        return keep_indices(self.groups, rankings, widths)

    def keep_indices_within_blocks(self, widths: np.ndarray) -> layers.KeepIndices:
        """Every cut but the removal of blocks, which would rename layers."""
        return {key: x for key, x in self.keep_indices(widths).items() if key[1] != "blocks"}

    def removed_blocks(self, widths: np.ndarray) -> list[int]:
        return [] if self.structure.stack is None else self.rankings[-1][widths[-1] :].tolist()

    def bypassing(self, widths: np.ndarray) -> contextlib.AbstractContextManager[None]:
        """Inside, the dense model skips the blocks that `widths` remove."""
        if (stack := self.structure.stack) is None:
            return contextlib.nullcontext()
        return stack.bypassing(self.dense, self.removed_blocks(widths))

    def prune(self, widths: np.ndarray) -> nn.Module:
        kept = self.keep_indices_within_blocks(widths)
        model = layers.apply_pruning(self.dense, kept, shared=layers.embedding_weights(self.dense))
        if self.structure.stack is not None:
            self.structure.stack.bypass(model, self.removed_blocks(widths))
        return layers.to_channels_last(model) if self.task.channels_last else model

    def finalized(self, model: nn.Module, widths: np.ndarray) -> nn.Module:
        """A view of `model` without the blocks that it bypasses."""
        kept = {key: x for key, x in self.keep_indices(widths).items() if key[1] == "blocks"}
        return layers.apply_pruning(model, kept, shared=model.parameters()) if kept else model

    def prune_and_repair(self, widths: np.ndarray, *, full: bool, label: str = "") -> nn.Module:
        model, kept = self.prune(widths), self.keep_indices(widths)
        if kept and self.config.repair == "least-squares":
            for name, fit in self.importance.fits.items():
                if (name, "in") in kept and (name, "out") not in kept:
                    fit.write_to(cast(nn.Linear, model.get_submodule(name)))
            refit = self.calibrate(full=full)
            assert refit is not None
            advance = self.clock.phase(label) if label else lambda _: None
            if isinstance(refit, LockstepReconstruction):
                refit(model, kept, advance, self._layers_in(self.removed_blocks(widths)))
            else:
                refit(model, kept, advance)
        elif kept and self.config.repair == "batchnorm":
            bucket = max(self._calibration_set(full=full).buckets, key=lambda each: each.size)
            with reconstruction.reestimate_batchnorm(model):
                self.task.run(model, bucket.inputs)
        return model

    def _layers_in(self, blocks: list[int]) -> set[str]:
        stack = self.structure.stack
        return {n for n in self.stats.layer_shapes if stack and stack.block_of(n) in blocks}

    def calibrate(self, *, full: bool) -> Reconstruction | None:
        """The least-squares reconstruction, if there is one. It records its targets only once."""
        if self.config.repair == "least-squares" and full not in self._reconstructions:
            samples, points = self._calibration_set(full=full), self.structure.lockstep_points
            if points is not None:
                self._reconstructions[full] = LockstepReconstruction(
                    self.dense, self.task, points, samples, self.importance.fits, quick=not full
                )
            else:
                assert isinstance(samples, Samples)
                self._reconstructions[full] = reconstruction.LeastSquaresReconstruction(
                    self.dense, self.task, self.structure.refit_points, samples, 100 if full else 16
                )
        return self._reconstructions.get(full)

    def enlarge_calibration(self, factor: float) -> None:
        """For a transformer's later full repairs, as far as the data and the memory allow."""
        size = self._calibration_size
        larger = int(min(factor * size, self.train_set.size, self._max_calibration))
        is_refitted = self.structure.in_lockstep and self.config.repair == "least-squares"
        if is_refitted and larger >= MIN_ENLARGEMENT * size:
            self.enlargement = larger / size
            self._reconstructions.pop(True, None)
            self.notes.append(
                f"With the time to spare, the search's widths were repaired on {larger:,} samples, "
                f"and the uniform baseline on {size:,}."
            )

    def release(self) -> None:
        """Free what only repairs need, before the result is built."""
        self._reconstructions.clear()
        self.importance.fits.clear()

    def trial_losses(self, widths: np.ndarray) -> np.ndarray:
        """The loss of each sample after a quick repair, none of them from its calibration set."""
        part = 2 if self.structure.in_lockstep else 4
        samples = self.search_set.take(slice(-max(self.search_set.size // part, 2), None))
        return self.task.losses_on(self.prune_and_repair(widths, full=False), samples)

    def _calibration_set(self, *, full: bool) -> SampleSet:
        size = self._calibration_size
        if full:
            size = round(size * self.enlargement)
        else:
            tokens = MIN_TOKENS // max(self.typical.length, 1)
            fewest = min(tokens, size // 4) if self.structure.in_lockstep else 96
            size = max(size // 8, min(size // 2, fewest))
        if not self.structure.in_lockstep:
            return self.train_set.first(max(size, 2))
        # A repair starts from the fit to importance's samples, so it learns most from others.
        rows = self.schedule.importance + np.arange(max(size, 2))
        return self.train_set.take(rows % self.train_set.size)

    @cached_property
    def _calibration_size(self) -> int:
        """As planned, or down to a third of that if the run has fallen behind its schedule."""
        _ = self.importance
        counts, workload = self.counts, self.workload
        sizes = np.linspace(counts.calibration, counts.calibration / 3, 9)
        seconds = (workload.after_importance(counts._replace(calibration=size)) for size in sizes)
        fitting = (
            size
            for size, need in zip(sizes, seconds, strict=True)
            if self._slowdown * need < self.clock.remaining
        )
        return math.ceil(next(fitting, max(sizes[-1], min(counts.calibration, 32))))
