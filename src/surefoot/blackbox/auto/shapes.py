"""The shape of a region: a full covariance for few variables, and a diagonal one for many."""

import numpy as np
from scipy.linalg.lapack import dsyevd

MAX_FULL = 100


class Full:
    def __init__(self, covariance: np.ndarray) -> None:
        self.covariance, self.dim = covariance, len(covariance)
        self.speed = 1.0
        self.refresh()

    @property
    def variances(self) -> np.ndarray:
        return self.covariance.diagonal()

    def colour(self, white: np.ndarray) -> np.ndarray:
        return white @ self.root

    def whiten(self, steps: np.ndarray) -> np.ndarray:
        return steps @ self.inverse_root

    def blend(self, keep: float, weights: np.ndarray, steps: np.ndarray) -> None:
        self.covariance = keep * self.covariance + (steps.T * weights) @ steps

    def widen(self, least: np.ndarray) -> None:
        self.covariance = self.covariance + np.diag(np.maximum(least - self.variances, 0))

    def stretch(self, root: np.ndarray) -> None:
        self.covariance = root @ root.T
        self.refresh()

    def refresh(self) -> None:
        values, vectors = eigen(self.covariance)
        axes = np.sqrt(np.maximum(values, 1e-18 * values[-1]))
        self.shortest, self.longest = axes.item(0), axes.item(-1)
        self.root, self.inverse_root = (vectors * axes) @ vectors.T, (vectors / axes) @ vectors.T


class Diagonal:
    """It has few numbers to learn, and so learns them faster (Ros and Hansen 2008)."""

    def __init__(self, variances: np.ndarray) -> None:
        self.variances, self.dim = variances, len(variances)
        self.speed = (self.dim + 2) / 3
        self.refresh()

    def colour(self, white: np.ndarray) -> np.ndarray:
        return white * self._axes

    def whiten(self, steps: np.ndarray) -> np.ndarray:
        return steps / self._axes

    def blend(self, keep: float, weights: np.ndarray, steps: np.ndarray) -> None:
        self.variances = np.maximum(keep * self.variances + weights @ steps**2, self.variances / 2)

    def widen(self, least: np.ndarray) -> None:
        self.variances = np.maximum(self.variances, least)

    def refresh(self) -> None:
        self._axes = np.sqrt(self.variances)
        self.shortest, self.longest = float(self._axes.min()), float(self._axes.max())


def eigen(symmetric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.linalg.eigh`, whose checks take longer than a small matrix does."""
    return dsyevd(symmetric)[:2]


def sphere(dim: int) -> Full | Diagonal:
    return Full(np.eye(dim)) if dim <= MAX_FULL else Diagonal(np.ones(dim))
