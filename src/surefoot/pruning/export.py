"""Writing a pruned model as ONNX, once the graph has been shown to give the same outputs."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError, RunError
from surefoot.base.extras import import_extra
from surefoot.pruning import tree
from surefoot.pruning.isolation import isolated
from surefoot.pruning.structure.layers import copy_model
from surefoot.pruning.task import Task
from surefoot.pruning.tree import TensorTree
from surefoot.runs.files import replace_file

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
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The file's name, {path}, must end in .onnx. Try model.onnx.")
    import_extra("onnxscript", extra="prune", purpose="Exporting")
    runtime = import_extra("onnxruntime", extra="prune", purpose="Exporting")
    flat = _FlatModel(copy_model(model).float().cpu(), task, example).eval()
    inputs = [x.contiguous() for x in tree.leaves(example)]
    with torch.no_grad():
        expected = [x.numpy() for x in flat([x.clone() for x in inputs])]
    input_names = _names("input", len(inputs))
    output_names = _names("output", len(expected))
    data = _to_onnx(flat, [x[:2].clone() for x in inputs], input_names, output_names)

    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    feed = dict(zip(input_names, (x.numpy() for x in inputs), strict=True))
    actual = session.run(None, {used.name: feed[used.name] for used in session.get_inputs()})
    pairs = ((a.astype(float), b.astype(float)) for a, b in zip(actual, expected, strict=True))
    error = float(np.max([np.abs(a - b).max() / (np.abs(b).max() + 1e-30) for a, b in pairs]))
    if not error <= TOLERANCE:
        raise RunError(
            f"The ONNX graph differs from the model by a relative {error:.2g}, over the limit of "
            f"{TOLERANCE:g}. Nothing was written."
        )
    replace_file(path, data)
    return error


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
