"""Bayesian optimisation: expected improvement under a Gaussian process, for small budgets.

Global steps take turns with local ones, as in TREGO (Diouane et al. 2023). A local step fits a
second process to the best point's neighbours alone, and so converges to many digits. A proposal
depends only on the evaluations and the pending points, so any process that has those can make it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from surefoot.blackbox.solvers.base import Context, Point, Request, Search, Status
from surefoot.blackbox.solvers.gaussian_process import (
    GaussianProcess,
    Prior,
    matern,
    squared_differences,
    squared_exponential,
)
from surefoot.blackbox.space import Space

MAX_DIM = 100
MAX_POINTS = 200
"""A model is fitted to at most this many points, as its cost grows with their cube."""
MAX_CONSTRAINT_MODELS = 6
"""Any further constraints share one model, of the worst among them."""
LOG_OFFSETS = (1, 0.1)
"""The offsets that the values' logarithm may have, in units of their median above the lowest."""

Acquisition = Callable[[np.ndarray], np.ndarray]


def max_bayes_evaluations(dim: int) -> int:
    """After this many evaluations, the solvers that are quicker per point take over."""
    return min(max(120, 20 * dim), MAX_POINTS)


class Observations(NamedTuple):
    """Evaluations in the order of their arrival, in unit coordinates."""

    points: np.ndarray
    values: np.ndarray
    """A failure's is infinite."""
    g: np.ndarray
    """A column for each constraint, which holds where it is at most 0. NaN stands for unknown."""
    pending: np.ndarray

    @classmethod
    def of(cls, context: Context) -> Self:
        shared, space = context.shared, context.space
        told = shared.observations or []
        known = [point.g - shared.tolerances for point in told if point.g is not None]
        g = np.full((len(told), len(known[0]) if known else 0), np.nan)
        if known:
            g[[point.g is not None for point in told]] = known
        points, pending = (
            space.project(np.reshape(rows, (-1, space.dim)))
            for rows in ([point.z for point in told], list(shared.pending()))
        )
        return cls(points, np.array([point.value for point in told]), g, pending)

    @classmethod
    def from_points(
        cls, space: Space, points: ArrayLike, values: ArrayLike, g: ArrayLike, pending: ArrayLike
    ) -> Self:
        """From rows in the space's own coordinates. A value that is not finite is a failure."""
        told, asked = (space.to_unit(np.reshape(x, (-1, len(space.x0)))) for x in (points, pending))
        losses = np.where(np.isfinite(values), values, np.inf)
        limits = np.clip(g, -1e150, 1e150) if np.size(g) else np.empty((len(told), 0))
        return cls(told, losses, limits, asked)

    def take(self, rows: np.ndarray) -> Self:
        return self._replace(points=self.points[rows], values=self.values[rows], g=self.g[rows])

    @property
    def violations(self) -> np.ndarray:
        return np.fmax(self.g, 0).max(axis=1, initial=0)

    def ranking(self) -> np.ndarray:
        """Indices, best first."""
        return np.lexsort((self.values, self.violations, self.values == math.inf))


def bayesian_optimization(context: Context) -> Search[None]:
    shared, space = context.shared, context.space
    context.phase, exhausted = "bayes", False
    radius = 1.0
    context.status = lambda: Status(shared.best.z, radius)

    def sample() -> np.ndarray:
        nonlocal exhausted, radius
        observations = Observations.of(context)
        proposer = Proposer(space, observations, context.rng, noisy=shared.noisy)
        is_known = not np.vstack([observations.points, observations.pending]).any(axis=1).all()
        z = proposer.propose() if is_known else np.zeros(space.dim)
        exhausted, radius = z is None, proposer.radius or radius
        if shared.tol is not None and radius <= shared.tol:
            shared.converge_at(shared.best)
        shared.recommendation = proposer.recommendation or shared.recommendation
        return (space.sample_uniform(context.rng) if z is None else z)[None]

    while shared.observations is not None and shared.told < max_bayes_evaluations(space.dim):
        if shared.has_equalities:  # No sample would ever meet one.
            shared.method_used = "auto"
        if exhausted or shared.has_equalities:
            break
        shared.method_used = "bayes"
        yield Request(sample(), sample)
    shared.observations = None
    if shared.best.value < math.inf:
        shared.seed_point = shared.best


