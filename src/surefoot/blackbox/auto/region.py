"""A region that adapts its size and shape to ranked samples.

This is active CMA-ES, with the formulas and constants of Hansen's tutorial (arXiv 1604.00772).
"""

import math
from functools import lru_cache

import numpy as np

from surefoot.blackbox.auto.shapes import Diagonal, Full
from surefoot.blackbox.search import length
from surefoot.blackbox.space import Space


def default_population(dim: int) -> int:
    return 4 + int(3 * math.log(dim))


@lru_cache(maxsize=256)
class _Rates:
    def __init__(self, dim: int, count: int, speed: float) -> None:
        raw = math.log((count + 1) / 2) - np.log(np.arange(1, count + 1))
        self.parents = count // 2
        good, bad = raw[: self.parents], raw[self.parents :]
        mass, bad_mass = (float(part.sum() ** 2 / (part**2).sum()) for part in (good, bad))
        self.path = (4 + mass / dim) / (dim + 4 + 2 * mass / dim)
        self.size = (mass + 2) / (dim + mass + 5)
        self.damping = 1 + 2 * max(math.sqrt((mass - 1) / (dim + 1)) - 1, 0) + self.size
        self.one = one = speed * 2 / ((dim + 1.3) ** 2 + mass)
        self.many = many = min(
            1 - one, speed * 2 * (mass + 1 / mass - 1.75) / ((dim + 2) ** 2 + mass)
        )
        against = min(
            1 + one / many, 1 + 2 * bad_mass / (mass + 2), (1 - one - many) / (dim * many) * speed
        )
        self.mean = np.concatenate([good / good.sum(), 0 * bad])
        self.good = many * self.mean
        self.bad = many * dim * np.concatenate([0 * good, -against * bad / bad.sum()])
        self.keep = 1 - one - many * (1 - against)
        self.path_gain, self.size_gain = (
            math.sqrt(c * (2 - c) * mass) for c in (self.path, self.size)
        )
        self.expected = math.sqrt(dim) * (1 - 1 / (4 * dim) + 1 / (21 * dim**2))
        self.refresh_every = int(1 / (2 * dim * (one + many)))


class Region:
    def __init__(
        self,
        space: Space,
        rng: np.random.Generator,
        centre: np.ndarray,
        size: float,
        shape: Full | Diagonal,
        population: int,
    ) -> None:
        self.centre, self.size, self.shape, self.population = centre, size, shape, population
        self.batches = 0
        self._space, self._rng, self._dim = space, rng, space.dim
        self._path, self._size_path = np.zeros((2, space.dim))
        self._stale, self._grain = 0, 100 * float(space.grain.max())
        if space.has_integers:
            self._keep_integers_moving()

    @property
    def is_degenerate(self) -> bool:
        """Too small, too large or too thin for floating point."""
        shape = self.shape
        return not (
            self._grain < self.size * shape.longest < 1e30 and shape.longest < 1e7 * shape.shortest
        )

    def sample(self) -> np.ndarray:
        white = self._rng.standard_normal((self.population, self._dim))
        return self.centre + self.size * self.shape.colour(white)

    def update(self, points: np.ndarray, values: np.ndarray) -> None:
        dim, shape = self._dim, self.shape
        rates = _Rates(dim, len(points), shape.speed)
        steps = (points[self._rank(points, values)] - self.centre) / self.size
        white = shape.whiten(steps)
        squares = np.einsum("ij,ij->i", white, white) + 1e-30
        if squares.max() > (longest := (math.sqrt(dim) + 3) ** 2):  # Late ones, from far away.
            shares = np.minimum(longest / squares, 1)
            steps, squares = steps * np.sqrt(shares)[:, None], squares * shares

        move = rates.mean @ steps
        self.centre = self.centre + self.size * move
        self.batches += 1
        self._size_path = (1 - rates.size) * self._size_path + rates.size_gain * shape.whiten(move)
        stride = length(self._size_path) / rates.expected
        warmed = math.sqrt(1 - (1 - rates.size) ** (2 * self.batches))
        steady = stride / warmed < 1.4 + 2 / (dim + 1)
        self._path = (1 - rates.path) * self._path + steady * rates.path_gain * move
        shape.blend(
            rates.keep + (not steady) * rates.one * rates.path * (2 - rates.path),
            np.concatenate([rates.good + rates.bad / squares, [rates.one]]),
            np.concatenate([steps, self._path[None]]),
        )
        self.size *= math.exp(min(rates.size / rates.damping * (stride - 1), 1))
        self._stale += 1
        if self._space.has_integers:
            self._keep_integers_moving()
        elif self._stale >= rates.refresh_every:
            shape.refresh()
            self._stale = 0

    def _rank(self, points: np.ndarray, values: np.ndarray) -> np.ndarray:
        """A sample outside the bounds was evaluated on them, and pays for the distance."""
        beyond = points - self._space.clip(points)
        if np.count_nonzero(beyond):
            ordered = np.sort(values[np.isfinite(values)])
            spread = (
                ordered[3 * len(ordered) // 4] - ordered[len(ordered) // 4] if len(ordered) else 0
            )
            distance = (beyond * beyond) @ (1 / self.shape.variances) / (self.size**2 * self._dim)
            values = values + (spread + 1e-300) * distance
            return np.lexsort((distance, values))
        return values.argsort(kind="stable")

    def _keep_integers_moving(self) -> None:
        """Leave each integer enough spread for some samples to try its neighbours."""
        stride = self._space.stride(self.centre)
        deviations = math.sqrt(2 * math.log(2 + np.count_nonzero(stride)))
        self.shape.widen((stride / (2 * deviations * self.size)) ** 2)
        self.shape.refresh()
