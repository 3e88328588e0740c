"""Writing a pruned model as ONNX, once the graph has been shown to give the same outputs."""

import contextlib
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
from surefoot.pruning.structure.layers import copy_model
from surefoot.pruning.task import Task
from surefoot.pruning.tree import TensorTree

TOLERANCE = 1e-3


class _FlatModel(nn.Module):
    """The model with its inputs and its outputs as plain lists."""

    def __init__(self, model: nn.Module, task: Task, example: TensorTree) -> None:
        super().__init__()
        self.model = model
        self._task = task
        self._example = [example]  # In a list, the exporter does not take it for a constant.

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        remaining = iter(inputs)
        nested = tree.map_tensors(lambda _: next(remaining), self._example[0])
        return tree.leaves(self._task.call(self.model, nested))


@isolated()  # PyTorch's exporter patches global state while it traces.
def export_onnx(model: nn.Module, task: Task, example: TensorTree, path: Path) -> float:
    flat = _FlatModel(copy_model(model).float().cpu(), task, example).eval()
    inputs = [x.contiguous() for x in tree.leaves(example)]
    with torch.no_grad():
        expected = [x.numpy().astype(float) for x in flat([x.clone() for x in inputs])]
    input_names, output_names = _names("input", len(inputs)), _names("output", len(expected))

    def build() -> bytes:
        import_extra("onnxscript", extra="prune", purpose="Exporting")
        return _to_onnx(flat, [x[:2].clone() for x in inputs], input_names, output_names)

    def relative_errors(run: RunGraph) -> Iterator[float]:
        actual = run(dict(zip(input_names, (x.numpy() for x in inputs), strict=True)))
        for found, wanted in zip(actual.values(), expected, strict=True):
            yield np.abs(found - wanted).max() / (np.abs(wanted).max() + 1e-30)

    return write_onnx(
        path, build, relative_errors, tolerance=TOLERANCE, subject="model", extra="prune"
    )


def _to_onnx(
    flat: _FlatModel, inputs: list[Tensor], input_names: list[str], output_names: list[str]
) -> bytes:
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                flat,
                (inputs,),
                dynamo=True,
                verbose=False,
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=([{0: "batch"} for _ in inputs],),
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise RunError(f"PyTorch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto.SerializeToString()


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide the exporter's warnings, such as one for each torchvision operator that is missing."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(is_error)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.removeFilter(is_error)


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
