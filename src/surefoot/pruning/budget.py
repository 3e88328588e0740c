"""The budget, and fitting widths to it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from surefoot.base.errors import InputError
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.costs import MACS, CostModel
from surefoot.pruning.structure import Group


class Restriction(NamedTuple):
    """Some groups that must all have one width, and the widths that it may be."""

    groups: list[int]
    widths: np.ndarray


class Budget:
    """The limits on each column of `costs`, and on `user_cost`, a function of the widths.

    Where a method takes a `scale`, it multiplies the limits, for the other sizes on the curve.
    Widths are traded against each other, but a depth is kept as it is asked for, if it can be.
    """

    def __init__(
        self,
        costs: CostModel,
        groups: Sequence[Group],
        config: PruneConfig,
        restrictions: Sequence[Restriction] = (),
        user_cost: Callable[[np.ndarray], float] | None = None,
    ) -> None:
        self.costs, self.sizes, self._config = costs, costs.sizes, config
        # The limit on time is set by measurement.
        asked = zip((config.params, config.macs, None), costs.dense, strict=False)
        self.limits = np.array([_limit(value, dense) for value, dense in asked])
        if np.isinf(self.limits).all():
            self.limits[MACS] = costs.dense[MACS]
        self._user_cost = user_cost
        self._cost_limit = config.cost_limit or math.inf
        if user_cost is not None and config.cost_share:
            self._cost_limit = min(self._cost_limit, config.cost_share * user_cost(self.sizes))
        self.ties = np.eye(len(groups), dtype=bool)
        """For each group, those that must have its width."""
        for tied, _ in restrictions:
            self.ties[np.ix_(tied, tied)] = True
        # Take the coarsest rounding that leaves the search some room.
        for finest, coarsest in _roundings(config):
            self.allowed = [allowed_widths(g, config.min_ratio, finest, coarsest) for g in groups]
            for tied, widths in restrictions:
                for index in tied:
                    self.allowed[index] = np.intersect1d(self.allowed[index], widths)
            self.min_widths = np.array([widths[0] for widths in self.allowed])
            if self.usage(self.min_widths) <= 0.75 and self._meets_user_cost(self.min_widths):
                break
        if self.usage(self.min_widths) > 1 or not self._meets_user_cost(self.min_widths):
            raise self._infeasible_error(rounded=finest > 1)
        half_channels = np.arange(2 * self.sizes.max() + 1)
        self._nearest = np.stack(
            [x[np.searchsorted(x[:-1] + x[1:], half_channels, "right")] for x in self.allowed]
        )
        """For each group, the allowed width that is nearest to each number of half channels."""
        if user_cost is not None:
            self._limit_macs_by_user_cost()

    def usage(self, widths: np.ndarray) -> np.ndarray:
        """The fraction of the budget that `widths` use. They need not be whole."""
        return (self.costs(widths) / self.limits).max(axis=-1)

    def curve_scales(self, count: int) -> list[float]:
        """Sizes between the smallest model and the dense one, as multiples of the budget."""
        smallest, dense = float(self.usage(self.min_widths)), float(self.usage(self.sizes))
        low = max(smallest, min(0.5, dense / 2))
        high = min(0.9 * dense, 3)
        return np.linspace(low, max(high, low), count).tolist()

    def uniform_ratios(self, scale: float = 1.0) -> np.ndarray:
        """The single keep ratio that meets the budget before rounding, with all blocks that fit."""
        return self.shifted(np.ones(len(self.sizes)), scale)

    def shifted(self, ratios: np.ndarray, scale: float | np.ndarray = 1.0) -> np.ndarray:
        """Shift each row of ratios up or down, to meet the budget before rounding."""
        return self._shift_to_fit(ratios, scale, lambda widths: widths) / self.sizes

    def fit_many(self, ratios: np.ndarray, scale: float | np.ndarray = 1.0) -> np.ndarray:
        """Shift each row of ratios up or down, to the widest widths that the budget allows."""

        def rounded(widths: np.ndarray) -> np.ndarray:
            return self._nearest[np.arange(len(self.sizes)), (2 * widths + 1e-6).astype(int)]

        return self._shift_to_fit(ratios, scale, rounded)

    def fit(self, ratios: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """Widths that fill the budget. Unless it is scaled, they also meet the user's cost."""
        widths = self._fill(ratios, scale)
        if scale != 1:
            return widths
        while not self._meets_user_cost(widths):
            if np.array_equal(widths, self.min_widths):
                raise self._infeasible_error(rounded=False)
            scale = 0.97 * min(scale, float(self.usage(widths)))
            widths = self._fill(ratios, scale)
        return widths

    def max_depth(self, scale: float | np.ndarray = 1.0) -> np.ndarray:
        """The most blocks that fit the budget at their narrowest."""
        depths = self.allowed[-1]
        narrowest = np.column_stack([np.tile(self.min_widths[:-1], (len(depths), 1)), depths])
        fitting = (self.usage(narrowest) <= np.asarray(scale)[..., None]).sum(-1)
        return depths[np.maximum(fitting - 1, 0)]

    def is_free(self, widths: np.ndarray) -> np.ndarray:
        """Whether each group is one to trade: it is neither the depth, nor in a removed block."""
        if not self.costs.has_depth:
            return np.ones(widths.shape, bool)
        free = self.costs.is_present(widths[..., -1])
        free[..., -1] = False
        return free

    def _shift_to_fit(
        self,
        ratios: np.ndarray,
        scale: float | np.ndarray,
        rounded: Callable[[np.ndarray], np.ndarray],
    ) -> np.ndarray:
        fixed = np.broadcast_to(self.min_widths, ratios.shape).copy()
        if self.costs.has_depth:
            depth = np.rint(ratios[..., -1] * self.sizes[-1])
            fixed[..., -1] = np.clip(depth, self.min_widths[-1], self.max_depth(scale))
        free = self.is_free(fixed)
        ratios = (ratios * free) @ self.ties / np.maximum(free.astype(int) @ self.ties, 1)

        def widths(shift: np.ndarray) -> np.ndarray:
            shifted = self.sizes * np.clip(ratios + shift[..., None], 0, 1)
            return np.where(free, rounded(shifted), fixed)

        def fits(shift: np.ndarray) -> np.ndarray:
            return self.usage(widths(shift)) <= scale

        return widths(_bisect(fits, low=-2, high=2, shape=ratios.shape[:-1]))

    def _fill(self, ratios: np.ndarray, scale: float) -> np.ndarray:
        """Greedily spend what rounding left over, on the groups that lost most by it."""
        widths = self.fit_many(np.clip(ratios, 0, 1), scale)
        free = self.is_free(widths)
        while True:
            pairs = zip(self.allowed, widths, strict=True)
            next_widths = np.array([allowed[(allowed > w).argmax()] for allowed, w in pairs])
            steps = next_widths.clip(min=widths) - widths
            wider = widths + steps[:, None] * (self.ties & free)
            feasible = (self.usage(wider) <= scale) & (widths < self.sizes) & free
            if not feasible.any():
                return widths
            shortfall = ratios - (widths + steps / 2) / self.sizes
            widths = wider[np.where(feasible, shortfall, -np.inf).argmax()]

    def _meets_user_cost(self, widths: np.ndarray) -> bool:
        return self._user_cost is None or self._user_cost(widths) <= self._cost_limit

    def _limit_macs_by_user_cost(self) -> None:
        """The search uses MACs as a proxy, as a user's cost is too slow for every episode."""
        uniform = np.ones(len(self.sizes))

        def fits(macs: np.ndarray) -> bool:
            self.limits[MACS] = macs
            return self._meets_user_cost(self._fill(uniform, 1.0))

        low = self.costs(self.min_widths)[MACS]
        high = min(self.limits[MACS], self.costs.dense[MACS])
        if not fits(high):
            self.limits[MACS] = math.ceil(_bisect(fits, low, high, shape=(), iterations=7))

    def _infeasible_error(self, *, rounded: bool) -> InputError:
        params, macs, *_ = self.costs(self.min_widths)
        dense_params, dense_macs, *_ = self.costs.dense
        cost = ""
        if self._user_cost is not None:
            least = self._user_cost(self.min_widths)
            cost = f", and costs {least:.4g} against {self._cost_limit:.4g}"
        finer = " or round_to" if rounded else ""
        finer += ", or turn off hf_compatible" if self._config.hf_compatible else ""
        return InputError(
            f"The budget cannot be met. The smallest reachable model has {params:,.0f} parameters "
            f"({params / dense_params:.1%}) and {macs:,.0f} MACs ({macs / dense_macs:.1%}){cost}. "
            f"Raise the budget, or lower min_ratio{finer}."
        )


