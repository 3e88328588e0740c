"""Evaluating finished models: their size, their accuracy on held-out samples and their latency."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from surefoot.pruning.context import PruningContext
from surefoot.pruning.data import Samples
from surefoot.pruning.summary import ModelMetrics

TIMING_SECONDS = 1.0


class Candidate(NamedTuple):
    widths: np.ndarray
    model: nn.Module
    accuracy: float
    loss: float

    def is_as_good_as(self, other: "Candidate") -> bool:
        """Accuracy decides, and the loss breaks a tie."""
        return (self.accuracy, -self.loss) >= (other.accuracy, -other.loss) and self.loss < np.inf


class Evaluator(NamedTuple):
    context: PruningContext
    held_out: Samples

    def evaluate(self, widths: np.ndarray, model: nn.Module) -> Candidate:
        task = self.context.task
        if model is self.context.dense:
            outputs = self.held_out.dense_outputs
        else:
            outputs = task.predict(model, self.held_out)
        loss = task.mean_loss(outputs, self.held_out).item()
        return Candidate(widths, model, task.accuracy(outputs, self.held_out), loss)

    def metrics(self, candidate: Candidate, latency_ms: float | None = None) -> ModelMetrics:
        """Sizes are counted on the model itself. Only a timed model gets the user's cost."""
        stats = self.context.working_copy.stats_of(candidate.model)
        with_cost = self.context.config.limits_cost and latency_ms is not None
        return ModelMetrics(
            params=stats.params,
            macs=stats.macs,
            accuracy=candidate.accuracy,
            latency_ms=latency_ms,
            cost=self.context.user_cost(candidate.widths) if with_cost else None,
        )

    def latencies(self, models: Sequence[nn.Module]) -> list[float]:
        """Median milliseconds per sample. The models take turns, so noise affects them alike."""
        task = self.context.task
        batch = self.held_out.first(min(task.chunk_size, 32))

        def time_once(model: nn.Module) -> float:
            start = time.perf_counter()
            task.run(model, batch.inputs)
            if torch.device(task.device).type != "cpu":
                torch.accelerator.synchronize()
            return 1e3 * (time.perf_counter() - start) / batch.size

        deadline = time.perf_counter() + TIMING_SECONDS
        rounds: list[list[float]] = []
        while len(rounds) < 3 or (len(rounds) < 30 and time.perf_counter() < deadline):
            rounds.append([time_once(model) for model in models])
        return [statistics.median(times) for times in zip(*rounds, strict=True)]
