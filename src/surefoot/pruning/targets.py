"""Turning `speedup` and `max_drop` into limits of the budget, by measuring real candidates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import nn

from surefoot.base.errors import InputError
from surefoot.pruning.context import PruningContext
from surefoot.pruning.costs import MACS, NANOSECONDS, PARAMS
from surefoot.pruning.schedule import DROP_REPAIRS
from surefoot.pruning.scores import Score

SPEED_MARGIN = 1.03
"""A timing is noisy, so it has to pass by this much."""
CLOSE_ENOUGH = 1.03
"""If a model is no faster than this, beyond the margin, a larger one is not looked for."""


class Candidate(NamedTuple):
    widths: np.ndarray
    model: nn.Module
    score: Score


class SpeedTarget:
    """The cost model predicts the time that is saved, and each measurement corrects its scale."""

    def __init__(self, context: PruningContext) -> None:
        self._context = context
        self._measured: dict[tuple[int, ...], float] = {}

    def measure(self, widths: np.ndarray) -> float:
        context, key = self._context, tuple(widths.tolist())
        assert context.timer is not None
        if key not in self._measured:
            model = context.finalized(context.prune(widths), widths)
            self._measured[key] = context.timer.speedup(model)
            context.clock.notify(
                f"A candidate is {self._measured[key]:.2f}× as fast in onnxruntime."
            )
        return self._measured[key]

    def fit(self, choose: Callable[[], np.ndarray]) -> np.ndarray:
        """Adjust the limit on time until `choose` gives widths that are just fast enough."""
        budget, speedup = self._context.budget, self._context.config.speedup
        assert speedup is not None
        wanted, dense = SPEED_MARGIN * speedup, budget.costs.dense[NANOSECONDS]
        least = budget.costs(budget.min_widths)[NANOSECONDS]
        if np.isinf(budget.limits[NANOSECONDS]):
            budget.limits[NANOSECONDS] = max(dense / wanted / 1.01, least)
        passed: list[tuple[float, np.ndarray]] = []
        for attempt in range(12):
            widths = choose()
            measured, predicted = self.measure(widths), budget.costs(widths)[NANOSECONDS]
            if measured >= wanted:
                passed.append((budget.limits[NANOSECONDS], widths))
            is_late = self._context.clock.remaining < 0.25 * self._context.config.seconds
            if passed and (attempt >= 2 or is_late or wanted <= measured <= CLOSE_ENOUGH * wanted):
                break
            if not passed and predicted <= least:
                break
            saved = max(1 - 1 / measured, 1e-3) / max(dense - predicted, 1)
            limit = max(dense - (1 - 1 / wanted / 1.01) / saved, 0.6 * predicted)
            limit = limit if measured >= wanted else min(limit, 0.98 * predicted)
            budget.limits[NANOSECONDS] = max(limit, least)
        if not passed:
            raise InputError(
                f"speedup={speedup:g} cannot be met. The smallest model that was timed is "
                f"{measured:.2f}× as fast in onnxruntime. Lower speedup, or min_ratio."
            )
        budget.limits[NANOSECONDS], widths = max(passed, key=lambda pair: pair[0])
        return widths


def is_within_drop(score: Score, dense: Score, max_drop: float) -> bool:
    """With about one standard error to spare, so that it tends to hold on new data too."""
    drop, interval = score.drop_from(dense), score.drop_interval(dense)
    return drop + (0 if interval is None else (interval[1] - drop) / 2) <= max_drop


def smallest_within_drop(
    context: PruningContext, dense: Score, build: Callable[[], Candidate]
) -> Candidate | None:
    """Bisect the limit on MACs, or on parameters if those alone are limited.

    `build` makes a candidate for the present budget. If none passes, the limit stays as it was.
    """
    budget, config, clock = context.budget, context.config, context.clock
    assert config.max_drop is not None
    column = PARAMS if config.params and not config.macs else MACS
    best, best_limit = None, budget.limits[column]
    low = budget.costs(budget.min_widths)[column]
    high = budget.costs(budget.fit(budget.uniform_ratios()))[column]
    seconds = 0.0
    for _ in range(DROP_REPAIRS):
        if clock.remaining < 3 * seconds + context.workload.finishing and seconds:
            break
        started, budget.limits[column] = clock.elapsed, (low + high) / 2
        candidate = build()
        fraction = budget.costs(candidate.widths)[column] / budget.costs.dense[column]
        clock.notify(
            f"At {fraction:.0%} of the {'parameters' if column == PARAMS else 'MACs'}, the "
            f"{dense.metric} is {candidate.score.value:.4g} against {dense.value:.4g}."
        )
        if is_within_drop(candidate.score, dense, config.max_drop):
            best, best_limit = candidate, budget.limits[column]
            high = best_limit
        else:
            low = budget.limits[column]
        seconds = clock.elapsed - started
    budget.limits[column] = best_limit
    return best
