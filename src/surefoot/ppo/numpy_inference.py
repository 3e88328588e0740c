"""Asking an agent about a few observations at a time, from Python.

Calling a compiled function costs several times what a small network's arithmetic does. So the
built-in networks run in NumPy, and only images and users' networks go through JAX.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from surefoot.core.distributions import MASKED_LOGIT
from surefoot.core.networks import ActorCritic, Trunk
from surefoot.core.statistics import NORM_CLIP
from surefoot.ppo.agent import STD_RANGE, Agent, act, bind

_CHUNK = 32

Actor = Callable[[np.ndarray, Any, Any, np.ndarray], tuple[np.ndarray, Any]]
"""From a batch of packed observations, masks, memory and noise to action rows and new memory."""


def make_actor(agent: Agent) -> Actor:
    if _suits_numpy(agent):
        return NumPyAgent(agent).act
    compiled = bind(act, agent)

    def actor(*arguments: Any) -> tuple[np.ndarray, Any]:
        rows, memory = compiled(*arguments)
        return np.asarray(rows), None if memory is None else np.asarray(memory)

    return actor


def values(agent: Agent, observation: np.ndarray, memory: Any) -> np.ndarray:
    """The critic's values, in its own units, for a batch of any size."""
    count = len(observation)
    if not count:
        return np.zeros(0, np.float32)
    if _suits_numpy(agent):
        return NumPyAgent(agent).value(observation, memory)
    compiled = bind(_value, agent)
    # In chunks of one size, filled by repeating rows: each new size would be compiled anew.
    chunks = np.resize(np.arange(count), (-(-count // _CHUNK), _CHUNK))
    found = [compiled(observation[i], None if memory is None else memory[i]) for i in chunks]
    return np.concatenate(found)[:count]


def _value(agent: Agent, observation: Any, memory: Any) -> Any:
    return agent(observation, None, memory).value


def _suits_numpy(agent: Agent) -> bool:
    return isinstance(agent.network, ActorCritic) and not agent.spec.observations.image_parts


def _sigmoid(x: np.ndarray) -> Any:
    return 0.5 * np.tanh(0.5 * x) + 0.5


_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
    "silu": lambda x: x * _sigmoid(x),
}


class NumPyAgent:
    """What `Agent` computes, for a built-in network without images."""

    def __init__(self, agent: Any) -> None:
        agent = jax.tree.map(np.asarray, agent)
        self._network, self._log_std = agent.network, agent.log_std
        self._actions = agent.spec.actions
        self._varying_std = agent.spec.state_dependent_std
        self._activation = _ACTIVATIONS[agent.spec.activation]
        table = self._actions.option_table
        self._table, self._padding = table, np.where(table < 0, np.float32(MASKED_LOGIT), 0)
        self._scaling = None
        if agent.moments is not None:
            scaled = agent.spec.observations.is_continuous
            std = agent.moments.std
            self._scaling = np.where(scaled, agent.moments.mean, 0), np.where(scaled, std, 1)

    def act(
        self, x: np.ndarray, mask: Any, memory: Any, noise: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        x, _, memory = self._perceive(x, memory)
        actor = self._network.actor
        return self._sample(self._think(x, actor.trunk, actor.output), mask, noise), memory

    def value(self, x: np.ndarray, memory: Any) -> np.ndarray:
        actor, critic = self._network
        return self._think(
            self._perceive(x, memory)[1], critic.trunk or actor.trunk, critic.output
        )[:, 0]

    def _perceive(self, x: np.ndarray, memory: Any) -> tuple[np.ndarray, np.ndarray, Any]:
        """The inputs of the actor's and the critic's dense layers, and the next memory."""
        if self._scaling is not None:
            x = np.minimum(
                np.maximum((x - self._scaling[0]) / self._scaling[1], -NORM_CLIP), NORM_CLIP
            )
        if memory is None:
            return x, x, None
        trunks = [head.trunk for head in self._network if head.trunk is not None]
        cells = memory.reshape(len(x), len(trunks), 2, -1)
        states = [part for i, trunk in enumerate(trunks) for part in _lstm(trunk, x, cells[:, i])]
        return states[0], states[-2], np.concatenate(states, axis=1)

    def _think(self, x: np.ndarray, trunk: Any, output: Any) -> Any:
        for weight, bias in trunk.layers:
            x = self._activation(np.dot(x, weight.T) + bias)
        return np.dot(x, output.weight.T) + output.bias

    def _sample(self, outputs: np.ndarray, mask: Any, noise: np.ndarray) -> np.ndarray:
        first = self._actions.continuous
        last = first + self._actions.options
        rows = np.empty((len(outputs), self._actions.size), np.float32)
        if first:
            log_std = self._log_std
            if self._varying_std:
                log_std = log_std + np.clip(outputs[:, last:], *STD_RANGE)
            rows[:, :first] = outputs[:, :first] + np.exp(log_std) * noise[:, :first]
        if last > first:
            logits = outputs[:, first:last]
            if mask is not None:
                logits = np.where(mask, logits, MASKED_LOGIT)
            if len(self._table) == 1:
                rows[:, first] = (logits + noise[:, first:]).argmax(1)
            else:
                gumbel = noise[:, first:].reshape(-1, *self._table.shape)
                rows[:, first:] = (logits[:, self._table] + self._padding + gumbel).argmax(2)
        return rows


def _lstm(trunk: Trunk, x: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lstm: Any = trunk.lstm
    gates = np.dot(x, lstm.input.weight.T) + lstm.input.bias + np.dot(state[:, 0], lstm.recurrent.T)
    gates = gates.reshape(len(x), 4, -1)
    opened = _sigmoid(gates)
    cell = opened[:, 1] * state[:, 1] + opened[:, 0] * np.tanh(gates[:, 2])
    return opened[:, 3] * np.tanh(cell), cell
