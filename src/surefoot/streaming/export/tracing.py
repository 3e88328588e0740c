"""A stand-in for NumPy that writes what is done with it to an ONNX graph.

It has just the operations that features and dense layers use, so they are written only once.
"""

from functools import partialmethod
from typing import Any

import numpy as np
from onnx import helper, numpy_helper


class Tracer:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def apply(self, operation: str, *inputs: Any, **attributes: Any) -> "Value":
        names, output = [self._name(each) for each in inputs], f"value_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, names, [output], **attributes))
        return Value(self, output)

    abs = partialmethod(apply, "Abs")
    log = partialmethod(apply, "Log")
    maximum = partialmethod(apply, "Max")
    minimum = partialmethod(apply, "Min")
    sign = partialmethod(apply, "Sign")

    def sum(self, x: Any, axis: int, keepdims: bool) -> "Value":
        return self.apply("ReduceSum", x, _integers(axis), keepdims=keepdims)

    def max(self, x: Any, axis: int, keepdims: bool) -> "Value":
        return self.apply("ReduceMax", x, axes=[axis], keepdims=keepdims)

    def concatenate(self, parts: list[Any], axis: int) -> "Value":
        return self.apply("Concat", *parts, axis=axis)

    def _name(self, x: Any) -> str:
        if isinstance(x, Value):
            return x.name
        array = (
            x if isinstance(x, np.ndarray) and x.dtype == np.int64 else np.asarray(x, np.float32)
        )
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return str(self.constants[-1].name)


class Value:
    __array_ufunc__ = None  # NumPy then leaves `array * value` to this class.

    def __init__(self, tracer: Tracer, name: str, shape: tuple[Any, ...] = ()) -> None:
        self.tracer, self.name, self.shape = tracer, name, shape

    def _left(self, operation: str, other: Any) -> "Value":
        return self.tracer.apply(operation, self, other)

    def _right(self, operation: str, other: Any) -> "Value":
        return self.tracer.apply(operation, other, self)

    __add__, __radd__ = partialmethod(_left, "Add"), partialmethod(_right, "Add")
    __sub__, __rsub__ = partialmethod(_left, "Sub"), partialmethod(_right, "Sub")
    __mul__, __rmul__ = partialmethod(_left, "Mul"), partialmethod(_right, "Mul")
    __truediv__, __rtruediv__ = partialmethod(_left, "Div"), partialmethod(_right, "Div")
    __matmul__ = partialmethod(_left, "MatMul")

    def __getitem__(self, index: tuple[Any, slice | None]) -> "Value":
        """`[..., None]`, or a slice of the last axis."""
        if (part := index[1]) is None:
            return self.tracer.apply("Unsqueeze", self, _integers(-1))
        ends = part.start or 0, 2**31 if part.stop is None else part.stop, -1
        return self.tracer.apply("Slice", self, *map(_integers, ends))


def _integers(value: int) -> np.ndarray:
    return np.array([value], np.int64)
