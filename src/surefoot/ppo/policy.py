"""A trained policy, on raw observations and valid actions."""

from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import Space

from surefoot.base.errors import InputError
from surefoot.base.user_code import resolve
from surefoot.core.distributions import MASKED_LOGIT
from surefoot.core.trees import from_arrays, to_arrays
from surefoot.envs.masks import blocked, pack_mask
from surefoot.ppo.agent import Agent, NetworkLike, bind, create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.job import KIND
from surefoot.ppo.numpy_inference import Actor, make_actor, values
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint
from surefoot.runs.kinds import read_policy


class Policy:
    """What `train` and `load` return. Every method takes one observation or a batch.

    `state` is a recurrent policy's memory, as `predict` returned it; None starts afresh, and so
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
        obs: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
    ) -> tuple[Any, Any]:
        """The likeliest action, or a sampled one, and the next state."""
        actions = self.agent.spec.actions
        batch, inputs = self._inputs(obs, state, episode_start, action_mask)
        count = (len(inputs[0]),)
        if not deterministic and self._rng is None:
            self.seed(None)
        noise = actions.no_noise(count) if deterministic else actions.draw_noise(self._rng, count)  # type: ignore[arg-type]
        rows, memory = self._actor(*inputs, noise)
        action = actions.decode(rows) if batch else actions.decode_each(rows)[0]
        return action, None if memory is None else np.array(memory).reshape(*batch, -1)

    def value(self, obs: Any, state: Any = None, episode_start: Any = None) -> Any:
        """The critic's estimate of the discounted return, in the environment's own reward units."""
        batch, (rows, _, memory) = self._inputs(obs, state, episode_start, None)
        scaled = values(self.agent, rows, memory) * self.agent.return_moments.std
        return scaled.reshape(batch)[()]

    def log_prob(
        self,
        obs: Any,
        action: Any,
        state: Any = None,
        episode_start: Any = None,
        *,
        action_mask: Any = None,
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

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, which `surefoot.load` reads."""
        write_checkpoint(Path(path), self.to_checkpoint())

    def to_checkpoint(self) -> Checkpoint:
        notes = {"kind": KIND, "policy": self.agent.spec.to_json()}
        notes |= {"attached": self.attached.metadata} if self.attached.metadata else {}
        arrays = to_arrays(self.agent, "policy") | to_arrays(self.attached.arrays, "attached")
        return Checkpoint(arrays, notes)

    @classmethod
    def from_checkpoint(cls, saved: Checkpoint, network: NetworkLike | None = None) -> Self:
        if "policy" not in saved.metadata:
            raise InputError(
                "This file holds no PPO policy. A bitrate controller is for surefoot stream."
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
        arrays = {
            name.removeprefix("attached."): array
            for name, array in saved.arrays.items()
            if name.startswith("attached.")
        }
        attached = Checkpoint(arrays, saved.metadata.get("attached", {}))
        return cls(from_arrays(like, saved.arrays, "policy"), attached)

    def __repr__(self) -> str:
        return f"Policy({self.observation_space} -> {self.action_space})"

    @cached_property
    def _actor(self) -> Actor:
        return make_actor(self.agent)

    def _inputs(
        self, obs: Any, state: Any, episode_start: Any, mask: Any
    ) -> tuple[tuple[int, ...], tuple[Any, Any, Any]]:
        """The batch shape, and the packed observations, masks and memory with one batch axis."""
        observations, actions = self.agent.spec.observations, self.agent.spec.actions
        batch = observations.batch_shape(obs)
        rows = np.asarray(observations.pack(obs, batch)).reshape(-1, observations.size)
        finite = np.isfinite(observations.vector(rows))
        if not finite.all():
            name = observations.feature_name(int(np.argwhere(~finite)[0, 1]))
            raise InputError(f"{name} is not finite, so there is no action to give.")
        if mask is not None:
            mask = pack_mask(mask, actions, batch).reshape(len(rows), -1)
            if blocked(mask, actions).any():
                raise InputError("action_mask allows no action. It must allow at least one.")
        return batch, (rows, mask, self._memory(len(rows), state, episode_start))

    def _memory(self, count: int, state: Any, episode_start: Any) -> Any:
        blank = self.agent.initial_carry(count)
        if blank is None or state is None:
            return blank
        starts = np.asarray(False if episode_start is None else episode_start, bool).reshape(-1, 1)
        if np.size(state) != blank.size or len(starts) not in (1, count):
            raise InputError(
                f"For {count} observations, state must be None or have shape {blank.shape} and "
                f"episode_start one flag each, not {np.shape(state)} and {np.shape(episode_start)}."
            )
        return np.where(starts, blank, np.asarray(state, np.float32).reshape(blank.shape))


def initial_policy(init: object, network: Any) -> Policy:
    if isinstance(init, str | PathLike):
        return Policy.from_checkpoint(read_policy(Path(init)), network)
    if not isinstance(init, Policy):
        raise InputError(f"init={init!r} must be a Policy, or the path of a run or a policy file.")
    if network is not None and not init.agent.spec.custom_network:
        raise InputError("The initial policy has the built-in network. Leave out network, or init.")
    return init


def _log_prob(agent: Agent, obs: Any, mask: Any, memory: Any, action: Any) -> Any:
    return agent(obs, mask, memory).distribution.log_prob(action)
