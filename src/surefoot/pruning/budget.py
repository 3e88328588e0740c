"""The budget: counting parameters and multiply-accumulates (MACs), and fitting widths to it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError
from surefoot.pruning import layers, tree
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.layers import ConvOrLinear, RunModel, temporary_hooks
from surefoot.pruning.structure import Group


class ModelStats(NamedTuple):
    """A model's size, and the work in the forward pass of one sample."""

    params: int
    macs: int
    layer_macs: dict[str, int]
    """Those of each convolution and linear layer, in the order in which they first run."""
    largest_activation_bytes: int
    seconds: float
    """A rough time on two cores. Unlike a measured one, it gives every run the same plan."""


@torch.no_grad()
def model_stats(model: nn.Module, run: RunModel, batch_size: int) -> ModelStats:
    """Count the work in one call of `run`, which passes `batch_size` samples through the model."""
    layer_macs: dict[str, int] = {}
    fixed_macs = []  # Of the weights in attention and recurrent layers, which are never pruned.
    output_sizes = []

    def count(name: str, layer: ConvOrLinear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(layer, layers.TransposedConv):
            positions = inputs[0].numel() // layers.width(layer, "in")
        else:
            positions = output.numel() // layers.width(layer, "out")
        macs = layer.weight.numel() * positions // batch_size
        layer_macs[name] = layer_macs.get(name, 0) + macs
        output_sizes.append(output.numel() // batch_size)

    def count_fixed(
        layer: nn.RNNBase | nn.MultiheadAttention, args: object, kwargs: object
    ) -> None:
        x, *others = tree.float_leaves((args, kwargs))
        if isinstance(layer, nn.RNNBase):
            weights = sum(p.numel() for p in layer.parameters() if p.ndim == 2)
            macs = weights * x.numel() // layer.input_size
        else:  # Attention projects its queries, keys, values and output.
            macs = layer.embed_dim * sum(y.numel() for y in (x, *others[:2], x))
        fixed_macs.append(macs // batch_size)

    prunable = ((n, m) for n, m in model.named_modules() if isinstance(m, ConvOrLinear))
    fixed = (m for m in model.modules() if isinstance(m, nn.RNNBase | nn.MultiheadAttention))
    with (
        temporary_hooks(m.register_forward_hook(partial(count, name)) for name, m in prunable),
        temporary_hooks(m.register_forward_pre_hook(count_fixed, with_kwargs=True) for m in fixed),
    ):
        run(model)
    params = sum(p.numel() for p in model.parameters())
    macs = sum(layer_macs.values()) + sum(fixed_macs)
    seconds = macs / 8e10 + sum(output_sizes) / 1e9 + 1e-5
    return ModelStats(params, macs, layer_macs, 4 * max(output_sizes, default=0), seconds)


class CostModel:
    """Each tensor's cost scales with the kept fraction of its inputs times that of its outputs."""

    def __init__(self, model: nn.Module, groups: Sequence[Group], stats: ModelStats) -> None:
        self.sizes = np.array([group.size for group in groups])
        self.dense = np.array([stats.params, stats.macs], float)
        # For each side of a layer, the fraction of it that one channel of each group makes up.
        fractions: dict[tuple[str, str], np.ndarray] = {}
        for index, group in enumerate(groups):
            for member in group.members:
                key = (member.layer, "in" if member.side == "in" else "out")
                row = fractions.setdefault(key, np.zeros(len(groups)))
                row[index] += member.indices.shape[1] / member.width
        unpruned = np.zeros(len(groups))
        inputs, outputs, costs = [], [], []
        for name, parameter in model.named_parameters():
            layer, _, kind = name.rpartition(".")
            is_weight = kind == "weight"
            is_own = kind in ("weight", "bias") or layers.is_custom_norm(model.get_submodule(layer))
            is_bare = (name, "out") in fractions or not is_own
            inputs.append(fractions.get((layer, "in"), unpruned) if is_weight else unpruned)
            outputs.append(fractions.get((name if is_bare else layer, "out"), unpruned))
            costs.append((parameter.numel(), stats.layer_macs.get(layer, 0) if is_weight else 0))
        self._inputs, self._outputs, self._costs = map(np.array, (inputs, outputs, costs))

    def __call__(self, widths: np.ndarray) -> np.ndarray:
        """Map widths of shape (..., groups) to parameters and MACs, of shape (..., 2)."""
        removed = self.sizes - widths
        kept = (1 - removed @ self._inputs.T) * (1 - removed @ self._outputs.T)
        return np.rint(self.dense - (1 - kept) @ self._costs)


class Budget:
    """The limits on parameters, MACs and `user_cost`, which is a function of the widths.

    Where a method takes a `scale`, it multiplies the limits, for the other sizes on the curve.
    """

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[Group],
        stats: ModelStats,
        config: PruneConfig,
        user_cost: Callable[[np.ndarray], float] | None = None,
    ) -> None:
        self.costs = CostModel(model, groups, stats)
        self.sizes = self.costs.sizes
        params, macs = self.costs.dense
        self.limits = np.array([_limit(config.params, params), _limit(config.macs, macs)])
        self._user_cost = user_cost
        self._cost_limit = config.cost_limit or math.inf
        if user_cost is not None and config.cost_share:
            self._cost_limit = min(self._cost_limit, config.cost_share * user_cost(self.sizes))
        # Take the coarsest rounding that leaves the search some room.
        for finest, coarsest in _roundings(config):
            self._allowed = [allowed_widths(g, config.min_ratio, finest, coarsest) for g in groups]
            self.min_widths = np.array([widths[0] for widths in self._allowed])
            if self.usage(self.min_widths) <= 0.75 and self._meets_user_cost(self.min_widths):
                break
        if self.usage(self.min_widths) > 1 or not self._meets_user_cost(self.min_widths):
            raise self._infeasible_error(config, rounded=finest > 1)
        half_channels = np.arange(2 * self.sizes.max() + 1)
        self._nearest = np.stack(
            [x[np.searchsorted(x[:-1] + x[1:], half_channels, "right")] for x in self._allowed]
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

    def uniform_ratio(self, scale: float | np.ndarray = 1.0) -> np.ndarray:
        """The single keep ratio that meets the budget before rounding."""

        def fits(ratio: np.ndarray) -> np.ndarray:
            return self.usage(ratio[..., None] * self.sizes) <= scale

        return _bisect(fits, low=0, high=1, shape=np.shape(scale))

    def fit_many(self, ratios: np.ndarray, scale: float | np.ndarray = 1.0) -> np.ndarray:
        """Shift each row of ratios up or down, to the widest widths that the budget allows."""

        def widths(shift: np.ndarray) -> np.ndarray:
            half_channels = 2 * self.sizes * np.clip(ratios + shift[..., None], 0, 1)
            return self._nearest[np.arange(len(self.sizes)), half_channels.astype(int)]

        def fits(shift: np.ndarray) -> np.ndarray:
            return self.usage(widths(shift)) <= scale

        return widths(_bisect(fits, low=-2, high=2, shape=ratios.shape[:-1]))

    def fit(self, ratios: np.ndarray, scale: float = 1.0) -> np.ndarray:
        """Widths that fill the budget. Unless it is scaled, they also meet the user's cost."""
        widths = self._fill(ratios, scale)
        if scale != 1:
            return widths
        while not self._meets_user_cost(widths):
            scale = 0.97 * min(scale, float(self.usage(widths)))
            widths = self._fill(ratios, scale)
        return widths

    def _fill(self, ratios: np.ndarray, scale: float) -> np.ndarray:
        """Greedily spend what rounding left over, on the groups that lost most by it."""
        widths = self.fit_many(np.clip(ratios, 0, 1), scale)
        while True:
            pairs = zip(self._allowed, widths, strict=True)
            next_widths = np.array([allowed[(allowed > w).argmax()] for allowed, w in pairs])
            steps = next_widths.clip(min=widths) - widths
            wider = widths + np.diag(steps)
            feasible = (self.usage(wider) <= scale) & (widths < self.sizes)
            if not feasible.any():
                return widths
            shortfall = ratios - (widths + steps / 2) / self.sizes
            widths = wider[np.where(feasible, shortfall, -np.inf).argmax()]

    def _meets_user_cost(self, widths: np.ndarray) -> bool:
        return self._user_cost is None or self._user_cost(widths) <= self._cost_limit

    def _limit_macs_by_user_cost(self) -> None:
        """The search uses MACs as a proxy, as a user's cost is too slow for every episode."""
        uniform = np.full(len(self.sizes), 0.5)

        def fits(macs: np.ndarray) -> bool:
            self.limits[1] = macs
            return self._meets_user_cost(self._fill(uniform, 1.0))

        low = self.costs(self.min_widths)[1]
        high = min(self.limits[1], self.costs.dense[1])
        if not fits(high):
            self.limits[1] = math.ceil(_bisect(fits, low, high, shape=(), iterations=7))

    def _infeasible_error(self, config: PruneConfig, *, rounded: bool) -> InputError:
        params, macs = self.costs(self.min_widths)
        dense_params, dense_macs = self.costs.dense
        cost = ""
        if self._user_cost is not None:
            least = self._user_cost(self.min_widths)
            cost = f", and costs {least:.4g} against {self._cost_limit:.4g}"
        finer = " or round_to" if rounded else ""
        return InputError(
            f"The budget cannot be met. The smallest reachable model has {params:,.0f} parameters "
            f"({params / dense_params:.1%}) and {macs:,.0f} MACs ({macs / dense_macs:.1%}){cost}. "
            f"Raise the budget, or lower min_ratio={config.min_ratio}{finer}."
        )


def allowed_widths(group: Group, min_ratio: float, finest: int, coarsest: int) -> np.ndarray:
    """The multiples of `coarsest`, and below it `finest` and its doublings."""
    widths = np.arange(group.min_width(min_ratio), group.size + 1, group.num_blocks)
    unit = np.clip(2 ** np.log2(widths).astype(int), finest, coarsest)
    return widths[(widths % unit == 0) | (widths == group.size)]


def _roundings(config: PruneConfig) -> list[tuple[int, int]]:
    """The values of `finest` and `coarsest` to try, in order of preference."""
    if config.round_to:
        return [(config.round_to, config.round_to)]
    if config.macs or config.limits_cost:  # Processors work on up to 16 channels at a time.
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
