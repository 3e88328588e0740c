"""A model's score on held-out samples, with 95% intervals for it and for its drop from another."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float

from surefoot.runs.intervals import mean_and_margin

Interval: TypeAlias = tuple[float, float]
Z = 1.96


class Score(NamedTuple):
    metric: str
    value: float
    loss: float
    terms: Float[np.ndarray, "2 samples"] | None = None
    """A built-in metric's sum and count for each sample, such as over its tokens."""
    resampled: Float[np.ndarray, " draws"] | None = None
    """The user's score on bootstrap draws, which are the same for every model."""

    @classmethod
    def from_terms(cls, metric: str, terms: Float[np.ndarray, "2 samples"], loss: float) -> "Score":
        return cls(metric, _from_mean(metric, _mean_and_margin(terms)[0]), loss, terms)

    def is_as_good_as(self, other: "Score") -> bool:
        """The metric decides, and the loss breaks a tie."""
        merit = -self.drop_from(other), -self.loss
        return merit >= (0, -other.loss) and self.loss < math.inf

    def is_plausibly_as_good_as(self, other: "Score") -> bool:
        """Or its loss is lower, which is less noisy, and its metric not significantly worse."""
        drop = self.drop_interval(other)
        is_within_noise = drop is not None and drop[0] <= 0
        return self.is_as_good_as(other) or (is_within_noise and self.loss < other.loss)

    def interval(self) -> Interval | None:
        if self.terms is None:
            return _around(self.value, self.resampled)
        mean, margin = _mean_and_margin(self.terms)
        _, counts = self.terms
        if self.metric in ("accuracy", "agreement") and counts.max() == 1:
            return _wilson(mean, float(counts.sum()))
        return _from_mean(self.metric, mean - margin), _from_mean(self.metric, mean + margin)

    def drop_from(self, other: "Score") -> float:
        """How much worse this is: a difference, or for perplexity a relative rise."""
        if not math.isfinite(other.value):
            return -math.inf if math.isfinite(self.value) else math.inf
        if self.metric == "perplexity":
            return self.value / other.value - 1
        return other.value - self.value

    def drop_interval(self, other: "Score") -> Interval | None:
        """Paired by sample."""
        if self.terms is None or other.terms is None:
            if self.resampled is None or other.resampled is None:
                return None
            return _around(self.drop_from(other), other.resampled - self.resampled)
        mean, margin = _mean_and_margin(np.stack([other.terms[0] - self.terms[0], self.terms[1]]))
        if self.metric == "perplexity":
            return _exp(-mean - margin) - 1, _exp(-mean + margin) - 1
        if self.metric.endswith(("accuracy", "agreement")):
            # One more disagreement is imagined (Agresti and Min 2005), so none is no certainty.
            margin = math.hypot(margin, Z / max(float(self.terms[1].sum()), 1))
        return mean - margin, mean + margin


def _mean_and_margin(terms: Float[np.ndarray, "2 samples"]) -> tuple[float, float]:
    """Of the ratio of the sums to the counts, by the delta method."""
    sums, counts = terms
    if not counts.any() or not np.isfinite(sums).all():
        return math.nan, math.nan
    mean = float(sums.sum() / counts.sum())
    return mean, float(mean_and_margin((sums - mean * counts) / counts.mean())[1])


def _from_mean(metric: str, mean: float) -> float:
    return _exp(mean) if metric == "perplexity" else mean


def _exp(x: float) -> float:
    return math.exp(min(x, 700))


def _wilson(fraction: float, count: float) -> Interval:
    """Wilson's (1927) interval, which does not vanish at 100%."""
    prior = Z**2 / count
    center = (fraction + prior / 2) / (1 + prior)
    margin = Z * math.sqrt((fraction * (1 - fraction) + prior / 4) / count) / (1 + prior)
    return center - margin, center + margin


def _around(value: float, resampled: np.ndarray | None) -> Interval | None:
    if resampled is None:
        return None
    margin = Z * float(resampled.std(ddof=1))
    return value - margin, value + margin
