"""What the model is for: how to run it, what its loss is, and how its accuracy is measured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self, SupportsFloat, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.base.errors import InputError
from surefoot.pruning import tree
from surefoot.pruning.data import Samples
from surefoot.pruning.tree import TensorTree

TEMPERATURE = 4.0
"""It softens a classifier's outputs, which are nearly certain on the data that trained it."""

ForwardFn: TypeAlias = Callable[[nn.Module, TensorTree], TensorTree]
MetricFn: TypeAlias = Callable[[TensorTree, TensorTree], SupportsFloat]
"""A loss or a score, as a function of the outputs and the labels."""
CostFn: TypeAlias = Callable[[nn.Module], float]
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
    """The number of samples in one forward pass."""
    num_classes: int = 0
    """It is 0 unless the model is a classifier, whose one output has classes on its second axis."""
    labelled: bool = False
    variances: tuple[float, ...] = ()
    """The variance of each output of the dense model."""

    def run(self, model: nn.Module, inputs: TensorTree) -> TensorTree:
        return self.call(model, tree.map_tensors(self._to_device, inputs))

    def run_example(self, model: nn.Module) -> TensorTree:
        return self.run(model, self.example.inputs)

    def call(self, model: nn.Module, inputs: TensorTree) -> TensorTree:
        if self.forward is not None:
            return self.forward(model, inputs)
        if isinstance(inputs, Mapping):
            return model(**inputs)
        return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)

    @torch.no_grad()
    def predict(self, model: nn.Module, samples: Samples) -> TensorTree:
        chunks = samples.chunks(self.chunk_size)
        return tree.concatenate([self.run(model, chunk.inputs) for chunk in chunks])

    def with_dense_outputs(self, dense: nn.Module, samples: Samples) -> Samples:
        labels = tree.map_tensors(lambda x: x.to(self.device), samples.labels)
        return Samples(samples.inputs, labels, self.predict(dense, samples))

    def inferred_from(self, samples: Samples) -> Self:
        """Infer from the dense outputs whether the model is a classifier, and their variances."""
        outputs = tree.float_leaves(samples.dense_outputs)
        labels = tree.leaves(samples.labels)
        check_finite(outputs)
        logits = outputs[0]
        if len(outputs) > 1 or logits.ndim < 2 or logits.shape[1] < 2:
            is_classifier = False
        elif labels:
            one_integer_label = len(labels) == 1 and not labels[0].is_floating_point()
            is_classifier = one_integer_label and labels[0].numel() == logits[:, 0].numel()
        else:
            is_classifier = logits.ndim == 2
        return replace(
            self,
            num_classes=logits.shape[1] if is_classifier else 0,
            labelled=bool(labels),
            variances=tuple(max(x.var(0).mean().item(), 1e-12) for x in outputs),
        )

    def distillation_loss(self, outputs: TensorTree, dense_outputs: TensorTree) -> Tensor:
        """For each sample, the KL divergence or the squared error from the dense outputs."""
        student, teacher = tree.float_leaves(outputs), tree.float_leaves(dense_outputs)
        if not self.num_classes:
            triples = zip(student, teacher, self.variances, strict=True)
            errors = [_mean_per_sample((a - b) ** 2) / variance for a, b, variance in triples]
            return torch.stack(errors).mean(0)
        log_q, log_p = (functional.log_softmax(x[0] / TEMPERATURE, 1) for x in (student, teacher))
        kl = functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)
        # Without labels they may not be logits, and a softmax does not see a constant shift.
        shift_error = 0 if self.labelled else (student[0] - teacher[0]).mean(1) ** 2 / 2
        return TEMPERATURE**2 * _mean_per_sample(kl) + shift_error

    def fisher_probe(self, outputs: TensorTree) -> Tensor:
        """A random projection whose gradient's covariance is `distillation_loss`'s curvature."""
        values = tree.float_leaves(outputs)
        if self.num_classes:
            log_p = functional.log_softmax(values[0] / TEMPERATURE, 1)
            return (log_p * log_p.detach().exp().sqrt() * torch.randn_like(log_p)).sum()
        pairs = zip(values, self.variances, strict=True)
        scaled = (x / (variance * x[0].numel()) ** 0.5 for x, variance in pairs)
        return torch.stack([(x * torch.randn_like(x)).sum() for x in scaled]).sum()

    def mean_loss(self, outputs: TensorTree, samples: Samples) -> Tensor:
        if self.loss is None:
            return self.distillation_loss(outputs, samples.dense_outputs).mean()
        return torch.as_tensor(self.loss(outputs, self.targets(samples))).mean()

    def sample_losses(self, outputs: TensorTree, samples: Samples) -> np.ndarray:
        """The loss of each sample. A user's loss may be a mean, so it gets them one at a time."""
        if self.loss is None:
            return self.distillation_loss(outputs, samples.dense_outputs).cpu().numpy()
        rows = (slice(row, row + 1) for row in range(samples.size))
        losses = (self.mean_loss(tree.take(outputs, row), samples.take(row)) for row in rows)
        return np.array([float(loss) for loss in losses])

    def taylor_loss(self, outputs: TensorTree, samples: Samples) -> Tensor:
        """A loss that has a gradient at the dense model, where `distillation_loss` is flat."""
        if self.loss is not None:
            return self.mean_loss(outputs, samples)
        if self.num_classes and self.labelled and self.score is None:
            logits = tree.float_leaves(outputs)[0]
            return functional.cross_entropy(logits, self._target_classes(samples))
        return self.fisher_probe(outputs)

    @property
    def metric(self) -> str:
        if self.score is not None:
            return "score"
        if self.num_classes and (self.labelled or self.loss is None):
            return "accuracy" if self.labelled else "agreement"
        return "fidelity" if self.loss is None else "negated loss"

    def accuracy(self, outputs: TensorTree, samples: Samples) -> float:
        """The value of `metric`, for which higher is better."""
        if self.score is not None:
            return float(self.score(outputs, self.targets(samples)))
        if self.metric in ("accuracy", "agreement"):
            classes = self._target_classes(samples)
            correct = tree.float_leaves(outputs)[0].argmax(1) == classes
            return correct[classes >= 0].double().mean().item()
        loss = self.mean_loss(outputs, samples).item()
        return 1 - loss if self.metric == "fidelity" else -loss

    def targets(self, samples: Samples) -> TensorTree:
        return samples.labels if self.labelled else samples.dense_outputs

    def _target_classes(self, samples: Samples) -> Tensor:
        predicted = tree.float_leaves(samples.dense_outputs)[0].argmax(1)
        if not self.labelled:
            return predicted
        return tree.leaves(samples.labels)[0].long().reshape(predicted.shape)

    def _to_device(self, x: Tensor) -> Tensor:
        """This always copies, as some models write to their input."""
        channels_last = self.channels_last and x.ndim == 4
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return x.to(self.device, memory_format=layout, copy=True)


def check_finite(outputs: list[Tensor]) -> None:
    if not all(x.isfinite().all() for x in outputs):
        raise InputError(
            "The model's outputs are not finite. Check its weights and inputs; if it masks with "
            "-inf, clamp that with forward=."
        )


def _mean_per_sample(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).mean(1)
