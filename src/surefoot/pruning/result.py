"""The pruned model: its file, and putting it back onto the user's class."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError
from surefoot.pruning.figures import Report
from surefoot.pruning.job import KIND
from surefoot.pruning.structure.layers import Cuts, narrowed
from surefoot.pruning.task import Task
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    """Of the class that was given, with narrower layers, in evaluation mode."""
    report: Report
    _cuts: Cuts = field(repr=False)
    _task: Task = field(repr=False)
    _example: Any = field(repr=False)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, which `surefoot.pruning.load` opens."""
        kept = {f"kept.{side}.{layer}": x.numpy() for (layer, side), x in self._cuts.items()}
        notes = {"kind": KIND, "report": self.report.to_json()}
        write_checkpoint(Path(path), Checkpoint(kept | weight_arrays(self.model), notes))

    def export(self, path: str | PathLike[str]) -> float:
        """Write one ONNX file for any batch size. Returns its largest relative error."""
        from surefoot.pruning.export import export

        return export(self.model, self._task, self._example, Path(path))


def weight_arrays(model: nn.Module) -> dict[str, np.ndarray]:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    return {
        f"weights.{name}": (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy().copy()
        for name, x in model.state_dict().items()
        if isinstance(x, Tensor)
    }


def saved_weights(saved: Checkpoint) -> dict[str, Tensor]:
    return _under("weights.", saved)


def saved_cuts(saved: Checkpoint) -> Cuts:
    parts = ((name.partition("."), keep) for name, keep in _under("kept.", saved).items())
    return {(layer, side): keep for (side, _, layer), keep in parts}


def rebuilt(
    dense: nn.Module, cuts: Cuts, weights: Mapping[str, Tensor], source: object
) -> nn.Module:
    """A narrower copy of `dense` with `weights`, in its own types and on its own device."""
    try:
        model = narrowed(dense, cuts)
    except (AttributeError, IndexError, RuntimeError, StopIteration) as error:
        raise InputError(
            f"{source} does not fit this {type(dense).__name__}: {error}. "
            "Pass the model as it was built before pruning."
        ) from None
    load_weights(model, weights, source)
    return model.eval()


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    ours = {k: x for k, x in model.state_dict().items() if isinstance(x, Tensor)}
    counters = {k: x for k, x in ours.items() if k.endswith("num_batches_tracked")}
    shapes = [
        {k: tuple(x.shape) for k, x in each.items()} for each in (counters | dict(weights), ours)
    ]
    if wrong := [k for k in shapes[1] | shapes[0] if shapes[0].get(k) != shapes[1].get(k)]:
        there, here = (each.get(wrong[0], "absent") for each in shapes)
        more = f", and {len(wrong) - 1} more tensors differ" * (len(wrong) > 1)
        raise InputError(
            f"The weights in {source} do not fit this {type(model).__name__}: {wrong[0]} is "
            f"{there} there and {here} in the model{more}. Check that they belong together."
        )
    model.load_state_dict(weights, strict=False)


def _under(prefix: str, saved: Checkpoint) -> dict[str, Tensor]:
    own = (name for name in saved.arrays if name.startswith(prefix))
    return {name.removeprefix(prefix): torch.from_numpy(saved.arrays[name]) for name in own}
