"""BatchNorm statistics, measured again on the narrower model."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.pruning.structure.layers import BATCH_NORMS, hooked


@contextlib.contextmanager
def reestimating(model: nn.Module, after: Collection[str] | None = None) -> Iterator[None]:
    """Inside, a forward pass gives each BatchNorm the statistics of the batch that reaches it.

    With `after`, only those that read the output of one of these layers. The model stays in
    evaluation mode, so that dropout does not widen the variances.
    """
    outputs: list[Tensor] = []

    def note(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        outputs[:] = [output]

    def measure(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        if after is None or (outputs and outputs[0] is x):
            torch.nn.functional.batch_norm(
                x, norm.running_mean, norm.running_var, training=True, momentum=1.0
            )

    norms = [m for m in model.modules() if isinstance(m, BATCH_NORMS) and m.track_running_stats]
    with (
        hooked(model.get_submodule(name).register_forward_hook(note) for name in after or ()),
        hooked(norm.register_forward_pre_hook(measure) for norm in norms),
    ):
        yield
