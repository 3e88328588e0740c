"""All that can be pruned in a model, and the reason for all that cannot."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import nn

from surefoot.base.errors import InputError
from surefoot.pruning import dependencies, layers, lockstep, pretrained, reconstruction
from surefoot.pruning.blocks import Stack
from surefoot.pruning.budget import Restriction
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.counting import ModelStats
from surefoot.pruning.layers import RunModel
from surefoot.pruning.structure import Group
from surefoot.pruning.transformer import Transformer, find_transformer


class Structure(NamedTuple):
    groups: list[Group]
    """In the order in which they run, and then any stack of blocks."""
    skipped: dict[str, str]
    restrictions: list[Restriction]
    transformer: Transformer
    refit_points: list[reconstruction.RefitPoint]
    lockstep_points: list[lockstep.LockstepPoint] | None
    """For transformers and padded sequences, these take the place of `refit_points`."""

    @property
    def stack(self) -> Stack | None:
        return self.transformer.stack

    @property
    def refittable(self) -> set[str]:
        return {point.layer for point in self.refit_points}

    @property
    def in_lockstep(self) -> bool:
        return self.lockstep_points is not None


@torch.enable_grad()
def discover(
    model: nn.Module,
    original: nn.Module,
    run: RunModel,
    stats: ModelStats,
    config: PruneConfig,
    ignored: Container[str],
    *,
    has_padding: bool,
) -> Structure:
    """`model` is the working copy. It is unfrozen meanwhile, as autograd's graph is read."""
    transformer = find_transformer(model, run, config.structures, ignored, config.min_ratio)
    model.requires_grad_(True)
    others = [name for name in stats.layer_shapes if name not in transformer.layers]
    if "channels" in config.structures and not config.hf_compatible:
        channels, skipped = dependencies.find_groups(
            model, run, others, ignored, config.min_ratio, transformer.attention
        )
    else:
        unasked = "structures does not include channels"
        channels = []
        skipped = dict.fromkeys(
            others, pretrained.NOT_STATABLE if config.hf_compatible else unasked
        )
    refit_points = reconstruction.find_refit_points(model, run)
    consumers = (model.get_submodule(m.layer) for group in channels for m in group.consumers)
    lockstep_points = None
    if has_padding or (transformer.layers and all(isinstance(m, nn.Linear) for m in consumers)):
        refittable = [point.layer for point in refit_points]
        lockstep_points = lockstep.find_points(model, run, refittable, transformer)
    model.requires_grad_(False)

    order = {name: index for index, name in enumerate(stats.layer_shapes)}

    def position(group: Group) -> int:
        first = group.consumers[0].layer if group.kind == "heads" else group.name
        return order.get(first, len(order))

    groups, restrictions = sorted(channels + transformer.groups, key=position), list[Restriction]()
    skipped = transformer.skipped | skipped | _other_layers(model, stats, transformer)
    if config.hf_compatible:
        statable, restrictions = pretrained.restrict(original, groups)
        unstated = {group.name for group in groups} - {group.name for group in statable}
        skipped |= {g.name: pretrained.NOT_STATABLE for g in groups if g.name in unstated}
        groups = statable
    if not groups:
        reasons = [f"\n  {name}: {reason}" for name, reason in skipped.items()]
        raise InputError(f"Nothing can be pruned in this model.{''.join(reasons[:10])}")
    return Structure(groups, skipped, restrictions, transformer, refit_points, lockstep_points)


def _other_layers(model: nn.Module, stats: ModelStats, transformer: Transformer) -> dict[str, str]:
    """Those that hold a matrix or do matrix products, and are of no kind that can be cut."""
    found = {}
    for name, module in model.named_modules():
        is_known = isinstance(module, layers.Prunable) or layers.is_custom_norm(module)
        has_matrix = any(p.squeeze().ndim > 1 for p in module.parameters(recurse=False))
        does_products = stats.module_macs.get(name, 0) > 1e-3 * stats.macs
        if (has_matrix or does_products) and not is_known and name not in transformer.attention:
            kind = type(module).__name__
            found[name or kind] = f"the weights and products of a {kind} itself cannot be cut"
            if isinstance(module, nn.Embedding):
                found[name] = "embeddings keep their size"
    return found
