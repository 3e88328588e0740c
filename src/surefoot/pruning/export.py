"""Writing a pruned model as ONNX, once the file has been shown to give the same outputs."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError, RunError
from surefoot.base.extras import import_extra
from surefoot.pruning import nests
from surefoot.pruning.structure.layers import copied
from surefoot.pruning.task import Task
from surefoot.runs.files import replace_file

TOLERANCE = 1e-3


class _Flat(nn.Module):
    """The model with its inputs and its outputs as plain lists."""

    def __init__(self, model: nn.Module, task: Task, example: Any) -> None:
        super().__init__()
        self.model, self._task, self._example = model, task, [example]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        given = iter(inputs)
        nest = nests.each(lambda _: next(given), self._example[0])
        return nests.tensors(self._task.call(self.model, nest))


def export(model: nn.Module, task: Task, example: Any, path: Path) -> float:
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The file's name, {path}, must end in .onnx. Try model.onnx.")
    import_extra("onnxscript", extra="prune", purpose="Exporting")
    runtime = import_extra("onnxruntime", extra="prune", purpose="Exporting")
    flat = _Flat(copied(model).float().cpu(), replace(task, device="cpu"), example).eval()
    inputs = [x.contiguous() for x in nests.tensors(example)]
    with torch.no_grad():
        expected = [x.numpy() for x in flat([x.clone() for x in inputs])]
    names = _names("input", len(inputs))
    data = _convert(flat, [x[:2].clone() for x in inputs], names, _names("output", len(expected)))

    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    feed = dict(zip(names, (x.numpy() for x in inputs), strict=True))
    found = session.run(None, {used.name: feed[used.name] for used in session.get_inputs()})
    pairs = ((a.astype(float), b.astype(float)) for a, b in zip(found, expected, strict=True))
    error = float(np.max([np.abs(a - b).max() / (np.abs(b).max() + 1e-30) for a, b in pairs]))
    if not error <= TOLERANCE:
        raise RunError(
            f"The ONNX graph differs from the model by a relative {error:.2g}, over the limit of "
            f"{TOLERANCE:g}. Nothing was written."
        )
    replace_file(path, data)
    return error


def _convert(flat: _Flat, inputs: list[Tensor], names: list[str], outputs: list[str]) -> bytes:
    # It complains of each torchvision operator that is not installed.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                flat,
                (inputs,),
                dynamo=True,
                verbose=False,
                input_names=names,
                output_names=outputs,
                dynamic_shapes=([{0: "batch"} for _ in inputs],),
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise RunError(f"PyTorch cannot export this model to ONNX: {cause}") from error
    return program.model_proto.SerializeToString()


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
