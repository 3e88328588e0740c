"""Exporting a pruned network to ONNX, with PyTorch's own exporter."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import RunError
from surefoot.base.extras import import_extra
from surefoot.core.onnx import RunGraph, write_onnx
from surefoot.pruning import tree
from surefoot.pruning.isolation import isolated
from surefoot.pruning.layers import copy_model
from surefoot.pruning.task import Task


@isolated()  # The exporter patches global state while it traces.
def export_onnx(model: nn.Module, task: Task, path: Path) -> float:
    flat = _FlatModel(copy_model(model).float().cpu(), task).eval()
    inputs = [x.contiguous() for x in tree.leaves(task.example.inputs)]
    with torch.no_grad():
        expected = [x.numpy().astype(float) for x in flat([x.clone() for x in inputs])]

    def build() -> bytes:
        return _to_onnx(flat, [x[:2].clone() for x in inputs], num_outputs=len(expected))

    def errors(run: RunGraph) -> Iterator[float]:
        arrays = (x.numpy() for x in inputs)
        actual = run(dict(zip(_names("input", len(inputs)), arrays, strict=True)))
        for found, wanted in zip(actual.values(), expected, strict=True):
            yield np.abs(found - wanted).max() / (np.abs(wanted).max() + 1e-30)

    return write_onnx(path, build, errors, tolerance=1e-3, subject="model", extra="prune")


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


def _to_onnx(flat: _FlatModel, inputs: list[Tensor], num_outputs: int) -> bytes:
    import_extra("onnxscript", extra="prune", purpose="Exporting")
    # The exporter would log a warning for each torchvision operator that is missing.
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(_is_error)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                flat,
                (inputs,),
                dynamo=True,
                verbose=False,
                input_names=_names("input", len(inputs)),
                output_names=_names("output", num_outputs),
                dynamic_shapes=([{0: "batch"} for _ in inputs],),
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise RunError(f"PyTorch cannot export this model to ONNX: {cause}") from error
    finally:
        logger.removeFilter(_is_error)
    assert program is not None
    return program.model_proto.SerializeToString()


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
