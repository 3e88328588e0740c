"""A quadratic surrogate that speeds up CMA-ES, for as long as it ranks new samples well.

It proposes a Newton step, and moves the covariance towards the inverse Hessian. The fit is also
EGL in closed form: with the gradient b + Hz taken at each pair's midpoint, EGL's squared loss over
all pairs of points is quadratic regression. The check on ranks follows lq-CMA-ES (Hansen 2019).
"""

import math
from collections import deque
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from surefoot.blackbox.solvers.base import Context, GradientModel, Search, norm
from surefoot.blackbox.solvers.cmaes import CMAES, FullCovariance, eigh

MAX_SURROGATE_DIM = 20
"""The time for a fit grows as the sixth power of the dimension."""
MIN_CORRELATION = 0.8
"""The surrogate is trusted if its rank correlation with a new generation is at least this."""

_triu_indices = cache(np.triu_indices)


class Quadratic(NamedTuple):
    """A quadratic in the whitened coordinates (point - centre) @ whitening."""

    centre: np.ndarray
    whitening: np.ndarray
    linear: np.ndarray
    hessian: np.ndarray

    def values(self, points: np.ndarray) -> np.ndarray:
        """The predicted values, up to a constant."""
        whitened = (points - self.centre) @ self.whitening
        return np.einsum("ij,ij->i", whitened, self.linear + whitened @ self.hessian / 2)

    def gradients(self, points: np.ndarray) -> np.ndarray:
        whitened = (points - self.centre) @ self.whitening
        return (self.linear + whitened @ self.hessian) @ self.whitening

    def gradient_model(self) -> GradientModel:
        reach = 3 * np.linalg.norm(np.linalg.inv(self.whitening), axis=0)
        return GradientModel(self.centre - reach, self.centre + reach, self.gradients)


def fit_quadratic(
    points: np.ndarray, values: np.ndarray, centre: np.ndarray, whitening: np.ndarray
) -> Quadratic | None:
    """Weighted least squares, in which points far from the centre count for less."""
    dim = len(centre)
    affine = np.ones((dim + 1, len(points)))
    affine[1:] = whitening @ (points - centre).T
    weights = (1 + (np.einsum("ij,ij->j", affine, affine) - 1) / dim) ** -1.5
    rows, columns = _triu_indices(dim + 1)
    features = (affine * weights)[rows] * affine[columns]
    gram = features @ features.T
    gram.flat[:: len(gram) + 1] *= 1 + 1e-10
    targets = (values - values[-1]) * weights
    _, solution, failed = dposv(gram.T, features @ targets, overwrite_a=True)
    if failed or not np.isfinite(solution.sum()):
        return None
    upper = np.zeros((dim + 1, dim + 1))
    upper[rows, columns] = solution
    return Quadratic(centre, whitening, upper[0, 1:], upper[1:, 1:] + upper[1:, 1:].T)


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's rank correlation."""
    differences = first.argsort().argsort() - second.argsort().argsort()
    count = len(second)
    return 1 - 6 * int(differences @ differences) / (count * (count**2 - 1))


class QuadraticSurrogate:
    def __init__(self, context: Context, cma: CMAES, covariance: FullCovariance) -> None:
        dim = context.space.dim
        self._context, self._cma, self._covariance = context, cma, covariance
        self._coefficients = (dim + 1) * (dim + 2) // 2
        self._window = max(2 * self._coefficients, cma.popsize)
        generations = self._window // cma.popsize + 1
        self._points: deque[np.ndarray] = deque(maxlen=generations)
        self._values: deque[np.ndarray] = deque(maxlen=generations)
        self._model: Quadratic | None = None
        self._fit_every = max(1, self._coefficients // (6 * cma.popsize))
        self._backoff = 1
        self._wait = math.ceil(1.1 * self._coefficients / cma.popsize)
        """How many generations pass before the next fit."""

    def step(self, points: np.ndarray, values: np.ndarray) -> Search[None]:
        """Call this after CMA-ES has been updated with the same generation."""
        self._points.append(points)
        self._values.append(values)
        self._wait -= 1
        if self._wait > 0 or self._context.shared.constrained:  # Penalties keep changing.
            return
        if self._model is None:  # A first fit must prove itself on the next generation.
            self._model = self._fit()
            self._wait = self._back_off() if self._model is None else 0
            return
        predicted = self._model.values(self._context.space.project(points))
        self._model = self._fit() if spearman(predicted, values) >= MIN_CORRELATION else None
        if self._model is None:
            self._wait = self._back_off()
            return
        self._wait, self._backoff = self._fit_every, 1
        self._context.shared.gradient_model = self._model.gradient_model
        curvatures, axes = eigh(self._model.hessian)
        curvatures = np.abs(curvatures)
        curvatures = np.maximum(curvatures, 1e-6 * curvatures.max() + 1e-300)
        newton_step = -axes @ (self._model.linear @ axes / curvatures)
        yield from self._try_step(newton_step, to_beat=float(values.min()))
        self._reshape_covariance(curvatures, axes)

    def _fit(self) -> Quadratic | None:
        points = np.concatenate(self._points)[-self._window :]
        values = np.concatenate(self._values)[-self._window :]
        finite = np.isfinite(values)
        if not finite.all():
            points, values = points[finite], values[finite]
        if len(values) < self._coefficients:
            return None
        whitening = self._covariance.inverse_sqrt / self._cma.sigma
        return fit_quadratic(self._context.space.project(points), values, self._cma.mean, whitening)

    def _try_step(self, whitened_step: np.ndarray, to_beat: float) -> Search[None]:
        cma, space = self._cma, self._context.space
        radius, length = math.sqrt(space.dim), norm(whitened_step)
        if not 0 < length < math.inf:
            return
        step = cma.sigma * min(1, 2 * radius / length) * self._covariance.transform(whitened_step)
        point = yield from self._context.evaluate(cma.mean + step)
        if point.value < to_beat:
            cma.mean = point.z
            if length < radius / 2:
                cma.sigma *= 0.7

    def _reshape_covariance(self, curvatures: np.ndarray, axes: np.ndarray) -> None:
        """Stretch it a little along directions of low curvature, keeping its determinant."""
        logs = np.log(curvatures)
        logs = np.minimum(np.maximum(logs - logs.sum() / len(logs), -2), 2)
        sqrt = self._covariance.sqrt @ (axes * np.exp(-0.15 * (logs - logs.sum() / len(logs))))
        self._covariance.matrix = sqrt @ sqrt.T
        self._covariance.decompose()

    def _back_off(self) -> int:
        self._backoff = min(2 * self._backoff, 16)
        return self._backoff * self._fit_every


def surrogate_for(context: Context, cma: CMAES) -> QuadraticSurrogate | None:
    if context.space.dim <= MAX_SURROGATE_DIM and isinstance(cma.covariance, FullCovariance):
        return QuadraticSurrogate(context, cma, cma.covariance)
    return None
