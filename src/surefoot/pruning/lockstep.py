"""Least-squares reconstruction for transformers and sequences, in lockstep with the dense model.

Each chunk of the calibration set runs through both models as a coroutine. All of them pause at a
layer, which is refitted to the dense values, and go on. So sequences need no common length, and no
activation is stored for longer than a forward pass would keep it.

A layer that writes to the residual stream is fitted to the dense stream, and so makes up for
earlier errors too. The layers that read the stream absorb its best linear map onto the dense one.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple, cast

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from surefoot.pruning import layers, reconstruction, tree
from surefoot.pruning.blocks import stream_of
from surefoot.pruning.layers import KeepIndices, RunModel, temporary_hooks
from surefoot.pruning.reconstruction import is_unchanged, rows_at
from surefoot.pruning.samples import Mask, Samples, SampleSet, token_rows
from surefoot.pruning.sublayers import (
    MIN_WEIGHT,
    NestedFit,
    token_roles,
    validated_ridge_fit,
)
from surefoot.pruning.task import Task
from surefoot.pruning.transformer import Transformer

MAX_STORED_BYTES = 300 << 20
"""The dense values of a calibration set that is used often are stored, if they are this small."""


class LockstepPoint(NamedTuple):
    """Where the passes pause, and which layers are then refitted."""

    role: Literal["reads", "writes", "other"]
    layers: tuple[str, ...]
    site: str
    at: Literal["input", "output"]
    """The values that are compared are this module's input or its output."""
    scale: Tensor | None = None
    """For a writer, by how much each of its outputs moves the stream, as with LayerScale."""


class _Paused(NamedTuple):
    x: Tensor
    """The input of the point's layers."""
    values: Tensor
    mask: Mask


def find_points(
    model: nn.Module, run: RunModel, refittable: Collection[str], transformer: Transformer
) -> list[LockstepPoint]:
    """In the order in which they run. The model's parameters must require gradients."""
    events: list[tuple[LockstepPoint, Tensor, Tensor]] = []

    def record(point: LockstepPoint, _module: nn.Module, inputs: object, output: object) -> None:
        values = stream_of(inputs if point.at == "input" else output)
        events.append((point, stream_of(inputs) if point.layers else values, values))

    sites = [LockstepPoint("other", (name,), name, "output") for name in refittable]
    sites += [
        LockstepPoint("writes", (), n, "input")
        for n, m in model.named_modules()
        if layers.is_norm(m)
    ]
    blocks = transformer.stack.blocks if transformer.stack else []
    sites += [LockstepPoint("writes", (), name, "output") for name in blocks]
    hooks = (model.get_submodule(p.site).register_forward_hook(partial(record, p)) for p in sites)
    with temporary_hooks(hooks):
        run(model)
    points: dict[object, LockstepPoint] = {}
    for (point, x, output), following in zip(events, [*events[1:], None], strict=True):
        if point.site in transformer.writers:
            points[point.site] = _writer_point(point, output, following)
        elif point.site in transformer.layers and point.layers:
            first = points.setdefault(id(x), LockstepPoint("reads", (), point.site, "input"))
            points[id(x)] = first._replace(layers=(*first.layers, point.site))
        elif point.layers:
            points[point.site] = point
    return list(points.values())


def _writer_point(
    own: LockstepPoint, output: Tensor, following: tuple[LockstepPoint, Tensor, Tensor] | None
) -> LockstepPoint:
    """The next norm's input or block's output is the stream, if the layer only adds to it."""
    if following is not None and not following[0].layers:
        site, _, stream = following
        if stream.shape == output.shape and stream.requires_grad:
            noise = torch.randn(stream.shape, generator=torch.Generator().manual_seed(0)).to(stream)
            ones, random = (
                torch.autograd.grad(stream, output, each, retain_graph=True, materialize_grads=True)
                for each in (torch.ones_like(noise), noise)
            )
            scale = ones[0].reshape(-1, output.shape[-1])[0]
            if scale.any() and tree.is_close(random[0], scale * noise):
                return site._replace(layers=own.layers, scale=scale)
    return own._replace(role="writes")


