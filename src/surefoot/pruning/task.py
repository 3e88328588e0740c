"""What the model is for: how to run it, what counts as a loss, and what as accuracy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.base.errors import InputError
from surefoot.pruning import nests
from surefoot.pruning.data import Samples

TEMPERATURE = 4.0
"""Softens a classifier's outputs, which are nearly certain on the data that trained it."""


@dataclass(frozen=True)
class Task:
    forward: Callable[[nn.Module, Any], Any] | None = None
    loss: Callable[[Any, Any], Tensor] | None = None
    score: Callable[[Any, Any], Any] | None = None
    device: torch.device | str = "cpu"
    channels_last: bool = False
    chunk: int = 16
    """Samples in one forward pass."""
    classes: int = 0
    """Of a classifier, whose one output has a class on its second axis."""
    labelled: bool = False
    variances: tuple[float, ...] = ()
    """Of each dense output."""

    def run(self, model: nn.Module, inputs: Any) -> Any:
        return self.call(model, nests.each(self._place, inputs))

    def call(self, model: nn.Module, inputs: Any) -> Any:
        if self.forward is not None:
            return self.forward(model, inputs)
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)

    @torch.no_grad()
    def outputs(self, model: nn.Module, samples: Samples) -> Any:
        return nests.join([self.run(model, part.inputs) for part in samples.chunks(self.chunk)])

    def with_dense(self, model: nn.Module, samples: Samples) -> Samples:
        labels = nests.each(lambda x: x.to(self.device), samples.labels)
        return Samples(samples.inputs, labels, self.outputs(model, samples))

    def fitted_to(self, samples: Samples) -> Self:
        """Learn from the dense outputs whether this is a classifier, and their scale."""
        outputs, labels = nests.floats(samples.dense), nests.tensors(samples.labels)
        check_finite(outputs)
        shape = outputs[0].shape
        scores = len(outputs) == 1 and len(shape) > 1 and shape[1] > 1
        if labels:
            places = outputs[0][:, 0].numel() if scores else -1
            whole = len(labels) == 1 and not labels[0].is_floating_point()
            classifies = whole and labels[0].numel() == places
        else:
            classifies = scores and len(shape) == 2
        variances = tuple(max(x.var(0).mean().item(), 1e-12) for x in outputs)
        classes = shape[1] * classifies
        return replace(self, classes=classes, labelled=bool(labels), variances=variances)

    def check_labels(self, samples: Samples, name: str) -> None:
        if self.classes and self.labelled and not (self.loss or self.score):
            labels = nests.tensors(samples.labels)[0].long()
            wrong = labels[(labels < 0) | (labels >= self.classes)]
            wrong = wrong[wrong != -100]
            if len(wrong):
                raise InputError(
                    f"{name} holds the label {wrong[0].item()}, which is out of range: the model "
                    f"has {self.classes} classes, numbered 0 to {self.classes - 1}. "
                    "Renumber the labels, and give -100 to those to pass over."
                )

    def distance(self, outputs: Any, dense: Any) -> Tensor:
        """From the dense model's outputs, for each sample: a KL divergence or a squared error."""
        ours, theirs = nests.floats(outputs), nests.floats(dense)
        if self.classes:
            own, wanted = (functional.log_softmax(x[0] / TEMPERATURE, 1) for x in (ours, theirs))
            gaps = functional.kl_div(own, wanted, reduction="none", log_target=True).sum(1)
            # With no labels they may not be class scores, and a softmax is blind to their level.
            level = 0 if self.labelled else (ours[0] - theirs[0]).mean(1) ** 2 / 2
            return TEMPERATURE**2 * _by_sample(gaps) + level
        errors = zip(ours, theirs, self.variances, strict=True)
        return torch.stack([_by_sample((a - b) ** 2) / scale for a, b, scale in errors]).mean(0)

    def probe(self, outputs: Any) -> Tensor:
        """A random sum whose gradient's covariance is the curvature of `distance`."""
        ours = nests.floats(outputs)
        if self.classes:
            logs = functional.log_softmax(ours[0] / TEMPERATURE, 1)
            return (logs * logs.detach().exp().sqrt() * torch.randn_like(logs)).sum()
        scaled = (x / (v * x[0].numel()) ** 0.5 for x, v in zip(ours, self.variances, strict=True))
        return torch.stack([(x * torch.randn_like(x)).sum() for x in scaled]).sum()

    def mean_loss(self, outputs: Any, samples: Samples) -> Tensor:
        if self.loss is None:
            return self.distance(outputs, samples.dense).mean()
        return torch.as_tensor(self.loss(outputs, self.truth(samples))).mean()

    def losses(self, outputs: Any, samples: Samples) -> np.ndarray:
        """One for each sample. A user's loss may be a mean, so it gets them one at a time."""
        if self.loss is None:
            return self.distance(outputs, samples.dense).cpu().numpy()
        rows = (slice(row, row + 1) for row in range(samples.size))
        return np.array([float(self.mean_loss(*nests.take((outputs, samples), r))) for r in rows])

    def slope(self, outputs: Any, samples: Samples) -> Tensor:
        """A loss with a gradient at the dense model, where `distance` is flat."""
        if self.loss is not None:
            return self.mean_loss(outputs, samples)
        if self.classes and self.labelled and self.score is None:
            return functional.cross_entropy(nests.floats(outputs)[0], self._classes(samples))
        return self.probe(outputs)

    @property
    def metric(self) -> str:
        if self.score is not None:
            return "score"
        if self.classes and (self.labelled or self.loss is None):
            return "accuracy" if self.labelled else "agreement"
        return "fidelity" if self.loss is None else "negated loss"

    def accuracy(self, outputs: Any, samples: Samples) -> float:
        """By `metric`; higher is better."""
        if self.score is not None:
            return float(self.score(outputs, self.truth(samples)))
        if self.metric in ("accuracy", "agreement"):
            wanted = self._classes(samples)
            right = nests.floats(outputs)[0].argmax(1) == wanted
            return right[wanted >= 0].double().mean().item()
        loss = self.mean_loss(outputs, samples).item()
        return 1 - loss if self.metric == "fidelity" else -loss

    def truth(self, samples: Samples) -> Any:
        return samples.labels if self.labelled else samples.dense

    def _classes(self, samples: Samples) -> Tensor:
        likeliest = nests.floats(samples.dense)[0].argmax(1)
        if not self.labelled:
            return likeliest
        return nests.tensors(samples.labels)[0].long().reshape(likeliest.shape)

    def _place(self, x: Tensor) -> Tensor:
        """Always a copy, as some models write to their input."""
        last = self.channels_last and x.ndim == 4
        layout = torch.channels_last if last else torch.contiguous_format
        return x.to(self.device, memory_format=layout, copy=True)


def check_finite(outputs: list[Tensor]) -> None:
    if not all(x.isfinite().all() for x in outputs):
        raise InputError(
            "The model's outputs are not finite. Check its weights and inputs; if it masks with "
            "-inf, clamp that with forward=."
        )


def _by_sample(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).mean(1)
