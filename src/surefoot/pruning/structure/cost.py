"""Parameters and multiply-accumulates (MACs): counted on a model, and predicted for any widths."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.pruning import tree
from surefoot.pruning.structure import layers
from surefoot.pruning.structure.groups import Group
from surefoot.pruning.structure.layers import ConvOrLinear, RunModel, temporary_hooks


class ModelStats(NamedTuple):
    """A model's size, and the work in the forward pass of one sample."""

    params: int
    layer_macs: dict[str, int]
    """The MACs of each convolution and linear layer, in the order in which they first run."""
    output_sizes: list[int]
    """How many numbers each call of those layers returns."""
    fixed_macs: list[int]
    """The MACs of the weights in attention and recurrent layers, which are never pruned."""

    @property
    def macs(self) -> int:
        return sum(self.layer_macs.values()) + sum(self.fixed_macs)

    @property
    def largest_activation_bytes(self) -> int:
        return 4 * max(self.output_sizes)

    @property
    def seconds(self) -> float:
        """A rough time on two cores. Unlike a measured one, it gives every run the same plan."""
        return self.macs / 8e10 + sum(self.output_sizes) / 1e9 + 1e-5


@torch.no_grad()
def model_stats(model: nn.Module, run: RunModel, batch_size: int) -> ModelStats:
    """Count the work in one call of `run`, which passes `batch_size` samples through the model."""
    params = sum(p.numel() for p in model.parameters())
    stats = ModelStats(params, layer_macs={}, output_sizes=[], fixed_macs=[])

    def count(name: str, layer: ConvOrLinear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if layers.is_transposed(layer):
            positions = inputs[0].numel() // layers.width(layer, "in")
        else:
            positions = output.numel() // layers.width(layer, "out")
        macs = layer.weight.numel() * positions // batch_size
        stats.layer_macs[name] = stats.layer_macs.get(name, 0) + macs
        stats.output_sizes.append(output.numel() // batch_size)

    def count_fixed(
        layer: nn.RNNBase | nn.MultiheadAttention, args: object, kwargs: object
    ) -> None:
        x, *others = tree.float_leaves((args, kwargs))
        if isinstance(layer, nn.RNNBase):
            weights = sum(p.numel() for p in layer.parameters() if p.ndim == 2)
            macs = weights * x.numel() // layer.input_size
        else:  # Attention projects its queries, keys, values and output.
            macs = layer.embed_dim * sum(y.numel() for y in (x, *others[:2], x))
        stats.fixed_macs.append(macs // batch_size)

    prunable = ((n, m) for n, m in model.named_modules() if isinstance(m, ConvOrLinear))
    fixed = (m for m in model.modules() if isinstance(m, nn.RNNBase | nn.MultiheadAttention))
    with (
        temporary_hooks(m.register_forward_hook(partial(count, name)) for name, m in prunable),
        temporary_hooks(m.register_forward_pre_hook(count_fixed, with_kwargs=True) for m in fixed),
    ):
        run(model)
    return stats


class CostModel:
    """Each tensor's cost scales with the kept fraction of its inputs times that of its outputs."""

    def __init__(self, model: nn.Module, groups: Sequence[Group], stats: ModelStats) -> None:
        self.sizes = np.array([group.size for group in groups])
        self.dense = np.array([stats.params, stats.macs], float)
        # For each side of a layer, the fraction of it that one channel of each group makes up.
        fractions: dict[tuple[str, str], np.ndarray] = {}
        for index, group in enumerate(groups):
            for member in group.members:
                key = (member.layer, "in" if member.side == "in" else "out")
                row = fractions.setdefault(key, np.zeros(len(groups)))
                row[index] += member.indices.shape[1] / member.width
        unpruned = np.zeros(len(groups))
        inputs, outputs, costs = [], [], []
        for name, parameter in model.named_parameters():
            layer, _, kind = name.rpartition(".")
            is_weight = kind == "weight"
            is_bare = (name, "out") in fractions or kind not in ("weight", "bias")
            inputs.append(fractions.get((layer, "in"), unpruned) if is_weight else unpruned)
            outputs.append(fractions.get((name if is_bare else layer, "out"), unpruned))
            costs.append((parameter.numel(), stats.layer_macs.get(layer, 0) if is_weight else 0))
        self._inputs, self._outputs, self._costs = map(np.array, (inputs, outputs, costs))

    def __call__(self, widths: np.ndarray) -> np.ndarray:
        """Map widths of shape (..., groups) to parameters and MACs, of shape (..., 2)."""
        removed = self.sizes - widths
        kept = (1 - removed @ self._inputs.T) * (1 - removed @ self._outputs.T)
        return np.rint(self.dense - (1 - kept) @ self._costs)
