"""Opening the model and the data, and planning the run. Bad input is refused here."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import msgspec
import numpy as np
import torch
from torch import nn

from surefoot.base.console import warn
from surefoot.base.errors import InputError
from surefoot.pruning import checks, inference, layers, padding, schedule, tree
from surefoot.pruning.budget import Budget
from surefoot.pruning.clock import Clock
from surefoot.pruning.costs import CostModel
from surefoot.pruning.counting import ModelStats, model_stats
from surefoot.pruning.data import MAX_SAMPLES, iterate_batches, read_samples
from surefoot.pruning.devices import allow_recurrent_gradients
from surefoot.pruning.discovery import discover
from surefoot.pruning.distillation import shuffled_batches
from surefoot.pruning.latency import OnnxTimer
from surefoot.pruning.objectives import Tokens
from surefoot.pruning.samples import Samples, SampleSet, typical
from surefoot.pruning.schedule import Counts
from surefoot.pruning.spec import PruneSpec, Schedule
from surefoot.pruning.structure import keep_indices
from surefoot.pruning.task import Task
from surefoot.pruning.working_copy import with_unpacked_attention, working_copy

MAX_HELD_OUT = 5000
MAX_CALIBRATION = 4096
MAX_OUTPUT_BYTES = 256 << 20
MAX_ACTIVATION_BYTES, MAX_LOCKSTEP_BYTES = 450 << 20, 300 << 20
"""The limit on one layer's output for the whole calibration set, which is in memory at once. In
lockstep, the dense model's is held as well."""
CHUNK_BYTES = 1 << 22
"""The size of the largest activation in one forward pass, small enough to stay in the cache."""
MIN_CHUNK_TOKENS = 640
MIN_TOKENS = 2048
"""In a calibration set, however little time there is."""


