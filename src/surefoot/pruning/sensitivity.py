"""Allocating the budget by sensitivity: widths at which every group loses as much for its cost.

The loss is taken to be the sum of the groups' own, as in Kwon et al. (2022), and is minimised under
the budget with a Lagrange multiplier.
"""

from collections.abc import Sequence

import numpy as np

from surefoot.pruning.budget import Budget
from surefoot.pruning.context import PruningContext
from surefoot.pruning.masks import MaskedModel
from surefoot.pruning.schedule import MAX_FISHER_SAMPLES

LINEARIZATIONS = 6
"""A group's cost depends on its neighbours' widths, so the allocation is repeated."""
PRIOR_SAMPLES = 4
"""With this many effective samples, a group's measured scale is trusted halfway."""


def measured_losses(context: PruningContext, masked: MaskedModel) -> list[np.ndarray]:
    """Each group's expected loss at each width, rescaled to a measurement at one width.

    The estimates take the errors at different positions to be independent. Before a pooling layer
    they add up instead, which makes them many times worse.
    """
    budget, estimates = context.budget, context.importance.sensitivities
    ratios = np.clip(budget.uniform_ratios(), 0.25, 0.75)
    widths = np.maximum((ratios * budget.sizes).astype(int), 1)
    samples = context.search_set.take(slice(-MAX_FISHER_SAMPLES, None))
    by_sample = masked.fisher(samples, widths)
    measured = by_sample.sum(0) / samples.size
    estimated = np.array([each[width] for each, width in zip(estimates, widths, strict=True)])
    is_known = (measured > 0) & (estimated > 0)
    log_scales = np.zeros(len(widths))
    if is_known.any():
        log_ratios = np.log(measured[is_known] / estimated[is_known])
        effective = 1 / np.square(by_sample[:, is_known] / by_sample.sum(0)[is_known]).sum(0)
        trust = effective / (effective + PRIOR_SAMPLES)
        log_scales[is_known] = trust * (log_ratios - np.median(log_ratios))
    return [each * scale for each, scale in zip(estimates, np.exp(log_scales), strict=True)]


def allocate(
    budget: Budget, losses: Sequence[np.ndarray], scale: float = 1.0, depth: int | None = None
) -> np.ndarray:
    """Keep ratios, given each group's loss at each width. By default all blocks that fit stay."""
    ratios = np.ones(len(budget.sizes))
    if depth is not None:
        ratios[-1] = depth / budget.sizes[-1]
    point = budget.shifted(ratios, scale) * budget.sizes
    free = budget.is_free(point)
    ties = budget.ties & free
    curves = [
        sum(
            (losses[other][allowed] for other in np.flatnonzero(tied).tolist()),
            np.zeros(len(allowed)),
        )
        for tied, allowed in zip(ties, budget.allowed, strict=True)
    ]
    candidates = [budget.fit_many(point / budget.sizes, scale)]
    for _ in range(LINEARIZATIONS):
        prices = np.maximum(budget.usage(point + ties) - budget.usage(point), 1e-12)
        fixed = np.where(free, -1, np.rint(point)).astype(int)
        brackets = _bracket(budget, curves, prices, fixed, scale)
        candidates += [budget.fit_many(widths / budget.sizes, scale) for widths in brackets]
        point = (point + candidates[-1]) / 2

    def expected_loss(widths: np.ndarray) -> float:
        return sum(losses[group][widths[group]] for group in np.flatnonzero(free).tolist())

    return min(candidates, key=expected_loss) / budget.sizes


def _bracket(
    budget: Budget,
    curves: Sequence[np.ndarray],
    prices: np.ndarray,
    fixed: np.ndarray,
    scale: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The best widths for the multipliers that just miss the budget, and just meet it."""

    def best_widths(log_multiplier: float) -> np.ndarray:
        triples = zip(curves, np.exp(log_multiplier) * prices, budget.allowed, strict=True)
        widths = [allowed[(curve + price * allowed).argmin()] for curve, price, allowed in triples]
        return np.where(fixed < 0, widths, fixed)

    low, high = -60.0, 60.0
    for _ in range(22):
        middle = (low + high) / 2
        low, high = (low, middle) if budget.usage(best_widths(middle)) <= scale else (middle, high)
    return best_widths(low), best_widths(high)
