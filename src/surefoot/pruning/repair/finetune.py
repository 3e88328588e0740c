"""Fine-tuning: the pruned model learns to give the dense model's outputs."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.pruning import nests
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.data import Samples
from surefoot.pruning.repair.muon import Muon
from surefoot.pruning.structure.layers import MIXERS, is_depthwise
from surefoot.pruning.task import Task

WARM_UP = 0.03
ADAM_SHARE = 0.2
"""Of the rate, for biases, scales and whatever else Muon does not take."""


class Tuner:
    """The model stays in evaluation mode, as its teacher is: batch statistics only add noise."""

    def __init__(self, model: nn.Module, dense: nn.Module, task: Task, config: PruneConfig) -> None:
        self.model, self._dense, self._task, self._config = model, dense, task, config
        mixers = (m for m in model.modules() if isinstance(m, MIXERS) and not is_depthwise(m))
        matrices = {m.weight for m in mixers} & set(model.parameters())
        others = [p for p in model.parameters() if p not in matrices]
        self._muon, self._adam = Muon(matrices), torch.optim.Adam([{"params": others}])

    def step(self, batch: Samples, progress: float) -> float:
        task, inputs = self._task, batch.inputs
        if self._config.augment and task.loss is None:
            inputs = augmented(inputs)
        batch = task.with_dense(self._dense, batch._replace(inputs=inputs))
        self.model.requires_grad_(True).zero_grad()
        with torch.enable_grad():
            outputs = task.run(self.model, inputs)
            loss = task.distance(outputs, batch.dense).mean()
            if task.loss is not None:
                loss = loss + task.mean_loss(outputs, batch)
            loss.backward()
        if loss.isfinite():
            share = min(progress / WARM_UP, 0.5 + 0.5 * math.cos(math.pi * progress))
            self._adam.param_groups[0]["lr"] = ADAM_SHARE * share * self._config.learning_rate
            self._adam.step()
            self._muon.step(share * self._config.learning_rate)
        return loss.item()


def shuffled(samples: Samples, size: int) -> Iterator[Samples]:
    """Batches without end."""
    size = min(size, samples.size)
    while True:
        order = torch.randperm(samples.size)[: samples.size // size * size]
        yield from (samples.take(rows) for rows in order.split(size))


def augmented(inputs: object) -> object:
    """Images shifted, mirrored and blended in pairs; anything else as it is.

    The dense model sees the same changes, so they can never make a target wrong.
    """
    found = nests.tensors(inputs)
    if len(found) != 1 or not _is_image(found[0]):
        return inputs
    return nests.each(_augment, inputs)


def _is_image(x: Tensor) -> bool:
    return x.is_floating_point() and x.ndim == 4 and min(x.shape[2:]) >= 8


def _augment(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    room = min(height, width) // 8
    padded = functional.pad(images, (room,) * 4, "reflect")
    moves = zip(padded, torch.randint(2 * room + 1, (count, 2)).tolist(), strict=True)
    images = torch.stack(
        [x[:, top : top + height, left : left + width] for x, (top, left) in moves]
    )
    images[: count // 2] = images[: count // 2].flip(3)
    share = (torch.rand(count, 1, 1, 1) - 0.5).clamp(min=0)
    return images.lerp(images.roll(1, 0), share.to(images.device))
