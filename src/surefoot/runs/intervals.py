"""Confidence intervals for a mean."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def mean_and_margin(samples: ArrayLike) -> tuple[Any, Any]:
    """Along the first axis, the mean and the half-width of Student's 95% interval.

    NaN marks a missing sample. One sample has a margin of 0, as its variance is unknown.
    """
    values = np.ma.masked_invalid(np.asarray(samples, float))
    if len(values) == 1:
        return values.filled(np.nan)[0], np.zeros(values.shape[1:])[()]
    from scipy.special import stdtrit  # Slow to import, and a single run never gets here.

    count = values.count(axis=0)
    freedom = np.maximum(count - 1, 1)
    margin = stdtrit(freedom, 0.975) * values.std(axis=0) / np.sqrt(freedom)
    return np.ma.filled(values.mean(axis=0), np.nan)[()], np.ma.filled(margin, np.nan)[()]