class LockstepReconstruction:
    """Refits pruned copies of `dense` on a calibration set."""

    def __init__(
        self,
        dense: nn.Module,
        task: Task,
        points: Sequence[LockstepPoint],
        calibration_set: SampleSet,
        fits: Mapping[str, NestedFit],
        *,
        quick: bool,
    ) -> None:
        self._dense, self._task, self._fits, self._quick = dense, task, fits, quick
        self._points = [point for point in points if not (quick and point.role == "reads")]
        self._chunks = list(task.chunks(calibration_set))
        self._stored: dict[str, list[Tensor | None]] = {}

    @torch.no_grad()
    def __call__(
        self,
        model: nn.Module,
        kept: KeepIndices,
        advance: Callable[[float], None],
        bypassed: Container[str] = (),
    ) -> None:
        with self._passes(self._dense) as dense_passes, self._passes(model) as passes:
            for index, point in enumerate(self._points):
                advance(index / len(self._points))
                targets = self._stored.get(point.layers[0]) or self._targets(point, dense_passes)
                if point.layers[0] not in bypassed:
                    self._refit_at(point, model, kept, passes, targets)
                del targets  # Or two points' would be in memory at once.

    def _targets(self, point: LockstepPoint, passes: Sequence["_Pass"]) -> list[Tensor | None]:
        reached = (each.run_to(point) for each in passes)
        targets = [None if paused is None else paused.values for paused in reached]
        if self._quick and tree.size_in_bytes(targets) * len(self._points) < MAX_STORED_BYTES:
            self._stored[point.layers[0]] = tree.map_tensors(torch.clone, targets)
        return targets

    def _refit_at(
        self,
        point: LockstepPoint,
        model: nn.Module,
        kept: KeepIndices,
        passes: Sequence["_Pass"],
        targets: Sequence[Tensor | None],
    ) -> None:
        reached = zip((each.run_to(point) for each in passes), targets, strict=True)
        pairs = [(a, b) for a, b in reached if a is not None and b is not None]
        if point.role == "other":
            self._refit_other(model, point.site, kept, pairs)
        elif any(_has_changed(*pair) for pair in pairs):
            refit = _refit_readers if point.role == "reads" else self._refit_writer
            refit(model, point, pairs)

    def _refit_writer(
        self, model: nn.Module, point: LockstepPoint, pairs: Sequence[tuple[_Paused, Tensor]]
    ) -> None:
        (name,) = point.layers
        layer = cast(nn.Linear, model.get_submodule(name))
        weights = _token_weights(pairs, self._fits.get(name))
        parts = (
            (token_rows(x, mask), own, token_rows(target - values, mask))
            for ((x, values, mask), target), own in zip(pairs, weights, strict=True)
        )
        change, offset = validated_ridge_fit(layer, layer.out_features, parts)
        scale = torch.ones_like(offset) if point.scale is None else point.scale
        # A channel that is scaled to almost nothing would need huge weights.
        inverse = scale / (scale.square() + (0.01 * scale.abs().mean()).square())
        change, offset = change * inverse, offset * inverse
        layer.weight.add_(change.T)
        if layer.bias is not None:
            layer.bias.add_(offset)
        change, offset = change * scale, offset * scale
        for (x, values, _), _ in pairs:
            values += nn.functional.linear(x, change.T, offset)

    def _refit_other(
        self, model: nn.Module, name: str, kept: KeepIndices, pairs: list[tuple[_Paused, Tensor]]
    ) -> None:
        """A convolution or a linear layer that is no part of a transformer's block."""
        if not pairs:
            return
        layer = layers.get_conv_or_linear(model, name)
        rows = reconstruction.rows_to_fit(layer, 16 if self._quick else 100)
        count = math.ceil(rows / sum(len(target) for _, target in pairs))
        channels = kept.get((name, "out"), slice(None))
        parts = []
        for (x, output, mask), target in pairs:
            positions = reconstruction.sample_positions(layer, output, count, mask)
            patches = reconstruction.im2col(layer, x, output, positions).transpose(0, 1)
            wanted = rows_at(layer, target, positions)[:, channels]
            parts.append((patches, rows_at(layer, output, positions), wanted))
        patches, current, wanted = tree.concatenate(parts)
        if not is_unchanged(current, wanted):
            patches = patches.transpose(0, 1)
            reconstruction.update_layer(layer, None, patches, current, wanted, before_relu=False)
            for (x, output, _), _ in pairs:
                output.copy_(layer.forward(x))

    @contextlib.contextmanager
    def _passes(self, model: nn.Module) -> Iterator[list["_Pass"]]:
        passes = [_Pass(self._task, model, chunk) for chunk in self._chunks]
        with temporary_hooks(hook for point in self._points for hook in _hooks(model, point)):
            try:
                yield passes
            finally:
                for each in reversed(passes):
                    each.throw()


