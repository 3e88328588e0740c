"""The evaluations that a fit learns from, with their raw values, in the blocks they came in."""

from collections import deque

import numpy as np

from surefoot.blackbox.neural.trust import TrustRegion


class Replay:
    def __init__(self, blocks: int, block_size: int) -> None:
        self._blocks: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=blocks)
        self._size = block_size

    def add(self, points: np.ndarray, values: np.ndarray) -> None:
        for first in range(0, len(values), self._size):
            self._blocks.append(
                (points[first : first + self._size], values[first : first + self._size])
            )

    def keep_within(self, region: TrustRegion) -> None:
        """A point moved to the region's edge with its old value would be false data."""
        blocks = [
            (p[inside], v[inside]) for p, v in self._blocks if (inside := region.holds(p)).any()
        ]
        self._blocks = deque(blocks, self._blocks.maxlen)

    def contents(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The points, their values, and the size of each block."""
        points, values = zip(*self._blocks, strict=True)
        return np.concatenate(points), np.concatenate(values), np.array([len(v) for v in values])


def partners(chosen: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each of the `chosen` points, a random one of its own block."""
    first, size = (np.repeat(each, sizes)[chosen] for each in (np.cumsum(sizes) - sizes, sizes))
    return first + (rng.random(chosen.shape) * size).astype(int)
