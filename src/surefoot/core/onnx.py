"""Building ONNX graphs, and writing one once it has been shown to give the right outputs.

A `Graph` stands in for NumPy, and records what is done with its tensors. So a function that takes
its array namespace as an argument is exported from the same source that runs it.

The onnx packages are an extra, and are imported only when a graph is built.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partialmethod
from types import EllipsisType
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from surefoot.base.errors import InputError, RunError
from surefoot.base.extras import import_extra
from surefoot.base.paths import StrPath, user_path
from surefoot.runs.files import replace_file

if TYPE_CHECKING:
    from onnx import NodeProto, TensorProto, ValueInfoProto

OPSET, IR_VERSION = 17, 8
"""Old enough for any runtime since 2022."""

Operand: TypeAlias = "Tensor | ArrayLike"
RunGraph = Callable[[Mapping[str, np.ndarray | None]], dict[str, np.ndarray]]
"""Maps a graph's inputs to its outputs, both by name. Inputs that it lacks are ignored."""


def write_onnx(
    path: StrPath,
    build: Callable[[], bytes],
    relative_errors: Callable[[RunGraph], Iterable[float]],
    *,
    tolerance: float,
    subject: str = "policy",
    extra: str = "onnx",
) -> float:
    """Check a graph in onnxruntime, write it atomically, and return its largest relative error.

    Args:
        path: The file to write.
        build: Returns the serialised model. It is called once the path and extra are checked.
        relative_errors: Runs the graph, and compares its outputs with the original's.
        tolerance: Nothing is written if an error is larger than this, or is NaN.
        subject: What messages call the original.
        extra: The extra to suggest if a package is missing.
    """
    path = user_path(path)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The file's name, {path}, must end in .onnx. Try {subject}.onnx.")
    import_extra("onnx", extra=extra, purpose="Exporting")
    runtime = import_extra("onnxruntime", extra=extra, purpose="Exporting")
    data = build()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def run(inputs: Mapping[str, np.ndarray | None]) -> dict[str, np.ndarray]:
        feed = {port.name: inputs[port.name] for port in session.get_inputs()}
        names = [port.name for port in session.get_outputs()]
        return dict(zip(names, session.run(names, feed), strict=True))

    error = float(np.max(list(relative_errors(run))))
    if not error <= tolerance:
        raise RunError(
            f"The ONNX graph differs from the {subject} by a relative {error:.2g}, over the limit "
            f"of {tolerance:g}. Nothing was written."
        )
    replace_file(path, data)
    return error


class Tensor:
    """A symbolic array, whose operators add nodes to its graph. The first axis is the batch."""

    __array_ufunc__ = None  # NumPy then leaves `array * tensor` to this class.

    def __init__(self, graph: "Graph", name: str, shape: tuple[int | str, ...] = ()) -> None:
        self.graph = graph
        self.name = name
        self.shape = shape
        """Known only for the graph's inputs."""

    def _apply(self, operator: str, other: Operand) -> "Tensor":
        return self.graph.node(operator, self, other)

    def _apply_reflected(self, operator: str, other: Operand) -> "Tensor":
        return self.graph.node(operator, other, self)

    __add__ = partialmethod(_apply, "Add")
    __sub__ = partialmethod(_apply, "Sub")
    __mul__ = partialmethod(_apply, "Mul")
    __truediv__ = partialmethod(_apply, "Div")
    __matmul__ = partialmethod(_apply, "MatMul")
    __radd__ = partialmethod(_apply_reflected, "Add")
    __rsub__ = partialmethod(_apply_reflected, "Sub")
    __rmul__ = partialmethod(_apply_reflected, "Mul")
    __rtruediv__ = partialmethod(_apply_reflected, "Div")

    def __getitem__(self, index: tuple[EllipsisType, slice | None]) -> "Tensor":
        """Either `[..., start:stop]` or `[..., None]`."""
        _, part = index
        if part is None:
            return self.graph.node("Unsqueeze", self, _int64(-1))
        start, stop = part.start or 0, 2**31 if part.stop is None else part.stop
        return self.graph.node("Slice", self, _int64(start), _int64(stop), _int64(-1))

    def astype(self, dtype: DTypeLike) -> "Tensor":
        return self.graph.node("Cast", self, to=self.graph.element_type(dtype))

    def reshape_rows(self, *shape: int) -> "Tensor":
        """Reshape to (batch, *shape)."""
        return self.graph.node("Reshape", self, _int64(0, *shape))

    def transpose(self, *axes: int) -> "Tensor":
        return self.graph.node("Transpose", self, perm=axes)


