"""Bandwidth traces: what one is, making some up, and holding some out."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for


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
        times, rates = (np.asarray(each, float) for each in (self.times, self.rates))
        sound = times.ndim == 1 and times.shape == rates.shape and np.isfinite([times, rates]).all()
        if not (sound and np.all(np.diff(times) >= 0) and np.all(rates >= 0)):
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
        return float(np.diff(self.times) @ self.rates[1:]) / self.seconds

    @cached_property
    def variation(self) -> float:
        """The standard deviation over time, as a share of the mean."""
        return float(
            np.sqrt(np.diff(self.times) @ (self.rates[1:] / self.mean - 1) ** 2 / self.seconds)
        )

    @cached_property
    def fingerprint(self) -> str:
        """The same for a copy under another name, in another layout or at another scale."""
        shares = np.cumsum(np.diff(self.times) * self.rates[1:]) / (self.mean * self.seconds)
        marks = np.interp(np.linspace(0, self.seconds, 18)[1:-1], self.times[1:], shares)
        level = self.mean if self.variation < 1e-9 else 0  # Constant traces differ only in this.
        return hashlib.sha256(
            f"{np.round(marks, 5).tolist()} {self.seconds:.2f} {level:.6g}".encode()
        ).hexdigest()[:16]

    def scaled(self, factor: float) -> Self:
        return replace(self, rates=self.rates * factor)

    def __repr__(self) -> str:
        return f"Trace({self.name!r}, {self.seconds:.0f} s, {self.mean:.3g} Mbit/s)"


def generate(count: int, seed: int) -> list[Trace]:
    """Made-up networks that hop between levels, with noise on top; some drop out at times."""
    traces = []
    for index in range(count):
        rng, kind = rng_for(seed, "traces", index), ("steady", "shifting", "patchy")[index % 3]
        spread = {"steady": 0.15, "shifting": 0.5, "patchy": 0.6}[kind]
        stretches = np.cumsum(rng.random(400) < 1 / rng.uniform(8, 40))
        levels = np.exp(spread * rng.standard_normal(400))
        levels *= np.where((kind == "patchy") & (rng.random(400) < 0.1), 0.2, 1)
        rates = (
            np.exp(rng.uniform(-0.4, 1.5) + 0.2 * rng.standard_normal(400))
            * levels[stretches % 400]
        )
        traces.append(
            Trace(f"{kind}-{seed}-{index}", np.arange(400.0), rates, kind, format="generated")
        )
    return traces


def hold_out(traces: Sequence[Trace], share: float, seed: int) -> tuple[list[Trace], list[Trace]]:
    """Those to learn from, and those to validate on. With only one kind, it has to do for both."""
    keys: dict[str, str] = {}  # A copy goes wherever its first does.
    kinds = [keys.setdefault(t.fingerprint, t.playback or t.fingerprint) for t in traces]
    distinct = sorted(set(kinds))
    if len(distinct) == 1 or not share:
        return list(traces), list(traces)
    count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
    held = {
        distinct[i] for i in rng_for(seed, "validation traces").permutation(len(distinct))[:count]
    }
    marked = [(trace, kind in held) for trace, kind in zip(traces, kinds, strict=True)]
    return [t for t, out in marked if not out], [t for t, out in marked if out]
