"""Measuring the final candidates for the report, and warning of a poor result."""

import dataclasses
import math
import time
from collections.abc import Sequence

import numpy as np
from torch import nn

from surefoot.base.console import warn
from surefoot.base.errors import RunError
from surefoot.pruning.context import PruningContext
from surefoot.pruning.costs import MACS, PARAMS
from surefoot.pruning.devices import time_call
from surefoot.pruning.objectives import Classes, Tokens
from surefoot.pruning.samples import typical
from surefoot.pruning.scores import Score
from surefoot.pruning.summary import ModelMetrics, Report
from surefoot.pruning.targets import Candidate

TIMING_SECONDS = 1.0
COLLAPSED_PERPLEXITY = 3
"""As a multiple of the dense model's."""
WIDE_MARGIN = 0.05


def assess(
    context: PruningContext,
    dense: Candidate,
    uniform: Candidate,
    repaired: Candidate,
    pruned: Candidate,
    curve: list[ModelMetrics],
    speedup: float | None,
    earlier_seconds: float,
) -> Report:
    candidates = dense, uniform, pruned
    latencies = _latencies(context, [candidate.model for candidate in candidates])
    before, baseline, after = (
        metrics_of(context, *pair) for pair in zip(candidates, latencies, strict=True)
    )
    limits = context.budget.limits
    if after.params > limits[PARAMS] or after.macs > limits[MACS]:
        raise RunError(
            f"The pruned model has {after.params:,} parameters and {after.macs:,} MACs, which "
            "is over the budget: its cost depends on its widths in an unexpected way."
        )
    for warning in _warnings(context, dense.score, pruned.score, speedup):
        context.notes.append(warning)
        warn(warning)
    context.notes.extend(_remarks(context, dense, pruned))
    widths = np.column_stack(
        [_present_widths(context, each.widths) for each in candidates]
    ).tolist()
    return Report(
        metric=context.task.metric,
        held_out=context.held_out.size,
        dense=before,
        uniform=baseline,
        repaired=dataclasses.replace(
            after, accuracy=repaired.score.value, interval=repaired.score.interval()
        ),
        pruned=after,
        widths={group.name: row for group, row in zip(context.groups, widths, strict=True)},
        left_alone=context.skipped,
        curve=curve,
        notes=context.notes,
        seconds=round(earlier_seconds + context.clock.elapsed, 1),
        search=context.schedule.method,
        drop_interval=pruned.score.drop_interval(dense.score),
        speedup=speedup,
    )


def metrics_of(
    context: PruningContext, candidate: Candidate, latency_ms: float | None = None
) -> ModelMetrics:
    """Sizes are counted on the model itself. Only a timed model gets the user's cost."""
    is_dense = candidate.model is context.dense
    model = context.finalized(candidate.model, candidate.widths)
    stats = context.stats if is_dense else context.count(model)
    with_cost = context.task.cost is not None and latency_ms is not None
    return ModelMetrics(
        params=stats.params,
        macs=stats.macs,
        accuracy=candidate.score.value,
        interval=candidate.score.interval(),
        latency_ms=latency_ms,
        cost=context.user_cost(candidate.widths) if with_cost else None,
    )


def _present_widths(context: PruningContext, widths: np.ndarray) -> np.ndarray:
    costs = context.budget.costs
    return widths * costs.is_present(widths[-1]) if costs.has_depth else widths


def _warnings(
    context: PruningContext, dense: Score, pruned: Score, speedup: float | None
) -> list[str]:
    warnings, max_drop = [], context.config.max_drop
    change = f"its {dense.metric} went from {dense.value:.3g} to {pruned.value:.3g}"
    if _has_collapsed(context, dense, pruned):
        warnings.append(
            f"The model has collapsed: {change}. Raise the budget, or add finetune_seconds."
        )
    if max_drop and not pruned.drop_from(dense) <= max_drop:
        warnings.append(
            f"The model misses max_drop={max_drop:g}: {change}. Raise the other limits."
        )
    if speedup is not None and speedup < (wanted := context.config.speedup or 0):
        warnings.append(f"The model misses speedup={wanted:g}: it is {speedup:.2f}× as fast.")
    return warnings


def _has_collapsed(context: PruningContext, dense: Score, pruned: Score) -> bool:
    """A user's score or loss has no known zero, so the distillation loss speaks for the former."""
    objective, task = context.task.objective, context.task
    if dense.metric == "perplexity":
        return not pruned.value < COLLAPSED_PERPLEXITY * dense.value
    if dense.metric in ("score", "negated loss"):
        return not math.isfinite(pruned.value) or (
            task.loss is None and not isinstance(objective, Classes | Tokens) and pruned.loss > 0.5
        )
    chance = 1 / objective.count if isinstance(objective, Classes | Tokens) else 0.0
    return dense.value > 1.5 * chance and not pruned.value >= (dense.value + chance) / 2


def _remarks(context: PruningContext, dense: Candidate, pruned: Candidate) -> list[str]:
    remarks, max_drop = [], context.config.max_drop
    if max_drop and np.array_equal(pruned.widths, dense.widths):
        remarks.append(
            f"No smaller model was within max_drop={max_drop:g}, so nothing was removed."
        )
    interval = pruned.score.drop_interval(dense.score)
    is_relative = dense.score.metric not in ("score", "negated loss")
    widest = max_drop or (WIDE_MARGIN if is_relative else math.inf)
    if interval is not None and (interval[1] - interval[0]) / 2 > widest:
        remarks.append(
            f"{context.held_out.size:,} held-out samples leave the drop uncertain. For a narrower "
            "interval, give more data or more seconds."
        )
    return remarks


def _latencies(context: PruningContext, models: Sequence[nn.Module]) -> list[float]:
    """Median milliseconds per sample. The models take turns, so noise affects them alike."""
    task = context.task
    size = int(np.clip(0.1 / context.workload.sample_seconds, 2, 32))
    batch = next(task.chunks(typical(context.held_out, size)))

    def time_once(model: nn.Module) -> float:
        return 1e3 * time_call(lambda: task.run(model, batch.inputs), task.device) / batch.size

    deadline = time.perf_counter() + TIMING_SECONDS
    rounds: list[list[float]] = []
    while len(rounds) < 2 or (len(rounds) < 30 and time.perf_counter() < deadline):
        rounds.append([time_once(model) for model in models])
    return np.median(rounds, axis=0).tolist()
