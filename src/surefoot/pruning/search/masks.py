"""Different widths for every sample of one forward pass.

A mask alone predicts little of a repaired model. So each masked channel is replaced by what the
repair could recover of it: its best linear prediction from the channels that stay. In the basis
that Gram-Schmidt makes of the channels, taken best first, that prediction is again a plain mask.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.pruning.data import Samples
from surefoot.pruning.repair.refit import damped_factor
from surefoot.pruning.structure.groups import Group, Member
from surefoot.pruning.structure.layers import channel_axis, hooked
from surefoot.pruning.task import Task


class _Basis(NamedTuple):
    mean: Tensor
    into: Tensor
    back: Tensor


class Masks:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        groups: Sequence[Group],
        orders: Sequence[Tensor],
        repair: str,
        samples: Samples,
    ) -> None:
        self._model, self._task = model, task
        self._readers = [(i, member) for i, group in enumerate(groups) for member in group.readers]
        sums: dict[int, Any] = defaultdict(int)

        def note(index: int, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            x = _channels(inputs[0].movedim(channel_axis(layer), -1), self._readers[index][1])
            rows = x.flatten(0, -2)
            rows = nn.functional.pad(rows[:: len(rows) // 8192 | 1], (0, 1), value=1).double()
            sums[index] += rows.T @ rows

        with self._hooks(note):
            task.outputs(model, samples)
        self._bases = {i: _basis(sums[i], orders[self._readers[i][0]], repair) for i in sums}

    @torch.no_grad()
    def losses(self, samples: Samples, widths: np.ndarray) -> np.ndarray:
        """Of each sample, under its own row of `widths`."""
        parts, found = list(samples.chunks(self._task.chunk)), []
        rows = torch.from_numpy(widths).to(self._task.device).split([part.size for part in parts])
        for part, own in zip(parts, rows, strict=True):
            with self._hooks(partial(self._mask, own)):
                found.append(self._task.losses(self._task.run(self._model, part.inputs), part))
        return np.concatenate(found)

    def _mask(self, widths: Tensor, index: int, layer: nn.Module, inputs: tuple[Any, ...]) -> Any:
        (group, member), (mean, into, back) = self._readers[index], self._bases[index]
        whole = inputs[0].movedim(channel_axis(layer), -1)
        if len(whole) % len(widths):
            return None  # Its rows are not the samples', so it goes unmasked.
        x = _channels(whole, member)
        rows = x.reshape(len(widths), -1, len(mean))
        first = int(widths[:, group].min())
        gone = torch.arange(first, len(mean), device=x.device) >= widths[:, group, None]
        lost = (rows @ into[:, first:]).sub_(mean @ into[:, first:]).mul_(gone[:, None])
        kept = torch.addmm(rows.flatten(0, 1), lost.flatten(0, 1), back[first:], alpha=-1)
        if _is_everything(member):
            whole = kept.reshape(whole.shape)
        else:
            whole = whole.clone()
            whole[..., member.places.T] = kept.reshape(x.shape)
        return whole.movedim(-1, channel_axis(layer)), *inputs[1:]

    def _hooks(self, hook: Any) -> Any:
        layers = (self._model.get_submodule(member.layer) for _, member in self._readers)
        return hooked(x.register_forward_pre_hook(partial(hook, i)) for i, x in enumerate(layers))


def _channels(x: Tensor, member: Member) -> Tensor:
    """With the group's channels along the last axis."""
    return x if _is_everything(member) else x[..., member.places.T]


def _is_everything(member: Member) -> bool:
    return torch.equal(member.places, torch.arange(member.width)[:, None])


def _basis(sums: Tensor, order: Tensor, repair: str) -> _Basis:
    """From the sums of products of the channels and a constant 1."""
    rows, order = int(sums[-1, -1]), order.to(sums.device)
    mean = sums[-1, :-1] / rows
    factor = torch.eye(len(mean)).to(sums)
    if repair == "least-squares":
        spread = (sums[:-1, :-1] - rows * mean.outer(mean))[order[:, None], order]
        factor = damped_factor(spread, rows) / rows**0.5
    back = factor.T[:, order.argsort()]
    return _Basis((mean * (repair != "none")).float(), back.inverse().float(), back.float())