class Preparation:
    """A private copy of the dense model, its groups, the budget, the samples and the schedule."""

    def __init__(
        self,
        spec: PruneSpec,
        model: nn.Module,
        task: Task,
        batches: object,
        validation: object,
        clock: Clock,
    ) -> None:
        self.original, self.config, self.seed = model, spec.config, spec.seed
        self.clock = clock
        self.notes: list[str] = []
        self._pad_id = padding.padding_id(model)
        self._read_counts = dict(spec.schedule.read) if spec.schedule else {}
        samples, complete = self._read(batches, "batches")
        samples = self._open_model(task, samples, set(spec.ignore))
        held_out = None if validation is None else self._read_validation(validation, samples)
        self._make_budget()
        self.schedule = self._plan(spec.schedule, samples, held_out)
        self._split(samples, held_out)
        self.notes += inference.remarks(self.task, self.config.metric)
        size = self.task.chunk_size if self.typical.mask is not None else 32
        self.finetune_batches = shuffled_batches(
            self.train_set, min(size, 2 * self.task.chunk_size)
        )
        # Without validation data, a second pass over the loader would show the held-out samples.
        if not complete and validation is not None and getattr(batches, "batch_size", None) != 1:
            self.finetune_batches = _cycle(batches, self._pad_id, self.finetune_batches)

    def _read(self, batches: object, name: str) -> tuple[SampleSet, bool]:
        """A resumed run reads as many as it did at first, however long that takes."""
        limit = self._read_counts.get(name)
        clock = self.clock if limit is None else None
        samples, complete = read_samples(
            batches, name, self.seed, limit or MAX_SAMPLES, self._pad_id, clock
        )
        self._read_counts[name] = MAX_SAMPLES if complete else samples.size
        if not complete:
            what = "samples" if name == "batches" else "validation samples"
            self.notes.append(f"Only the first {samples.size:,} {what} were read.")
        return samples, complete

    def _open_model(self, task: Task, samples: SampleSet, ignored: set[str]) -> SampleSet:
        """Make the working copy, and find what it can lose. Returns the samples, trimmed."""
        config = self.config
        dense, task = working_copy(self.original, task, typical(samples, 3))
        checks.check_stands_alone(dense, self.original, task)
        if "heads" in config.structures:
            dense = with_unpacked_attention(dense, task, ignored)
        self.dense, run = dense, partial(task.run, dense)
        samples = padding.trimmed(samples, run, self.seed)
        self.typical = example = typical(samples, 3)
        """The samples on which MACs are counted and time is measured."""
        task = inference.infer_task(task, dense, example, config.metric)
        checks.check_labels(task, samples, "batches")
        self.task = replace(task, example=padding.shortened(example, run) or example)
        self.stats = self.count(dense)
        if not self.stats.layer_shapes:
            raise InputError("Nothing can be pruned: no convolution or linear layer runs.")
        has_padding = len(samples.buckets) > 1 or any(
            each.mask is not None and not each.mask.all() for each in samples.buckets
        )
        self.structure = structure = discover(
            dense,
            self.original,
            self.task.run_example,
            self.stats,
            config,
            ignored,
            has_padding=has_padding,
        )
        self.groups, self.skipped = structure.groups, structure.skipped
        allow_recurrent_gradients(dense)
        self.task = replace(self.task, chunk_size=self._chunk_size())
        return samples

    def _chunk_size(self) -> int:
        length, fitting = self.typical.length, CHUNK_BYTES / self.stats.largest_activation_bytes
        if self.typical.mask is not None:
            return int(np.clip(fitting * length, MIN_CHUNK_TOKENS, 256 * length))
        return int(np.clip(fitting, 4 if self.structure.transformer.attention else 8, 256))

    @cached_property
    def _largest_inner_bytes(self) -> int:
        """Of one sample's activations, except such outputs as those over a vocabulary."""
        refittable = self.structure.refittable
        shapes = [shapes for name, shapes in self.stats.layer_shapes.items() if name in refittable]
        return 4 * max((output.numel() for _, output in shapes), default=2) // 2

    def _read_validation(self, validation: object, samples: SampleSet) -> SampleSet:
        held_out, _ = self._read(validation, "validation")
        if (held_out.buckets[0].labels is None) != (samples.buckets[0].labels is None):
            raise InputError("Only one of batches and validation has labels. Give both or neither.")
        checks.check_runs_on(self.dense, self.task, typical(held_out, 3))
        checks.check_labels(self.task, held_out, "validation")
        return padding.trimmed(held_out, partial(self.task.run, self.dense), self.seed)

    def _make_budget(self) -> None:
        stack, module_seconds = self.structure.stack, None
        self.timer: OnnxTimer | None = None
        if self.config.speedup:
            self.clock.notify("Timing the dense model in onnxruntime.")
            self.timer = OnnxTimer(self.dense, self.task, self.typical)
            module_seconds = self.timer.module_seconds(self.dense, self.stats, stack)
        self._costs = costs = CostModel(self.dense, self.groups, self.stats, stack, module_seconds)
        self._user_costs: dict[tuple[int, ...], float] = {}
        user_cost = None if self.task.cost is None else self.user_cost
        self.budget = Budget(
            costs, self.groups, self.config, self.structure.restrictions, user_cost
        )

    def _plan(
        self, earlier: Schedule | None, samples: SampleSet, validation: SampleSet | None
    ) -> Schedule:
        structure, config = self.structure, self.config
        chunk = next(self.task.chunks(typical(samples, 256)))
        self.workload = workload = schedule.measure_workload(
            self.dense,
            self.task,
            config,
            chunk,
            self.stats,
            refittable=structure.refittable,
            consumers={member.layer for group in self.groups for member in group.consumers},
            writers=structure.transformer.writers,
            readers=structure.transformer.layers if structure.lockstep_points else (),
            in_lockstep=structure.in_lockstep,
            export_seconds=self.timer.seconds_per_model if self.timer else 0.0,
        )
        if earlier is not None:
            return earlier
        least, most = self._count_limits(samples, validation)
        needed = schedule.seconds_needed(workload, self.clock.elapsed, least)
        if needed > config.seconds:
            self.notes.append(
                f"seconds={config.seconds:g} is too little: on this machine, even the smallest "
                f"calibration set takes about {needed:,}. Give {3 * needed:,} for a good result."
            )
            warn(self.notes[-1])
        elapsed = self.clock.elapsed
        made = schedule.make_schedule(
            workload, elapsed, least, most, validates=validation is not None
        )
        return msgspec.structs.replace(made, read=self._read_counts)

    @property
    def _max_calibration(self) -> int:
        limit = MAX_LOCKSTEP_BYTES if self.structure.in_lockstep else MAX_ACTIVATION_BYTES
        return min(max(limit // self._largest_inner_bytes, 2), MAX_CALIBRATION)

    def _count_limits(
        self, samples: SampleSet, validation: SampleSet | None
    ) -> tuple[Counts, Counts]:
        """The fewest samples that are of use, and the most that the data and the memory allow."""
        task, example = self.task, self.typical.first(2)
        outputs = task.stored(task.run(self.dense, example.inputs), example)
        stored = max(2 * MAX_OUTPUT_BYTES // tree.size_in_bytes(outputs), 4)
        if validation is None:
            share = max(round(self.config.held_out * samples.size), 1)
            held_out = min(share, samples.size - 3, MAX_HELD_OUT, stored)
        else:
            held_out = min(validation.size, stored)
        train = min(samples.size - held_out * (validation is None), MAX_CALIBRATION)
        in_lockstep = self.structure.in_lockstep
        calibration = min(train, self._max_calibration)
        search = min(train, stored)
        most = Counts(
            held_out, search, train, calibration if in_lockstep else min(calibration, search)
        )
        fewest = 32
        if in_lockstep:
            positions = max((layer.positions for layer in self.workload.layers), default=1)
            fewest = int(np.clip(MIN_TOKENS // max(positions, 1), 4, 32))
        scored = fewest if isinstance(task.objective, Tokens) else 32
        if self.config.max_drop and task.metric in ("accuracy", "agreement"):
            scored = max(scored, math.ceil(3 / self.config.max_drop))  # Fewer could not show it.
        return Counts(*np.minimum((scored, fewest, fewest, fewest), most)), most

    def _split(self, samples: SampleSet, validation: SampleSet | None) -> None:
        """Set the held-out samples apart, and get the dense model's outputs."""
        counts = self.schedule
        if validation is None:
            held_out = samples.first(min(counts.held_out, samples.size - 3))
            self.train_set = samples.take(slice(held_out.size, None))
        else:
            held_out, self.train_set = validation.first(counts.held_out), samples
            if held_out.size < validation.size:
                self.notes.append(
                    f"Time and memory allowed {held_out.size:,} of the {validation.size:,} "
                    "validation samples to be scored."
                )
        self.clock.notify(self._describe_plan(held_out.size))
        # Where the calibration set needs no outputs, the search is given other samples.
        in_lockstep = self.structure.in_lockstep
        rows = slice(-counts.search, None) if in_lockstep else slice(counts.search)
        self.search_set = self._with_dense_outputs(
            self.train_set.take(rows), "the search's samples"
        )
        self.task = inference.with_variances(self.task, self.search_set)
        self.held_out = self._with_dense_outputs(held_out, "the held-out samples")
        checks.check_functions(self.task, self.config, self.train_set, self.held_out)

    def _describe_plan(self, held_out: int) -> str:
        counts = self.schedule
        needed = self.clock.elapsed + self.workload.total(self.counts)
        searches = counts.method in schedule.OPEN_ENDED_SEARCHES
        rest = f", and the search may use the rest of {self.config.seconds:,g}" if searches else ""
        return (
            f"Groups to prune: {len(self.groups)}. Layers left alone: {len(self.skipped)}. "
            f"Search: {counts.method}. Metric: {self.task.metric}, on {held_out:,} samples. "
            f"Calibration: {counts.calibration:,} samples. This takes about {needed:,.0f} s{rest}."
        )

    @property
    def counts(self) -> Counts:
        return Counts.of(self.schedule)

    def _with_dense_outputs(self, samples: SampleSet, what: str) -> SampleSet:
        advance, done = self.clock.phase(f"Running the dense model on {what}"), 0

        def on_chunk(chunk: Samples) -> None:
            nonlocal done
            advance(done / samples.size)
            done += chunk.size

        samples = samples.map(lambda each: self.task.with_dense_outputs(self.dense, each, on_chunk))
        checks.check_finite(
            [x for b in samples.buckets for x in tree.float_leaves(b.dense_outputs)]
        )
        return samples

    def count(self, model: nn.Module) -> ModelStats:
        inputs = self.typical.first(2).inputs
        return model_stats(model, lambda model: self.task.run(model, inputs), 2)

    def user_cost(self, widths: np.ndarray) -> float:
        """The user's cost function, measured once for each set of widths."""
        assert self.task.cost is not None
        key = tuple(widths.tolist())
        if key not in self._user_costs:
            # The cost depends only on shapes, so any ranking will do, except that of the blocks.
            rankings = [group.rank(torch.zeros(group.size)) for group in self.groups]
            if self.structure.stack is not None:
                rankings[-1] = torch.from_numpy(self._costs.block_ranking)
            model = layers.apply_pruning(self.original, keep_indices(self.groups, rankings, key))
            self._user_costs[key] = checks.finite_result("cost", self.task.cost(model.eval()))
        return self._user_costs[key]


def _cycle(batches: object, pad_id: int | None, otherwise: Iterator[Samples]) -> Iterator[Samples]:
    """The loader's batches of two samples or more, for ever; or if it has none, `otherwise`."""
    has_any = True
    while has_any:
        has_any = False
        for batch in iterate_batches(batches, "batches", pad_id):
            if batch.size > 1:
                has_any = True
                yield batch
    yield from otherwise
