"""A small builder for ONNX graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, checker, helper, numpy_helper

OPSET, IR_VERSION = 17, 8
"""Old enough for any runtime since 2022."""


class Graph:
    """Values are named by strings. Any other input of a node becomes a constant."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> str:
        self._inputs.append(_batched(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: DTypeLike, shape: Sequence[int]) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(_batched(name, dtype, shape))

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        name = f"{kind}_{len(self._nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self._nodes.append(helper.make_node(kind, names, [name], **attributes))
        return name

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.node("Cast", value, to=_element_type(dtype))

    def reshape(self, value: str, *shape: int) -> str:
        """To (batch, *shape)."""
        return self.node("Reshape", value, np.array([0, *shape], np.int64))

    def columns(self, value: str, start: int, stop: int) -> str:
        return self.node("Slice", value, *(np.array([n], np.int64) for n in (start, stop, 1)))

    def join(self, values: Sequence[str]) -> str:
        return self.node("Concat", *values, axis=1)

    def clip(self, value: str, low: Any, high: Any) -> str:
        return self.node("Min", self.node("Max", value, low), high)

    def model(self) -> ModelProto:
        graph = helper.make_graph(
            self._nodes, "policy", self._inputs, self._outputs, self._constants
        )
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="surefoot"
        )
        checker.check_model(model)
        return model

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _batched(name: str, dtype: DTypeLike, shape: Sequence[int]) -> Any:
    return helper.make_tensor_value_info(name, _element_type(dtype), ["batch", *map(int, shape)])
