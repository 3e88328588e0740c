"""Simulating pruning by masks, with different widths for every sample of one forward pass.

A plain mask predicts little of a repaired model. So each masked channel is replaced by what
least-squares reconstruction could recover of it: its best linear prediction from the kept
channels. In the Gram-Schmidt basis of the ranked channels, that prediction is again a plain mask.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.pruning.data import Samples
from surefoot.pruning.reconstruction import damped_cholesky
from surefoot.pruning.structure.groups import Group, Member
from surefoot.pruning.structure.layers import channel_axis, temporary_hooks
from surefoot.pruning.task import Task

Inputs = tuple[Tensor, ...]


class _Basis(NamedTuple):
    mean: Tensor
    to_basis: Tensor
    from_basis: Tensor


class MaskedModel:
    """The dense model, with masks at the inputs of every group's consumers."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        groups: Sequence[Group],
        rankings: Sequence[Tensor],
        repair: str,
        calibration_set: Samples,
    ) -> None:
        self._model = model
        self._task = task
        self._consumers = [(i, m) for i, group in enumerate(groups) for m in group.consumers]
        grams: dict[int, Tensor] = {}

        def accumulate(index: int, layer: nn.Module, inputs: Inputs) -> None:
            _, member = self._consumers[index]
            x = _group_channels(inputs[0].movedim(channel_axis(layer), -1), member)
            rows = x.flatten(0, -2)
            stride = (len(rows) // 8192) | 1  # An even stride could stay in one column of pixels.
            rows = nn.functional.pad(rows[::stride], (0, 1), value=1).double()
            grams[index] = grams.get(index, 0) + rows.T @ rows

        with self._hook_consumers(accumulate):
            task.predict(model, calibration_set)
        self._bases = {
            index: _gram_schmidt_basis(grams[index], rankings[group], repair)
            for index, (group, _) in enumerate(self._consumers)
            if index in grams
        }

    @torch.no_grad()
    def losses(self, samples: Samples, widths: np.ndarray) -> np.ndarray:
        """The loss of each sample, under its own row of `widths`."""
        task = self._task
        chunks = list(samples.chunks(task.chunk_size))
        rows = torch.from_numpy(widths).to(task.device).split([chunk.size for chunk in chunks])
        losses = []
        for chunk, chunk_widths in zip(chunks, rows, strict=True):
            with self._hook_consumers(partial(self._mask, chunk_widths)):
                losses.append(task.sample_losses(task.run(self._model, chunk.inputs), chunk))
        return np.concatenate(losses)

    def _mask(self, widths: Tensor, index: int, layer: nn.Module, inputs: Inputs) -> Inputs | None:
        group, member = self._consumers[index]
        mean, to_basis, from_basis = self._bases[index]
        x = inputs[0].movedim(channel_axis(layer), -1)
        if len(x) % len(widths):
            return None  # Its rows are not the samples, so it is not masked.
        channels = _group_channels(x, member)
        rows = channels.reshape(len(widths), -1, len(mean))
        first = int(widths[:, group].min())  # Every sample keeps the channels before this one.
        removed = torch.arange(first, len(mean), device=x.device) >= widths[:, group, None]
        lost = (rows @ to_basis[:, first:]).sub_(mean @ to_basis[:, first:]).mul_(removed[:, None])
        masked = torch.addmm(rows.flatten(0, 1), lost.flatten(0, 1), from_basis[first:], alpha=-1)
        if _spans_layer(member):
            x = masked.reshape(x.shape)
        else:
            x = x.clone()
            x[..., member.indices.T] = masked.reshape(channels.shape)
        return x.movedim(-1, channel_axis(layer)), *inputs[1:]

    def _hook_consumers(
        self, hook: Callable[[int, nn.Module, Inputs], Inputs | None]
    ) -> AbstractContextManager[None]:
        return temporary_hooks(
            self._model.get_submodule(member.layer).register_forward_pre_hook(partial(hook, index))
            for index, (_, member) in enumerate(self._consumers)
        )


def _group_channels(x: Tensor, member: Member) -> Tensor:
    """Select the group's channels along the last axis."""
    return x if _spans_layer(member) else x[..., member.indices.T]


def _spans_layer(member: Member) -> bool:
    return torch.equal(member.indices, torch.arange(member.width)[:, None])


def _gram_schmidt_basis(gram: Tensor, ranking: Tensor, repair: str) -> _Basis:
    """`gram` is the Gram matrix of the channels and, last, of a constant 1."""
    rows = int(gram[-1, -1])
    ranking = ranking.to(gram.device)
    mean = gram[-1, :-1] / rows
    if repair == "least-squares":
        scatter = (gram[:-1, :-1] - rows * mean.outer(mean))[ranking[:, None], ranking]
        factor = damped_cholesky(scatter, rows) / rows**0.5
    else:
        factor = torch.eye(len(mean)).to(gram)
    if repair == "none":  # Nothing replaces a removed channel, not even its mean.
        mean = torch.zeros_like(mean)
    from_basis = factor.T[:, ranking.argsort()]
    return _Basis(mean.float(), from_basis.inverse().float(), from_basis.float())
