"""A built-in agent as an ONNX graph, from raw observation to its likeliest valid action."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from onnx import ModelProto

from surefoot.core.distributions import MASKED_LOGIT
from surefoot.core.layers import LSTM, ConvNet, Dense
from surefoot.core.networks import ActorCritic, Trunk
from surefoot.core.statistics import NORM_CLIP
from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import image_axes
from surefoot.envs.spaces import dotted
from surefoot.ppo.agent import Agent
from surefoot.ppo.exchange.graph import Graph


def to_onnx(agent: Agent) -> ModelProto:
    assert isinstance(agent.network, ActorCritic)
    graph, (actor, critic), size = Graph(), agent.network, agent.network.memory_size
    assert actor.trunk is not None
    vector, images = _observe(graph, agent)
    x, states = _see(graph, actor.trunk, vector, images), []
    if actor.trunk.lstm is not None:
        state = graph.input("state", np.float32, [size])
        states = _remember(graph, actor.trunk.lstm, x, state, 0)
        x = states[0]
        # The critic's half too, so that a state can pass between this file and `predict`.
        if critic.trunk is not None and critic.trunk.lstm is not None:
            seen = _see(graph, critic.trunk, vector, images)
            states += _remember(graph, critic.trunk.lstm, seen, state, size // 2)
    for layer in actor.trunk.layers:
        x = _activate(graph, _dense(graph, layer, x), actor.trunk.activation)
    _choose(graph, agent.spec.actions, _dense(graph, actor.output, x), agent.spec.masked)
    if states:
        graph.output("next_state", graph.join(states), np.float32, [size])
    return graph.model()


def _observe(graph: Graph, agent: Agent) -> tuple[list[str], list[str]]:
    """The normalised feature vector, if there is one, and the images with channels first."""
    layout = agent.spec.observations
    raw = {
        path: graph.input(dotted("obs", path), part.dtype, part.shape or ())
        for path, part in layout.parts
    }
    columns = []
    for path, part in layout.vector_parts:
        flat = graph.reshape(raw[path], math.prod(part.shape or ()))
        if path in layout.one_hots:
            choices, values = layout.one_hots[path]
            flat = graph.node(
                "Equal", graph.node("Gather", graph.cast(flat, np.int64), choices, axis=1), values
            )
        columns.append(graph.cast(flat, np.float32))
    vector = [graph.join(columns)] if columns else []
    if agent.moments is not None:
        scaled = graph.node(
            "Div", graph.node("Sub", vector[0], agent.moments.mean), agent.moments.std
        )
        clipped = graph.clip(scaled, np.float32(-NORM_CLIP), np.float32(NORM_CLIP))
        vector = [graph.node("Where", layout.is_continuous, clipped, vector[0])]
    images = []
    for (path, part), shape, top in zip(
        layout.image_parts, layout.image_shapes, layout.image_maxima, strict=True
    ):
        image = graph.node("Div", graph.cast(raw[path], np.float32), np.float32(top))
        height, width, *channels = (axis + 1 for axis in image_axes(part))
        image = graph.node("Transpose", image, perm=[0, *channels, height, width])
        images.append(graph.reshape(image, shape[2], *shape[:2]))
    return vector, images


def _see(graph: Graph, trunk: Trunk, vector: list[str], images: list[str]) -> str:
    seen = [
        _convolve(graph, encoder, image)
        for encoder, image in zip(trunk.encoders, images, strict=True)
    ]
    return graph.join(vector + seen)


def _convolve(graph: Graph, net: ConvNet, x: str) -> str:
    for weight, bias in net.kernels:
        kernel = np.transpose(weight, (3, 2, 0, 1))
        x = graph.node("Relu", graph.node("Conv", x, kernel, bias, strides=[len(weight) // 2] * 2))
    x = graph.reshape(graph.node("Transpose", x, perm=[0, 2, 3, 1]), net.output.weight.shape[1])
    return graph.node("Relu", _dense(graph, net.output, x))


def _remember(graph: Graph, lstm: LSTM, x: str, state: str, start: int) -> list[str]:
    """The LSTM's next output and cell, from its part of `state`, which begins at `start`."""
    size, node = lstm.recurrent.shape[1], graph.node
    output, cell = (graph.columns(state, first, first + size) for first in (start, start + size))
    gates = node(
        "Add", _dense(graph, lstm.input, x), node("Gemm", output, lstm.recurrent, transB=1)
    )
    i, f, g, o = (graph.columns(gates, n * size, (n + 1) * size) for n in range(4))
    kept, added = (
        node("Mul", node("Sigmoid", f), cell),
        node("Mul", node("Sigmoid", i), node("Tanh", g)),
    )
    cell = node("Add", kept, added)
    return [node("Mul", node("Sigmoid", o), node("Tanh", cell)), cell]


def _dense(graph: Graph, layer: Dense, x: str) -> str:
    return graph.node("Gemm", x, layer.weight, layer.bias, transB=1)


def _activate(graph: Graph, x: str, activation: str) -> str:
    if activation == "silu":
        return graph.node("Mul", x, graph.node("Sigmoid", x))
    return graph.node(activation.capitalize(), x)


def _choose(graph: Graph, actions: ActionLayout, outputs: str, masked: bool) -> None:
    first = actions.continuous
    chosen: Any = None
    if actions.options:
        logits = graph.columns(outputs, first, first + actions.options)
        if masked:
            mask = graph.input("mask", bool, [actions.options])
            logits = graph.node("Where", mask, logits, np.float32(MASKED_LOGIT))
        table = actions.option_table
        rows = graph.node(
            "Where",
            table < 0,
            np.float32(MASKED_LOGIT),
            graph.node("Gather", logits, table.clip(0), axis=1),
        )
        chosen = graph.node("ArgMax", rows, axis=2, keepdims=0)
    for path, (space, columns, offset, scale, low, high) in actions.slots.items():
        if isinstance(space, Box):
            means = graph.cast(graph.columns(outputs, columns.start, columns.stop), np.float64)
            values = graph.node("Add", graph.node("Mul", means, scale), offset)
            values = values if space.low.dtype.kind == "f" else graph.node("Round", values)
            values = graph.clip(values, low, high)
        else:
            indices = graph.columns(chosen, columns.start - first, columns.stop - first)
            values = graph.node("Add", indices, offset)
        action = graph.cast(graph.reshape(values, *space.shape or ()), space.dtype)
        graph.output(dotted("action", path), action, space.dtype, space.shape or ())
