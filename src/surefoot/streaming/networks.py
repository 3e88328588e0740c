"""The agents that are trained, and their conversion to and from a `StreamPolicy`."""

from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from surefoot.core.arrays import Array
from surefoot.core.layers import Dense
from surefoot.ppo.agent import Agent, create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.policy import Policy
from surefoot.streaming.observation import RECENT, ObservationSpec
from surefoot.streaming.policy import StreamPolicy
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

FILTERS = 128
KERNEL_SIZE = 4
HIDDEN_SIZE = 128


class PensieveHead(eqx.Module):
    """The actor or the critic: a dense branch for each scalar and a convolution for each row."""

    branches: tuple[Dense, ...]
    hidden: Dense
    output: Dense
    row_widths: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, row_widths: tuple[int, ...], outputs: int, gain: float, rng: np.random.Generator
    ) -> None:
        self.row_widths = row_widths
        self.branches = tuple(Dense.create(rng, min(n, KERNEL_SIZE), FILTERS) for n in row_widths)
        windows = sum(max(width - KERNEL_SIZE, 0) + 1 for width in row_widths)
        self.hidden = Dense.create(rng, windows * FILTERS, HIDDEN_SIZE)
        self.output = Dense.create(rng, HIDDEN_SIZE, outputs, gain)

    def __call__(self, x: Array) -> Array:
        return self.output(jax.nn.relu(self.hidden(jax.nn.relu(self._convolve(x, jnp)))))

    def as_dense_layers(self) -> list[Dense]:
        """The same function, as a convolution is a dense layer whose weights repeat."""
        inputs = sum(self.row_widths)
        bias = self._convolve(np.zeros(inputs, np.float32), np)
        weight = self._convolve(np.eye(inputs, dtype=np.float32), np) - bias
        return [Dense(weight.T, bias), self.hidden, self.output]

    def _convolve(self, x: Array, xp: ModuleType) -> Array:
        start, outputs = 0, []
        for branch, width in zip(self.branches, self.row_widths, strict=True):
            kernel_size = min(width, KERNEL_SIZE)
            windows = start + np.arange(width - kernel_size + 1)[:, None] + np.arange(kernel_size)
            outputs.append(branch(x[..., windows]).reshape(*x.shape[:-1], -1))
            start += width
        return xp.concatenate(outputs, axis=-1)


class PensieveNetwork(eqx.Module):
    """The network of Mao et al. 2017, on `pensieve_features`."""

    actor: PensieveHead
    critic: PensieveHead

    def __init__(self, inputs: int, levels: int, key: jax.Array) -> None:
        rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
        row_widths: tuple[int, ...] = (1, 1, 1, RECENT, RECENT)
        while sum(row_widths) < inputs:  # The next sizes, and perhaps their VMAF.
            row_widths += (levels,)
        self.actor = PensieveHead(row_widths, levels, gain=0.01, rng=rng)
        self.critic = PensieveHead(row_widths, 1, gain=1.0, rng=rng)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        return self.actor(x), self.critic(x)[0]


_CUSTOM_NETWORKS = {"dense": None, "classic": PensieveNetwork}


def new_agent(
    spec: ObservationSpec, hidden_sizes: tuple[int, ...], rng: np.random.Generator
) -> Agent:
    config = PPOConfig(
        hidden_sizes=hidden_sizes,
        activation="relu",
        shared_trunk=True,
        normalize_observations=False,
    )
    spaces = Box(-np.inf, np.inf, (spec.width,)), Discrete(spec.levels)
    network = _CUSTOM_NETWORKS[spec.network]
    agent_spec = AgentSpec.of(*spaces, config, masked=True, custom_network=network is not None)
    return create_agent(agent_spec, rng, network=network)


def to_stream_policy(
    policy: Policy,
    spec: ObservationSpec,
    videos: list[Video],
    trained_on: list[str],
    replay: list[Trace],
) -> StreamPolicy:
    network = jax.tree.map(np.asarray, policy.agent.network)
    if spec.network == "classic":
        actor = network.module.actor.as_dense_layers()
    else:
        actor = [*network.actor.trunk.layers, network.actor.output]
    layers = [(layer.weight.T, layer.bias) for layer in actor]
    return StreamPolicy(spec, layers, policy.to_checkpoint(), videos, trained_on, replay)


def to_policy(policy: StreamPolicy) -> Policy:
    return Policy.from_checkpoint(policy.weights, _CUSTOM_NETWORKS[policy.outlook.network])
