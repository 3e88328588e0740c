"""Measuring finished models: their size, their accuracy on held-out samples and their speed."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from surefoot.pruning.data import Samples
from surefoot.pruning.figures import Figures
from surefoot.pruning.workbench import Workbench

TIMING_SECONDS = 1.0


class Entry(NamedTuple):
    widths: np.ndarray
    model: nn.Module
    accuracy: float
    loss: float

    def beats(self, other: "Entry") -> bool:
        return (self.accuracy, -self.loss) >= (other.accuracy, -other.loss) and self.loss < np.inf


class Judge(NamedTuple):
    bench: Workbench
    samples: Samples

    def __call__(self, widths: np.ndarray, model: nn.Module) -> Entry:
        task, samples = self.bench.task, self.samples
        outputs = samples.dense if model is self.bench.dense else task.outputs(model, samples)
        loss = task.mean_loss(outputs, samples).item()
        return Entry(widths, model, task.accuracy(outputs, samples), loss)

    def figures(self, entry: Entry, latency_ms: float | None = None) -> Figures:
        """Sizes are counted on the model itself, and not foretold."""
        bench, census = self.bench, self.bench.subject.count(entry.model)
        costed = bench.config.limits_cost and latency_ms is not None
        return Figures(
            params=census.params,
            macs=census.macs,
            accuracy=entry.accuracy,
            latency_ms=latency_ms,
            cost=bench.cost(entry.widths) if costed else None,
        )

    def latencies(self, models: Sequence[nn.Module]) -> list[float]:
        """Milliseconds for each sample. The models take turns, so a slow spell hits them all."""
        task = self.bench.task
        batch, began = self.samples.first(min(task.chunk, 32)), time.perf_counter()
        laps: list[list[float]] = []

        def once(model: nn.Module) -> float:
            start = time.perf_counter()
            task.run(model, batch.inputs)
            if torch.device(task.device).type != "cpu":
                torch.accelerator.synchronize()
            return 1e3 * (time.perf_counter() - start) / batch.size

        while len(laps) < 3 or (len(laps) < 30 and time.perf_counter() - began < TIMING_SECONDS):
            laps.append([once(model) for model in models])
        return [statistics.median(times) for times in zip(*laps, strict=True)]