class Proposer:
    """Chooses one point, from all that is known. `is_valid` rules points out beforehand."""

    def __init__(
        self,
        space: Space,
        observations: Observations,
        rng: np.random.Generator,
        *,
        noisy: bool,
        is_valid: Callable[[np.ndarray], bool] | None = None,
    ) -> None:
        self._is_valid = is_valid
        self._space, self._all, self._rng, self._noisy = space, observations, rng, noisy
        self._taken = np.vstack([observations.points, observations.pending])
        self.recommendation: Point | None = None
        """With noise, the evaluated point whose posterior mean is lowest, and that mean."""
        self.radius = 0.0
        """That of the best point's neighbourhood, after a local step."""

    def propose(self, initial_points: int = 18) -> np.ndarray | None:
        """None if it finds no new point. At most `initial_points` only fill the space."""
        known, space = self._all, self._space
        values = known.values[np.isfinite(known.values)]
        is_flat = len(values) < 3 or not (np.ptp(values) > 0 or known.violations.any())
        is_early = len(self._taken) < min(space.dim + 3, initial_points)
        if is_flat or is_early or len(known.pending) > MAX_POINTS:
            return self._fill_space()
        data = self._subset()
        surrogate = Surrogate(data, space.unordered, self._global_prior(), noisy=self._noisy)
        if self._noisy:
            self.recommendation = surrogate.incumbent
        if self._is_local_turn() and (z := self._local_step(surrogate)) is not None:
            return z
        seeds = np.vstack([surrogate.incumbent.z, data.points[data.ranking()[:4]]])
        low = np.minimum(space.near_low, space.clip(surrogate.incumbent.z - 1))
        high = np.maximum(space.near_high, space.clip(surrogate.incumbent.z + 1))
        return self._maximize(surrogate.log_acquisition, seeds, low, high)

    def posterior_mean(self, points: np.ndarray) -> np.ndarray:
        """On the model's own scale, which keeps the values' order."""
        prior, unordered = self._global_prior(), self._space.unordered
        surrogate = Surrogate(self._subset(), unordered, prior, noisy=self._noisy)
        return surrogate.objective.predict(points)[0]

    def _global_prior(self) -> Prior:
        space = self._space
        length = 0.3 * math.sqrt(space.dim) * float(np.mean(space.near_high - space.near_low))
        if self._noisy:
            return Prior(matern, length, noise=0.03, min_noise=1e-6, noise_std=2.5)
        return Prior(matern, length, noise=1e-4, min_noise=1e-8)

    def _is_local_turn(self) -> bool:
        known, count = self._all, len(self._taken)
        if count < 2 * self._space.dim + 6:
            return False
        has_improved = known.ranking()[0] >= count - 1
        return bool(has_improved or count % 2 == 0)

    def _local_step(self, surrogate: "Surrogate") -> np.ndarray | None:
        """None if the neighbourhood has nothing more to give."""
        space, known, dim = self._space, self._all, self._space.dim
        centre = surrogate.incumbent.z
        scales = np.minimum(surrogate.objective.length_scales, 4)
        scales /= scales.max()
        squares = squared_differences(centre[None], known.points, space.unordered)[0]
        distances = np.sqrt(squares @ scales**-2)
        count = min((dim + 1) * (dim + 2) // 2 + dim + 2, 80)  # A few more than fix a quadratic.
        nearest = distances.argsort(kind="stable")[:count]
        local = known.take(nearest)
        self.radius = float(distances[nearest[min(dim + 1, len(nearest) - 1)]])
        closest = local.values[: dim + 2]
        is_level = np.count_nonzero(np.abs(closest - closest[0]) <= 1e-13 * abs(closest[0])) > 2
        if is_level or self.radius < 1e-8 or np.isfinite(local.values).sum() < 3:
            return None
        extent = float(np.median(distances[nearest]) * np.exp(np.log(scales).mean()))
        prior = Prior(squared_exponential, 4 * extent, noise=1e-7, min_noise=1e-12)
        if self._noisy:
            prior = prior._replace(noise=1e-3, min_noise=1e-7, noise_std=5)
            self.radius = max(self.radius, float(np.median(distances[nearest])))
        model = Surrogate(local, space.unordered, prior, noisy=self._noisy)
        reach = np.maximum(self.radius * scales / dim**0.25, space.integer_spacing(centre))
        reach[space.unordered] = 0
        low, high = space.clip(centre - reach), space.clip(centre + reach)
        return self._maximize(model.log_acquisition, centre[None], low, high)

    def _subset(self) -> Observations:
        """Without near copies, such as finite differences; then the best and a random rest."""
        known, spacing = self._all, 0 if self._noisy else 1e-4
        order = known.ranking()
        if len(order) > MAX_POINTS:
            best, rest = np.split(order, [MAX_POINTS // 2])
            order = np.append(best, self._rng.permutation(rest)[: MAX_POINTS // 2])
        points = known.points[order]
        is_close = np.abs(points[:, None] - points).max(axis=2) < spacing
        return known.take(order[~np.tril(is_close, -1).any(axis=1)])

    def _fill_space(self) -> np.ndarray | None:
        """Of some random points, the farthest from all others, on a torus to favour no edge."""
        space, taken = self._space, self._taken[-MAX_POINTS:]
        for count in (64, 2048):
            if len(candidates := self._new(self._uniform(count, space.near_low, space.near_high))):
                break
        if not (len(candidates) and len(taken)):
            return candidates[0] if len(candidates) else None
        gaps = np.abs(candidates[:, None] - taken) / (space.near_high - space.near_low) % 1
        gaps = np.minimum(gaps, 1 - gaps)
        return candidates[np.sqrt(gaps).sum(axis=2).min(axis=1).argmax()]

    def _maximize(
        self, acquisition: Acquisition, seeds: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray | None:
        """Random candidates, all over the box and around `seeds`, of which the best are refined."""
        space, rng = self._space, self._rng
        candidates = self._uniform(300, low, high)
        scores = np.empty(0)
        for spread in (0.2, 0.1, 0.05):
            steps = rng.standard_normal((150, space.dim)) * spread * (high - low)
            steps *= 10 ** rng.uniform(-1.5, 0.3, (150, 1))
            near = np.clip(seeds[rng.integers(len(seeds), size=150)] + steps, low, high)
            redrawn = space.discrete & (rng.random(near.shape) < 0.7 / space.dim)
            near = np.where(redrawn, self._uniform(150, low, high), near)
            fresh = self._new(np.vstack([candidates[len(scores) :], near]))
            if len(fresh):
                candidates = np.vstack([candidates[: len(scores)], fresh])
                scores = np.append(scores, acquisition(fresh))
                seeds = candidates[np.argsort(-scores)[:5]]
        if not len(scores):
            return None
        refined = self._new(_climb(acquisition, seeds[0], low, high, ~space.discrete)[None])
        return refined[0] if len(refined) else seeds[0]

    def _uniform(self, count: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return self._rng.uniform(low, high, (count, self._space.dim))

    def _new(self, points: np.ndarray) -> np.ndarray:
        """Rounded, and less those that have been taken."""
        from scipy.spatial.distance import cdist

        points = self._space.project(points)
        if self._is_valid is not None:
            points = points[[self._is_valid(point) for point in points]]
        if not len(self._taken):
            return points
        return points[cdist(points, self._taken, "chebyshev").min(axis=1) > 1e-10]


class Surrogate:
    """Gaussian processes for the objective, for the constraints, and for where evaluations fail."""

    def __init__(
        self, data: Observations, unordered: np.ndarray, prior: Prior, *, noisy: bool
    ) -> None:
        succeeded = np.isfinite(data.values)
        good = data.take(succeeded)
        objective, unwarp = _fit_warped(good.points, good.values, unordered, prior)
        self._constraints = []
        for column in _constraint_columns(good.g):
            known = ~np.isnan(column)
            model = GaussianProcess.fit(good.points[known], column[known], unordered, prior)
            self._constraints.append(model.believing(data.pending))
        if not succeeded.all():
            labels = np.where(succeeded, -1.0, 1.0)
            rough = prior._replace(kernel=matern, noise=1e-3, min_noise=1e-4)
            self._constraints.append(GaussianProcess.fit(data.points, labels, unordered, rough))

        self._noise = objective.noise * objective.variance if noisy else 0.0
        estimates = objective.predict(good.points)[0] if noisy else objective.values
        best = np.lexsort((estimates, good.violations))[0]
        self.incumbent = Point(good.points[best], unwarp(estimates[best]))
        self._to_beat = None if good.violations[best] else float(estimates[best])
        self.objective = objective.believing(np.vstack([data.pending, data.points[~succeeded]]))
        if len(data.pending) and self._to_beat is not None:
            promising = self._log_feasibility(data.pending) > math.log(0.5)
            self._to_beat = objective.predict(data.pending)[0][promising].min(initial=self._to_beat)

    def log_acquisition(self, points: np.ndarray) -> np.ndarray:
        """Expected improvement times the probability of feasibility; at first only the latter."""
        score = self._log_feasibility(points)
        if self._to_beat is None:
            return score
        mean, std = self.objective.predict(points)
        if self._noise:  # Augmented EI (Huang et al. 2006): what is known well is worth less.
            score += np.log1p(-1 / np.sqrt(1 + std**2 / self._noise + 1e-12))
        return score + log_expected_improvement(self._to_beat - mean, std)

    def _log_feasibility(self, points: np.ndarray) -> np.ndarray:
        from scipy.special import log_ndtr

        predictions = (model.predict(points) for model in self._constraints)
        return sum((log_ndtr(-mean / std) for mean, std in predictions), np.zeros(len(points)))


def log_expected_improvement(gain: np.ndarray, std: np.ndarray) -> np.ndarray:
    """log E[max(N(gain, std²), 0)], which does not underflow (Ament et al. 2023)."""
    from scipy.special import erfcx

    u = gain / std
    below = np.clip(-u, 0, 1e6)
    tail = np.log1p(-below * math.sqrt(math.pi / 2) * erfcx(below / math.sqrt(2)))
    above = np.maximum(u, 0)
    mirrored = 1 - above * math.sqrt(math.pi / 2) * erfcx(above / math.sqrt(2))
    log_density = -(u**2) / 2 - math.log(2 * math.pi) / 2
    positive = np.log(above + np.exp(log_density) * mirrored + 1e-300)
    return np.log(std) + np.where(u > 0, positive, log_density + tail)


def _fit_warped(
    points: np.ndarray, values: np.ndarray, unordered: np.ndarray, prior: Prior
) -> tuple[GaussianProcess, Callable[[float], float]]:
    """Fit the values or their logarithm above an offset, whichever makes them more likely.

    Also returns the way back from the model's scale.
    """
    lowest = values.min()
    heights = values / 2 - lowest / 2
    typical = float(np.median(heights[heights > 0])) if heights.any() else 1.0
    heights = np.minimum(heights / typical, 1e100)
    offsets = [1e6 * max(heights.max(), 1), *LOG_OFFSETS]

    def warped(offset: float) -> np.ndarray:
        return np.log1p(heights / offset) / _spread(offset)

    def _spread(offset: float) -> float:
        return float(np.log1p(heights / offset).std()) or 1.0

    def evidence(offset: float) -> float:
        log_jacobian = -np.log((heights + offset) * _spread(offset)).sum()
        return model.with_values(warped(offset)).log_likelihood + log_jacobian

    first = LOG_OFFSETS[0]
    model = GaussianProcess.fit(points, warped(first), unordered, prior)
    offset = max(offsets, key=evidence)
    if offset != first:
        model = GaussianProcess.fit(points, warped(offset), unordered, prior, model.hyperparameters)
    return model, lambda y: float(lowest + 2 * typical * offset * np.expm1(y * _spread(offset)))


def _constraint_columns(g: np.ndarray) -> list[np.ndarray]:
    """Those that were ever violated, scaled, with their large values flattened."""
    g = g[:, (g > 0).any(axis=0)]
    g = g[:, np.argsort(-(g > 0).sum(axis=0), kind="stable")]
    columns = [np.arcsinh(c / (3 * np.nanmedian(np.abs(c[c != 0])))) for c in g.T]
    if len(columns) > MAX_CONSTRAINT_MODELS:
        last = MAX_CONSTRAINT_MODELS - 1
        columns[last:] = [np.fmax.reduce(columns[last:])]
    return columns


def _climb(
    acquisition: Acquisition, start: np.ndarray, low: np.ndarray, high: np.ndarray, real: np.ndarray
) -> np.ndarray:
    """A local maximum over the real variables, with each gradient from one batch of differences."""
    from scipy.optimize import minimize

    axes = np.flatnonzero(real & (low < high))
    if not len(axes):
        return start
    basis, width = np.eye(len(start))[axes] * (high - low), 1e-5
    stencil = width * np.vstack([np.zeros(len(start)), basis, -basis])

    def loss(u: np.ndarray) -> tuple[float, np.ndarray]:
        scores = acquisition(start + u @ basis + stencil)
        ahead, behind = scores[1:].reshape(2, -1)
        return -scores[0], (behind - ahead) / (2 * width)

    bounds = ((np.array([low, high]) - start)[:, axes] / (high - low)[axes]).T
    options = {"maxfun": 40, "ftol": 1e-5}
    found = minimize(loss, 0.0 * axes, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return np.clip(start + found.x @ basis, low, high) if np.isfinite(found.x).all() else start
