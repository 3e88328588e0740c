"""Where candidates come from, for the searches that need no agent."""

import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.blackbox.optimizer import Optimizer
from surefoot.pruning.repair.importance import magnitude
from surefoot.pruning.workbench import Workbench

SPREAD = 0.25
"""How far a random candidate's ratios may lie from the uniform one, before the budget is met."""


def uniform(bench: Workbench, scale: float = 1.0) -> np.ndarray:
    return np.full(len(bench.groups), bench.budget.even_ratio(scale))


def at_random(bench: Workbench, seed: int, index: int) -> np.ndarray:
    return uniform(bench) + rng_for(seed, "random", index).uniform(
        -SPREAD, SPREAD, len(bench.groups)
    )


def lamp(bench: Workbench, scale: float = 1.0) -> np.ndarray:
    """One threshold on LAMP scores (Lee et al. 2021): a channel's weight over its betters'."""
    weights = [magnitude(bench.dense, g).sort(descending=True)[0].numpy() for g in bench.groups]
    scores = [own / np.maximum(own.cumsum(), 1e-30) for own in weights]
    budget, thresholds = bench.budget, np.sort(np.concatenate(scores))
    widths = np.stack([np.searchsorted(-own, -thresholds, side="right") for own in scores], axis=1)
    within = budget.use(np.maximum(widths, budget.least)) <= scale
    return widths[within.argmax() if within.any() else -1] / budget.sizes


class Minimizer:
    """Surefoot's black-box optimiser, over the ratios."""

    def __init__(self, bench: Workbench, seed: int) -> None:
        start = uniform(bench)
        self._optimizer = Optimizer(start, [(0, 1)] * len(start), seed, noisy=True)

    def ask(self) -> np.ndarray:
        return self._optimizer.ask()[0]

    def tell(self, ratios: np.ndarray, loss: float) -> None:
        self._optimizer.tell(ratios, loss)
