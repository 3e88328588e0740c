"""How a hyperparameter decays over a run."""

from typing import Any

import numpy as np


def schedule_fraction(schedule: str, progress: float | np.ndarray) -> Any:
    """The fraction of its value that is left when `progress`, from 0 to 1, of the run is done."""
    if schedule == "constant":
        return 1.0
    progress = np.minimum(np.maximum(progress, 0.0), 1.0)
    fraction = 1 - progress if schedule == "linear" else (1 + np.cos(np.pi * progress)) / 2
    return fraction if fraction.ndim else float(fraction)
