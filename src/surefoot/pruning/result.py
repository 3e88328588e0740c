"""The pruned model: saving it, and loading it onto the user's class."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError, RunError
from surefoot.base.paths import StrPath, user_path
from surefoot.pruning import attention, pretrained, tree
from surefoot.pruning.export import export_onnx
from surefoot.pruning.isolation import isolated
from surefoot.pruning.layers import KeepIndices, apply_pruning, copy_model
from surefoot.pruning.samples import is_per_token
from surefoot.pruning.spec import PruneSpec
from surefoot.pruning.summary import Report
from surefoot.pruning.task import Task
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint


@dataclass(frozen=True)
class Pruned:
    model: nn.Module
    """A network of the class that was given, with narrower layers, in evaluation mode."""
    report: Report
    _kept: KeepIndices = field(repr=False)
    _task: Task = field(repr=False)
    _dense: nn.Module = field(repr=False)

    def save(self, path: StrPath) -> None:
        """Write one safetensors file, which `surefoot.pruning.load` opens."""
        write_checkpoint(path := user_path(path), self._to_checkpoint())
        saved = read_checkpoint(path)
        loaded = rebuild(self._dense, saved_indices(saved), saved_weights(saved), path)
        check_outputs(loaded, self.model, self._task, f"The model in {path}")

    def save_pretrained(self, path: StrPath, processor: object = None) -> None:
        """Write a Hugging Face model's folder, with its tokenizer or other `processor` if given.

        `surefoot.pruning.from_pretrained` loads it; after `hf_compatible`, so does transformers.
        """

        def check(loaded: nn.Module) -> None:
            check_outputs(loaded, self.model, self._task, "Once it is saved and loaded, the model")

        pretrained.save_pretrained(self.model, user_path(path), check, processor)

    def _to_checkpoint(self) -> Checkpoint:
        arrays = {f"kept.{side}.{layer}": x.numpy() for (layer, side), x in self._kept.items()}
        arrays |= weight_arrays(self.model)
        return Checkpoint(arrays, {"kind": PruneSpec.kind, "report": self.report.to_json()})

    def export(self, path: StrPath) -> float:
        """Write one ONNX file for any batch size. Returns its largest relative error."""
        return export_onnx(self.model, self._task, user_path(path))


@isolated()
@torch.no_grad()
def check_outputs(model: nn.Module, expected: nn.Module, task: Task, subject: str) -> None:
    """Both run in float32 and in evaluation mode, so only their weights' rounding may differ."""
    dtypes = {p.dtype for each in (model, expected) for p in each.parameters()}
    tolerance = 0.2 if dtypes & {torch.bfloat16, torch.float16} else 2e-3
    task, mask = replace(task, channels_last=False), task.example.mask

    def outputs(original: nn.Module) -> list[Tensor]:
        as_they_are = (p for p in original.parameters() if p.dtype == torch.float32)
        copy = copy_model(original, shared=as_they_are).float().eval()
        found = replace(task, device=next(copy.parameters()).device).run_example(copy)
        values = (x.cpu() for x in tree.float_leaves(found))
        return [x[mask] if is_per_token(x, mask) else x for x in values]

    actual, wanted = outputs(model), outputs(expected)
    pairs = zip(actual, wanted, strict=False)
    if not all(tree.is_close(a, b, tolerance) or not b.isfinite().all() for a, b in pairs):
        raise RunError(f"{subject} gives other outputs than the pruned one that was scored.")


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
    # An nn.MultiheadAttention that kept its heads may still have been unpacked and refitted.
    unpacked = {
        (name, "heads"): torch.arange(module.num_heads)
        for name, module in dense.named_modules()
        if isinstance(module, nn.MultiheadAttention)
        and attention.can_unpack(module)
        and f"{_renumbered(name, kept)}.q_proj.weight" in weights
    }
    try:
        model = apply_pruning(dense, unpacked | dict(kept))
    except (AttributeError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{source} does not fit this {type(dense).__name__}: {error}. "
            "Pass the model as it was built before pruning."
        ) from None
    load_weights(model, weights, source)
    pretrained.state_shapes(model, kept)
    return model.eval()


def _renumbered(name: str, kept: KeepIndices) -> str:
    """The name of a layer once blocks have been removed."""
    for (stack, side), indices in kept.items():
        if side == "blocks" and name.startswith(f"{stack}."):
            index, _, rest = name.removeprefix(f"{stack}.").partition(".")
            if index.isdigit() and int(index) in indices:
                return f"{stack}.{indices.tolist().index(int(index))}.{rest}"
    return name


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
