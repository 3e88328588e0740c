"""Timing models and single layers in onnxruntime, on this machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import nn

from surefoot.base.extras import import_extra
from surefoot.core.onnx import Graph
from surefoot.pruning import layers
from surefoot.pruning.blocks import Stack
from surefoot.pruning.counting import ModelStats
from surefoot.pruning.devices import time_call
from surefoot.pruning.export import OnnxModel
from surefoot.pruning.samples import Samples
from surefoot.pruning.task import Task

BATCH_SIZES = (1, 8)
"""A speed-up is the smallest of those at these batch sizes."""
TIMING_SECONDS = 1.0

Call: TypeAlias = Callable[[], object]


class OnnxTimer:
    """Times pruned models against the dense one, each exported as `Pruned.export` would."""

    def __init__(self, dense: nn.Module, task: Task, typical: Samples) -> None:
        self._task, self._typical = task, typical
        import_extra("onnxscript", extra="prune", purpose="speedup")
        start = time.monotonic()
        self._dense = self._calls(dense)
        self.seconds_per_model = time.monotonic() - start + len(BATCH_SIZES) * TIMING_SECONDS

    def speedup(self, model: nn.Module) -> float:
        """The models take turns, so that a slow spell of the machine affects both."""
        by_batch_size = []
        for dense, pruned in zip(self._dense, self._calls(model), strict=True):
            deadline = time.monotonic() + TIMING_SECONDS
            ratios: list[float] = []
            while len(ratios) < 5 or (len(ratios) < 500 and time.monotonic() < deadline):
                ratios.append(time_call(dense) / time_call(pruned))
            by_batch_size.append(statistics.median(ratios))
        return min(by_batch_size)

    def module_seconds(
        self, dense: nn.Module, stats: ModelStats, stack: Stack | None
    ) -> dict[str, float]:
        """Each module's time for one sample. Layers of equal MACs can differ several times over.

        What the layers do not explain is shared among the blocks, or else is fixed.
        """
        batch_size = BATCH_SIZES[-1]
        by_kind: dict[object, float | None] = {}
        seconds = {}
        for name, shapes in stats.layer_shapes.items():
            layer = layers.get_conv_or_linear(dense, name)
            if (kind := (repr(layer), shapes)) not in by_kind:
                by_kind[kind] = _seconds_per_mac(layer, *shapes)
            if (rate := by_kind[kind]) is not None:
                seconds[name] = rate * stats.module_macs.get(name, 0)
        total = min(time_call(self._dense[-1]) for _ in range(3)) / batch_size
        timed_macs = sum(stats.module_macs.get(name, 0) for name in seconds)
        rate = sum(seconds.values()) / timed_macs if timed_macs else total / stats.macs
        seconds = {name: rate * macs for name, macs in stats.module_macs.items()} | seconds
        rest, owners = max(total - sum(seconds.values()), 0), stack.blocks if stack else [""]
        return seconds | {name: seconds.get(name, 0) + rest / len(owners) for name in owners}

    def _calls(self, model: nn.Module) -> list[Call]:
        exported = OnnxModel(model, self._task)
        run = _runner(exported.serialize())
        batches = (self._typical.take(np.arange(n) % self._typical.size) for n in BATCH_SIZES)
        calls: list[Call] = [partial(run, exported.feed(batch)) for batch in batches]
        for call in calls:
            call()
        return calls


def _seconds_per_mac(
    layer: layers.ConvOrLinear, inputs: torch.Size, outputs: torch.Size
) -> float | None:
    """Of a graph with this layer alone; None for an unusual convolution."""
    graph, weight = Graph(), layer.weight.detach().cpu().contiguous().numpy()
    x = graph.input("x", np.float32, inputs[1:])
    if isinstance(layer, nn.Linear):
        y = x @ np.ascontiguousarray(weight.T)
    elif layer.transposed or isinstance(layer.padding, str) or len(inputs) != weight.ndim:
        return None
    else:
        options = {"strides": layer.stride, "dilations": layer.dilation, "group": layer.groups}
        y = graph.node("Conv", x, weight, pads=2 * layer.padding, **options)
    graph.output("y", y, np.float32, outputs[1:])
    try:
        call = partial(_runner(graph.serialize("layer")), {"x": np.ones(inputs, np.float32)})
        seconds = statistics.median(time_call(call) for _ in range(9))
    except Exception:  # A subclass may pad its input, so that the shapes do not fit.
        return None
    return seconds / (weight.size * outputs.numel() / layers.width(layer, "out"))


def _runner(model: bytes) -> Callable[[Mapping[str, np.ndarray]], object]:
    runtime = import_extra("onnxruntime", extra="prune", purpose="speedup")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # An idle session's spinning threads would slow the other one.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda feed: session.run(None, {name: feed[name] for name in names})
