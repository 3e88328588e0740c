"""The linear layer that reads a transformer's heads or MLP units: its inputs' statistics, and its
least-squares fit to any number of them.

Tokens are weighted by how much the model's outputs depend on them. In a classifier's last block,
for example, only the first token matters.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from surefoot.pruning.reconstruction import cholesky_with_ridge, damping
from surefoot.pruning.samples import Mask, aligned, token_rows

INNER, FIRST, LAST = range(3)
"""The roles of a token, by its place in its sequence."""
MIN_WEIGHT = 0.05
"""Relative to the mean. Tokens that do not matter still steady a fit."""
FIRST_RIDGE_STRENGTH = 64.0
RANKING_RIDGE_STRENGTH = 6
CORRECTION_EXPONENT = 0.8
"""Below 1, as the Fisher information of a unit that seldom fires is noisy."""

Fit: TypeAlias = tuple[Float[Tensor, "size outputs"], Float[Tensor, " outputs"]]
"""Coefficients and an intercept."""
Rows: TypeAlias = tuple[Tensor, Tensor, Tensor]
"""Inputs, their weights and their targets."""


def token_roles(x: Tensor, mask: Mask) -> Int[Tensor, " rows"]:
    """The role of each of `token_rows(x, mask)`."""
    if mask is None and x.ndim == 3:
        mask = torch.ones(x.shape[:2], dtype=torch.bool)
    if mask is None or aligned(mask, x) is None:
        return torch.full((x.shape[:-1].numel(),), INNER, device=x.device)
    counts = mask.cumsum(1)
    roles = torch.where(counts == 1, FIRST, torch.where(counts == counts[:, -1:], LAST, INNER))
    laid_out = aligned(roles.where(mask, -1), x)
    assert laid_out is not None
    return laid_out[laid_out >= 0].to(x.device)


class WeightedMoments:
    """Running sums for a weighted ridge regression. Without an intercept, nothing is centred."""

    def __init__(self, layer: nn.Linear, outputs: int = 0) -> None:
        self._has_intercept = layer.bias is not None
        size, zeros = layer.in_features, layer.weight.new_zeros
        self._weight = self._squared_weight = 0.0
        self._x_sum, self._y_sum = zeros(size), zeros(outputs)
        self._upper, self._cross = zeros(size, size), zeros(size, outputs)

    def add(
        self,
        x: Float[Tensor, "rows size"],
        weights: Float[Tensor, " rows"],
        y: Float[Tensor, "rows outputs"] | None = None,
    ) -> None:
        weighted = x * weights[:, None]
        self._weight += weights.sum().item()
        self._squared_weight += weights.square().sum().item()
        self._x_sum += weighted.sum(0)
        step = max(x.shape[1] // 8, 128)
        for start in range(0, x.shape[1], step):  # The blocks on and above the diagonal suffice.
            rows = slice(start, start + step)
            self._upper[rows, start:].addmm_(weighted[:, rows].T, x[:, start:])
        if y is not None:
            self._y_sum += weights @ y
            self._cross.addmm_(weighted.T, y)

    def mean(self) -> Float[Tensor, " size"]:
        return self._x_sum / self._weight * self._has_intercept

    def variances(self) -> Float[Tensor, " size"]:
        return (self._upper.diagonal() / self._weight - self.mean().square()).clamp(min=0)

    def merge(self, other: "WeightedMoments") -> None:
        for name in ("_weight", "_squared_weight", "_x_sum", "_y_sum", "_upper", "_cross"):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def cholesky(self, strength: float, order: Tensor | None = None) -> Float[Tensor, "size size"]:
        """Of the covariance, with its columns in this order and a ridge of this relative strength.

        A few units of a language model are thousands of times larger than the rest, so the ridge
        follows each one's own variance. It grows as the effective number of rows falls.
        """
        mean = self.mean()
        covariance = self._second_moments().addr_(mean, mean, alpha=-1)
        if order is not None:
            covariance = covariance[order][:, order]
        variances = covariance.diagonal().abs()
        floor = variances.median() + 1e-6 * variances.mean() + 1e-20
        rows = self._weight**2 / self._squared_weight
        ridge = strength * damping(len(covariance), rows) * variances.clamp(min=floor)
        return cholesky_with_ridge(covariance, ridge)

    def solve(self, strength: float) -> Fit:
        x_mean, y_mean = self.mean(), self._y_sum / self._weight * self._has_intercept
        cross = (self._cross / self._weight).addr_(x_mean, y_mean, alpha=-1)
        coefficients = torch.cholesky_solve(cross, self.cholesky(strength))
        return coefficients, y_mean - x_mean @ coefficients

    def error(self, fit: Fit) -> float:
        """The fit's mean squared error on these rows, less that of predicting 0."""
        coefficients, intercept = fit
        x_mean, y_mean = self._x_sum / self._weight, self._y_sum / self._weight
        linear = self._second_moments() @ coefficients - 2 * self._cross / self._weight
        constant = intercept + 2 * (x_mean @ coefficients - y_mean)
        return ((coefficients * linear).sum() + intercept @ constant).item()

    def _second_moments(self) -> Float[Tensor, "size size"]:
        upper = self._upper.triu().div_(self._weight)
        return upper.add_(upper.triu(1).T)


