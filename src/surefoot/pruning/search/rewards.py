"""What an episode earns."""

from typing import NamedTuple, Self

import numpy as np

WARM_UP, MEMORY = 200, 0.995
MOST_PENALTY = 1.0


class LossScale(NamedTuple):
    """The plain mean of the first batches' losses, and afterwards a running one."""

    value: float = 0.0
    batches: int = 0

    def updated(self, loss: float) -> Self:
        weight = 1 / (self.batches + 1) if self.batches < WARM_UP else 1 - MEMORY
        return type(self)(self.value + weight * (loss - self.value), self.batches + 1)


def budget_penalty(use: np.ndarray) -> np.ndarray:
    """For ratios that take `use` times the budget. It is bounded, so it cannot drown the loss.

    Too little is penalised too: the widths are then raised, and are not what the agent chose.
    """
    return -MOST_PENALTY * np.tanh((use - 1) ** 2)


def paired_rewards(losses: np.ndarray, scale: LossScale, use: np.ndarray) -> np.ndarray:
    """Neighbouring episodes share a sample, so their mean takes its difficulty out."""
    reference = losses.reshape(-1, 2).mean(axis=1).repeat(2)
    return -(losses - reference) / max(scale.value, 1e-12) + budget_penalty(use)
