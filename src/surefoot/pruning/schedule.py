"""Fitting the work into `seconds`, from the measured speed of this machine."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn

from surefoot.pruning import layers
from surefoot.pruning.config import PruneConfig, Search
from surefoot.pruning.counting import ModelStats
from surefoot.pruning.devices import time_call
from surefoot.pruning.objectives import Tokens
from surefoot.pruning.reconstruction import fan_in, rows_to_fit, weight_matrix
from surefoot.pruning.samples import Samples
from surefoot.pruning.spec import Schedule
from surefoot.pruning.surgeon import MAX_FLOAT64_COLUMNS, ROWS_PER_WEIGHT
from surefoot.pruning.task import Task

OPEN_ENDED_SEARCHES = ("agent", "random", "minimize")
"""These use whatever time is left."""
SHARE_WITH_SEARCH, SHARE_WITHOUT = 0.62, 0.82
"""The part of the time that is planned for everything but the search and the curve."""
VALIDATION_SHARE = 0.3
"""The most of the time that is spent on scoring validation data."""
MIN_AGENT_UPDATES = 100
"""With time for fewer, `search="auto"` gives it to the calibration instead."""
DROP_REPAIRS = 5
"""The sizes that are tried for `max_drop`."""
SPEED_EXPORTS = 5
"""About how many pruned models are exported and timed for `speedup`."""
MAX_FISHER_SAMPLES = 256
RIDGE_SOLVES = 4
GATHER_MACS = 150
"""Copying one value out of an activation takes about as long as so many MACs."""


class Counts(NamedTuple):
    """A number of samples for each phase."""

    held_out: float
    search: float
    importance: float
    calibration: float

    @classmethod
    def of(cls, schedule: Schedule) -> Self:
        return cls._make(getattr(schedule, name) for name in cls._fields)


class _Layer(NamedTuple):
    positions: float
    """In one sample."""
    groups: int
    fan_in: int
    outputs: int
    max_rows: int
    is_consumer: bool
    is_writer: bool
    is_reader: bool


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Estimates of each phase's seconds."""

    config: PruneConfig
    sample_seconds: float
    """Of the dense model's forward pass."""
    mac_seconds: float
    """Of one MAC in a large matrix product."""
    export_seconds: float
    stats: ModelStats
    layers: list[_Layer]
    in_lockstep: bool
    scores_tokens: bool

    @property
    def kept(self) -> float:
        """About what fraction of the dense model's work a pruned one does."""
        config, dense = self.config, self.stats
        asked = (config.params, dense.params), (config.macs, dense.macs)
        fractions = [x if x <= 1 else x / total for x, total in asked if x]
        fractions += [1 / (config.speedup or 1), config.cost_share or 1]
        fractions += [0.5] if config.max_drop else []
        return 0.15 + 0.85 * min(fractions)

    @property
    def num_repairs(self) -> int:
        searched = self.config.search != "uniform"
        return 1 + (DROP_REPAIRS if self.config.max_drop else searched)

    def importance(self, count: float) -> float:
        macs = 0.0
        for layer in (layer for layer in self.layers if layer.is_consumer):
            size, rows = layer.fan_in, count * layer.positions
            sampled = rows if layer.is_writer else min(rows, ROWS_PER_WEIGHT * max(size, 100))
            in_float64 = size <= MAX_FLOAT64_COLUMNS and not layer.is_writer
            elimination = (1 + in_float64) * size**2 * (3 * size + 3 * layer.outputs)
            moments = sampled * size * (0.6 * size + GATHER_MACS) + rows * layer.outputs**2
            moments += layer.is_writer * rows * size * layer.outputs
            macs += layer.groups * (moments + elimination)
        return 2.3 * count * self.sample_seconds + macs * self.mac_seconds

    def sensitivity(self, count: float) -> float:
        if self.scores_tokens or self.config.search not in ("auto", "agent", "sensitivity"):
            return 0.0
        return 3 * min(count, MAX_FISHER_SAMPLES) * self.sample_seconds

    def repair(self, count: float) -> float:
        if self.config.repair != "least-squares":
            return count * self.sample_seconds * self.kept
        macs = 0.0
        for layer in self.layers:
            rows, size, outputs = count * layer.positions, layer.fan_in, layer.outputs
            if layer.is_writer:
                size = round(size * self.kept) if layer.is_consumer else size
                macs += rows * size * (0.6 * size + 2 * outputs + 2 * GATHER_MACS)
                macs += RIDGE_SOLVES * size**2 * (size / 3 + 3 * outputs)
            elif layer.is_reader:  # Two or three share their statistics.
                macs += rows * size * (0.7 * size + GATHER_MACS) + RIDGE_SOLVES * size**3
            else:
                size = round(size * self.kept**0.5)
                fit = min(rows, layer.max_rows) * size * (0.6 * size + 8 * outputs + GATHER_MACS)
                macs += layer.groups * (fit + size**2 * (size + 12 * outputs))
        passes = 1 + self.kept if self.in_lockstep else 0.7 + 2.5 * self.kept
        return passes * count * self.sample_seconds + macs * self.mac_seconds

    def scoring(self, count: float) -> float:
        return count * self.sample_seconds * self.kept

    @property
    def finishing(self) -> float:
        """Timing the models, and building, checking and saving the result."""
        return 2 + 16 * self.sample_seconds + 3e-8 * self.stats.params

    def after_importance(self, counts: Counts) -> float:
        candidate = self.repair(counts.calibration) + self.scoring(counts.held_out)
        fixed = self.sensitivity(counts.search) + SPEED_EXPORTS * self.export_seconds
        return self.num_repairs * candidate + fixed + self.finishing

    def total(self, counts: Counts) -> float:
        dense_outputs = (counts.held_out + counts.search) * self.sample_seconds
        return dense_outputs + self.importance(counts.importance) + self.after_importance(counts)


