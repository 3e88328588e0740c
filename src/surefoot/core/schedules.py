"""How a hyperparameter decays over a run."""

from typing import Any

import numpy as np

COOLDOWN = 0.4
"""The last fraction of a run, in which "cooldown" decays linearly (Hägele et al. 2024)."""


def schedule_fraction(schedule: str, progress: float | np.ndarray) -> Any:
    """The fraction of its value that is left when `progress`, from 0 to 1, of the run is done."""
    if schedule == "constant":
        return 1.0
    progress = np.minimum(np.maximum(progress, 0.0), 1.0)
    if schedule == "cosine":
        fraction = (1 + np.cos(np.pi * progress)) / 2
    else:
        fraction = np.minimum((1 - progress) / (COOLDOWN if schedule == "cooldown" else 1), 1.0)
    return fraction if fraction.ndim else float(fraction)
