"""How a hyperparameter decays over a run."""

import math


def schedule_fraction(schedule: str, progress: float) -> float:
    """The fraction of its value that is left when `progress`, from 0 to 1, of the run is done."""
    progress = min(max(progress, 0.0), 1.0)
    fractions = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return fractions[schedule]
