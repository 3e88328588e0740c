"""Active CMA-ES, with the symbols and constants of Hansen's tutorial (arXiv 1604.00772)."""

import math
from functools import lru_cache

import numpy as np
from scipy.linalg.lapack import dsyevd

from surefoot.blackbox.solvers.base import MAX_REQUEST_SIZE, norm
from surefoot.blackbox.space import Space

MAX_FULL_DIM = 100
"""With more variables, the covariance is diagonal."""


def default_popsize(dim: int) -> int:
    return 4 + int(3 * math.log(dim))


def max_popsize(dim: int) -> int:
    return max(min(512 * default_popsize(dim), MAX_REQUEST_SIZE // dim), default_popsize(dim))


def eigh(symmetric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.linalg.eigh`, whose checks take longer than a small matrix does."""
    eigenvalues, eigenvectors, _ = dsyevd(symmetric)
    return eigenvalues, eigenvectors


class FullCovariance:
    """The matrix C. Its square root and its extreme axes are those of the last `decompose`."""

    learning_rate_scale = 1.0

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        self.decompose()

    @property
    def variances(self) -> np.ndarray:
        return self.matrix.diagonal()

    def transform(self, normal: np.ndarray) -> np.ndarray:
        """Turn samples of N(0, I) into samples of N(0, C)."""
        return normal @ self.sqrt

    def whiten(self, steps: np.ndarray) -> np.ndarray:
        return steps @ self.inverse_sqrt

    def update(self, decay: float, weights: np.ndarray, steps: np.ndarray) -> None:
        self.matrix = decay * self.matrix + (steps.T * weights) @ steps

    def floor_variances(self, floor: np.ndarray) -> None:
        self.matrix = self.matrix + np.diag(np.maximum(floor - self.variances, 0))

    def decompose(self) -> None:
        eigenvalues, vectors = eigh(self.matrix)
        stds = np.sqrt(np.maximum(eigenvalues, 1e-18 * eigenvalues[-1]))
        self.min_std, self.max_std = stds.item(0), stds.item(-1)
        self.sqrt = (vectors * stds) @ vectors.T
        self.inverse_sqrt = (vectors / stds) @ vectors.T


class DiagonalCovariance:
    """The covariance of sep-CMA-ES (Ros and Hansen 2008), which is small and so learns faster."""

    def __init__(self, variances: np.ndarray) -> None:
        self.variances = variances
        self.learning_rate_scale = (len(variances) + 2) / 3
        self.decompose()

    def transform(self, normal: np.ndarray) -> np.ndarray:
        return normal * self._stds

    def whiten(self, steps: np.ndarray) -> np.ndarray:
        return steps / self._stds

    def update(self, decay: float, weights: np.ndarray, steps: np.ndarray) -> None:
        self.variances = np.maximum(decay * self.variances + weights @ steps**2, self.variances / 2)

    def floor_variances(self, floor: np.ndarray) -> None:
        self.variances = np.maximum(self.variances, floor)

    def decompose(self) -> None:
        self._stds = np.sqrt(self.variances)
        self.min_std, self.max_std = float(self._stds.min()), float(self._stds.max())


class CMAParams:
    """The default strategy parameters for `n` variables (the tutorial's table 1)."""

    def __init__(self, n: int, popsize: int, learning_rate_scale: float) -> None:
        raw_weights = math.log((popsize + 1) / 2) - np.log(np.arange(1, popsize + 1))
        mu = popsize // 2
        positive, negative = raw_weights[:mu], raw_weights[mu:]
        mu_eff = float(positive.sum() ** 2 / (positive**2).sum())
        mu_eff_minus = float(negative.sum() ** 2 / (negative**2).sum())
        self.weights = np.concatenate([positive / positive.sum(), 0 * negative])

        self.c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
        self.d_sigma = 1 + 2 * max(math.sqrt((mu_eff - 1) / (n + 1)) - 1, 0) + self.c_sigma
        self.p_sigma_gain = math.sqrt(self.c_sigma * (2 - self.c_sigma) * mu_eff)
        self.chi_n = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))
        """The expected norm of a sample of N(0, I)."""

        self.c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
        self.p_c_gain = math.sqrt(self.c_c * (2 - self.c_c) * mu_eff)
        self.c1 = c1 = learning_rate_scale * 2 / ((n + 1.3) ** 2 + mu_eff)
        c_mu = learning_rate_scale * 2 * (mu_eff + 1 / mu_eff - 1.75) / ((n + 2) ** 2 + mu_eff)
        c_mu = min(1 - c1, c_mu)
        alpha_minus = min(
            1 + c1 / c_mu,
            1 + 2 * mu_eff_minus / (mu_eff + 2),
            (1 - c1 - c_mu) / (n * c_mu) * learning_rate_scale,
        )
        negative = -alpha_minus * negative / negative.sum()
        self.rank_mu_positive = c_mu * self.weights
        self.rank_mu_negative = c_mu * n * np.concatenate([0 * positive, negative])
        self.decay = 1 - c1 - c_mu * (1 - alpha_minus)
        self.decompose_every = int(1 / (2 * n * (c1 + c_mu)))


# With parallel workers, the number of samples differs from one generation to the next.
_cached_params = lru_cache(maxsize=256)(CMAParams)


class CMAES:
    """The search distribution N(mean, sigma² C). By default C starts as the identity."""

    def __init__(
        self,
        space: Space,
        rng: np.random.Generator,
        mean: np.ndarray,
        sigma: float,
        popsize: int,
        covariance: FullCovariance | DiagonalCovariance | None = None,
    ) -> None:
        n = space.dim
        if covariance is None:
            full = n <= MAX_FULL_DIM
            covariance = FullCovariance(np.eye(n)) if full else DiagonalCovariance(np.ones(n))
        self.mean, self.sigma, self.popsize, self.covariance = mean, sigma, popsize, covariance
        self.generation = 0
        self._space, self._rng = space, rng
        self._p_c, self._p_sigma = np.zeros(n), np.zeros(n)
        self._updates_since_decomposition = 0
        self._min_std = 100 * float(space.resolution.max())
        if space.has_integers:
            self._floor_integer_variances()

    @property
    def is_degenerate(self) -> bool:
        """Whether the distribution is too small, large or ill-conditioned for floating point."""
        min_std, max_std = self.covariance.min_std, self.covariance.max_std
        return not (self._min_std < self.sigma * max_std < 1e30 and max_std < 1e7 * min_std)

    def sample(self) -> np.ndarray:
        normal = self._rng.standard_normal((self.popsize, self._space.dim))
        return self.mean + self.sigma * self.covariance.transform(normal)

    def update(self, points: np.ndarray, values: np.ndarray) -> None:
        n, covariance = self._space.dim, self.covariance
        params = _cached_params(n, len(points), covariance.learning_rate_scale)
        c_sigma, c_c, c1 = params.c_sigma, params.c_c, params.c1
        ranked = points[self._rank(points, values)]
        if self._space.has_integers:
            ranked[: len(ranked) // 2] = self._centre_integers(ranked[: len(ranked) // 2])
        y = (ranked - self.mean) / self.sigma
        whitened = covariance.whiten(y)
        squared_norms = np.einsum("ij,ij->i", whitened, whitened) + 1e-30
        limit = (math.sqrt(n) + 3) ** 2
        if squared_norms.max() > limit:  # Late samples of an earlier generation may be far away.
            shrink = np.minimum(limit / squared_norms, 1)
            y = y * np.sqrt(shrink)[:, None]
            squared_norms = squared_norms * shrink

        # Recombination, and the two evolution paths.
        y_w = params.weights @ y
        self.mean = self.mean + self.sigma * y_w
        self.generation += 1
        self._p_sigma = (1 - c_sigma) * self._p_sigma + params.p_sigma_gain * covariance.whiten(y_w)
        path_ratio = norm(self._p_sigma) / params.chi_n
        bias_correction = math.sqrt(1 - (1 - c_sigma) ** (2 * self.generation))
        h_sigma = 1.0 if path_ratio / bias_correction < 1.4 + 2 / (n + 1) else 0.0
        self._p_c = (1 - c_c) * self._p_c + h_sigma * params.p_c_gain * y_w

        # The rank-mu and rank-one updates of C as one product, and the step-size adaptation.
        rank_mu_weights = params.rank_mu_positive + params.rank_mu_negative / squared_norms
        covariance.update(
            decay=params.decay + (1 - h_sigma) * c1 * c_c * (2 - c_c),
            weights=np.concatenate([rank_mu_weights, [c1]]),
            steps=np.concatenate([y, self._p_c[None]]),
        )
        self.sigma *= math.exp(min(c_sigma / params.d_sigma * (path_ratio - 1), 1))

        self._updates_since_decomposition += 1
        if self._space.has_integers:
            self._floor_integer_variances()
        elif self._updates_since_decomposition >= params.decompose_every:
            covariance.decompose()
            self._updates_since_decomposition = 0

    def _rank(self, points: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Indices, best first. A sample out of bounds was evaluated on them, and is penalised."""
        outside = points - self._space.clip(points)
        if not np.count_nonzero(outside):
            return values.argsort(kind="stable")
        ordered = np.sort(values[np.isfinite(values)])
        count = len(ordered)
        interquartile_range = ordered[3 * count // 4] - ordered[count // 4] if count else 0
        distance = (outside * outside) @ (1 / self.covariance.variances)
        distance = distance / (self.sigma**2 * self._space.dim)
        return np.lexsort((distance, values + (interquartile_range + 1e-300) * distance))

    def _centre_integers(self, points: np.ndarray) -> np.ndarray:
        """A sample that reached another integer counts as right on it (Marty et al. 2024)."""
        rounded, mean = self._space.project(points), self._space.project(self.mean[None])
        return np.where(self._space.discrete & (rounded != mean), rounded, points)

    def _floor_integer_variances(self) -> None:
        """Leave each integer variable enough variance for some samples to try its neighbours."""
        spacing = self._space.integer_spacing(self.mean)
        deviations = math.sqrt(2 * math.log(2 + np.count_nonzero(spacing)))
        self.covariance.floor_variances((spacing / (2 * deviations * self.sigma)) ** 2)
        self.covariance.decompose()
