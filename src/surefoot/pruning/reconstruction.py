"""Least-squares reconstruction: refit each pruned layer in turn to the dense layer's outputs.

A layer's inputs come from the layers already refitted, so errors are corrected and not passed on.
The method is that of He, Zhang and Sun (2017), and the handling of ReLU follows Zhang et al.
(2015). After the algorithm come its two tools: finding the point at which each layer's error is
measured, and writing any layer as a matrix product (im2col).
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from surefoot.base.errors import RunError
from surefoot.pruning import layers, tree
from surefoot.pruning.devices import to_float64
from surefoot.pruning.layers import BatchNorm, ConvOrLinear, channel_axis, temporary_hooks
from surefoot.pruning.samples import Mask, Samples, aligned
from surefoot.pruning.task import Task
from surefoot.pruning.tree import is_close

MAX_PATCH_ENTRIES = 1 << 26
MAX_FAN_IN = 8192
"""A wider layer's normal equations would take over half a gigabyte."""
MAX_OUTPUTS = 22_000
"""The outputs of a wider layer, such as one over a vocabulary, would fill the memory."""
RELU_ITERATIONS = 6
_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__)


class RefitPoint(NamedTuple):
    """Where a layer's error is measured: after its BatchNorm, and after a shortcut is added."""

    layer: str
    norm: str | None
    adds_shortcut: bool
    """A layer that is fitted to the sum also compensates for errors in the shortcut."""
    before_relu: bool
    """Only a ReLU consumes the value, so all negative values are equivalent."""


class LeastSquaresReconstruction:
    """Records the dense model's values on a calibration set, and refits pruned copies to them."""

    def __init__(
        self,
        dense: nn.Module,
        task: Task,
        points: Sequence[RefitPoint],
        calibration_set: Samples,
        rows_per_weight: int,
    ) -> None:
        self._task = task
        self._inputs = calibration_set.inputs
        self._targets: dict[str, tuple[Tensor, Tensor]] = {}
        """For each layer, the sampled positions and the dense model's values at them."""

        def record(point: RefitPoint, _: Tensor, output: Tensor, shortcut: Tensor | None) -> None:
            layer = layers.get_conv_or_linear(dense, point.layer)
            rows = rows_to_fit(layer, rows_per_weight)
            positions = sample_positions(layer, output, math.ceil(rows / len(output)))
            self._targets[point.layer] = positions, _values_at(layer, output, shortcut, positions)

        # This is one pass, as in `__call__`: a layer's first axis need not be the batch axis.
        with torch.no_grad(), hook_refit_points(dense, points, record):
            task.run(dense, self._inputs)
        self._points = [point for point in points if point.layer in self._targets]

    @torch.no_grad()
    def __call__(
        self, model: nn.Module, kept: layers.KeepIndices, advance: Callable[[float], None]
    ) -> None:
        """Refit `model` in one forward pass over the calibration set, pausing at each point."""

        def refit(point: RefitPoint, x: Tensor, output: Tensor, shortcut: Tensor | None) -> None:
            layer = layers.get_conv_or_linear(model, point.layer)
            norm = None if point.norm is None else cast(BatchNorm, model.get_submodule(point.norm))
            positions, target = self._targets[point.layer]
            target = target[:, kept.get((point.layer, "out"), slice(None))]
            current = _values_at(layer, output, shortcut, positions)
            advance(self._points.index(point) / len(self._points))
            if is_unchanged(current, target):
                return  # Nothing upstream was pruned.
            patches = im2col(layer, x, output, positions)
            update_layer(layer, norm, patches, current, target, before_relu=point.before_relu)
            del patches
            chunk_size = self._task.chunk_size
            for chunk, out in zip(x.split(chunk_size), output.split(chunk_size), strict=True):
                new = layer.forward(chunk)
                out.copy_(new if norm is None else norm.forward(new))

        # A layer that lost inputs and cannot be refitted at least gets new BatchNorm statistics.
        others = {name for name, side in kept if side == "in"} - self._targets.keys()
        with hook_refit_points(model, self._points, refit), reestimate_batchnorm(model, others):
            self._task.run(model, self._inputs)


