"""A model's parameters, MACs and time, as functions of its groups' widths."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import nn

from surefoot.pruning import layers
from surefoot.pruning.blocks import Stack
from surefoot.pruning.counting import ModelStats
from surefoot.pruning.structure import Group

PARAMS, MACS, NANOSECONDS = range(3)


class CostModel:
    """Each cost scales with the kept fraction of its layer's inputs times that of its outputs.

    With a `stack`, the last width is the depth, and all that is in a removed block costs nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[Group],
        stats: ModelStats,
        stack: Stack | None = None,
        module_seconds: Mapping[str, float] | None = None,
    ) -> None:
        self.sizes = np.array([group.size for group in groups])
        self.has_depth = stack is not None
        # For each side of a layer, the fraction of it that one channel of each group makes up.
        fractions: dict[tuple[str, str], np.ndarray] = {}
        for index, group in enumerate(groups):
            for member in group.members if group.kind != "blocks" else ():
                key = (member.layer, "in" if member.side == "in" else "out")
                row = fractions.setdefault(key, np.zeros(len(groups)))
                row[index] += member.indices.shape[1] / member.width
        terms: dict[tuple[str | None, str], np.ndarray] = {}

        def add(scaled_by_inputs: bool, name: str, column: int, cost: float) -> None:
            key = (name if scaled_by_inputs else None, name)
            terms.setdefault(key, np.zeros(3 if module_seconds else 2))[column] += cost

        for name, parameter in model.named_parameters():
            layer, _, kind = name.rpartition(".")
            is_own = kind in ("weight", "bias") or layers.is_custom_norm(model.get_submodule(layer))
            is_bare = (name, "out") in fractions or not is_own
            add(kind == "weight", name if is_bare else layer, PARAMS, parameter.numel())
        for name, macs in stats.module_macs.items():
            add(True, name, MACS, macs)
        for name, seconds in (module_seconds or {}).items():
            add(True, name, NANOSECONDS, 1e9 * seconds)
        unpruned = np.zeros(len(groups))
        self._inputs = np.array([fractions.get((n or "", "in"), unpruned) for n, _ in terms])
        self._outputs = np.array([fractions.get((n, "out"), unpruned) for _, n in terms])
        self._costs = np.array(list(terms.values()))
        self.dense = np.rint(self._costs.sum(0))

        def blocks_of(names: Sequence[str]) -> np.ndarray:
            found = (stack.block_of(name) if stack else None for name in names)
            return np.array([-1 if block is None else block for block in found])

        self._term_blocks = blocks_of([name for _, name in terms])
        self._group_blocks = blocks_of([group.name for group in groups])
        self.rank_blocks(np.arange(len(stack.blocks) if stack else 0))

    def rank_blocks(self, ranking: np.ndarray) -> None:
        """A depth keeps the first blocks of `ranking`."""
        self.block_ranking = ranking
        self._block_ranks = np.append(ranking.argsort(), -1)  # The last is for what is in no block.

    def is_present(self, depth: np.ndarray) -> np.ndarray:
        """For depths of shape (...), whether each group's block is kept: (..., groups)."""
        return self._block_ranks[self._group_blocks] < np.asarray(depth)[..., None]

    def __call__(self, widths: np.ndarray) -> np.ndarray:
        """Map widths of shape (..., groups) to costs of shape (..., columns)."""
        removed = self.sizes - widths
        kept = (1 - removed @ self._inputs.T) * (1 - removed @ self._outputs.T)
        if self.has_depth:
            kept = kept * np.clip(widths[..., -1:] - self._block_ranks[self._term_blocks], 0, 1)
        return np.rint(self.dense - (1 - kept) @ self._costs)
