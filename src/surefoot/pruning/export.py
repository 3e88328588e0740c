"""Exporting a pruned network to ONNX, with PyTorch's own exporter."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError, RunError
from surefoot.base.extras import import_extra
from surefoot.core.onnx import RunGraph, write_onnx
from surefoot.pruning import padding, tree
from surefoot.pruning.isolation import isolated
from surefoot.pruning.layers import copy_model
from surefoot.pruning.samples import Samples, is_per_token
from surefoot.pruning.task import Task
from surefoot.pruning.working_copy import disable_cache

MAX_BYTES = 2 << 30
"""Protocol buffers hold no more."""


def export_onnx(model: nn.Module, task: Task, path: Path) -> float:
    exported = OnnxModel(model, task)
    return write_onnx(
        path, exported.serialize, exported.errors, tolerance=1e-3, subject="model", extra="prune"
    )


class OnnxModel:
    """For any batch size, and for sequences of any length that the model takes."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        weights = list(model.parameters())
        if 4 * sum(weight.numel() for weight in weights) >= MAX_BYTES:
            raise InputError("The model is over 2 GiB in float32, the limit for one ONNX file.")
        as_they_are = (x for x in weights if x.dtype == torch.float32 and x.device.type == "cpu")
        model = copy_model(model, shared=as_they_are).float().cpu()
        disable_cache(model)
        self._example, self._flat = task.example, _FlatModel(model, task).eval()
        self._shorter = padding.shortened(task.example, self._outputs)
        inputs = task.example.inputs
        is_flat = isinstance(inputs, Mapping) and all(
            isinstance(x, Tensor) or not tree.leaves(x) for x in inputs.values()
        )
        keys = [key for key in inputs if tree.leaves(inputs[key])] if is_flat else None
        self._input_names = keys or _names("input", len(tree.leaves(inputs)))

    def feed(self, samples: Samples) -> dict[str, np.ndarray]:
        arrays = (x.contiguous().numpy() for x in tree.leaves(samples.inputs))
        return dict(zip(self._input_names, arrays, strict=True))

    def errors(self, run: RunGraph) -> Iterator[float]:
        """On another batch size than the traced one, and another length."""
        for samples in filter(None, (self._example, self._shorter)):
            pairs = zip(
                run(self.feed(samples)).values(), self._outputs(samples.inputs), strict=True
            )
            for found, wanted in pairs:
                difference = np.abs(found - wanted.numpy().astype(float))
                if samples.mask is not None and is_per_token(wanted, samples.mask):
                    difference = difference[samples.mask.numpy()]
                yield difference.max() / (wanted.abs().max().item() + 1e-30)

    @isolated()  # The exporter patches global state while it traces.
    def serialize(self) -> bytes:
        import_extra("onnxscript", extra="prune", purpose="Exporting")
        example = self._example.first(2)
        inputs = [x.contiguous().clone() for x in tree.leaves(example.inputs)]
        has_length = [self._shorter is not None and is_per_token(x, example.mask) for x in inputs]
        axes = [{0: "batch", 1: "sequence"} if each else {0: "batch"} for each in has_length]
        # The exporter would log a warning for each torchvision operator that is missing.
        logger = logging.getLogger("torch.onnx._internal.exporter._registration")
        logger.addFilter(_is_error)
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torch.onnx.export(
                    self._flat,
                    (inputs,),
                    dynamo=True,
                    verbose=False,
                    input_names=self._input_names,
                    output_names=_names("output", len(self._outputs(example.inputs))),
                    dynamic_shapes=(axes,),
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise RunError(f"PyTorch cannot export this model to ONNX: {cause}") from error
        finally:
            logger.removeFilter(_is_error)
        assert program is not None
        return program.model_proto.SerializeToString()

    @torch.no_grad()
    def _outputs(self, inputs: tree.TensorTree) -> list[Tensor]:
        return self._flat([x.contiguous().clone() for x in tree.leaves(inputs)])


class _FlatModel(nn.Module):
    """The model with its inputs and its outputs as plain lists."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        self._task = task

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        remaining = iter(inputs)
        nested = tree.map_tensors(lambda _: next(remaining), self._task.example.inputs)
        return tree.leaves(self._task.call(self.model, nested))


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
