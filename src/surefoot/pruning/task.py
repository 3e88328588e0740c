"""What the model is for: how to run it, what its loss is, and how it is scored."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import SupportsFloat, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from surefoot.pruning import tree
from surefoot.pruning.objectives import (
    IGNORE_INDEX,
    Classes,
    Embeddings,
    Objective,
    Tokens,
    TopK,
    Values,
    logits_of,
)
from surefoot.pruning.samples import Samples, SampleSet
from surefoot.pruning.scores import Score
from surefoot.pruning.tree import TensorTree

ForwardFn: TypeAlias = Callable[[nn.Module, TensorTree], TensorTree]
MetricFn: TypeAlias = Callable[[TensorTree, TensorTree], SupportsFloat]
"""A loss or a score, as a function of the outputs and the labels."""
CostFn: TypeAlias = Callable[[nn.Module], float]
BOOTSTRAP_DRAWS = 30
BOOTSTRAP_SECONDS = 1.0
"""A score of the user's gets no interval if its draws would take longer."""
_NO_SAMPLES = Samples(None)


@dataclass(frozen=True, kw_only=True)
class Task:
    forward: ForwardFn | None = None
    loss: MetricFn | None = None
    score: MetricFn | None = None
    cost: CostFn | None = None
    example: Samples = _NO_SAMPLES
    """A few samples, on which the model is traced, verified and exported."""
    device: torch.device | str = "cpu"
    channels_last: bool = False
    chunk_size: int = 16
    """The number of samples in one forward pass, or for sequences the number of tokens."""
    objective: Objective = Values()  # noqa: RUF009
    metric: str = "fidelity"
    labelled: bool = False
    output_ndims: tuple[int, ...] = ()

    def run(self, model: nn.Module, inputs: TensorTree) -> TensorTree:
        outputs = self.call(model, tree.map_tensors(self._to_device, inputs))
        if len(tree.leaves(inputs)[0]) > 1 or not self.output_ndims:
            return outputs
        ndims = iter(self.output_ndims)  # A model's `squeeze()` removes a lone sample's batch axis.
        return tree.map_tensors(lambda x: x[None] if x.ndim < next(ndims, 0) else x, outputs)

    def run_example(self, model: nn.Module) -> TensorTree:
        return self.run(model, self.example.inputs)

    def call(self, model: nn.Module, inputs: TensorTree) -> TensorTree:
        if self.forward is not None:
            return self.forward(model, inputs)
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)

    def chunks(self, samples: SampleSet) -> Iterator[Samples]:
        for bucket in samples.buckets:
            yield from bucket.chunks(max(self.chunk_size // bucket.length, 2))

    @torch.no_grad()
    def predict(self, model: nn.Module, samples: Samples) -> TensorTree:
        return tree.concatenate([self.run(model, chunk.inputs) for chunk in self.chunks(samples)])

    @torch.no_grad()
    def with_dense_outputs(
        self, dense: nn.Module, samples: Samples, on_chunk: Callable[[Samples], None] | None = None
    ) -> Samples:
        labels = tree.map_tensors(lambda x: x.to(self.device), samples.labels)
        parts = []
        for chunk in self.chunks(samples):
            if on_chunk is not None:
                on_chunk(chunk)
            parts.append(self.stored(self.run(dense, chunk.inputs), chunk))
        return samples._replace(labels=labels, dense_outputs=tree.concatenate(parts))

    def stored(self, dense_outputs: TensorTree, samples: Samples) -> TensorTree:
        """What is kept of them: all, if a function of the user's is to see them."""
        objective = self.objective
        if not isinstance(objective, Tokens) or self.loss is not None or self.score is not None:
            return dense_outputs
        has_targets = objective.targets_are != "predictions"
        return objective.top_k(dense_outputs, objective.targets(samples) if has_targets else None)

    def mean_loss(self, outputs: TensorTree, samples: Samples) -> Tensor:
        if self.loss is None:
            return self.objective.distillation_loss(outputs, samples).mean()
        return torch.as_tensor(self.loss(outputs, self.targets(samples))).mean()

    def sample_losses(self, outputs: TensorTree, samples: Samples) -> np.ndarray:
        """The loss of each sample. A user's loss may be a mean, so it gets them one at a time."""
        if self.loss is None:
            return self.objective.distillation_loss(outputs, samples).cpu().numpy()
        rows = (slice(row, row + 1) for row in range(samples.size))
        losses = (self.mean_loss(tree.take(outputs, row), samples.take(row)) for row in rows)
        return np.array([float(loss) for loss in losses])

    def fisher_probe(self, outputs: TensorTree, samples: Samples) -> Tensor:
        return self.objective.fisher_probe(outputs, samples.mask)

    def taylor_loss(self, outputs: TensorTree, samples: Samples) -> Tensor:
        """A loss that has a gradient at the dense model, where the distillation loss is flat."""
        if self.loss is not None:
            return self.mean_loss(outputs, samples)
        if self.metric == "accuracy":
            return functional.cross_entropy(logits_of(outputs), self._target_classes(samples))
        return self.fisher_probe(outputs, samples)

    def targets(self, samples: Samples) -> TensorTree:
        return samples.labels if self.labelled else samples.dense_outputs

    def losses_on(self, model: nn.Module, samples: SampleSet) -> Float[np.ndarray, " samples"]:
        """A user's loss may be undefined for one sample, so each is given that of its batch."""
        parts = [
            self.sample_losses(outputs, chunk)
            if self.loss is None
            else np.full(chunk.size, self.mean_loss(outputs, chunk).item())
            for outputs, chunk in self._outputs(model, samples)
        ]
        return np.concatenate(parts, dtype=float)

    def evaluate(
        self,
        model: nn.Module | None,
        samples: SampleSet,
        advance: Callable[[float], None] = lambda _: None,
        *,
        interval: bool = True,
    ) -> Score:
        """None stands for the dense model, whose outputs the samples hold."""
        loss, done = 0.0, 0
        parts: list[TensorTree] = []
        for outputs, chunk in self._outputs(model, samples):
            done += chunk.size
            advance(done / samples.size)
            total_loss = self._total_loss(outputs, chunk)
            loss += total_loss / samples.size
            if self.metric == "score":
                parts.append((outputs, self.targets(chunk)))
            else:
                parts.append(self._terms(outputs, chunk, total_loss / chunk.size))
        if self.metric == "score":
            return self._user_score(parts, loss, BOOTSTRAP_DRAWS if interval else 0)
        return Score.from_terms(self.metric, np.concatenate(parts, axis=1), loss)

    @torch.no_grad()
    def _outputs(
        self, model: nn.Module | None, samples: SampleSet
    ) -> Iterator[tuple[TensorTree, Samples]]:
        """A user's loss may not be a mean over samples, so it gets as many at once as it can."""
        for chunk in self.chunks(samples) if self.loss is None else samples.buckets:
            if model is None:
                yield tree.map_tensors(torch.clone, chunk.dense_outputs), chunk
            else:
                yield self.predict(model, chunk), chunk

    def _total_loss(self, outputs: TensorTree, samples: Samples) -> float:
        is_stored = isinstance(outputs, TopK)
        return 0.0 if is_stored else samples.size * self.mean_loss(outputs, samples).item()

    def _losses_around(self, mean: float, outputs: TensorTree, samples: Samples) -> np.ndarray:
        """Each sample's loss, shifted to have `mean`, as a user's may not be a mean of them."""
        losses = self.sample_losses(outputs, samples).astype(float)
        losses = np.where(np.isfinite(losses), losses, mean)
        return losses - losses.mean() + mean if math.isfinite(mean) else np.full_like(losses, mean)

    def _terms(
        self, outputs: TensorTree, samples: Samples, mean_loss: float
    ) -> Float[np.ndarray, "2 samples"]:
        """The metric's sum and count for each sample."""
        objective, counts = self.objective, np.ones(samples.size)
        if self.metric == "negated loss":
            return np.stack([-self._losses_around(mean_loss, outputs, samples), counts])
        if isinstance(objective, Tokens):
            targets = objective.targets(samples)
            top = objective.top_k(outputs, targets)
            targets = targets.to(top.classes.device)
            hits = top.classes[..., 0] == targets
            return _sums(top.target_loss if self.metric == "perplexity" else hits, targets)
        if isinstance(objective, Classes):
            targets = self._target_classes(samples)
            return _sums(logits_of(outputs).argmax(1) == targets, targets)
        if isinstance(objective, Embeddings):
            return np.stack([objective.cosines(outputs, samples).cpu().numpy(), counts])
        return np.stack([1 - objective.distillation_loss(outputs, samples).cpu().numpy(), counts])

    def _user_score(self, parts: list[TensorTree], loss: float, draws: int) -> Score:
        """Sequences are padded to one length: outputs with 0, and class labels to be ignored."""
        score = self.score
        assert score is not None
        pair = tree.map_tensors(_concatenate_padded, *parts)
        size, deadline = len(tree.float_leaves(pair)[0]), time.monotonic() + BOOTSTRAP_SECONDS
        values = []
        with contextlib.suppress(ValueError, ArithmeticError):  # As when a draw lacks a class.
            for rows in np.random.default_rng(0).integers(size, size=(draws, size)):
                if time.monotonic() < deadline:
                    values.append(float(score(*tree.take(pair, rows))))
        resampled = np.array(values) if 0 < draws == len(values) else None
        return Score("score", float(score(*pair)), loss, resampled=resampled)

    def _target_classes(self, samples: Samples) -> Tensor:
        predicted = logits_of(samples.dense_outputs).argmax(1)
        if self.metric == "agreement":
            return predicted
        return tree.leaves(samples.labels)[0].long().reshape(predicted.shape)

    def _to_device(self, x: Tensor) -> Tensor:
        """This always copies, as some models write to their input."""
        channels_last = self.channels_last and x.ndim == 4
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return x.to(self.device, memory_format=layout, copy=True)


def _sums(values: Tensor, targets: Tensor) -> Float[np.ndarray, "2 samples"]:
    counted = targets >= 0
    both = torch.stack([values.float().where(counted, 0), counted.float()])
    return both.reshape(2, len(values), -1).sum(2).cpu().numpy().astype(float)


def _concatenate_padded(*parts: Tensor) -> Tensor:
    if parts[0].ndim < 2:
        return torch.cat(parts) if parts[0].ndim else parts[0]
    length = max(x.shape[1] for x in parts)
    fill = IGNORE_INDEX if parts[0].dtype in (torch.int32, torch.int64) else 0
    after = (0, 0) * (parts[0].ndim - 2)
    padded = [functional.pad(x, (*after, 0, length - x.shape[1]), value=fill) for x in parts]
    return torch.cat(padded)