def rows_to_fit(layer: ConvOrLinear, rows_per_weight: int) -> int:
    max_rows = MAX_PATCH_ENTRIES // (fan_in(layer) * len(weight_matrix(layer)))
    return min(rows_per_weight * max(fan_in(layer), 100), max_rows)


def is_unchanged(current: Tensor, target: Tensor) -> bool:
    return bool((current - target).abs().max() <= 1e-4 * target.abs().max())


def update_layer(
    layer: ConvOrLinear,
    norm: BatchNorm | None,
    x: Float[Tensor, "groups rows fan_in"],
    current: Float[Tensor, "rows channels"],
    target: Float[Tensor, "rows channels"],
    *,
    before_relu: bool,
) -> None:
    """Solve for the change of the values after `norm`, and fold it into the layer's weights."""
    weight = weight_matrix(layer)
    current, target = (y.unflatten(1, (len(weight), -1)).transpose(0, 1) for y in (current, target))
    if norm is None and layer.bias is None:
        # No offset can be added. Mirrored data have a mean of zero, so none is fitted.
        x, current, target = (torch.cat([y, -y], 1) for y in (x, current, target))
        before_relu = False
    change, offset = ridge_regression(x, current, target, before_relu=before_relu)
    if norm is not None:
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = (1 if norm.weight is None else norm.weight) / (norm.running_var + _eps(norm)).sqrt()
        # A dead channel would need huge weights to have any effect.
        alive = scale.abs() > 1e-3 * scale.abs().max()
        inverse_scale = torch.where(alive, 1 / scale, 0).reshape(offset.shape)
        change = change * inverse_scale
        norm.running_mean.sub_((offset * inverse_scale).flatten())
    elif layer.bias is not None:
        layer.bias.add_(offset.flatten())
    weight += change.mT.reshape(weight.shape)


def ridge_regression(
    x: Float[Tensor, "groups rows fan_in"],
    current: Float[Tensor, "groups rows outputs"],
    target: Float[Tensor, "groups rows outputs"],
    *,
    before_relu: bool,
) -> tuple[Float[Tensor, "groups fan_in outputs"], Float[Tensor, "groups 1 outputs"]]:
    """The weights and the offset whose output, added to `current`, best gives `target`.

    The ridge penalises the change, so scarce data leave the trained weights as they are. `x` is
    centred in place.
    """
    mean = x.mean(1, keepdim=True)
    gram = gram_matrix(x.sub_(mean))
    factor = damped_cholesky(to_float64(gram), rows=x.shape[1])
    goal = target
    for _ in range(RELU_ITERATIONS if before_relu else 1):
        residual = goal - current
        shift = residual.mean(1, keepdim=True)
        change = torch.cholesky_solve(to_float64((residual.mT @ x).mT), factor).float().to(x.device)
        if before_relu:
            goal = torch.where(target > 0, target, (current + shift + x @ change).clamp(max=0))
    return change, shift - mean @ change


