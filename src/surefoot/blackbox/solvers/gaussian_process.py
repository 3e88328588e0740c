"""Gaussian process regression (Rasmussen and Williams 2006, chapters 2 and 5).

The kernel has a length scale for each variable. Those and the noise maximise the marginal
likelihood times a prior; the constant mean and the signal's variance have closed forms.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

Kernel = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From squared distances to correlations, and minus twice their derivatives."""


def matern(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matérn 5/2."""
    r = np.sqrt(5 * squared)
    decay = np.exp(-r)
    return (1 + r + r * r / 3) * decay, 5 / 3 * (1 + r) * decay


def squared_exponential(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    correlation = np.exp(-squared / 2)
    return correlation, correlation


SHARED_STD, OWN_STD = 1.0, 0.7
"""In the prior: of the mean of the log length scales, and of each about that mean."""


class Prior(NamedTuple):
    """Log-normal, with these medians. The noise is a variance, relative to the signal's."""

    kernel: Kernel
    length_scale: float
    noise: float
    min_noise: float
    noise_std: float = 4.0


def squared_differences(first: np.ndarray, second: np.ndarray, unordered: np.ndarray) -> np.ndarray:
    """For each pair of points and each variable. Any two unordered choices are 1 apart."""
    squares = (first[:, None] - second) ** 2
    squares[..., unordered] = squares[..., unordered] > 1e-18
    return squares


class GaussianProcess:
    """The posterior for given hyperparameters: the log length scales, and then the log noise."""

    def __init__(
        self,
        points: np.ndarray,
        values: np.ndarray,
        unordered: np.ndarray,
        prior: Prior,
        hyperparameters: np.ndarray,
        squares: np.ndarray | None = None,
    ) -> None:
        self.points, self.values, self.hyperparameters = points, values, hyperparameters
        self._unordered, self._prior, count = unordered, prior, len(values)
        self.length_scales, self.noise = np.exp(hyperparameters[:-1]), math.exp(hyperparameters[-1])
        if squares is None:
            squares = squared_differences(points, points, unordered)
        self._squares = squares.reshape(count * count, -1)
        distances = np.einsum("ij,j->i", self._squares, self.length_scales**-2)
        correlation, self._slopes = prior.kernel(distances.reshape(count, count))
        while True:
            factor, failed = dpotrf(correlation + self.noise * np.eye(count), lower=True)
            if not failed:
                break
            self.noise *= 10
        self._whitening = dtrtri(factor, lower=True)[0]
        ones, whitened = self._whitening.sum(axis=1), self._whitening @ values
        self.mean = float(ones @ whitened / (ones @ ones))
        whitened = whitened - self.mean * ones
        self.variance = max(float(whitened @ whitened) / count, 1e-30)
        self._weights = whitened @ self._whitening
        self.log_likelihood = -count / 2 * math.log(self.variance) - np.log(factor.diagonal()).sum()

    @classmethod
    def fit(
        cls,
        points: np.ndarray,
        values: np.ndarray,
        unordered: np.ndarray,
        prior: Prior,
        start: np.ndarray | None = None,
    ) -> Self:
        """`values` should be of order 1."""
        from scipy.optimize import minimize  # It is slow to import.

        dim, squares = points.shape[1], squared_differences(points, points, unordered)
        medians = np.log([*[prior.length_scale] * dim, prior.noise])

        def loss(hyperparameters: np.ndarray) -> tuple[float, np.ndarray]:
            model = cls(points, values, unordered, prior, hyperparameters, squares)
            offsets = hyperparameters - medians
            shared = offsets[:-1].mean()
            own = (offsets[:-1] - shared) / OWN_STD**2 + shared / dim / SHARED_STD**2
            pull = np.append(own, offsets[-1] / prior.noise_std**2)
            return pull @ offsets / 2 - model.log_likelihood, pull - model.likelihood_gradient()

        bounds = [(medians[0] - 5, medians[0] + 5)] * dim + [(math.log(prior.min_noise), 2)]
        options = {"maxfun": 30, "ftol": 1e-4}
        first = medians if start is None else start
        found = minimize(loss, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return cls(points, values, unordered, prior, found.x, squares)

    def likelihood_gradient(self) -> np.ndarray:
        """That of `log_likelihood`, by the hyperparameters (their equation 5.9)."""
        inner = np.outer(self._weights, self._weights / self.variance)
        inner -= self._whitening.T @ self._whitening
        by_length = np.einsum("i,ij->j", (inner * self._slopes).ravel(), self._squares)
        return np.append(by_length / self.length_scales**2, self.noise * inner.trace()) / 2

    def with_values(self, values: np.ndarray) -> Self:
        arguments = self._unordered, self._prior, self.hyperparameters, self._squares
        return type(self)(self.points, values, *arguments)

    def believing(self, points: np.ndarray) -> Self:
        """As if `points` had given their predicted values: the kriging believer."""
        if not len(points):
            return self
        values = np.append(self.values, self.predict(points)[0])
        arguments = self._unordered, self._prior, self.hyperparameters
        model = type(self)(np.vstack([self.points, points]), values, *arguments)
        model.variance = self.variance
        return model

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of the function, without its noise."""
        from scipy.spatial.distance import cdist

        weights, unordered = self.length_scales**-2, self._unordered
        distances = cdist(points, self.points, "sqeuclidean", w=weights * ~unordered)
        for axis in np.flatnonzero(unordered):
            distances += weights[axis] * (
                np.abs(points[:, axis, None] - self.points[:, axis]) > 1e-9
            )
        correlation, _ = self._prior.kernel(distances)
        whitened = correlation @ self._whitening.T
        unexplained = np.maximum(1 - np.einsum("ij,ij->i", whitened, whitened), 1e-15)
        return self.mean + correlation @ self._weights, np.sqrt(self.variance * unexplained)
