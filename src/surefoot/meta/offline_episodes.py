"""Episodes that a user recorded, as a batch."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from surefoot.base.checks import check_names
from surefoot.base.errors import InputError
from surefoot.envs.actions import ActionLayout
from surefoot.envs.masks import pack_mask
from surefoot.meta.config import MAX_HORIZON
from surefoot.meta.maml import TaskLearner, Trajectories
from surefoot.meta.params import MetaParams
from surefoot.meta.sampler import join_episodes
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.batch import Batch

_REQUIRED = ("observations", "actions", "rewards")
_OPTIONAL = ("terminated", "action_masks")


def read_episodes(
    episodes: Iterable[Mapping[str, Any]],
    learner: TaskLearner,
    params: MetaParams,
    rng: np.random.Generator,
) -> Batch:
    spec, batches = learner.agent(params).spec, []
    for number, episode in enumerate([episodes] if isinstance(episodes, Mapping) else episodes):
        try:
            batches.append(_read(episode, spec, learner.config.finite_horizon))
        except InputError as error:
            raise InputError(f"Episode {number}: {error}") from None
    if not batches:
        raise InputError("An update needs at least one episode.")
    if len({batch.action_mask is None for batch in batches}) > 1:
        raise InputError("Give action_masks for every episode, or for none.")
    batch = join_episodes(batches)
    if not spec.actions.continuous:
        return batch
    trajectories = Trajectories(batch.observation, batch.action_mask, batch.action)
    output = learner.loss.output(params.weights, params.normalizers, trajectories)
    mean, log_std = map(np.asarray, output.distribution.gaussian)
    return batch._replace(action=_unclipped(batch, spec.actions, mean, np.exp(log_std), rng))


def _read(episode: object, spec: AgentSpec, finite_horizon: bool) -> Batch:
    if not isinstance(episode, Mapping) or not all(key in episode for key in _REQUIRED):
        raise InputError(f"it must be a mapping with the keys {', '.join(_REQUIRED)}.")
    check_names(episode, _REQUIRED + _OPTIONAL, where="it")
    try:
        reward = np.array(episode["rewards"], np.float32).reshape(-1)
        observed, acted = len(episode["observations"]), len(episode["actions"])
        steps = len(reward)
    except (TypeError, ValueError):
        raise InputError("observations and actions must be lists, and rewards numbers.") from None
    if not (1 <= steps == acted <= MAX_HORIZON and observed - steps in (0, 1)):
        raise InputError(
            f"it has {observed} observations, {acted} actions and {steps} rewards. It needs one of "
            f"each for every step, from 1 to {MAX_HORIZON:,}, and may have one more observation."
        )
    terminated = bool(np.ravel(episode.get("terminated", False))[-1])
    if observed == steps and not (finite_horizon or terminated):
        raise InputError("with finite_horizon=False it needs the observation after its last step.")

    layout, actions = spec.observations, spec.actions
    rows = np.array([layout.pack(observation) for observation in episode["observations"]])
    action = np.array([actions.encode(each, ()) for each in episode["actions"]])
    for name, array in zip(_REQUIRED, (layout.vector(rows), action, reward), strict=True):
        if not np.isfinite(array).all():
            raise InputError(f"{name}[{np.argwhere(~np.isfinite(array))[0, 0]}] is not finite.")
    masks = _read_masks(episode.get("action_masks"), action, spec)
    last = np.arange(steps) == steps - 1
    successor = np.concatenate([rows[1:], rows[-1:]])[:steps]
    ends = last & terminated, last & (not terminated)
    columns = rows[:steps], masks, None, action, successor, reward, *ends, np.ones(steps, bool)
    return Batch._make(None if column is None else column[:, None] for column in columns)


def _read_masks(given: Any, action: np.ndarray, spec: AgentSpec) -> np.ndarray | None:
    if given is None and not spec.masked:
        return None
    if given is None or len(given) < len(action):
        raise InputError("it needs action_masks, one for each step, as the policy acted on them.")
    actions = spec.actions
    masks = np.array([pack_mask(mask, actions) for mask in given[: len(action)]])
    chosen = actions.as_applied(action)[:, actions.continuous :] > 0
    if (forbidden := (chosen & ~masks).any(axis=1)).any():
        raise InputError(f"actions[{forbidden.argmax()}] is one that its mask forbids.")
    return masks


def _unclipped(
    batch: Batch, actions: ActionLayout, mean: np.ndarray, std: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The sampled actions, with a fresh draw from the tail for each one that a bound clipped.

    Taking the bound itself for the sample would bias the gradient, and shrink the noise.
    """
    from scipy.special import log_ndtr, ndtri_exp

    count, action = actions.continuous, np.array(batch.action)
    slots = [slot for slot in actions.slots.values() if slot.columns.start < count]
    low, high = (
        np.concatenate([(getattr(slot, side) - slot.offset) / slot.scale for slot in slots])
        for side in ("low", "high")
    )
    given = action[..., :count]
    if np.all((np.abs(given - np.clip(mean, low, high)) < 1e-3 * std)[batch.valid]):
        raise InputError(
            "These are the policy's deterministic actions, which say nothing about the reward of "
            "others. Record with predict(obs, deterministic=False)."
        )
    side = (given >= high - 1e-6).astype(int) - (given <= low + 1e-6)
    log_tail = log_ndtr(-side * (given - mean) / std) - rng.standard_exponential(given.shape)
    action[..., :count] = np.where(side, mean - side * std * ndtri_exp(log_tail), given)
    return action
