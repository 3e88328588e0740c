"""What a trial that was stopped early would have ended on, judged by those that ran to the end."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

Curve = Mapping[int, float]
"""A trial's loss at each step that it reported."""


def final_losses(
    curves: Sequence[Curve], finals: Sequence[float], was_stopped: Sequence[bool]
) -> list[float]:
    """`finals`, infinite where a trial did not complete, with estimates for those stopped early."""
    trials = list(zip(curves, finals, strict=True))
    return [
        estimate_final_loss(curve, trials) if stopped else final
        for (curve, final), stopped in zip(trials, was_stopped, strict=True)
    ]


def estimate_final_loss(curve: Curve, completed: Sequence[tuple[Curve, float]]) -> float:
    """Its last loss, plus what completed trials typically gained from that step on.

    It is never better than their median, as the trial was stopped for being poor. It is infinite
    if the trial reported nothing finite.
    """
    if not curve or not math.isfinite(last := curve[step := max(curve)]):
        return math.inf
    completed = [(other, final) for other, final in completed if math.isfinite(final)]
    if not completed:
        return last
    gains = [
        final - other[step]
        for other, final in completed
        if math.isfinite(other.get(step, math.nan))
    ]
    estimate = last + float(np.median(gains)) if gains else last
    return max(estimate, float(np.median([final for _, final in completed])))
