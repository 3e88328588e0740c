"""Fine-tuning by knowledge distillation (Hinton et al. 2015), with the dense model as teacher."""

import math
from collections.abc import Iterable, Iterator

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from surefoot.pruning import tree
from surefoot.pruning.attention import find_heads
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.layers import ConvOrLinear, embedding_weights, is_depthwise
from surefoot.pruning.samples import Samples, SampleSet
from surefoot.pruning.task import Task
from surefoot.pruning.tree import TensorTree

WARMUP_FRACTION = 0.03
ADAM_LR_SCALE = 0.2
"""Adam trains the biases, scales and whatever else Muon does not, at this fraction of its rate."""
MUON_MOMENTUM = 0.8
LEARNING_RATE, TRANSFORMER_LEARNING_RATE = 5e-3, 1e-3


def learning_rate_for(model: nn.Module, config: PruneConfig) -> float:
    has_attention = any(map(find_heads, model.modules()))
    return config.learning_rate or (TRANSFORMER_LEARNING_RATE if has_attention else LEARNING_RATE)


class Distiller:
    """The student stays in evaluation mode, as its teacher is: batch statistics only add noise."""

    def __init__(
        self, student: nn.Module, teacher: nn.Module, task: Task, config: PruneConfig
    ) -> None:
        self.student = student
        self._teacher = teacher
        self._task = task
        self._config = config
        self._learning_rate = learning_rate_for(student, config)
        # Few of an embedding's rows are ever seen, so it is left as it is.
        self._trained = set(student.parameters()).difference(embedding_weights(student))
        matrices = self._trained.intersection(
            m.weight
            for m in student.modules()
            if isinstance(m, ConvOrLinear) and not is_depthwise(m)
        )
        others = [p for p in student.parameters() if p in self._trained and p not in matrices]
        self._muon = Muon(matrices)
        self._adam = torch.optim.Adam([{"params": others}])

    def step(self, batch: Samples, progress: float) -> float:
        """Take one gradient step, at the fraction `progress` of the schedule. Returns the loss."""
        task = self._task
        if self._config.augment and task.loss is None:
            batch = batch._replace(inputs=augment(batch.inputs))
        batch = task.with_dense_outputs(self._teacher, batch)
        for weight in self._trained:
            weight.requires_grad_(True).grad = None
        with torch.enable_grad():
            outputs = task.run(self.student, batch.inputs)
            loss = task.objective.distillation_loss(outputs, batch).mean()
            if task.loss is not None:
                loss = loss + task.mean_loss(outputs, batch)
            loss.backward()
        if loss.isfinite():
            lr_scale = min(progress / WARMUP_FRACTION, 0.5 + 0.5 * math.cos(math.pi * progress))
            self._adam.param_groups[0]["lr"] = ADAM_LR_SCALE * lr_scale * self._learning_rate
            self._adam.step()
            self._muon.step(lr_scale * self._learning_rate)
        return loss.item()


class Muon:
    """Muon (Jordan et al. 2024): momentum whose singular values are all made about equal.

    PyTorch's own takes only 2-D weights, and works in bfloat16, which most CPUs emulate. Here a
    step is also relative to each filter's norm, so one rate suits any network and BatchNorm gain.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._momenta = {weight: torch.zeros_like(weight) for weight in weights}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Move each filter by about `learning_rate` times its norm."""
        for weight, momentum in self._momenta.items():
            if weight.grad is not None:
                momentum.lerp_(weight.grad, 1 - MUON_MOMENTUM)
                nesterov = weight.grad.lerp(momentum, MUON_MOMENTUM)
                norms = weight.flatten(1).norm(dim=1, keepdim=True)
                update = orthogonalize(nesterov.flatten(1) * norms)
                update *= norms * len(update) ** 0.5 / (update.norm() + 1e-12)
                weight.sub_(update.reshape(weight.shape), alpha=learning_rate)


def orthogonalize(matrix: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    """Bring the singular values to between about 0.7 and 1.2, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = 3.4445, -4.775, 2.0315  # The coefficients of the paper's quintic.
    matrix = matrix / (matrix.norm() + 1e-30)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix


def shuffled_batches(samples: SampleSet, batch_size: int) -> Iterator[Samples]:
    """Yield batches for ever, reshuffling for each epoch. Those of sequences count tokens."""
    while True:
        batches = []
        for bucket in samples.buckets:
            size = min(max(batch_size // bucket.length, 2), bucket.size)
            order = torch.randperm(bucket.size)[: bucket.size // size * size]
            batches += [(bucket, rows) for rows in order.split(size)]
        for index in torch.randperm(len(batches)).tolist():
            bucket, rows = batches[index]
            yield bucket.take(rows)


def augment(inputs: TensorTree) -> TensorTree:
    """Apply random shifts, horizontal flips and mixup to images, and leave other inputs alone.

    The teacher sees the same augmented inputs, so they can never make a target wrong.
    """
    x, *others = tree.leaves(inputs)
    is_image = x.is_floating_point() and x.ndim == 4 and min(x.shape[2:]) >= 8
    return tree.map_tensors(_augment_images, inputs) if is_image and not others else inputs


def _augment_images(images: Float[Tensor, "batch c h w"]) -> Float[Tensor, "batch c h w"]:
    count, _, height, width = images.shape
    margin = min(height, width) // 8
    padded = functional.pad(images, (margin,) * 4, "reflect")
    crops = zip(padded, torch.randint(2 * margin + 1, (count, 2)).tolist(), strict=True)
    images = torch.stack(
        [x[:, top : top + height, left : left + width] for x, (top, left) in crops]
    )
    images[: count // 2] = images[: count // 2].flip(3)
    mixup_weight = (torch.rand(count, 1, 1, 1) - 0.5).clamp(min=0)
    return images.lerp(images.roll(1, 0), mixup_weight.to(images.device))
