"""Parameters and multiply-accumulates: counted on a model, and foretold for any widths."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.pruning import nests
from surefoot.pruning.structure import layers
from surefoot.pruning.structure.groups import Group
from surefoot.pruning.structure.twin import Run


class Census(NamedTuple):
    """What one sample's forward pass involves."""

    params: int
    layer_macs: dict[str, int]
    """Of each convolution and linear layer, in the order in which they first run."""
    outputs: list[int]
    """How many numbers each of those calls returns."""
    fixed_macs: list[int]
    """Of the weights in attention and recurrent layers, which are never cut."""

    @property
    def macs(self) -> int:
        return sum(self.layer_macs.values()) + sum(self.fixed_macs)

    @property
    def seconds(self) -> float:
        """A rough time on two cores. Unlike a measured one, it gives every run the same plan."""
        return self.macs / 8e10 + sum(self.outputs) / 1e9 + 1e-5


@torch.no_grad()
def count(model: nn.Module, run: Run, samples: int) -> Census:
    """`run` passes so many `samples` through the model."""
    census = Census(sum(p.numel() for p in model.parameters()), {}, [], [])

    def note(name: str, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        side, x = ("in", inputs[0]) if getattr(layer, "transposed", False) else ("out", output)
        uses = x.numel() // layers.width(layer, side)
        macs = layer.weight.numel() * uses // samples
        census.layer_macs[name] = census.layer_macs.get(name, 0) + macs
        census.outputs.append(output.numel() // samples)

    def note_fixed(layer: Any, args: Any, kwargs: Any) -> None:
        x, *others = nests.floats((args, kwargs))
        if isinstance(layer, nn.RNNBase):
            weights = sum(p.numel() for p in layer.parameters() if p.ndim == 2)
            macs = weights * x.numel() // layer.input_size
        else:  # It projects queries, keys, values and its output.
            macs = layer.embed_dim * sum(y.numel() for y in (x, *others[:2], x))
        census.fixed_macs.append(macs // samples)

    mixers = ((n, m) for n, m in model.named_modules() if isinstance(m, layers.MIXERS))
    fixed = (m for m in model.modules() if isinstance(m, nn.RNNBase | nn.MultiheadAttention))
    with (
        layers.hooked(layer.register_forward_hook(partial(note, name)) for name, layer in mixers),
        layers.hooked(m.register_forward_pre_hook(note_fixed, with_kwargs=True) for m in fixed),
    ):
        run(model)
    return census


class CostModel:
    """Each tensor shrinks by the share that is left of its inputs, times that of its outputs."""

    def __init__(self, model: nn.Module, groups: Sequence[Group], census: Census) -> None:
        self.sizes = np.array([group.size for group in groups])
        lost: dict[tuple[str, str], np.ndarray] = {}
        """The share of a side that goes with one channel of each group."""
        for index, group in enumerate(groups):
            for member in group.members:
                key = member.layer, "in" if member.side == "in" else "out"
                row = lost.setdefault(key, np.zeros(len(groups)))
                row[index] += member.places.shape[1] / member.width
        none, terms = np.zeros(len(groups)), []
        for name, parameter in model.named_parameters():
            layer, _, leaf = name.rpartition(".")
            shrinks = leaf in ("weight", "bias")
            outputs = lost.get((name, "out"), lost.get((layer, "out"), none) if shrinks else none)
            inputs = lost.get((layer, "in"), none) if leaf == "weight" else none
            macs = census.layer_macs.get(layer, 0) if leaf == "weight" else 0
            terms.append((inputs, outputs, (parameter.numel(), macs)))
        self._inputs, self._outputs, self._amounts = map(np.array, zip(*terms, strict=True))
        self.dense = np.array([census.params, census.macs], float)

    def __call__(self, widths: np.ndarray) -> np.ndarray:
        """Parameters and MACs, along a last axis that replaces that of the groups."""
        dropped = self.sizes - widths
        kept = (1 - dropped @ self._inputs.T) * (1 - dropped @ self._outputs.T)
        return np.rint(self.dense - (1 - kept) @ self._amounts)
