"""Exporting a policy to ONNX, and measuring how far the graph's actions are from the policy's."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np
from gymnasium.spaces import Box

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath
from surefoot.core.arrays import PyTree
from surefoot.core.devices import Devices
from surefoot.core.distributions import MASKED_LOGIT
from surefoot.core.encoders import ImpalaNet
from surefoot.core.layers import LSTM, Dense
from surefoot.core.networks import ActorCritic, Trunk
from surefoot.core.onnx import Graph, RunGraph, Tensor, write_onnx
from surefoot.core.statistics import NORM_CLIP
from surefoot.envs.actions import ActionLayout, Slot
from surefoot.envs.observations import image_axes
from surefoot.envs.spaces import KeyPath, Part, dotted, get_leaf, options, unflatten
from surefoot.ppo.agent import Agent, bind
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.policy import Policy, require_policy

TOLERANCE = 1e-5
BATCH_SIZE = 64
STEPS = 4
"""The check takes several steps, so that a recurrent policy has a state that is not zero."""
CUSTOM_NETWORK = (
    "Only the built-in networks can be exported, and this policy has one of your own. "
    "A general converter, such as jax2onnx, may take it."
)


@runtime_checkable
class Exportable(Protocol):
    """A policy with inputs of its own, such as a bitrate controller."""

    def export(self, path: StrPath) -> float: ...


def export(policy: Policy | Exportable, path: StrPath) -> float:
    """Write one ONNX file that maps raw observations to valid, deterministic actions.

    It is first run in onnxruntime beside the policy. Returns the largest relative error found.
    """
    if isinstance(policy, Exportable):
        return policy.export(path)
    policy = require_policy(policy)
    if policy.agent.spec.custom_network:
        raise InputError(CUSTOM_NETWORK)
    build = partial(_to_onnx, policy.agent)
    with Devices.host().use():  # A GPU may multiply in TF32, which is far outside the tolerance.
        return write_onnx(path, build, partial(_relative_errors, policy), tolerance=TOLERANCE)


def _to_onnx(agent: Agent) -> bytes:
    assert isinstance(agent.network, ActorCritic)
    actor, critic = agent.network
    assert actor.trunk is not None
    graph = Graph()
    observation = {
        path: graph.input(dotted("obs", path), part.dtype, part.shape or ())
        for path, part in agent.spec.observations.parts
    }
    vector = _feature_vector(graph, agent, observation)
    images = _images(agent, observation)

    x = encoded = _encode(graph, actor.trunk, vector, images)
    next_state: list[Tensor] = []
    state_size = agent.network.memory_size
    if actor.trunk.lstm is not None:
        state = graph.input("state", np.float32, [state_size])
        x, cell = _lstm(graph, actor.trunk.lstm, x, state)
        next_state += [x, cell]
        # The critic's half too, so that a state can pass between the graph and `predict`.
        if critic.trunk is not None and critic.trunk.lstm is not None:
            if critic.trunk.encoders:
                encoded = _encode(graph, critic.trunk, vector, images)
            next_state += _lstm(graph, critic.trunk.lstm, encoded, state[..., state_size // 2 :])
    for layer in actor.trunk.layers:
        x = _activation(graph, _dense(graph, layer, x), actor.trunk.activation)
    masks = _masks(graph, agent.spec, observation)
    _action_head(graph, agent.spec.actions, _dense(graph, actor.output, x), masks)
    if next_state:
        graph.output("next_state", graph.concatenate(next_state, axis=1), np.float32, [state_size])
    return graph.serialize("policy")


def _feature_vector(
    graph: Graph, agent: Agent, observation: dict[KeyPath, Tensor]
) -> Tensor | None:
    """The normalised features; None if the observation holds only images."""
    layout, columns = agent.spec.observations, []
    for path, part in layout.vector_parts:
        flat = observation[path].reshape_rows(math.prod(part.shape or ()))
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


def _images(agent: Agent, observation: dict[KeyPath, Tensor]) -> list[Tensor]:
    """Each image scaled to at most 1, with its channels first."""
    layout, images = agent.spec.observations, []
    for (path, part), (height, width, channels), maximum in zip(
        layout.image_leaves, layout.image_shapes, layout.image_maxima, strict=True
    ):
        height_axis, width_axis, *channel_axes = (axis + 1 for axis in image_axes(part))
        image = observation[path].astype(np.float32) / maximum
        image = image.transpose(0, *channel_axes, height_axis, width_axis)
        images.append(image.reshape_rows(channels, height, width))
    return images


def _encode(graph: Graph, trunk: Trunk, vector: Tensor | None, images: list[Tensor]) -> Tensor:
    features = [] if vector is None else [vector]
    for network, x in zip(trunk.encoders, images, strict=True):
        if isinstance(network, ImpalaNet):
            x = _impala(graph, network, x)
        else:
            for layer in network.kernels:
                x = graph.node("Relu", _conv(graph, layer, x, strides=[len(layer.weight) // 2] * 2))
        x = x.transpose(0, 2, 3, 1).reshape_rows(network.output.weight.shape[1])
        features.append(graph.node("Relu", _dense(graph, network.output, x)))
    return graph.concatenate(features, axis=1)


def _impala(graph: Graph, network: ImpalaNet, x: Tensor) -> Tensor:
    relu, same = partial(graph.node, "Relu"), partial(_conv, graph, pads=[1] * 4)
    for first, *blocks in network.stages:
        x = graph.node("MaxPool", same(first, x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for inner, outer in zip(blocks[::2], blocks[1::2], strict=True):
            x = x + same(outer, relu(same(inner, relu(x))))
    return relu(x)


def _conv(graph: Graph, layer: Dense, x: Tensor, **attributes: object) -> Tensor:
    return graph.node("Conv", x, np.transpose(layer.weight, (3, 2, 0, 1)), layer.bias, **attributes)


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


def _masks(graph: Graph, spec: AgentSpec, observation: dict[KeyPath, Tensor]) -> list[Tensor]:
    count = spec.actions.options
    masks = [graph.input("mask", bool, [count])] if spec.masked and count else []
    if spec.mask_path is not None:
        masks.append(observation[spec.mask_path].reshape_rows(count).astype(bool))
    return masks


def _action_head(graph: Graph, actions: ActionLayout, outputs: Tensor, masks: list[Tensor]) -> None:
    """Declare an output for each part of the action, decoded as `ActionLayout` does."""
    first = actions.continuous
    if actions.options:
        logits = outputs[..., first : first + actions.options]
        for mask in masks:
            logits = graph.where(mask, logits, MASKED_LOGIT)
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


def _relative_errors(policy: Policy, run_graph: RunGraph) -> Iterator[float]:
    agent, rng = policy.agent, np.random.default_rng(0)
    layout, actions = agent.spec.observations, agent.spec.actions
    state = agent.initial_carry(BATCH_SIZE)
    for _ in range(STEPS):
        allowed = _sample_masks(actions, rng)
        observation = _sample_observations(agent, allowed, rng)
        mask = allowed if agent.spec.masked else None
        inputs = {dotted("obs", path): get_leaf(observation, path) for path, _ in layout.parts}
        outputs = run_graph({**inputs, "state": state, "mask": mask})

        packed = layout.pack(observation, (BATCH_SIZE,))
        gaussian, categorical = bind(Agent.__call__, agent)(packed, mask, state).distribution
        means, logits = np.asarray(gaussian.mean), np.asarray(categorical.logits)
        action, state = policy.predict(observation, state, action_mask=mask)
        if state is not None:
            yield np.abs(outputs["next_state"] - state).max() / max(np.abs(state).max(), 1e-30)
        for path, slot in actions.slots.items():
            actual = outputs[dotted("action", path)].reshape(BATCH_SIZE, -1).astype(float)
            if isinstance(slot.space, Box):
                expected = np.reshape(get_leaf(action, path), actual.shape).astype(float)
                yield _box_error(actual, expected, means, slot)
            else:
                first = slot.columns.start - actions.continuous
                yield _choice_error((actual - slot.offset).astype(int), logits, first)


def _box_error(actual: np.ndarray, expected: np.ndarray, means: np.ndarray, slot: Slot) -> float:
    """The error relative to the largest action before clipping."""
    size = np.max(np.abs(slot.offset) + slot.scale * np.abs(means).max())
    error = np.abs(actual - expected)
    if slot.space.dtype not in (np.float32, np.float64):
        # A mean at the very edge between two whole numbers may be rounded to either.
        slack = TOLERANCE * np.abs(means).max()
        low = slot.decode(means - slack, np).reshape(actual.shape)
        high = slot.decode(means + slack, np).reshape(actual.shape)
        error = np.where((low <= actual) & (actual <= high), 0, error)
    return float(error.max() / max(size, 1e-30))


def _choice_error(chosen: np.ndarray, logits: np.ndarray, first: int) -> float:
    """How far a chosen option's logit lies below the best, among the choices from `first` on."""
    own = logits[:, first : first + chosen.shape[1]]
    gap = own.max(axis=2) - np.take_along_axis(own, chosen[..., None], axis=2)[..., 0]
    return float(gap.max()) / max(float(np.abs(logits.max(axis=2)).max()), 1e-30)


