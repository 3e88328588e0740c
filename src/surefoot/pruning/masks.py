"""The dense model with masks, which give each sample of a forward pass its own widths.

A plain mask predicts little of a repaired model. So each masked channel is replaced by what
least-squares reconstruction could recover of it: its best linear prediction from the kept
channels. In the Gram-Schmidt basis of the ranked channels, that prediction is again a plain mask.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from surefoot.pruning.context import PruningContext
from surefoot.pruning.devices import to_float64
from surefoot.pruning.layers import channel_axis, temporary_hooks
from surefoot.pruning.reconstruction import damped_cholesky
from surefoot.pruning.samples import Samples, SampleSet, token_rows
from surefoot.pruning.structure import Member

Tensors = tuple[Tensor, ...]


class MaskedModel:
    """The dense model, with masks at the inputs of every group's consumers."""

    def __init__(self, context: PruningContext) -> None:
        calibration_set = context.search_set.first(max(context.search_set.size // 8, 64))
        self._context, self._model, self._task = context, context.dense, context.task
        groups = list(enumerate(context.groups))
        self._consumers = [(i, m) for i, g in groups if not g.is_sublayer for m in g.consumers]
        self._sublayers = [(i, m) for i, g in groups if g.is_sublayer for m in g.consumers]
        grams: dict[int, Tensor] = {}

        def accumulate(index: int, layer: nn.Module, inputs: Tensors) -> None:
            _, member = self._consumers[index]
            x = token_rows(inputs[0].movedim(channel_axis(layer), -1), chunk.mask)
            rows = _group_channels(x, member).flatten(0, -2)
            stride = (len(rows) // 8192) | 1  # An even stride could stay in one column of pixels.
            rows = to_float64(nn.functional.pad(rows[::stride], (0, 1), value=1))
            grams[index] = grams.get(index, 0) + rows.T @ rows

        with torch.no_grad(), self._hook_consumers(accumulate):
            for chunk in self._task.chunks(calibration_set) if self._consumers else ():
                self._task.run(self._model, chunk.inputs)
        rankings, repair, device = context.rankings, context.config.repair, context.task.device
        self._bases = {
            index: [
                x.to(device) for x in _gram_schmidt_basis(grams[index], rankings[group], repair)
            ]
            for index, (group, _) in enumerate(self._consumers)
            if index in grams
        }

    @torch.no_grad()
    def losses(self, samples: Samples, widths: np.ndarray) -> np.ndarray:
        """The loss of each sample, under its own row of `widths`. All have the first's depth."""
        task = self._task
        chunks = list(task.chunks(samples))
        rows = torch.from_numpy(widths).to(task.device).split([chunk.size for chunk in chunks])
        losses = []
        for chunk, chunk_widths in zip(chunks, rows, strict=True):
            with self._masking(chunk_widths), self._context.bypassing(widths[0]):
                losses.append(task.sample_losses(task.run(self._model, chunk.inputs), chunk))
        return np.concatenate(losses)

    @torch.enable_grad()
    def fisher(self, samples: SampleSet, widths: np.ndarray) -> Float[np.ndarray, "samples groups"]:
        """For each sample and group, the Fisher approximation of the loss if it alone were cut.

        A gate for each sample blends in the masked values, so one backward pass serves all groups.
        """
        task, parts = self._task, [np.zeros((0, len(widths)))]
        for chunk in task.chunks(samples):
            rows = torch.from_numpy(widths).to(task.device).expand(chunk.size, -1)
            gates = torch.zeros(rows.shape, device=task.device, requires_grad=True)
            with self._masking(rows, gates):
                probe = task.fisher_probe(task.run(self._model, chunk.inputs), chunk)
            if probe.requires_grad:
                parts.append(torch.autograd.grad(probe, gates)[0].square().cpu().numpy())
        return np.concatenate(parts)

    @contextlib.contextmanager
    def _masking(self, widths: Tensor, gates: Tensor | None = None) -> Iterator[None]:
        """A sublayer's forward is replaced, as its fit to the kept inputs is cheaper than it."""
        layers = [self._model.get_submodule(member.layer) for _, member in self._sublayers]
        for index, layer in enumerate(layers):
            layer.forward = partial(self._mask_sublayer, widths, gates, index, layer.forward)
        try:
            with self._hook_consumers(partial(self._mask_channels, widths, gates)):
                yield
        finally:
            for layer in layers:
                del layer.forward

    def _mask_channels(
        self, widths: Tensor, gates: Tensor | None, index: int, layer: nn.Module, args: Tensors
    ) -> Tensors | None:
        group, member = self._consumers[index]
        mean, to_basis, from_basis = self._bases[index]
        x = args[0].movedim(channel_axis(layer), -1)
        if len(x) % len(widths):
            return None  # Its rows are not the samples, so it is not masked.
        channels = _group_channels(x, member)
        rows = channels.reshape(len(widths), -1, len(mean))
        first = int(widths[:, group].min())  # Every sample keeps the channels before this one.
        removed = torch.arange(first, len(mean), device=x.device) >= widths[:, group, None]
        lost = (rows.detach() @ to_basis[:, first:]).sub_(mean @ to_basis[:, first:])
        lost = lost.mul_(removed[:, None]) if gates is None else lost * gates[:, group, None, None]
        masked = torch.addmm(rows.flatten(0, 1), lost.flatten(0, 1), from_basis[first:], alpha=-1)
        if _spans_layer(member):
            x = masked.reshape(x.shape)
        else:
            x = x.clone()
            x[..., member.indices.T] = masked.reshape(channels.shape)
        return x.movedim(-1, channel_axis(layer)), *args[1:]

    def _mask_sublayer(
        self,
        widths: Tensor,
        gates: Tensor | None,
        index: int,
        forward: Callable[[Tensor], Tensor],
        x: Tensor,
    ) -> Tensor:
        group, member = self._sublayers[index]
        if (counts := _by_row(widths[:, group], x)) is None:
            return forward(x)
        counts = counts * member.indices.shape[1]
        if (fit := self._context.importance.fits.get(member.layer)) is not None:
            masked = fit.outputs(x.detach(), counts)
        else:
            ranks = member.indices[self._context.rankings[group]].flatten().argsort().to(x.device)
            masked = forward(x.detach() * (ranks < counts[..., None]))
        if gates is None or (gate := _by_row(gates[:, group], x)) is None:
            return masked
        dense = forward(x)
        return dense + gate[..., None] * (masked - dense.detach())

    def _hook_consumers(
        self, hook: Callable[[int, nn.Module, Tensors], Tensors | None]
    ) -> AbstractContextManager[None]:
        return temporary_hooks(
            self._model.get_submodule(member.layer).register_forward_pre_hook(partial(hook, index))
            for index, (_, member) in enumerate(self._consumers)
        )


def _by_row(by_sample: Tensor, x: Tensor) -> Tensor | None:
    """A value for each sample, to broadcast against the rows of `x`; None if they do not match."""
    if x.ndim > 2 and len(x) != len(by_sample) == x.shape[1]:  # The sequence comes first.
        return by_sample.reshape((1, -1) + (1,) * (x.ndim - 3))
    if len(x) % len(by_sample):
        return None
    repeated = by_sample.repeat_interleave(len(x) // len(by_sample))
    return repeated.reshape((-1,) + (1,) * (x.ndim - 2))


def _group_channels(x: Tensor, member: Member) -> Tensor:
    """Select the group's channels along the last axis."""
    return x if _spans_layer(member) else x[..., member.indices.T]


def _spans_layer(member: Member) -> bool:
    return torch.equal(member.indices, torch.arange(member.width)[:, None])


def _gram_schmidt_basis(gram: Tensor, ranking: Tensor, repair: str) -> Tensors:
    """The mean, and the maps to and from the basis. `gram` ends with a constant channel of 1."""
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
    return mean.float(), from_basis.inverse().float(), from_basis.float()
