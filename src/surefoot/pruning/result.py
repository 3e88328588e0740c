"""The pruned model: saving it, and loading it onto the user's class."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.pruning.export import export_onnx
from surefoot.pruning.layers import KeepIndices, apply_pruning
from surefoot.pruning.spec import PruneSpec
from surefoot.pruning.summary import Report
from surefoot.pruning.task import Task
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    """A network of the class that was given, with narrower layers, in evaluation mode."""
    report: Report
    _kept: KeepIndices = field(repr=False)
    _task: Task = field(repr=False)

    def save(self, path: StrPath) -> None:
        """Write one safetensors file, which `surefoot.pruning.load` opens."""
        write_checkpoint(user_path(path), self._to_checkpoint())

    def _to_checkpoint(self) -> Checkpoint:
        arrays = {f"kept.{side}.{layer}": x.numpy() for (layer, side), x in self._kept.items()}
        arrays |= weight_arrays(self.model)
        return Checkpoint(arrays, {"kind": PruneSpec.kind, "report": self.report.to_json()})

    def export(self, path: StrPath) -> float:
        """Write one ONNX file for any batch size. Returns its largest relative error."""
        return export_onnx(self.model, self._task, user_path(path))


def weight_arrays(model: nn.Module) -> dict[str, np.ndarray]:
    """The tensors as they are saved. NumPy has no bfloat16, and float32 holds it exactly."""
    return {
        f"weights.{name}": (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy().copy()
        for name, x in model.state_dict().items()
        if isinstance(x, Tensor)
    }


def saved_weights(saved: Checkpoint) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x) for name, x in saved.part("weights").arrays.items()}


def saved_indices(saved: Checkpoint) -> KeepIndices:
    kept = {}
    for name, indices in saved.part("kept").arrays.items():
        side, _, layer = name.partition(".")
        kept[layer, side] = torch.from_numpy(indices)
    return kept


def rebuild(
    dense: nn.Module, kept: KeepIndices, weights: Mapping[str, Tensor], source: StrPath
) -> nn.Module:
    """A pruned copy of `dense` that holds `weights`, in its own dtypes and on its own device."""
    try:
        model = apply_pruning(dense, kept)
    except (AttributeError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{source} does not fit this {type(dense).__name__}: {error}. "
            "Pass the model as it was built before pruning."
        ) from None
    load_weights(model, weights, source)
    return model.eval()


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: StrPath) -> None:
    """Every name and shape must match, except that BatchNorm's counters may be missing."""
    expected = {k: tuple(x.shape) for k, x in model.state_dict().items() if isinstance(x, Tensor)}
    given = {k: shape for k, shape in expected.items() if k.endswith("num_batches_tracked")}
    given |= {k: tuple(x.shape) for k, x in weights.items()}
    if mismatched := [k for k in expected | given if given.get(k) != expected.get(k)]:
        name, *others = mismatched
        more = f", and {len(others)} more tensors differ" if others else ""
        raise InputError(
            f"The weights in {source} do not fit this {type(model).__name__}: {name} is "
            f"{given.get(name, 'absent')} there and {expected.get(name, 'absent')} in the "
            f"model{more}. Check that they belong together."
        )
    model.load_state_dict(weights, strict=False)
