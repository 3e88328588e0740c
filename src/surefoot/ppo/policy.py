"""A trained policy, on raw observations and valid actions."""

from functools import cached_property
from os import PathLike
from typing import Any, Self

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from surefoot.base.console import warn
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.base.user_code import resolve
from surefoot.core.arrays import Array, PyTree
from surefoot.core.distributions import MASKED_LOGIT
from surefoot.core.trees import ModuleLike, from_arrays, to_arrays
from surefoot.envs.masks import blocked, pack_mask
from surefoot.ppo.agent import Agent, bind, create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.numpy_inference import Actor, make_actor, values
from surefoot.ppo.spec import PPOSpec
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint
from surefoot.runs.folder import read_model

NO_MASK = (
    "This policy was trained with action masks, and may choose a forbidden action without one."
)


class Policy:
    """What `train` and `load` return. Every method takes one observation or a batch.

    `state` is a recurrent policy's state, as `predict` returned it; None starts afresh, and so
    does each entry that `episode_start` marks. Other policies take and return None.
    """

    def __init__(self, agent: Agent, attached: Checkpoint | None = None) -> None:
        self.agent = agent
        self.attached = attached or Checkpoint({}, {})
        """What other methods keep with a policy, such as how it adapts. It is saved with it."""
        self._rng: np.random.Generator | None = None

    @property
    def observation_space(self) -> Space[Any]:
        return self.agent.spec.observations.space

    @property
    def action_space(self) -> Space[Any]:
        return self.agent.spec.actions.space

    def predict(
        self,
        obs: PyTree,
        state: ArrayLike | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = True,
        *,
        action_mask: PyTree = None,
    ) -> tuple[PyTree, np.ndarray | None]:
        """The deterministic action, or a sampled one, and the next state."""
        actions = self.agent.spec.actions
        batch, inputs = self._inputs(obs, state, episode_start, action_mask)
        count = (len(inputs[0]),)
        if deterministic:
            noise = actions.zero_noise(count)
        else:
            self._rng = self._rng or np.random.default_rng()
            noise = actions.draw_noise(self._rng, count)
        rows, carry = self._actor(*inputs, noise)
        action = actions.decode(rows) if batch else actions.decode_each(rows)[0]
        return action, None if carry is None else np.array(carry).reshape(*batch, -1)

    def value(
        self, obs: PyTree, state: ArrayLike | None = None, episode_start: ArrayLike | None = None
    ) -> Any:
        """The critic's estimate of the discounted return, in the environment's own reward units."""
        batch, (rows, _, carry) = self._inputs(obs, state, episode_start, None, acting=False)
        scaled = values(self.agent, rows, carry) * self.agent.return_moments.std
        return scaled.reshape(batch)[()]

    def log_prob(
        self,
        obs: PyTree,
        action: PyTree,
        state: ArrayLike | None = None,
        episode_start: ArrayLike | None = None,
        *,
        action_mask: PyTree = None,
    ) -> Any:
        """The log-probability of `action`; for a Box, its log-density before any clipping."""
        actions = self.agent.spec.actions
        batch, inputs = self._inputs(obs, state, episode_start, action_mask)
        rows = actions.encode(action, batch).reshape(-1, actions.size)
        log_prob = np.asarray(bind(_log_prob, self.agent)(*inputs, rows)) - actions.log_volume
        return np.where(log_prob < MASKED_LOGIT / 2, -np.inf, log_prob).reshape(batch)[()]

    def seed(self, seed: int | None) -> None:
        """Seed the private generator that `predict(deterministic=False)` samples with."""
        self._rng = np.random.default_rng(seed)

    def save(self, path: StrPath) -> None:
        """Write one safetensors file, which `surefoot.load` reads."""
        write_checkpoint(user_path(path), self.to_checkpoint())

    def to_checkpoint(self) -> Checkpoint:
        metadata = {"kind": PPOSpec.kind, "policy": self.agent.spec.to_json()}
        saved = Checkpoint(to_arrays(self.agent, "policy"), metadata)
        return saved | self.attached.nested("attached") if any(self.attached) else saved

    @classmethod
    def from_checkpoint(cls, saved: Checkpoint, network: ModuleLike | str | None = None) -> Self:
        if "policy" not in saved.metadata:
            raise InputError(
                "This file holds no PPO policy. See surefoot stream for a bitrate controller."
            )
        spec = AgentSpec.from_json(saved.metadata["policy"])
        if spec.custom_network != (network is not None):
            raise InputError(
                "This policy has a network of your own, and loading runs no code. Pass it again: "
                "network=... in Python, or --network file.py:name."
                if network is None
                else "This policy has the built-in network. Leave out network."
            )
        like = create_agent(spec, np.random.default_rng(0), network=resolve(network))
        return cls(from_arrays(like, saved.arrays, "policy"), saved.part("attached"))

    def __repr__(self) -> str:
        return f"Policy({self.observation_space} -> {self.action_space})"

    @cached_property
    def _actor(self) -> Actor:
        return make_actor(self.agent)

    def _inputs(
        self,
        obs: PyTree,
        state: ArrayLike | None,
        episode_start: ArrayLike | None,
        mask: PyTree,
        acting: bool = True,
    ) -> tuple[tuple[int, ...], tuple[np.ndarray, np.ndarray | None, np.ndarray | None]]:
        """The batch shape, and the packed observations, masks and carries with one batch axis."""
        observations, actions = self.agent.spec.observations, self.agent.spec.actions
        batch = observations.batch_shape(obs)
        rows = np.asarray(observations.pack(obs, batch)).reshape(-1, observations.size)
        finite = np.isfinite(observations.vector(rows))
        if not finite.all():
            name = observations.feature_name(int(np.argwhere(~finite)[0, 1]))
            raise InputError(f"{name} is not finite, so there is no action to give.")
        if mask is not None:
            mask = pack_mask(mask, actions, batch).reshape(len(rows), -1)
        mask = self.agent.spec.full_mask(rows, mask) if acting else None
        if mask is not None and blocked(mask, actions).any():
            raise InputError("action_mask allows no action. It must allow at least one.")
        if acting and mask is None and self.agent.spec.masked:
            warn(f"{NO_MASK} Pass action_mask=..., as the environment gives it.")
        return batch, (rows, mask, self._carry(len(rows), state, episode_start))

    def _carry(
        self, count: int, state: ArrayLike | None, episode_start: ArrayLike | None
    ) -> np.ndarray | None:
        zeros = self.agent.initial_carry(count)
        if zeros is None or state is None:
            return zeros
        episode_start = False if episode_start is None else episode_start
        starts = np.asarray(episode_start, bool).reshape(-1, 1)
        if np.size(state) != zeros.size or len(starts) not in (1, count):
            raise InputError(
                f"For {count} observations, state must be None or have shape {zeros.shape} and "
                f"episode_start one flag each, not {np.shape(state)} and {np.shape(episode_start)}."
            )
        return np.where(starts, zeros, np.asarray(state, np.float32).reshape(zeros.shape))


def require_policy(policy: object) -> Policy:
    if not isinstance(policy, Policy):
        raise InputError(f"policy={policy!r} must be a Policy. Try surefoot.load(path).")
    return policy


def initial_policy(init: object, network: ModuleLike | None) -> Policy:
    if isinstance(init, str | PathLike):
        return Policy.from_checkpoint(read_model(user_path(init)), network)
    if not isinstance(init, Policy):
        raise InputError(f"init={init!r} must be a Policy, or the path of a run or a policy file.")
    if network is not None and not init.agent.spec.custom_network:
        raise InputError("The initial policy has the built-in network. Leave out network, or init.")
    return init


def _log_prob(
    agent: Agent, obs: Array, mask: Array | None, carry: Array | None, action: Array
) -> Array:
    return agent(obs, mask, carry).distribution.log_prob(action)