def validated_ridge_fit(layer: nn.Linear, outputs: int, parts: Iterable[Rows]) -> Fit:
    """Ridge regression on the inputs of `layer`, with a strength chosen on a quarter of `parts`.

    The tokens of a sample are far from independent, so their number says little of what is needed.
    """
    fitted, held_out = WeightedMoments(layer, outputs), WeightedMoments(layer, outputs)
    count = 0
    for count, part in enumerate(parts, 1):
        (held_out if count % 4 == 2 else fitted).add(*part)
    strength = FIRST_RIDGE_STRENGTH
    if count > 2:
        error = cache(lambda strength: held_out.error(fitted.solve(strength)))
        for factor in (4, 1 / 4):
            while 1 <= factor * strength <= 1024 and error(factor * strength) < error(strength):
                strength *= factor
    fitted.merge(held_out)
    return fitted.solve(strength)


class SublayerStats:
    """Sums over the layer's inputs, and over the Fisher probe's gradients at its outputs."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.inputs = WeightedMoments(layer)
        self.fisher = layer.weight.new_zeros(layer.out_features, layer.out_features)
        self._mask_fisher = layer.weight.new_zeros(layer.in_features)
        self._energy, self._counts = layer.weight.new_zeros(2, 3)

    def add(self, x: Tensor, gradient: Tensor, mask: Mask) -> None:
        roles, gradient = token_roles(x, mask), token_rows(gradient, mask)
        norms = gradient.norm(dim=1)
        # The squared norm would be exact, but leaves too few tokens with any weight.
        rows, weights = token_rows(x, mask), norms.sqrt()
        self.inputs.add(rows, weights + MIN_WEIGHT * weights.mean() + 1e-12)
        self.fisher.addmm_(gradient.T, gradient)
        by_unit = (gradient @ self.layer.weight).mul_(rows - self.inputs.mean())
        self._mask_fisher += by_unit.square_().sum(0)
        self._energy.index_add_(0, roles, norms.square())
        self._counts += roles.bincount(minlength=3)

    def corrections(self, block_size: int) -> Float[Tensor, " units"]:
        """For each head or unit, the Fisher information of its mask over the factored estimate.

        Errors are estimated as if activations and gradients were independent. But the outputs often
        depend on a unit most at the very tokens where it fires.
        """
        weight = self.layer.weight
        factored = (self.fisher @ weight * weight).sum(0) * self.inputs.variances()
        exact, factored = (x.reshape(-1, block_size).sum(1) for x in (self._mask_fisher, factored))
        floor = 1e-3 * factored.median() + 1e-30
        overall = (exact.sum() + floor) / (factored.sum() + floor)
        return overall * ((exact / overall + floor) / (factored + floor)) ** CORRECTION_EXPONENT

    def role_energies(self) -> Float[Tensor, " 3"]:
        return self._energy / self._counts.clamp(min=1)


class NestedFit(NamedTuple):
    """The layer's best outputs from its first k ranked inputs, for every k.

    With the covariance of the ranked inputs as LLᵀ, the entries of L⁻¹(x − mean) are uncorrelated,
    and the first k depend on the first k inputs alone. The best fit drops the others.
    """

    columns: Int[Tensor, " size"]
    mean: Float[Tensor, " size"]
    factor: Float[Tensor, "size size"]
    coefficients: Float[Tensor, "outputs size"]
    offset: Float[Tensor, " outputs"]
    errors: Float[Tensor, " size"]
    """What dropping each entry adds to the Fisher approximation of the loss."""
    role_energies: Float[Tensor, " 3"]
    """The mean squared gradient at a token of each role."""

    @classmethod
    def of(
        cls, stats: SublayerStats, ranked: Int[Tensor, "units block"], num_samples: int
    ) -> "NestedFit":
        layer, mean, block_size = stats.layer, stats.inputs.mean(), ranked.shape[1]
        columns = ranked.flatten().to(mean.device)
        factor = stats.inputs.cholesky(RANKING_RIDGE_STRENGTH, columns)
        coefficients = layer.weight[:, columns] @ factor
        errors = (stats.fisher @ coefficients * coefficients).sum(0).clamp(min=0) / num_samples
        errors *= stats.corrections(block_size)[columns // block_size]
        offset = nn.functional.linear(mean, layer.weight, layer.bias)
        energies = stats.role_energies()
        return cls(columns, mean[columns], factor, coefficients, offset, errors.cpu(), energies)

    def write_to(self, pruned: nn.Linear) -> None:
        count = pruned.in_features
        weight = torch.linalg.solve_triangular(
            self.factor[:count, :count], self.coefficients[:, :count], upper=False, left=False
        )
        pruned.weight.copy_(weight[:, self.columns[:count].argsort()])
        if pruned.bias is not None:
            pruned.bias.copy_(self.offset - weight @ self.mean[:count])

    def outputs(self, x: Tensor, counts: Int[Tensor, "..."]) -> Tensor:
        """The fit to as many inputs as `counts`, which broadcasts against the rows of `x`."""
        most = int(counts.max())
        rows = (x[..., self.columns[:most]] - self.mean[:most]).reshape(-1, most)
        upper = self.factor[:most, :most].T
        entries = torch.linalg.solve_triangular(upper, rows, upper=True, left=False)
        is_kept = torch.arange(most, device=x.device) < counts[..., None]
        entries = entries.reshape(*x.shape[:-1], most) * is_kept
        return nn.functional.linear(entries, self.coefficients[:, :most], self.offset)