def allowed_widths(group: Group, min_ratio: float | None, finest: int, coarsest: int) -> np.ndarray:
    """The multiples of `coarsest`, and below it `finest` and its doublings."""
    widths = np.arange(group.min_width(min_ratio), group.size + 1, group.num_parts)
    if group.kind in ("heads", "blocks"):
        return widths
    unit = np.clip(2 ** np.log2(widths).astype(int), finest, coarsest)
    return widths[(widths % unit == 0) | (widths == group.size)]


def _roundings(config: PruneConfig) -> list[tuple[int, int]]:
    """The values of `finest` and `coarsest` to try, in order of preference."""
    if config.round_to:
        return [(config.round_to, config.round_to)]
    # Processors work on up to 16 channels at a time.
    if config.macs or config.speedup or config.limits_cost or not config.params:
        return [(4, 16), (2, 4), (1, 1)]
    return [(1, 1)]


def _limit(value: float | None, dense: float) -> float:
    if value is None:
        return math.inf
    return max(math.floor(value * dense), 1) if value <= 1 else value


def _bisect(
    holds: Callable[[np.ndarray], np.ndarray | bool],
    low: float,
    high: float,
    *,
    shape: tuple[int, ...],
    iterations: int = 16,
) -> np.ndarray:
    """Elementwise, the largest value for which `holds` is true, or `low` if there is none."""
    best = np.full(shape, float(low))
    step = high - low
    for _ in range(iterations):
        step /= 2
        best = np.where(holds(best + step), best + step, best)
    return best
