"""Least-squares repair: each layer in turn is refitted to give what the dense one gave.

Its inputs come from the layers already repaired, so errors are corrected and not passed on. The
idea is that of He, Zhang and Sun (2017); the handling of ReLU follows Zhang et al. (2015).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.base.errors import RunError
from surefoot.pruning.data import Samples
from surefoot.pruning.repair import patches
from surefoot.pruning.repair.batchnorm import reestimating
from surefoot.pruning.repair.sites import Site, visiting
from surefoot.pruning.structure.layers import Cuts
from surefoot.pruning.task import Task

MAX_PATCH_ENTRIES = 1 << 26
RELU_ROUNDS = 6


class Refitter:
    """Keeps a sample of the dense model's values at each site, `rows` of them for each weight."""

    def __init__(
        self, dense: nn.Module, task: Task, sites: Sequence[Site], samples: Samples, rows: int
    ) -> None:
        self._task, self._sites, self._samples = task, sites, samples
        self._targets: dict[str, tuple[Tensor, Tensor]] = {}

        def note(site: Site, _: Tensor, output: Tensor, shortcut: Tensor | None) -> None:
            layer = dense.get_submodule(site.layer)
            wanted = min(
                rows * max(patches.fan_in(layer), 100),
                MAX_PATCH_ENTRIES // (patches.fan_in(layer) * len(patches.matrix(layer))),
            )
            spots = patches.draw_spots(layer, output, math.ceil(wanted / len(output)))
            self._targets[site.layer] = spots, _values(layer, output, shortcut, spots)

        # One pass, as in the repair: a layer's first axis need not be that of the samples.
        with torch.no_grad(), visiting(dense, sites, note):
            task.run(dense, samples.inputs)

    @torch.no_grad()
    def __call__(self, model: nn.Module, cuts: Cuts) -> None:
        """In one pass over all the samples at once, which stops at each site to refit it."""

        def refit(site: Site, x: Tensor, output: Tensor, shortcut: Tensor | None) -> None:
            layer, norm = model.get_submodule(site.layer), _norm(model, site)
            spots, wanted = self._targets[site.layer]
            wanted = wanted[:, cuts.get((site.layer, "out"), slice(None))]
            found = _values(layer, output, shortcut, spots)
            if (wanted - found).abs().max() <= 1e-4 * wanted.abs().max():
                return  # Nothing before it was cut.
            _correct(layer, norm, patches.patches(layer, x, output, spots), found, wanted, site)
            chunk = self._task.chunk
            for part, out in zip(x.split(chunk), output.split(chunk), strict=True):
                new = layer.forward(part)
                out.copy_(new if norm is None else norm.forward(new))

        # A layer that lost inputs and cannot be refitted at least gets new statistics.
        sites = [site for site in self._sites if site.layer in self._targets]
        others = {name for name, side in cuts if side == "in"} - self._targets.keys()
        with visiting(model, sites, refit), reestimating(model, after=others):
            self._task.run(model, self._samples.inputs)


def solve(x: Tensor, found: Tensor, wanted: Tensor, *, rectified: bool) -> tuple[Tensor, Tensor]:
    """The weights and the offset to add, for each group. `x` is used up.

    Ridge regression on the change, so that scarce data leaves the trained weights as they are.
    """
    rows = x.shape[1]
    mean = x.mean(1, keepdim=True)
    gram = gram_matrix(x.sub_(mean))
    factor = damped_factor(gram.double(), rows)
    goal = wanted
    for _ in range(RELU_ROUNDS if rectified else 1):
        error = goal - found
        shift = error.mean(1, keepdim=True)
        change = torch.cholesky_solve((error.mT @ x).mT.double(), factor).float()
        if rectified:
            goal = torch.where(wanted > 0, wanted, (found + shift + x @ change).clamp(max=0))
    return change, shift - mean @ change


def gram_matrix(x: Tensor) -> Tensor:
    """xᵀx. Only the blocks on and above the diagonal are multiplied."""
    size = x.shape[-1]
    gram, block = x.new_empty(*x.shape[:-2], size, size), max(size // 4, 96)
    for start in range(0, size, block):
        own, rest = slice(start, start + block), slice(start, None)
        gram[..., own, rest] = product = x[..., own].mT @ x[..., rest]
        gram[..., rest, own] = product.mT
    return gram


def damped_factor(gram: Tensor, rows: int) -> Tensor:
    """Cholesky's, after a ridge is added in place: dead channels and few rows both need one."""
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    share = 1e-4 + 0.1 * gram.shape[-1] / rows
    ridge = share * diagonal.abs().mean(-1, keepdim=True) + 1e-9 * rows
    for _ in range(12):  # Of a constant input, only rounding errors are left, of either sign.
        diagonal += ridge
        factor, failed = torch.linalg.cholesky_ex(gram)
        if not failed.any():
            return factor
        ridge = 10 * ridge
    raise RunError('A layer\'s inputs overflow, so it cannot be refitted. Try repair="batchnorm".')


def _correct(layer: Any, norm: Any, x: Tensor, found: Tensor, wanted: Tensor, site: Site) -> None:
    weight = patches.matrix(layer)
    found, wanted = (y.unflatten(1, (len(weight), -1)).transpose(0, 1) for y in (found, wanted))
    if norm is None and layer.bias is None:  # No offset can be added, and centring must not help.
        x, found, wanted = (torch.cat([y, -y], 1) for y in (x, found, wanted))
        site = site._replace(rectified=False)
    change, offset = solve(x, found, wanted, rectified=site.rectified)
    gain = torch.ones_like(offset)
    if norm is not None:
        scale = (1 if norm.weight is None else norm.weight) / (norm.running_var + norm.eps).sqrt()
        # A dead channel would need huge weights to say anything.
        alive = scale.abs() > 1e-3 * scale.abs().max()
        gain = torch.where(alive, 1 / scale, 0).reshape(offset.shape)
    weight += (change * gain).mT.reshape(weight.shape)
    if norm is not None:
        norm.running_mean -= (offset * gain).flatten()
    elif layer.bias is not None:
        layer.bias += offset.flatten()


def _values(layer: nn.Module, output: Tensor, shortcut: Tensor | None, spots: Tensor) -> Tensor:
    values = patches.rows_at(layer, output, spots)
    return values if shortcut is None else values + patches.rows_at(layer, shortcut, spots)


def _norm(model: nn.Module, site: Site) -> nn.Module | None:
    return None if site.norm is None else model.get_submodule(site.norm)
