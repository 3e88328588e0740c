"""The agents that are trained, and their passage to and from a `StreamPolicy`."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from surefoot.core.layers import Dense
from surefoot.ppo.agent import Agent, create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.policy import Policy
from surefoot.streaming.features import RECENT
from surefoot.streaming.policy import Outlook, StreamPolicy
from surefoot.streaming.video import Video

FILTERS, KERNEL = 128, 4


class Tower(eqx.Module):
    """Pensieve's network: a dense branch for each single number and a convolution for each row."""

    branches: tuple[Dense, ...]
    hidden: Dense
    output: Dense
    rows: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, rows: tuple[int, ...], outputs: int, gain: float, rng: Any) -> None:
        self.rows = rows
        self.branches = tuple(Dense.create(rng, min(row, KERNEL), FILTERS) for row in rows)
        places = sum(max(row - KERNEL, 0) + 1 for row in rows)
        self.hidden, self.output = (
            Dense.create(rng, places * FILTERS, 128),
            Dense.create(rng, 128, outputs, gain),
        )

    def convolve(self, x: Any, xp: Any) -> Any:
        starts = np.cumsum((0, *self.rows))
        parts = []
        for branch, start, row in zip(self.branches, starts, self.rows, strict=False):
            width = min(row, KERNEL)
            windows = start + np.arange(row - width + 1)[:, None] + np.arange(width)
            parts.append(branch(x[..., windows]).reshape(*x.shape[:-1], -1))
        return xp.concatenate(parts, axis=-1)

    def __call__(self, x: Any) -> Any:
        return self.output(jax.nn.relu(self.hidden(jax.nn.relu(self.convolve(x, jnp)))))


class Classic(eqx.Module):
    actor: Tower
    critic: Tower

    def __init__(self, inputs: int, outputs: int, key: Any) -> None:
        rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,))))
        rows = (1, 1, 1, RECENT, RECENT, *[outputs] * ((inputs - 3 - 2 * RECENT) // outputs))
        self.actor, self.critic = Tower(rows, outputs, 0.01, rng), Tower(rows, 1, 1.0, rng)

    def __call__(self, x: Any) -> Any:
        return self.actor(x), self.critic(x)[0]


def new_agent(outlook: Outlook, hidden_sizes: tuple[int, ...], rng: np.random.Generator) -> Agent:
    shape = PPOConfig(
        hidden_sizes=hidden_sizes,
        activation="relu",
        shared_trunk=True,
        normalize_observations=False,
    )
    spaces, network = (
        (Box(-np.inf, np.inf, (outlook.width,)), Discrete(outlook.levels)),
        _custom(outlook),
    )
    spec = AgentSpec.of(*spaces, shape, masked=True, custom_network=network is not None)
    return create_agent(spec, rng, network=network)


def to_stream_policy(
    policy: Policy, outlook: Outlook, videos: list[Video], trained_on: list[str]
) -> StreamPolicy:
    network: Any = jax.tree.map(np.asarray, policy.agent.network)
    if outlook.network == "classic":  # A convolution is a dense layer whose weights repeat.
        tower = network.module.actor
        convolve = partial(tower.convolve, xp=np)
        bias = convolve(np.zeros(outlook.width, np.float32))
        weight = convolve(np.eye(outlook.width, dtype=np.float32)) - bias
        layers = [Dense(weight.T, bias), tower.hidden, tower.output]
    else:
        layers = [*network.actor.trunk.layers, network.actor.output]
    plain: Any = [(layer.weight.T, layer.bias) for layer in layers]
    return StreamPolicy(outlook, plain, policy.to_checkpoint(), videos, trained_on)


def to_policy(policy: StreamPolicy) -> Policy:
    return Policy.from_checkpoint(policy.weights, _custom(policy.outlook))


def _custom(outlook: Outlook) -> Any:
    return Classic if outlook.network == "classic" else None