def _sample_observations(agent: Agent, mask: np.ndarray, rng: np.random.Generator) -> PyTree:
    """A batch of observations: half from all over the space, half like those seen in training."""
    layout = agent.spec.observations
    samples = {path: _sample_uniform(part, rng) for path, part in layout.parts}
    for path, part in layout.vector_parts:
        if isinstance(part, Box) and agent.moments is not None:
            columns = layout.columns[path]
            mean, std = agent.moments.mean[columns], agent.moments.std[columns]
            typical = rng.normal(mean, std, (BATCH_SIZE // 2, len(mean))).reshape(-1, *part.shape)
            samples[path][::2] = np.clip(typical, part.low, part.high)
        if path == agent.spec.mask_path:
            samples[path][:] = mask.reshape(samples[path].shape)
    return unflatten(layout.space, samples.__getitem__)


def _sample_uniform(part: Part, rng: np.random.Generator) -> np.ndarray:
    """Uniform within the bounds; where they are far apart, within 100 of the value nearest 0."""
    if not isinstance(part, Box):
        starts, counts = options(part)
        values = rng.integers(starts, starts + counts, (BATCH_SIZE, len(starts)))
        return values.reshape(BATCH_SIZE, *part.shape or ()).astype(part.dtype)
    low, high = part.low.astype(float), part.high.astype(float)
    centre = np.clip(0, low, high)
    radius = np.where(high / 2 - low / 2 > 1e6, 100, np.inf)
    low, high = np.maximum(low, centre - radius), np.minimum(high, centre + radius)
    return rng.uniform(low, high, (BATCH_SIZE, *part.shape)).astype(part.dtype)


def _sample_masks(actions: ActionLayout, rng: np.random.Generator) -> np.ndarray:
    """Masks that allow one random action, and each other option with a probability of a half."""
    action = actions.as_applied(actions.draw_uniform(rng, BATCH_SIZE, None))
    one_hot = np.asarray(action)[:, actions.continuous :]
    return (one_hot > 0) | (rng.random(one_hot.shape) < 0.5)
