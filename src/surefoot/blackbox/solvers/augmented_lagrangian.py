"""An augmented Lagrangian, which ranks points under inequality constraints g(x) <= 0.

Its penalty factors come from the variance within each batch, so the units of the objective and of
each constraint do not matter.
"""

import numpy as np

MIN_BATCH = 4
"""A smaller batch is ranked, but changes no multiplier or penalty factor."""


class AugmentedLagrangian:
    def __init__(self) -> None:
        self._multipliers = np.zeros(1)
        self._penalties = np.zeros(1)

    def __call__(self, values: np.ndarray, g: np.ndarray) -> np.ndarray:
        """The penalised values. `g` has a row for each point and a column for each constraint."""
        penalized = np.full(len(values), np.inf)
        finite = np.isfinite(values) & np.isfinite(g).all(axis=1)
        values, g = values[finite], g[finite]
        adapts = len(values) >= MIN_BATCH
        if adapts:
            self._adapt_penalties(values, g)
        multipliers, penalties = self._multipliers, self._penalties
        floor = -np.divide(
            multipliers, penalties, out=np.zeros(len(penalties)), where=penalties > 0
        )
        active = np.maximum(g, floor)
        penalized[finite] = values + (multipliers * active + penalties / 2 * active**2).sum(axis=1)
        if adapts:
            # Aiming a little inside leaves most samples feasible, and only those can be returned.
            g_with_margin = g.mean(axis=0) + 0.3 * g.std(axis=0)
            self._multipliers = np.clip(multipliers + penalties * g_with_margin / 5, 0, 1e100)
        return penalized

    def _adapt_penalties(self, values: np.ndarray, g: np.ndarray) -> None:
        """Make a typical violation cost about one standard deviation of the Lagrangian."""
        std = np.std(values + (self._multipliers * g).sum(axis=1)) or 1.0
        variance = g.var(axis=0)
        variance = np.where(variance > 0, variance, np.maximum(g.mean(axis=0), 0) ** 2)
        target = np.divide(std, variance, out=np.zeros(len(variance)), where=variance > 0)
        old = np.where(self._penalties > 0, self._penalties, target)
        new = np.clip(old**0.7 * target**0.3, old / 1.5, 1.5 * old)
        self._penalties = np.minimum(np.where(target > 0, new, old), 1e100)
