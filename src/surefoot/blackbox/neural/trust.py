"""The trust region: a box that tanh maps all of space into."""

from typing import NamedTuple, Self

import numpy as np

from surefoot.blackbox.space import Space

EDGE = 1 - 1e-5


class TrustRegion(NamedTuple):
    centre: np.ndarray
    half: np.ndarray
    """Half its width along each variable."""

    @classmethod
    def around(cls, space: Space, point: np.ndarray, half: np.ndarray) -> Self:
        """Slid back inside the bounds if need be."""
        return cls(np.clip(point, space.low + half, space.high - half), half)

    def point(self, free: np.ndarray) -> np.ndarray:
        return self.centre + self.half * np.tanh(free)

    def free(self, points: np.ndarray) -> np.ndarray:
        return np.arctanh(np.clip((points - self.centre) / self.half, -EDGE, EDGE))

    def holds(self, points: np.ndarray) -> np.ndarray:
        return np.all(np.abs(points - self.centre) <= self.half * (1 + 1e-12), axis=-1)
