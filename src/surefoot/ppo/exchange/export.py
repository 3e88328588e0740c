"""Exporting a policy to ONNX, once the file has been shown to act as the policy does."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from surefoot.base.errors import InputError, RunError
from surefoot.base.extras import import_extra
from surefoot.envs.actions import ActionLayout
from surefoot.envs.spaces import Part, dotted, get_leaf, options, unflatten
from surefoot.ppo.agent import Agent, bind
from surefoot.ppo.policy import Policy
from surefoot.runs.files import replace_file

TOLERANCE = 1e-5
PROBES, ROUNDS = 64, 4
CUSTOM_NETWORK = (
    "Only the built-in networks can be exported, and this policy has one of your own. "
    "A general converter, such as jax2onnx, may take it."
)


def export(policy: Policy, path: str | PathLike[str]) -> float:
    """Write one ONNX file from raw observations to the likeliest valid actions.

    It is first run in onnxruntime beside the policy. Returns the largest relative error found.
    """
    path = Path(path)
    if not isinstance(policy, Policy):
        if hasattr(policy, "export"):  # A bitrate controller, which has inputs of its own.
            return policy.export(path)
        raise InputError(f"policy={policy!r} must be a Policy. Try surefoot.load(path).")
    if policy.agent.spec.custom_network:
        raise InputError(CUSTOM_NETWORK)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The file's name, {path}, must end in .onnx. Try policy.onnx.")
    import_extra("onnx", extra="onnx", purpose="Exporting")
    runtime = import_extra("onnxruntime", extra="onnx", purpose="Exporting")
    from surefoot.ppo.exchange.to_onnx import to_onnx

    data = to_onnx(policy.agent).SerializeToString()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    error = float(np.max(list(_errors(policy, session))))
    if not error <= TOLERANCE:
        raise RunError(
            f"The ONNX graph differs from the policy by a relative {error:.2g}, over the limit of "
            f"{TOLERANCE:g}. Nothing was written."
        )
    replace_file(path, data)
    return error


def _errors(policy: Policy, session: Any) -> Iterator[float]:
    """Over several steps, so that a recurrent policy is checked with a used memory."""
    agent, rng = policy.agent, np.random.default_rng(0)
    layout, actions = agent.spec.observations, agent.spec.actions
    state = agent.initial_carry(PROBES)
    for _ in range(ROUNDS):
        observation = _probe(agent, rng)
        mask = _random_mask(actions, rng) if agent.spec.masked else None
        feed = {dotted("obs", path): get_leaf(observation, path) for path, _ in layout.parts}
        feed |= {name: x for name, x in (("state", state), ("mask", mask)) if x is not None}
        found = dict(
            zip((o.name for o in session.get_outputs()), session.run(None, feed), strict=True)
        )
        means, logits = bind(_raw_outputs, agent)(layout.pack(observation, (PROBES,)), mask, state)
        action, state = policy.predict(observation, state, action_mask=mask)
        if state is not None:
            yield np.abs(found["next_state"] - state).max() / max(np.abs(state).max(), 1e-30)
        for path, slot in actions.slots.items():
            pair = found[dotted("action", path)], get_leaf(action, path)
            theirs, ours = (np.reshape(x, (PROBES, -1)).astype(float) for x in pair)
            if isinstance(slot.space, Box):
                yield _box_error(theirs, ours, np.asarray(means), slot)
            else:
                choices = slice(
                    *(n - actions.continuous for n in (slot.columns.start, slot.columns.stop))
                )
                yield _choice_error((theirs - slot.offset).astype(int), np.asarray(logits), choices)


def _box_error(theirs: np.ndarray, ours: np.ndarray, means: np.ndarray, slot: Any) -> float:
    """Relative to the largest action before clipping."""
    size = np.max(np.abs(slot.offset) + slot.scale * np.abs(means).max())
    error = np.abs(theirs - ours)
    if slot.space.dtype not in (np.float32, np.float64):
        # A mean at the very edge between two whole numbers may be rounded to either.
        slack = TOLERANCE * np.abs(means).max()
        low, high = (slot.decode(means + s, np).reshape(ours.shape) for s in (-slack, slack))
        error = np.where((low <= theirs) & (theirs <= high), 0, error)
    return float(error.max() / max(size, 1e-30))


def _choice_error(chosen: np.ndarray, logits: np.ndarray, choices: slice) -> float:
    """How far the chosen option's logit lies below the best: 0 unless two were all but tied."""
    own = logits[:, choices]
    gap = own.max(axis=2) - np.take_along_axis(own, chosen[..., None], axis=2)[..., 0]
    return float(gap.max()) / max(float(np.abs(logits.max(axis=2)).max()), 1e-30)


def _raw_outputs(agent: Agent, *inputs: Any) -> tuple[Any, Any]:
    gaussian, categorical = agent(*inputs).distribution
    return gaussian.mean, categorical.logits


def _probe(agent: Agent, rng: np.random.Generator) -> Any:
    """A batch of observations: half from all over the space, half like those seen in training."""
    layout = agent.spec.observations
    found = {path: _anywhere(part, rng) for path, part in layout.parts}
    for path, part in layout.vector_parts:
        if isinstance(part, Box) and agent.moments is not None:
            mean, std = (x[layout.columns[path]] for x in (agent.moments.mean, agent.moments.std))
            usual = rng.normal(mean, std, (PROBES // 2, len(mean))).reshape(-1, *part.shape)
            found[path][::2] = np.clip(usual, part.low, part.high)
    return unflatten(layout.space, found.__getitem__)


def _anywhere(part: Part, rng: np.random.Generator) -> np.ndarray:
    """Uniform within the bounds; where they are far apart, within 100 of the value nearest 0."""
    if not isinstance(part, Box):
        starts, counts = options(part)
        values = rng.integers(starts, starts + counts, (PROBES, len(starts)))
        return values.reshape(PROBES, *part.shape or ()).astype(part.dtype)
    low, high = part.low.astype(float), part.high.astype(float)
    centre, reach = np.clip(0, low, high), np.where(high / 2 - low / 2 > 1e6, 100, np.inf)
    low, high = np.maximum(low, centre - reach), np.minimum(high, centre + reach)
    return rng.uniform(low, high, (PROBES, *part.shape)).astype(part.dtype)


def _random_mask(actions: ActionLayout, rng: np.random.Generator) -> np.ndarray:
    kept = actions.as_applied(actions.draw_uniform(rng, PROBES, None))[:, actions.continuous :]
    return (kept > 0) | (rng.random(kept.shape) < 0.5)
