"""Bandwidth traces: the type, synthetic ones, and the validation split."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for

REPLAY_TRACES, REPLAY_SECONDS, REPLAY_ROWS = 96, 320, 161


@dataclass(frozen=True, eq=False)
class Trace:
    """`rates[i]`, in Mbit/s, holds from `times[i - 1]` to `times[i]`, in seconds. Then it loops."""

    name: str
    times: np.ndarray
    rates: np.ndarray
    folder: str = ""
    playback: str | None = None
    """Traces of one playback are never split between training and validation."""
    format: str = "arrays"

    def __post_init__(self) -> None:
        times, rates = np.asarray(self.times, float), np.asarray(self.rates, float)
        valid = times.ndim == 1 and times.shape == rates.shape and np.isfinite([times, rates]).all()
        if not (valid and np.all(np.diff(times) >= 0) and np.all(rates >= 0)):
            raise InputError(f"{self.name} needs rising times, and a rate of 0 or more for each.")
        if not np.diff(times) @ rates[1:] > 1e-9:
            raise InputError(
                f"{self.name} carries nothing: it needs two rows or more, and a rate above 0 for "
                "some time after the first."
            )
        object.__setattr__(self, "times", times - times[0])
        object.__setattr__(self, "rates", rates)

    @property
    def seconds(self) -> float:
        return float(self.times[-1])

    @cached_property
    def mean(self) -> float:
        """The mean rate over time, in Mbit/s."""
        return float(np.diff(self.times) @ self.rates[1:]) / self.seconds

    @cached_property
    def variation(self) -> float:
        """The coefficient of variation: the standard deviation over time, divided by the mean."""
        squared_deviations = (self.rates[1:] / self.mean - 1) ** 2
        return float(np.sqrt(np.diff(self.times) @ squared_deviations / self.seconds))

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is the same for a copy with another name, file format or scale."""
        delivered = np.cumsum(np.diff(self.times) * self.rates[1:]) / (self.mean * self.seconds)
        samples = np.interp(np.linspace(0, self.seconds, 18)[1:-1], self.times[1:], delivered)
        level = self.mean if self.variation < 1e-9 else 0  # Constant traces differ only in this.
        summary = f"{np.round(samples, 5).tolist()} {self.seconds:.2f} {level:.6g}"
        return hashlib.sha256(summary.encode()).hexdigest()[:16]

    def scaled(self, factor: float) -> Self:
        return replace(self, rates=self.rates * factor)

    def __repr__(self) -> str:
        return f"Trace({self.name!r}, {self.seconds:.0f} s, {self.mean:.3g} Mbit/s)"


def generate(count: int, seed: int) -> list[Trace]:
    """Synthetic traces that jump between levels, with noise on top. Patchy ones also drop out."""
    log_std = {"steady": 0.15, "shifting": 0.5, "patchy": 0.6}
    rows, traces = 400, []
    for index in range(count):
        rng = rng_for(seed, "traces", index)
        kind = list(log_std)[index % len(log_std)]
        segment = np.cumsum(rng.random(rows) < 1 / rng.uniform(8, 40))
        levels = np.exp(log_std[kind] * rng.standard_normal(rows))
        levels *= np.where((kind == "patchy") & (rng.random(rows) < 0.1), 0.2, 1)
        noisy_base = np.exp(rng.uniform(-0.4, 1.5) + 0.2 * rng.standard_normal(rows))
        times, rates = np.arange(rows), noisy_base * levels[segment % rows]
        traces.append(Trace(f"{kind}-{seed}-{index}", times, rates, kind, format="generated"))
    return traces


def hold_out(
    traces: Sequence[Trace], fraction: float, seed: int
) -> tuple[list[Trace], list[Trace]]:
    """Split into training and validation traces. If they cannot be split, both get them all."""
    ranks = shuffled_groups(traces, seed)
    groups = ranks.max() + 1
    if groups == 1 or not fraction:
        return list(traces), list(traces)
    count = min(max(round(fraction * groups), 1), groups - 1)
    pairs = list(zip(traces, ranks < count, strict=True))
    return [t for t, is_held in pairs if not is_held], [t for t, is_held in pairs if is_held]


def shuffled_groups(traces: Sequence[Trace], seed: int) -> np.ndarray:
    """A random rank for each trace, which its copies and the traces of its playback share."""
    group_of: dict[str, str] = {}
    for trace in traces:
        group_of.setdefault(trace.fingerprint, trace.playback or trace.fingerprint)
    groups = sorted(set(group_of.values()))
    order = rng_for(seed, "validation traces").permutation(len(groups))
    rank_of = {groups[index]: rank for rank, index in enumerate(order)}
    return np.array([rank_of[group_of[trace.fingerprint]] for trace in traces])


def bursty_variants(traces: Sequence[Trace], count: int = 128) -> list[Trace]:
    """Excerpts of the traces under a factor that jumps every few seconds, far more than they do."""
    rng, variants, times = rng_for(0, "bursts"), [], np.arange(REPLAY_SECONDS + 1.0)
    for index in np.resize(rng.permutation(len(traces)), count).tolist():
        trace = traces[index]
        rates = trace.rates[np.searchsorted(trace.times, (times + 0.5) % trace.seconds)]
        spell = np.cumsum(rng.random(len(times)) < 1 / rng.uniform(4, 20))
        factors = np.exp(rng.uniform(0.5, 1.4) * rng.standard_normal(len(times) + 1))
        rates = np.maximum(rates, 0.01 * trace.mean) * np.minimum(factors, 3)[spell]
        variants.append(Trace("bursty", times, rates))
    return variants


def replay_sample(traces: Sequence[Trace], seed: int) -> list[Trace]:
    """A few short, nameless excerpts, small enough to keep in a policy's file."""
    rng, sample = rng_for(seed, "replay"), []
    for index in rng.permutation(len(traces))[:REPLAY_TRACES]:
        trace = traces[index]
        seconds = min(trace.seconds, REPLAY_SECONDS)
        times = np.linspace(0, seconds, REPLAY_ROWS) + rng.uniform(0, trace.seconds - seconds)
        delivered = np.append(0, np.cumsum(np.diff(trace.times) * trace.rates[1:]))
        rates = np.diff(np.interp(times, trace.times, delivered)) / np.diff(times)
        if rates.mean() * seconds > 1e-6:
            sample.append(Trace("replay", times, np.append(0, np.maximum(rates, 0))))
    return sample