def measure_workload(
    model: nn.Module,
    task: Task,
    config: PruneConfig,
    chunk: Samples,
    stats: ModelStats,
    *,
    refittable: Container[str],
    consumers: Container[str],
    writers: Container[str],
    readers: Container[str],
    in_lockstep: bool,
    export_seconds: float,
) -> Workload:
    found = []
    for name in (name for name in stats.layer_shapes if name in refittable):
        layer = layers.get_conv_or_linear(model, name)
        groups, outputs = weight_matrix(layer).shape[:2]
        positions = stats.module_macs.get(name, 0) / layer.weight.numel()
        roles = name in consumers, name in writers, name in readers
        found.append(
            _Layer(positions, groups, fan_in(layer), outputs, rows_to_fit(layer, 100), *roles)
        )
    matrix = torch.ones(768, 768, device=task.device)
    pass_seconds = _seconds(lambda: task.stored(task.run(model, chunk.inputs), chunk), task)
    return Workload(
        config=config,
        sample_seconds=pass_seconds / chunk.size,
        mac_seconds=1.15 * _seconds(lambda: matrix @ matrix, task) / len(matrix) ** 3,
        export_seconds=export_seconds,
        stats=stats,
        layers=found,
        in_lockstep=in_lockstep,
        scores_tokens=isinstance(task.objective, Tokens),
    )


def _seconds(work: Callable[[], object], task: Task) -> float:
    """The median of up to five calls, and of fewer if they are slow."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 1:
        times.append(time_call(work, task.device))
    return sorted(times)[(len(times) - 1) // 2]


def episodes_per_update(stats: ModelStats) -> int:
    return 128 if stats.macs < 1e8 else 32


def make_schedule(
    workload: Workload, elapsed: float, least: Counts, most: Counts, *, validates: bool
) -> Schedule:
    """The largest counts that fit. Validation data are all scored, if that is not too slow."""
    config = workload.config
    fitted = partial(_fitted_schedule, workload, elapsed, least, most, validates)
    if config.search != "auto":
        return fitted(config.search)
    with_agent, without = fitted("agent"), fitted("sensitivity")
    update_seconds = 1.3 * episodes_per_update(workload.stats) * workload.sample_seconds
    left = config.seconds - elapsed - workload.total(Counts.of(with_agent))
    updates = min(MIN_AGENT_UPDATES, config.agent_updates)
    can_learn = updates * update_seconds < min(left, 0.3 * config.seconds)
    # A larger calibration set gains more than the agent does, so it gets only time that is spare.
    is_spare = with_agent.calibration >= without.calibration
    return with_agent if can_learn and is_spare and not config.hf_compatible else without


def _fitted_schedule(
    workload: Workload, elapsed: float, least: Counts, most: Counts, validates: bool, method: Search
) -> Schedule:
    config = workload.config
    # A transformer gains more from calibration than from any search, which gets what is left over.
    searches = method in OPEN_ENDED_SEARCHES and not workload.in_lockstep
    if workload.in_lockstep:
        proportions = Counts(0.3 if workload.scores_tokens else 0.6, 0.2, 0.9, 1)
    else:
        proportions = Counts(1.3, 1, 0.3, 1)
    if validates:
        seconds = workload.sample_seconds + workload.num_repairs * workload.scoring(1)
        count = np.clip(VALIDATION_SHARE * config.seconds / seconds, least.held_out, most.held_out)
        least, most = least._replace(held_out=count), most._replace(held_out=count)

    def counts(size: float) -> Counts:
        wanted = np.multiply(proportions, size)
        wanted[2] = max(wanted[2], min(size, 256) * (not workload.in_lockstep))
        return Counts(*np.clip(wanted, least, most).astype(int).tolist())

    available = (SHARE_WITH_SEARCH if searches else SHARE_WITHOUT) * config.seconds - elapsed
    sizes = np.geomspace(1e5, 1, 400)
    size = next((size for size in sizes if workload.total(counts(size)) <= available), 0)
    held_out, search, importance, calibration = map(int, counts(size))
    return Schedule(held_out, search, importance, calibration, method)


def seconds_needed(workload: Workload, elapsed: float, least: Counts) -> int:
    """For the least work that gives a result, with something to spare."""
    return math.ceil((elapsed + workload.total(least)) / 0.9)
