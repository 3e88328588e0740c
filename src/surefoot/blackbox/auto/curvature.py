"""BFGS's estimate of the inverse Hessian: whole for few variables, and from recent steps for many.

Along directions that no step has explored, it assumes the gentlest curvature met so far. A step
that is too long costs one evaluation to correct, and one that is too short costs many gradients.
"""

from collections import deque

import numpy as np

MAX_DENSE = 100


class Dense:
    def __init__(self, dim: int) -> None:
        self.steps, self._guess = 0, 0.0
        self._parts = np.stack([np.eye(dim), np.zeros((dim, dim))])
        """What is left of the first guess, and what the steps have shown."""
        self.matrix = self._parts[0]

    def times(self, vector: np.ndarray) -> np.ndarray:
        return self.matrix @ vector

    def update(self, step: np.ndarray, change: np.ndarray) -> None:
        """`change` is that of the gradient over `step`, and their product is above 0."""
        product = step @ change
        mapped, scaled = self._parts @ change, step / product
        weight = mapped @ change / 2
        weight[1] += product / 2
        cross = (weight[:, None] * scaled - mapped)[:, :, None] * scaled
        self._parts = self._parts + cross + cross.transpose(0, 2, 1)
        self._guess = max(self._guess, (step @ step) / product)
        self.matrix = self._guess * self._parts[0] + self._parts[1]
        self.steps += 1


class Limited:
    """L-BFGS (Nocedal 1980)."""

    matrix = None

    def __init__(self) -> None:
        self.steps = 0
        self._pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=30)

    def times(self, vector: np.ndarray) -> np.ndarray:
        shares = []
        for step, change in reversed(self._pairs):
            shares.append(step @ vector / (step @ change))
            vector = vector - shares[-1] * change
        if self._pairs:
            step, change = self._pairs[-1]
            vector = vector * (step @ change) / (change @ change)
        for step, change in self._pairs:
            vector = vector + step * (shares.pop() - change @ vector / (step @ change))
        return vector

    def update(self, step: np.ndarray, change: np.ndarray) -> None:
        self._pairs.append((step, change))
        self.steps += 1


def curvature(dim: int) -> Dense | Limited:
    return Dense(dim) if dim <= MAX_DENSE else Limited()
