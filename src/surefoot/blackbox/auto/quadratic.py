"""The gradient field g(z) = b + Hz, learned in closed form.

EGL's squared loss over all pairs of points, with this field taken at each pair's midpoint, is
quadratic regression. So one Cholesky solve stands in for the network, the pairs and the epochs.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from surefoot.blackbox.search import Field


def coefficients(dim: int) -> int:
    return (dim + 1) * (dim + 2) // 2


class Quadratic(NamedTuple):
    """In coordinates z = (point - centre) @ frame, where the region is a unit ball."""

    centre: np.ndarray
    frame: np.ndarray
    slope: np.ndarray
    hessian: np.ndarray

    def values(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant."""
        z = (points - self.centre) @ self.frame
        return np.einsum("ij,ij->i", z, self.slope + z @ self.hessian / 2)

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return (self.slope + (points - self.centre) @ self.frame @ self.hessian) @ self.frame

    def field(self) -> Field:
        reach = 3 * np.linalg.norm(np.linalg.inv(self.frame), axis=0)
        return Field(self.centre - reach, self.centre + reach, self.gradients)


def fit(
    points: np.ndarray, values: np.ndarray, centre: np.ndarray, frame: np.ndarray
) -> Quadratic | None:
    """Points far from the centre count for less."""
    dim = len(centre)
    z = np.ones((dim + 1, len(points)))
    z[1:] = frame @ (points - centre).T
    weights = (1 + (np.einsum("ij,ij->j", z, z) - 1) / dim) ** -1.5
    rows, columns = _pairs(dim)
    terms = (z * weights)[rows] * z[columns]
    gram = terms @ terms.T
    gram.flat[:: len(gram) + 1] *= 1 + 1e-10
    _, solution, failed = dposv(gram.T, terms @ ((values - values[-1]) * weights), overwrite_a=True)
    if failed or not np.isfinite(solution.sum()):
        return None
    upper = np.zeros((dim + 1, dim + 1))
    upper[rows, columns] = solution
    return Quadratic(centre, frame, upper[0, 1:], upper[1:, 1:] + upper[1:, 1:].T)


def agreement(predicted: np.ndarray, found: np.ndarray) -> float:
    """Spearman's correlation."""
    gaps, count = predicted.argsort().argsort() - found.argsort().argsort(), len(found)
    return 1 - 6 * int(gaps @ gaps) / (count * (count**2 - 1))


@cache
def _pairs(dim: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(dim + 1)