class Graph:
    """An ONNX graph under construction, with those of NumPy's functions that our networks use."""

    def __init__(self) -> None:
        self._onnx = import_extra("onnx", extra="onnx", purpose="Exporting")
        self._helper = self._onnx.helper
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> Tensor:
        """Declare an input, by its shape without the batch axis. It is left out if unused."""
        self._inputs.append(self._value_info(name, dtype, shape))
        return Tensor(self, name, ("batch", *shape))

    def output(self, name: str, value: Tensor, dtype: DTypeLike, shape: Sequence[int]) -> None:
        self.node("Identity", value)
        self._nodes[-1].output[0] = name
        self._outputs.append(self._value_info(name, dtype, shape))

    def constant(self, value: ArrayLike) -> Tensor:
        """A constant that keeps its dtype."""
        name = f"constant_{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(np.asarray(value), name))
        return Tensor(self, name)

    def node(self, operator: str, *inputs: Operand, **attributes: object) -> Tensor:
        """Apply an ONNX operator. Python's numbers and arrays of floats become float32."""
        operands = [self._as_tensor(operand).name for operand in inputs]
        # Without unique node names, onnxruntime 1.19 to 1.21 cannot load a recurrent policy.
        name = f"{operator}_{len(self._nodes)}"
        output = f"{name}_output"
        self._nodes.append(self._helper.make_node(operator, operands, [output], name, **attributes))
        return Tensor(self, output)

    abs = partialmethod(node, "Abs")
    equal = partialmethod(node, "Equal")
    log = partialmethod(node, "Log")
    maximum = partialmethod(node, "Max")
    minimum = partialmethod(node, "Min")
    round = partialmethod(node, "Round")
    sigmoid = partialmethod(node, "Sigmoid")
    sign = partialmethod(node, "Sign")
    take = partialmethod(node, "Gather")
    tanh = partialmethod(node, "Tanh")
    where = partialmethod(node, "Where")

    def clip(self, x: Tensor, low: Operand, high: Operand) -> Tensor:
        return self.minimum(self.maximum(x, low), high)  # ONNX's Clip takes only scalar bounds.

    def sum(self, x: Tensor, axis: int, keepdims: bool) -> Tensor:
        return self.node("ReduceSum", x, _int64(axis), keepdims=keepdims)

    def max(self, x: Tensor, axis: int, keepdims: bool) -> Tensor:
        return self.node("ReduceMax", x, axes=[axis], keepdims=keepdims)

    def argmax(self, x: Tensor, axis: int) -> Tensor:
        return self.node("ArgMax", x, axis=axis, keepdims=False)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.node("Concat", *parts, axis=axis)

    def element_type(self, dtype: DTypeLike) -> int:
        return self._helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def serialize(self, name: str) -> bytes:
        used = {operand for node in self._nodes for operand in node.input}
        inputs = [port for port in self._inputs if port.name in used]
        graph = self._helper.make_graph(self._nodes, name, inputs, self._outputs, self._constants)
        opsets = [self._helper.make_opsetid("", OPSET)]
        model = self._helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="surefoot"
        )
        self._onnx.checker.check_model(model)
        return model.SerializeToString()

    def _value_info(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> "ValueInfoProto":
        batched = ("batch", *map(int, shape))
        return self._helper.make_tensor_value_info(name, self.element_type(dtype), batched)

    def _as_tensor(self, operand: Operand) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        array = np.asarray(operand)
        is_float = isinstance(operand, int) or array.dtype.kind == "f"
        return self.constant(array.astype(np.float32) if is_float else array)


def _int64(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
