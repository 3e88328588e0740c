"""Exporting a policy to ONNX, and measuring how far the graph's actions are from the policy's."""

from collections.abc import Iterator
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np
from gymnasium.spaces import Box

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath
from surefoot.core.arrays import Array, PyTree
from surefoot.core.onnx import RunGraph, write_onnx
from surefoot.envs.actions import ActionLayout, Slot
from surefoot.envs.spaces import Part, dotted, get_leaf, options, unflatten
from surefoot.ppo.agent import Agent, bind
from surefoot.ppo.onnx_graph import agent_to_onnx
from surefoot.ppo.policy import Policy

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
    if not isinstance(policy, Policy):
        if isinstance(policy, Exportable):
            return policy.export(path)
        raise InputError(f"policy={policy!r} must be a Policy. Try surefoot.load(path).")
    if policy.agent.spec.custom_network:
        raise InputError(CUSTOM_NETWORK)
    build = partial(agent_to_onnx, policy.agent)
    return write_onnx(path, build, partial(_relative_errors, policy), tolerance=TOLERANCE)


def _relative_errors(policy: Policy, run_graph: RunGraph) -> Iterator[float]:
    agent, rng = policy.agent, np.random.default_rng(0)
    layout, actions = agent.spec.observations, agent.spec.actions
    state = agent.initial_carry(BATCH_SIZE)
    for _ in range(STEPS):
        observation = _sample_observations(agent, rng)
        mask = _sample_masks(actions, rng) if agent.spec.masked else None
        inputs = {dotted("obs", path): get_leaf(observation, path) for path, _ in layout.parts}
        outputs = run_graph({**inputs, "state": state, "mask": mask})

        packed = layout.pack(observation, (BATCH_SIZE,))
        means, logits = map(np.asarray, bind(_means_and_logits, agent)(packed, mask, state))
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


def _means_and_logits(
    agent: Agent, observation: Array, mask: Array | None, carry: Array | None
) -> tuple[Array, Array]:
    gaussian, categorical = agent(observation, mask, carry).distribution
    return gaussian.mean, categorical.logits


def _sample_observations(agent: Agent, rng: np.random.Generator) -> PyTree:
    """A batch of observations: half from all over the space, half like those seen in training."""
    layout = agent.spec.observations
    samples = {path: _sample_uniform(part, rng) for path, part in layout.parts}
    for path, part in layout.vector_parts:
        if isinstance(part, Box) and agent.moments is not None:
            columns = layout.columns[path]
            mean, std = agent.moments.mean[columns], agent.moments.std[columns]
            typical = rng.normal(mean, std, (BATCH_SIZE // 2, len(mean))).reshape(-1, *part.shape)
            samples[path][::2] = np.clip(typical, part.low, part.high)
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