def _has_changed(paused: _Paused, target: Tensor) -> bool:
    return paused.values.shape == target.shape and not is_unchanged(paused.values, target)


def _token_weights(pairs: Sequence[tuple[_Paused, Tensor]], fit: NestedFit | None) -> list[Tensor]:
    """The stream is normalised before it is read, so it is a token's relative error that counts."""
    by_chunk = [token_rows(target, paused.mask).square().sum(1) for paused, target in pairs]
    squares = torch.cat(by_chunk)
    squares = squares.clamp(min=0.01 * squares.median() + 1e-20)
    weights = squares.median() / squares
    if fit is not None and fit.role_energies.any():
        roles = torch.cat([token_roles(target, paused.mask) for paused, target in pairs])
        medians = torch.stack([squares[roles == role].median() for role in range(3)])
        by_role = (fit.role_energies * medians).sqrt()[roles]
        weights = weights * (by_role / by_role.mean() + MIN_WEIGHT)
    return list(weights.split([len(each) for each in by_chunk]))


def _refit_readers(
    model: nn.Module, point: LockstepPoint, pairs: Sequence[tuple[_Paused, Tensor]]
) -> None:
    readers = [cast(nn.Linear, model.get_submodule(name)) for name in point.layers]
    strictest = min(readers, key=lambda layer: layer.bias is not None)
    rows = ((token_rows(x, mask), token_rows(target - x, mask)) for (x, _, mask), target in pairs)
    parts = ((x, x.new_ones(len(x)), y) for x, y in rows)
    change, offset = validated_ridge_fit(strictest, strictest.in_features, parts)
    for layer in readers:
        if layer.bias is not None:
            layer.bias.add_(layer.weight @ offset)
        layer.weight.add_(layer.weight @ change.T)


class _Pass(greenlet):
    """The forward pass of one chunk.

    It keeps no reference to what it hands over when it pauses. An MLP's hidden units are the
    largest activations, and the model has finished with them by the time it reaches the stream.
    """

    def __init__(self, task: Task, model: nn.Module, chunk: Samples) -> None:
        super().__init__(lambda: task.run(model, chunk.inputs))
        self._mask = chunk.mask
        self._wanted: LockstepPoint | None = None
        self._x: Tensor | None = None
        self._values: Tensor | None = None

    def run_to(self, point: LockstepPoint) -> _Paused | None:
        """None if the pass ends without reaching the point."""
        self._wanted = point
        if not self.dead:
            self.switch()
        x, values = self._x, self._values
        self._x = self._values = None
        return None if x is None or values is None else _Paused(x, values, self._mask)

    def reach_layer(self, point: LockstepPoint, x: Tensor) -> None:
        if point is self._wanted:
            self._x = x

    def reach_site(self, point: LockstepPoint, values: Tensor) -> None:
        if point is self._wanted and self._x is not None:
            assert self.parent is not None
            self._values = values
            self.parent.switch()


def _hooks(model: nn.Module, point: LockstepPoint) -> Iterator[RemovableHandle]:
    def at_layer(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        cast(_Pass, getcurrent()).reach_layer(point, inputs[0])

    def at_site(_site: nn.Module, *inputs_and_output: object) -> None:
        cast(_Pass, getcurrent()).reach_site(point, stream_of(inputs_and_output[-1]))

    yield model.get_submodule(point.layers[0]).register_forward_pre_hook(at_layer)
    site = model.get_submodule(point.site)
    if point.at == "input":
        yield site.register_forward_pre_hook(at_site)
    else:
        yield site.register_forward_hook(at_site)
