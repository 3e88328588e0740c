"""Inference on a few observations at a time, from Python.

Calling a compiled function costs several times what a small network's arithmetic does. So the
built-in networks run in NumPy, and only images and users' networks go through JAX.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.distributions import MASKED_LOGIT
from surefoot.core.layers import Dense
from surefoot.core.networks import ActorCritic, Trunk
from surefoot.core.statistics import NORM_CLIP
from surefoot.ppo.agent import STD_RANGE, Agent, act, bind

_CHUNK = 32

Actor = Callable[[Array, Array | None, Array | None, Array], tuple[np.ndarray, np.ndarray | None]]
"""From a batch of packed observations, masks, carries and noise to actions and the next carries."""


def make_actor(agent: Agent) -> Actor:
    if _suits_numpy(agent):
        return NumPyAgent(agent).act
    compiled = bind(act, agent)

    def actor(*arguments: Array | None) -> tuple[np.ndarray, np.ndarray | None]:
        rows, carry = compiled(*arguments)
        return np.asarray(rows), None if carry is None else np.asarray(carry)

    return actor


def values(agent: Agent, observation: Array, carry: Array | None) -> np.ndarray:
    """The critic's values, in its own units, for a batch of any size."""
    count = len(observation)
    if not count:
        return np.zeros(0, np.float32)
    if _suits_numpy(agent):
        return NumPyAgent(agent).value(observation, carry)
    compiled = bind(_value, agent)
    # In chunks of one size, filled by repeating rows: each new size would be compiled anew.
    chunks = np.resize(np.arange(count), (math.ceil(count / _CHUNK), _CHUNK))
    found = [compiled(observation[i], None if carry is None else carry[i]) for i in chunks]
    return np.concatenate(found)[:count]


def _value(agent: Agent, observation: Array, carry: Array | None) -> Array:
    return agent(observation, None, carry).value


def _suits_numpy(agent: Agent) -> bool:
    return isinstance(agent.network, ActorCritic) and not agent.spec.observations.image_leaves


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * np.tanh(0.5 * x) + 0.5


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
    "silu": lambda x: x * _sigmoid(x),
}


class NumPyAgent:
    """What `Agent` computes, for a built-in network without images."""

    def __init__(self, agent: Agent) -> None:
        agent = jax.tree.map(np.asarray, agent)
        assert isinstance(agent.network, ActorCritic)
        self._network, self._log_std = agent.network, agent.log_std
        self._spec, self._actions = agent.spec, agent.spec.actions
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
        self, x: Array, mask: Array | None, carry: Array | None, noise: Array
    ) -> tuple[np.ndarray, np.ndarray | None]:
        mask = self._spec.full_mask(x, mask)
        x, _, carry = self._encode(x, carry)
        actor = self._network.actor
        return self._sample(self._mlp(x, actor.trunk, actor.output), mask, noise), carry

    def value(self, x: Array, carry: Array | None) -> np.ndarray:
        actor, critic = self._network
        _, features, _ = self._encode(x, carry)
        return self._mlp(features, critic.trunk or actor.trunk, critic.output)[:, 0]

    def _encode(self, x: Array, carry: Array | None) -> tuple[Array, Array, np.ndarray | None]:
        """The inputs of the actor's and the critic's dense layers, and the next carry."""
        if self._scaling is not None:
            mean, std = self._scaling
            x = np.minimum(np.maximum((x - mean) / std, -NORM_CLIP), NORM_CLIP)
        if carry is None:
            return x, x, None
        trunks = [head.trunk for head in self._network if head.trunk is not None]
        cells = carry.reshape(len(x), len(trunks), 2, -1)
        states = [part for i, trunk in enumerate(trunks) for part in _lstm(trunk, x, cells[:, i])]
        return states[0], states[-2], np.concatenate(states, axis=1)

    def _mlp(self, x: Array, trunk: Trunk | None, output: Dense) -> np.ndarray:
        assert trunk is not None
        for weight, bias in trunk.layers:
            x = self._activation(np.dot(x, weight.T) + bias)
        return np.dot(x, output.weight.T) + output.bias

    def _sample(self, outputs: np.ndarray, mask: Array | None, noise: Array) -> np.ndarray:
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


def _lstm(trunk: Trunk, x: Array, state: Array) -> tuple[np.ndarray, np.ndarray]:
    lstm = trunk.lstm
    assert lstm is not None
    gates = np.dot(x, lstm.input.weight.T) + lstm.input.bias + np.dot(state[:, 0], lstm.recurrent.T)
    gates = gates.reshape(len(x), 4, -1)
    sigmoids = _sigmoid(gates)
    cell = sigmoids[:, 1] * state[:, 1] + sigmoids[:, 0] * np.tanh(gates[:, 2])
    return sigmoids[:, 3] * np.tanh(cell), cell
