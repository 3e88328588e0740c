"""All that is learned about the dense model once, from which any widths give a repaired model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.data import Samples
from surefoot.pruning.repair import importance, reconstruction
from surefoot.pruning.repair.batchnorm import reestimating
from surefoot.pruning.repair.refit import Refitter
from surefoot.pruning.repair.sites import find_sites
from surefoot.pruning.structure.budget import Budget
from surefoot.pruning.structure.cost import CostModel
from surefoot.pruning.structure.discovery import find_groups
from surefoot.pruning.structure.groups import cuts_of
from surefoot.pruning.structure.layers import Cuts, narrowed
from surefoot.pruning.subject import Subject

MAX_ACTIVATION_BYTES = 600 << 20
"""Of one layer, for all the samples that a repair passes through at once."""
ROWS = {True: 100, False: 16}
"""For each weight of a layer, in a thorough repair and in a quick one."""


class Workbench:
    def __init__(
        self,
        subject: Subject,
        samples: Samples,
        config: PruneConfig,
        ignored: Sequence[str] = (),
        cost: Callable[[Cuts], float] | None = None,
    ) -> None:
        self.subject, self.dense, self.config = subject, subject.model, config
        with _traceable(self.dense):
            order = list(subject.census.layer_macs)
            self.groups, self.left_alone = find_groups(
                self.dense, subject.run, order, set(ignored), config.min_ratio
            )
            self._sites = find_sites(self.dense, subject.run)
        if not self.groups:
            reasons = (f"\n  {name}: {why}" for name, why in list(self.left_alone.items())[:10])
            raise InputError(f"Nothing can be pruned in this model.{''.join(reasons)}")
        self._cost = cost and cache(lambda widths: cost(self._any_cuts(widths)))
        costs = CostModel(self.dense, self.groups, subject.census)
        self.budget = Budget(self.groups, costs, config, cost and self.cost)

        samples = samples.first(subject.affordable(0.015 * config.seconds, 4096))
        self.pool = subject.task.with_dense(self.dense, samples)
        """The samples that the search works on."""
        self.task = subject.task.fitted_to(self.pool)
        self.calibration = cache(self._calibrate)

    def cost(self, widths: np.ndarray) -> float:
        """The user's own, measured once for any widths."""
        assert self._cost is not None
        return self._cost(tuple(widths.tolist()))

    @cached_property
    def scores(self) -> list[Tensor]:
        """Of each group's channels; higher stays longer."""
        model, groups = self.dense, self.groups
        samples = self.pool.first(max(self.pool.size // 4, 256))
        if self.config.importance == "taylor":
            return importance.taylor(model, self.task, groups, samples)
        found: list[Any] = [None] * len(groups)
        if self.config.importance == "reconstruction":
            plain = {site.layer for site in self._sites}
            moments = reconstruction.measure(model, self.task, groups, plain, samples)
            found = [reconstruction.eliminate(model, group, moments) for group in groups]
        pairs = zip(groups, found, strict=True)
        return [importance.magnitude(model, group) if x is None else x for group, x in pairs]

    @cached_property
    def orders(self) -> list[Tensor]:
        return [group.order(x) for group, x in zip(self.groups, self.scores, strict=True)]

    def cuts(self, widths: np.ndarray) -> Cuts:
        pairs = zip(self.orders, widths, strict=True)
        return cuts_of(self.groups, [order[width:] for order, width in pairs])

    def narrow(self, widths: np.ndarray) -> nn.Module:
        model: Any = narrowed(self.dense, self.cuts(widths))
        return model.to(memory_format=torch.channels_last) if self.task.channels_last else model

    def build(self, widths: np.ndarray, *, thorough: bool) -> nn.Module:
        model, cuts = self.narrow(widths), self.cuts(widths)
        if cuts and self.config.repair != "none":
            self.calibration(thorough)(model, cuts)
        return model

    def trial(self, widths: np.ndarray) -> float:
        """The loss after a quick repair, on samples that the repair did not see."""
        samples = self.pool.take(slice(-max(self.pool.size // 4, 1), None))
        outputs = self.task.outputs(self.build(widths, thorough=False), samples)
        return self.task.mean_loss(outputs, samples).item()

    def _calibrate(self, thorough: bool) -> Callable[[nn.Module, Cuts], None]:
        count = (
            self.pool.size if thorough else max(self.pool.size // 8, min(self.pool.size // 2, 96))
        )
        fitting = MAX_ACTIVATION_BYTES // (4 * max(self.subject.census.outputs))
        samples = self.pool.first(max(min(count, fitting), 2))
        if self.config.repair == "least-squares":
            return Refitter(self.dense, self.task, self._sites, samples, ROWS[thorough])

        def reestimate(model: nn.Module, _: Cuts) -> None:
            with reestimating(model):
                self.task.run(model, samples.inputs)

        return reestimate

    def _any_cuts(self, widths: Sequence[int]) -> Cuts:
        orders = (group.order(torch.zeros(group.size)) for group in self.groups)
        return cuts_of(self.groups, [order[w:] for order, w in zip(orders, widths, strict=True)])


@contextlib.contextmanager
def _traceable(model: nn.Module) -> Iterator[None]:
    """Graphs are read from autograd, which records nothing of a frozen model."""
    model.requires_grad_(True)
    with torch.enable_grad():
        yield
    model.requires_grad_(False)