def gram_matrix(x: Float[Tensor, "groups rows size"]) -> Float[Tensor, "groups size size"]:
    """Compute xᵀx, multiplying only the blocks on and above the diagonal."""
    size = x.shape[-1]
    block_size = max(size // 4, 96)
    gram = x.new_empty(len(x), size, size)
    for start in range(0, size, block_size):
        block, rest = slice(start, start + block_size), slice(start, None)
        product = x[..., block].mT @ x[..., rest]
        gram[..., block, rest] = product
        gram[..., rest, block] = product.mT
    return gram


def damped_cholesky(
    gram: Float[Tensor, "*groups size size"], rows: int
) -> Float[Tensor, "*groups size size"]:
    """The Cholesky factor, after a ridge is added in place. Dead channels and few rows need one."""
    mean = gram.diagonal(dim1=-2, dim2=-1).abs().mean(-1, keepdim=True)
    return cholesky_with_ridge(gram, damping(gram.shape[-1], rows) * mean + 1e-9 * rows)


def damping(size: int, rows: float) -> float:
    """The ridge, relative to the variance of the inputs."""
    return 1e-4 + 0.1 * size / rows


def cholesky_with_ridge(gram: Tensor, ridge: Tensor) -> Tensor:
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    for _ in range(12):  # Centring a constant input leaves only rounding errors, of either sign.
        diagonal += ridge
        factor, failed = torch.linalg.cholesky_ex(gram)
        if not failed.any():
            return factor
        ridge = 10 * ridge
    raise RunError('A layer\'s inputs overflow, so it cannot be refitted. Try repair="batchnorm".')


@contextlib.contextmanager
def reestimate_batchnorm(model: nn.Module, after: Collection[str] | None = None) -> Iterator[None]:
    """Inside, a forward pass gives each BatchNorm the statistics of the batch that reaches it.

    With `after`, this applies only to those that directly follow one of these layers. The model
    stays in evaluation mode, so that dropout does not inflate the variances.
    """
    last_output: Tensor | None = None

    def record(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        nonlocal last_output
        last_output = output

    def reestimate(norm: BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        if after is None or inputs[0] is last_output:
            mean, variance = norm.running_mean, norm.running_var
            functional.batch_norm(inputs[0], mean, variance, training=True, momentum=1.0)

    norms = [m for m in model.modules() if isinstance(m, BatchNorm) and m.track_running_stats]
    with (
        temporary_hooks(model.get_submodule(n).register_forward_hook(record) for n in after or ()),
        temporary_hooks(norm.register_forward_pre_hook(reestimate) for norm in norms),
    ):
        yield


# Refit points


class _Call(NamedTuple):
    node: Node | None
    source: Node | None
    """That of its input."""
    output_ndim: int
    is_standard: bool
    """The layer runs once, and computes what its base class does."""


def find_refit_points(model: nn.Module, run: layers.RunModel) -> list[RefitPoint]:
    """A point for each standard convolution and linear layer, read from the autograd graph."""
    calls, consumers = _trace(model, run)
    norms = {call.source: n for n, call in calls.items() if _is_norm(model.get_submodule(n))}

    def sole_consumer(node: Node | None) -> Node | None:
        return consumers[node][0] if len(consumers[node]) == 1 else None

    uses = layers.parameter_uses(model)
    branches = []
    widest_branch: dict[Node | None, tuple[int, str]] = {}
    for name, call in calls.items():
        layer = model.get_submodule(name)
        if not (call.is_standard and isinstance(layer, ConvOrLinear)):
            continue
        if uses[id(layer.weight)] > 1 or layers.width(layer, "out") > MAX_OUTPUTS:
            continue
        norm = norms.get(call.node) if sole_consumer(call.node) else None
        same_axis = not isinstance(layer, nn.Linear) or call.output_ndim == 2
        if norm and same_axis and calls[norm].is_standard:
            consumer = sole_consumer(calls[norm].node)
        else:
            norm = None
            consumer = sole_consumer(call.node)
        branches.append((name, norm, consumer))
        if _is_operation(consumer, "AddBackward0"):  # The wider of two branches is fitted to it.
            widest = widest_branch.get(consumer, (0, ""))
            widest_branch[consumer] = max(widest, (fan_in(layer), name))
    fitted_to_sum = {name for _, name in widest_branch.values()}
    points = []
    for name, norm, consumer in branches:
        adds_shortcut = name in fitted_to_sum
        activation = sole_consumer(consumer) if adds_shortcut else consumer
        before_relu = _is_operation(activation, "ReluBackward0")
        points.append(RefitPoint(name, norm, adds_shortcut, before_relu))
    return points


@contextlib.contextmanager
def hook_refit_points(
    model: nn.Module,
    points: Sequence[RefitPoint],
    hook: Callable[[RefitPoint, Tensor, Tensor, Tensor | None], None],
) -> Iterator[None]:
    """Inside, a forward pass calls `hook(point, input, output, shortcut)` at each point.

    The hook may overwrite the output, to which the shortcut, if any, is about to be added.
    """
    inputs: dict[str, Tensor] = {}
    additions = _AdditionHooks()

    def before(point: RefitPoint, _layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs[point.layer] = args[0]

    def after(point: RefitPoint, _layer: nn.Module, _args: object, output: Tensor) -> None:
        call_hook = partial(hook, point, inputs.pop(point.layer), output)
        if point.adds_shortcut:  # The other side of the sum may not have been computed yet.
            additions.pending[id(output)] = call_hook
        else:
            call_hook(None)

    def register() -> Iterator[RemovableHandle]:
        for point in points:
            yield model.get_submodule(point.layer).register_forward_pre_hook(partial(before, point))
            last = model.get_submodule(point.norm or point.layer)
            yield last.register_forward_hook(partial(after, point))

    with temporary_hooks(register()), additions:
        yield


class _AdditionHooks(TorchFunctionMode):
    """Just before a tensor in `pending` is added to another, calls its hook with that other."""

    def __init__(self) -> None:
        super().__init__()
        self.pending: dict[int, Callable[[Tensor | None], None]] = {}

    def __torch_function__(
        self,
        function: Callable[..., object],
        _types: object,
        args: tuple[Tensor, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if self.pending and function in _ADDITIONS and len(args) == 2 and not kwargs:
            for output, other in (args, args[::-1]):
                if hook := self.pending.pop(id(output), None):
                    is_shortcut = isinstance(other, Tensor) and (
                        torch.broadcast_shapes(output.shape, other.shape) == output.shape
                    )
                    hook(other.expand_as(output) if is_shortcut else None)
        return function(*args, **(kwargs or {}))


def _trace(
    model: nn.Module, run: layers.RunModel
) -> tuple[dict[str, _Call], dict[Node | None, list[Node | None]]]:
    """Each layer's call, and the consumers of each autograd node. None stands for the caller."""
    calls: dict[str, _Call] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        standard = name not in calls and len(inputs) == 1 and _is_standard(layer, inputs[0], output)
        calls[name] = _Call(
            output.grad_fn, inputs[0].grad_fn if inputs else None, output.ndim, standard
        )

    traced = (
        (n, m) for n, m in model.named_modules() if isinstance(m, ConvOrLinear) or _is_norm(m)
    )
    with temporary_hooks(m.register_forward_hook(partial(record, name)) for name, m in traced):
        stack = list({x.grad_fn for x in tree.float_leaves(run(model)) if x.grad_fn})
    consumers: dict[Node | None, list[Node | None]] = defaultdict(list)
    consumers.update({node: [None] for node in stack})
    while stack:
        node = stack.pop()
        for source, _ in node.next_functions:
            if source is not None:
                if source not in consumers:
                    stack.append(source)
                consumers[source].append(node)
    return calls, consumers


@torch.no_grad()
def _is_standard(layer: nn.Module, x: Tensor, output: Tensor) -> bool:
    """A subclass may pad, rescale or rectify on its own, so compare it with the formula."""
    if _is_norm(layer):
        norm = cast(BatchNorm, layer)
        if x.ndim < 2 or x.shape[1] != layers.width(norm, "out"):
            return False
        expected = functional.batch_norm(
            x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=_eps(norm)
        )
        return is_close(expected, output, tolerance=3e-3)
    assert isinstance(layer, ConvOrLinear)
    batched = x.ndim == layer.weight.ndim or (isinstance(layer, nn.Linear) and x.ndim > 1)
    if not batched or not isinstance(layer.weight, nn.Parameter) or fan_in(layer) > MAX_FAN_IN:
        return False
    positions = sample_positions(layer, output, 64)
    product = im2col(layer, x, output, positions) @ weight_matrix(layer).flatten(2).mT
    expected = product.transpose(0, 1).flatten(1) + (0 if layer.bias is None else layer.bias)
    return is_close(expected, rows_at(layer, output, positions), tolerance=3e-3)


def _is_norm(layer: nn.Module) -> bool:
    """A BatchNorm with statistics, or a frozen one of the user's own."""
    if isinstance(layer, BatchNorm):
        return layer.running_mean is not None
    tensors = (getattr(layer, n, None) for n in ("weight", "bias", "running_mean", "running_var"))
    return layers.is_custom_norm(layer) and all(x is not None and x.ndim == 1 for x in tensors)


def _eps(norm: BatchNorm) -> float:
    return getattr(norm, "eps", 1e-5)


def _is_operation(node: Node | None, name: str) -> bool:
    return node is not None and node.name() == name


# Layers as matrix products


def weight_matrix(layer: ConvOrLinear) -> Float[Tensor, "groups outputs *kernel inputs"]:
    """A view of the layer's weight, so writing to it changes the layer."""
    weight = layer.weight.detach().unflatten(0, (getattr(layer, "groups", 1), -1))
    if isinstance(layer, layers.TransposedConv):
        weight = weight.transpose(1, 2)
    return weight.movedim(2, -1)


def fan_in(layer: ConvOrLinear) -> int:
    return math.prod(weight_matrix(layer).shape[2:])


def as_rows(layer: nn.Module, x: Tensor) -> Float[Tensor, "samples positions channels"]:
    """Reshape an input or an output of `layer`."""
    x = x.movedim(channel_axis(layer), -1)
    return x.reshape(len(x), -1, x.shape[-1])


def rows_at(
    layer: nn.Module, x: Tensor, positions: Int[Tensor, "samples count"]
) -> Float[Tensor, "samples*count channels"]:
    samples = torch.arange(len(x), device=x.device)[:, None]
    return as_rows(layer, x)[samples, positions].flatten(0, 1)


def sample_positions(
    layer: nn.Module, output: Tensor, count: int, mask: Mask = None
) -> Int[Tensor, "samples drawn"]:
    """For each sample, draw at most `count` different spatial positions of the output.

    Padding is never drawn, so the positions of a short sequence may repeat.
    """
    total = output[0].numel() // output.shape[channel_axis(layer)]
    noise = torch.rand(len(output), total)
    real = aligned(mask, output.movedim(channel_axis(layer), -1))
    if real is None or real.shape != noise.shape or real.all():
        return noise.topk(min(count, total), sorted=False).indices.to(output.device)
    order = (noise + real).topk(min(count, total)).indices
    ranks = torch.arange(order.shape[1]) % real.sum(1, keepdim=True).clamp(min=1)
    return order.gather(1, ranks).to(output.device)


def im2col(
    layer: ConvOrLinear, x: Tensor, output: Tensor, positions: Int[Tensor, "samples count"]
) -> Float[Tensor, "groups samples*count fan_in"]:
    """The patches of the input `x` from which the layer computes those positions of its output."""
    if isinstance(layer, nn.Linear):
        return rows_at(layer, x, positions)[None]
    sources = _source_positions(layer, x.shape[2:], output.shape[2:]).to(x.device)[positions]
    patches = rows_at(layer, x, sources.clamp(min=0).flatten(1))
    patches.mul_((sources >= 0).reshape(-1, 1))
    patches = patches.reshape(positions.numel(), sources.shape[-1], layer.groups, -1)
    return patches.permute(2, 0, 1, 3).flatten(2)


def _values_at(
    layer: nn.Module, output: Tensor, shortcut: Tensor | None, positions: Tensor
) -> Tensor:
    values = rows_at(layer, output, positions)
    return values if shortcut is None else values + rows_at(layer, shortcut, positions)


def _source_positions(
    layer: layers.Conv, input_shape: torch.Size, output_shape: torch.Size
) -> Int[Tensor, "positions kernel"]:
    """The input position that each output position and kernel entry reads, or -1 for padding."""
    table = torch.zeros(1, 1, dtype=torch.long)
    for axis, (length, count) in enumerate(zip(input_shape, output_shape, strict=True)):
        inner = _source_positions_along(layer, axis, length, count)[None, :, None, :]
        outer = table[:, None, :, None]
        table = torch.where((outer >= 0) & (inner >= 0), outer * length + inner, -1)
        table = table.flatten(2).flatten(0, 1)
    return table


def _source_positions_along(layer: layers.Conv, axis: int, length: int, count: int) -> Tensor:
    """The same table for one axis, which has `length` inputs and `count` outputs."""
    stride = layer.stride[axis]
    offsets = torch.arange(layer.kernel_size[axis]) * layer.dilation[axis]
    span = int(offsets[-1])
    if isinstance(layer.padding, str):
        pad_before = span // 2 if layer.padding == "same" else 0
    else:
        pad_before = layer.padding[axis]
    outputs = torch.arange(count)[:, None]
    if layer.transposed:
        upsampled = outputs + pad_before - offsets
        on_input = (upsampled % stride == 0) & (upsampled >= 0) & (upsampled < length * stride)
        return torch.where(on_input, upsampled // stride, -1)
    pad_after = max((count - 1) * stride + span + 1 - pad_before - length, 0)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = functional.pad(torch.arange(1.0, length + 1)[None], (pad_before, pad_after), mode)[0]
    return padded.long()[outputs * stride + offsets] - 1
