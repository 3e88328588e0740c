"""Ranking points under inequality constraints, by an augmented Lagrangian.

Its weights come from the spread of each batch, so the units of the objective and of each
constraint do not matter.
"""

import numpy as np

SMALLEST_BATCH = 4


class Merit:
    def __init__(self) -> None:
        self._multipliers = self._weights = np.zeros(1)

    def __call__(self, values: np.ndarray, excess: np.ndarray) -> np.ndarray:
        """`excess` has a column for each constraint, which holds where it is at most 0."""
        sound = np.isfinite(values) & np.isfinite(excess).all(axis=1)
        merit, values, excess = np.full(len(values), np.inf), values[sound], excess[sound]
        learns = len(values) >= SMALLEST_BATCH
        if learns:
            self._weigh(values, excess)
        multipliers, weights = self._multipliers, self._weights
        floor = -np.divide(multipliers, weights, out=np.zeros(len(weights)), where=weights > 0)
        active = np.maximum(excess, floor)
        merit[sound] = values + (multipliers * active + weights / 2 * active**2).sum(axis=1)
        if learns:
            # Aiming a little inside leaves most samples feasible, and only those can be returned.
            aim = excess.mean(axis=0) + 0.3 * excess.std(axis=0)
            self._multipliers = np.clip(multipliers + weights * aim / 5, 0, 1e100)
        return merit

    def _weigh(self, values: np.ndarray, excess: np.ndarray) -> None:
        """Make a typical violation cost about as much as the Lagrangian varies."""
        spread = np.std(values + (self._multipliers * excess).sum(axis=1)) or 1.0
        size = excess.var(axis=0)
        size = np.where(size > 0, size, np.maximum(excess.mean(axis=0), 0) ** 2)
        wanted = np.divide(spread, size, out=np.zeros(len(size)), where=size > 0)
        old = np.where(self._weights > 0, self._weights, wanted)
        moved = np.clip(old**0.7 * wanted**0.3, old / 1.5, 1.5 * old)
        self._weights = np.minimum(np.where(wanted > 0, moved, old), 1e100)
