"""Turning wished-for keep ratios into whole widths that are within the budget."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.structure.cost import CostModel
from surefoot.pruning.structure.groups import Group

Measure = Callable[[np.ndarray], float]
"""A user's cost of the model that has these widths."""


class Budget:
    """A `scale` multiplies the limits, for the other sizes on a curve."""

    def __init__(
        self,
        groups: Sequence[Group],
        costs: CostModel,
        config: PruneConfig,
        measure: Measure | None = None,
    ) -> None:
        self.costs, self.sizes, self._measure = costs, costs.sizes, measure
        given = zip((config.params, config.macs), costs.dense, strict=True)
        self.limits = np.array([_limit(value, dense) for value, dense in given])
        self._cost_limit = config.cost_limit or math.inf
        if measure is not None and config.cost_share:
            self._cost_limit = min(self._cost_limit, config.cost_share * measure(self.sizes))
        # Processors work on up to 16 channels at a time, but the search needs some room.
        for_speed = ((4, 16), (2, 4), (1, 1)) if config.macs or measure else ((1, 1),)
        for self._units in ((config.round_to,) * 2,) if config.round_to else for_speed:
            self._ladders = [_ladder(group, config.min_ratio, *self._units) for group in groups]
            self.least = np.array([ladder[0] for ladder in self._ladders])
            if self.use(self.least) <= 0.75 and self._passes(self.least):
                break
        if self.use(self.least) > 1 or not self._passes(self.least):
            raise InputError(self._out_of_reach(config))
        halves = np.arange(2 * self.sizes.max() + 1)
        self._nearest = np.stack(
            [x[np.searchsorted(x[:-1] + x[1:], halves, "right")] for x in self._ladders]
        )
        """For each group, the allowed width that is nearest to so many half channels."""
        if measure is not None:
            self._find_macs_for_cost()

    def use(self, widths: np.ndarray) -> np.ndarray:
        """The share of the budget that widths take. They need not be whole."""
        return (self.costs(widths) / self.limits).max(axis=-1)

    def even_ratio(self, scale: Any = 1.0) -> np.ndarray:
        """The one keep ratio that meets the budget before rounding."""
        return _largest(lambda r: self.use(r[..., None] * self.sizes) <= scale, 0, 1, scale)

    def fit_many(self, ratios: np.ndarray, scale: Any = 1.0) -> np.ndarray:
        """Shift each row of ratios up or down, to the widest that the budget allows."""

        def widths(shift: np.ndarray) -> np.ndarray:
            halves = 2 * self.sizes * np.clip(ratios + shift[..., None], 0, 1)
            return self._nearest[np.arange(len(self.sizes)), halves.astype(int)]

        shift = _largest(lambda shift: self.use(widths(shift)) <= scale, -2, 2, ratios[..., 0])
        return widths(shift)

    def fit(self, ratios: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """One allocation, which also passes the user's own cost unless it is scaled."""
        widths, own = self._fill(ratios, scale), scale == 1
        while own and not self._passes(widths):
            scale = 0.97 * min(scale, float(self.use(widths)))
            widths = self._fill(ratios, scale)
        return widths

    def _fill(self, ratios: np.ndarray, scale: float) -> np.ndarray:
        """Spend what rounding left, on the groups that it took most from."""
        widths = self.fit_many(np.clip(ratios, 0, 1), scale)
        while True:
            rungs = zip(self._ladders, widths, strict=True)
            steps = np.array([x[(x > width).argmax()] for x, width in rungs]).clip(widths) - widths
            wider = widths + np.diag(steps)
            possible = (self.use(wider) <= scale) & (widths < self.sizes)
            if not possible.any():
                return widths
            want = ratios - (widths + steps / 2) / self.sizes
            widths = wider[np.where(possible, want, -np.inf).argmax()]

    def _passes(self, widths: np.ndarray) -> bool:
        return self._measure is None or self._measure(widths) <= self._cost_limit

    def _find_macs_for_cost(self) -> None:
        """The search steers by MACs, as a user's cost is too slow to ask in every episode."""
        even, given = np.full(len(self.sizes), 0.5), self.limits[1]

        def passes(macs: np.ndarray) -> bool:
            self.limits[1] = macs
            return self._passes(self._fill(even, 1.0))

        low, high = self.costs(self.least)[1], min(given, self.costs.dense[1])
        if not passes(high):
            self.limits[1] = math.ceil(_largest(passes, low, high, 0, rounds=7))

    def _out_of_reach(self, config: PruneConfig) -> str:
        (params, macs), dense = self.costs(self.least), self.costs.dense
        cost = ""
        if self._measure is not None:
            cost = f", and costs {self._measure(self.least):.4g} against {self._cost_limit:.4g}"
        finer = " or round_to" * (self._units[0] > 1)
        return (
            f"The budget cannot be met. The smallest reachable model has {params:,.0f} parameters "
            f"({params / dense[0]:.1%}) and {macs:,.0f} MACs ({macs / dense[1]:.1%}){cost}. "
            f"Raise the budget, or lower min_ratio={config.min_ratio}{finer}."
        )


def _ladder(group: Group, min_ratio: float, finest: int, coarsest: int) -> np.ndarray:
    """The widths allowed: multiples of `coarsest`, and below it the doubles of `finest`."""
    widths = np.arange(group.least(min_ratio), group.size + 1, group.parts)
    unit = np.clip(2 ** np.log2(widths).astype(int), finest, coarsest)
    return widths[(widths % unit == 0) | (widths == group.size)]


def _limit(value: float | None, dense: float) -> float:
    if value is None:
        return math.inf
    return max(math.floor(value * dense), 1) if value <= 1 else value


def _largest(
    holds: Callable[..., Any], low: float, high: float, like: Any, rounds: int = 16
) -> Any:
    """By bisection, for an array shaped as `like`. `low` if nothing holds."""
    found, step = np.full(np.shape(like), float(low)), high - low
    for _ in range(rounds):
        step /= 2
        found = np.where(holds(found + step), found + step, found)
    return found
