"""An agent's trainable weights as one vector: the form in which they are stepped and sent."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array, namespace
from surefoot.core.networks import ActorCritic
from surefoot.core.statistics import RunningMeanStd
from surefoot.ppo.agent import Agent

Vector = Float[Array, " weights"]


class Normalizers(NamedTuple):
    """The agent's normalisers. They are frozen for a whole iteration, and while adapting."""

    observation: RunningMeanStd | None
    returns: RunningMeanStd


class MetaParams(NamedTuple):
    """What meta-training learns, and every task starts from."""

    weights: Vector
    rates: Vector
    """The inner learning rate of each weight."""
    normalizers: Normalizers


class Flattener:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        found, self._structure = jax.tree.flatten_with_path((agent.network, agent.log_std))
        self._leaves = [leaf for _, leaf in found]
        self._trained = [i for i, leaf in enumerate(self._leaves) if eqx.is_inexact_array(leaf)]
        self._sizes = [self._leaves[i].size for i in self._trained]
        self._edges = np.cumsum(self._sizes)[:-1].tolist()
        self._names = [[getattr(key, "name", "") for key in found[i][0]] for i in self._trained]
        self.is_critic = self._mask(["critic" in names for names in self._names])
        self.is_log_std = self._mask([i == len(found) - 1 for i in self._trained])

    def head(self) -> np.ndarray:
        """Which weights ANIL adapts."""
        built_in = isinstance(self._agent.network, ActorCritic)
        head = [names[2:3] == ["output"] if built_in else "head" in names for names in self._names]
        if not any(head):
            raise InputError(
                "anil=True adapts the network's attribute `head`, and it has none. Keep the last "
                "layer under that name, or unset anil."
            )
        return self._mask(head) | self.is_log_std

    def flatten(self, agent: Agent) -> Vector:
        leaves = jax.tree.leaves((agent.network, agent.log_std))
        return np.concatenate([np.ravel(leaves[i]) for i in self._trained], dtype=np.float32)

    def agent(self, weights: Vector, normalizers: Normalizers) -> Agent:
        leaves = list(self._leaves)
        for i, part in zip(
            self._trained, namespace(weights).split(weights, self._edges), strict=True
        ):
            leaves[i] = part.reshape(leaves[i].shape)
        network, log_std = jax.tree.unflatten(self._structure, leaves)
        moments, returns = normalizers
        return replace(
            self._agent, network=network, log_std=log_std, moments=moments, return_moments=returns
        )

    def _mask(self, flags: list[bool]) -> np.ndarray:
        return np.repeat(flags, self._sizes)
