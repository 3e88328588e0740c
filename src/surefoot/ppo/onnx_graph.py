"""A built-in agent as an ONNX graph, from a raw observation to the deterministic action."""

import math

import numpy as np
from gymnasium.spaces import Box

from surefoot.core.distributions import MASKED_LOGIT
from surefoot.core.layers import LSTM, ConvNet, Dense
from surefoot.core.networks import ActorCritic, Trunk
from surefoot.core.onnx import Graph, Tensor
from surefoot.core.statistics import NORM_CLIP
from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import image_axes
from surefoot.envs.spaces import dotted
from surefoot.ppo.agent import Agent


def agent_to_onnx(agent: Agent) -> bytes:
    assert isinstance(agent.network, ActorCritic)
    actor, critic = agent.network
    assert actor.trunk is not None
    graph = Graph()
    observation = {}
    for path, part in agent.spec.observations.parts:
        name = dotted("obs", path)
        observation[name] = graph.input(name, part.dtype, part.shape or ())
    vector = _feature_vector(graph, agent, observation)
    images = _images(agent, observation)

    x = _encoder(graph, actor.trunk, vector, images)
    next_state: list[Tensor] = []
    if actor.trunk.lstm is not None:
        state_shape = (agent.network.memory_size,)
        state = graph.input("state", np.float32, state_shape)
        x, cell = _lstm(graph, actor.trunk.lstm, x, state)
        next_state += [x, cell]
        # The critic's half too, so that a state can pass between the graph and `predict`.
        if critic.trunk is not None and critic.trunk.lstm is not None:
            encoded = _encoder(graph, critic.trunk, vector, images)
            next_state += _lstm(
                graph, critic.trunk.lstm, encoded, state[..., state_shape[0] // 2 :]
            )
    for layer in actor.trunk.layers:
        x = _activation(graph, _dense(graph, layer, x), actor.trunk.activation)
    _action_head(graph, agent.spec.actions, _dense(graph, actor.output, x), agent.spec.masked)
    if next_state:
        graph.output("next_state", graph.concatenate(next_state, axis=1), np.float32, state_shape)
    return graph.serialize("policy")


def _feature_vector(graph: Graph, agent: Agent, observation: dict[str, Tensor]) -> Tensor | None:
    """The normalised features; None if the observation holds only images."""
    layout, columns = agent.spec.observations, []
    for path, part in layout.vector_parts:
        flat = observation[dotted("obs", path)].reshape_rows(math.prod(part.shape or ()))
        if path in layout.one_hots:
            choices, values = layout.one_hots[path]
            flat = graph.equal(graph.take(flat.astype(np.int64), choices, axis=1), values)
        columns.append(flat.astype(np.float32))
    if not columns:
        return None
    vector = graph.concatenate(columns, axis=1)
    if agent.moments is None:
        return vector
    scaled = graph.clip((vector - agent.moments.mean) / agent.moments.std, -NORM_CLIP, NORM_CLIP)
    return graph.where(layout.is_continuous, scaled, vector)


def _images(agent: Agent, observation: dict[str, Tensor]) -> list[Tensor]:
    """Each image scaled to at most 1, with its channels first."""
    layout, images = agent.spec.observations, []
    for (path, part), (height, width, channels), maximum in zip(
        layout.image_parts, layout.image_shapes, layout.image_maxima, strict=True
    ):
        height_axis, width_axis, *channel_axes = (axis + 1 for axis in image_axes(part))
        image = observation[dotted("obs", path)].astype(np.float32) / maximum
        image = image.transpose(0, *channel_axes, height_axis, width_axis)
        images.append(image.reshape_rows(channels, height, width))
    return images


def _encoder(graph: Graph, trunk: Trunk, vector: Tensor | None, images: list[Tensor]) -> Tensor:
    features = [] if vector is None else [vector]
    for network, image in zip(trunk.encoders, images, strict=True):
        features.append(_conv_net(graph, network, image))
    return graph.concatenate(features, axis=1)


def _conv_net(graph: Graph, network: ConvNet, x: Tensor) -> Tensor:
    for weight, bias in network.kernels:
        kernel, stride = np.transpose(weight, (3, 2, 0, 1)), len(weight) // 2
        x = graph.node("Relu", graph.node("Conv", x, kernel, bias, strides=[stride, stride]))
    x = x.transpose(0, 2, 3, 1).reshape_rows(network.output.weight.shape[1])
    return graph.node("Relu", _dense(graph, network.output, x))


def _lstm(graph: Graph, lstm: LSTM, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden state and cell state, from a `state` that begins with the present ones."""
    size = lstm.recurrent.shape[1]
    hidden, cell = state[..., :size], state[..., size : 2 * size]
    gates = _dense(graph, lstm.input, x) + hidden @ lstm.recurrent.T
    i, f, g, o = (gates[..., n * size : (n + 1) * size] for n in range(4))
    cell = graph.sigmoid(f) * cell + graph.sigmoid(i) * graph.tanh(g)
    return graph.sigmoid(o) * graph.tanh(cell), cell


def _dense(graph: Graph, layer: Dense, x: Tensor) -> Tensor:
    return graph.node("Gemm", x, layer.weight, layer.bias, transB=1)


def _activation(graph: Graph, x: Tensor, name: str) -> Tensor:
    return x * graph.sigmoid(x) if name == "silu" else graph.node(name.capitalize(), x)


def _action_head(graph: Graph, actions: ActionLayout, outputs: Tensor, masked: bool) -> None:
    """Declare an output for each part of the action, decoded as `ActionLayout` does."""
    first = actions.continuous
    if actions.options:
        logits = outputs[..., first : first + actions.options]
        if masked:
            logits = graph.where(graph.input("mask", bool, [actions.options]), logits, MASKED_LOGIT)
        table = actions.option_table
        logits = graph.where(table < 0, MASKED_LOGIT, graph.take(logits, table.clip(0), axis=1))
        choices = graph.argmax(logits, axis=2)
    for path, slot in actions.slots.items():
        space, columns = slot.space, slot.columns
        if isinstance(space, Box):
            # In float64, which holds the bounds of every dtype.
            means = outputs[..., columns].astype(np.float64)
            values = means * graph.constant(slot.scale) + graph.constant(slot.offset)
            if space.low.dtype.kind != "f":
                values = graph.round(values)
            values = graph.clip(values, graph.constant(slot.low), graph.constant(slot.high))
        else:
            values = choices[..., columns.start - first : columns.stop - first] + slot.offset
        shape = space.shape or ()
        action = values.reshape_rows(*shape).astype(space.dtype)
        graph.output(dotted("action", path), action, space.dtype, shape)
