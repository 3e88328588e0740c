"""The agent: from packed observations to an action distribution and a value."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array
from surefoot.core.distributions import MASKED_LOGIT, Categorical, Gaussian, Joint
from surefoot.core.networks import ActorCritic, Ended, Inputs, Memory, Trunk, UserNetwork
from surefoot.core.statistics import RunningMeanStd
from surefoot.core.trees import build_module
from surefoot.ppo.agent_spec import AgentSpec

NetworkLike = eqx.Module | Callable[[int, int, Any], eqx.Module] | str
"""A module, a function `(inputs, outputs, key)` that builds one, or the name of either."""

STD_RANGE = (-10.0, 2.0)
"""How far a state-dependent log-std may lie from the learned constant one."""


class Output(NamedTuple):
    distribution: Joint
    value: Float[Array, "*batch"]
    memory: Memory


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Agent:
    network: ActorCritic | UserNetwork
    log_std: Float[Array, " continuous"]
    moments: RunningMeanStd | None
    """Of the observations' features. They stand still from a rollout to the end of its update."""
    return_moments: RunningMeanStd
    """Of the discounted return. The critic's values are in units of its spread."""
    spec: AgentSpec = field(metadata={"static": True})

    def __call__(
        self,
        observation: Shaped[Array, "*batch packed"],
        action_mask: Bool[Array, "*batch options"] | None = None,
        memory: Memory = None,
        ended: Ended = None,
    ) -> Output:
        outputs, value, memory = self.network(self.inputs(observation), memory, ended)
        return Output(self._distribution(outputs, action_mask), value, memory)

    def inputs(self, observation: Shaped[Array, "*batch packed"]) -> Inputs:
        layout = self.spec.observations
        vector = layout.vector(observation)
        if self.moments is not None:
            vector = jnp.where(layout.is_continuous, self.moments.normalize(vector), vector)
        images = zip(layout.images(observation), layout.image_maxima, strict=True)
        return Inputs(vector, tuple(image.astype(jnp.float32) / top for image, top in images))

    def initial_carry(self, *batch: int) -> Any:
        """The memory at the start of an episode; None for an agent that has none."""
        size = self.network.memory_size
        return np.zeros((*batch, size), np.float32) if size else None

    def _distribution(self, outputs: Array, mask: Array | None) -> Joint:
        actions = self.spec.actions
        first, last = actions.continuous, actions.continuous + actions.options
        logits, log_std = outputs[..., first:last], self.log_std
        if self.spec.state_dependent_std:
            log_std = log_std + jnp.clip(outputs[..., last:], *STD_RANGE)
        if mask is not None:
            logits = jnp.where(mask, logits, MASKED_LOGIT)
        table = actions.option_table
        if (table < 0).any():
            logits = jnp.where(table < 0, MASKED_LOGIT, logits[..., table])
        logits = logits.reshape(*outputs.shape[:-1], *table.shape)
        return Joint(Gaussian(outputs[..., :first], log_std), Categorical(logits))


def create_agent(
    spec: AgentSpec, rng: np.random.Generator, *, log_std: float = 0.0, network: Any = None
) -> Agent:
    layout = spec.observations
    normalized = spec.normalize_observations and layout.is_continuous.any()
    return Agent(
        _built_in(spec, rng) if network is None else _adopt(network, spec, rng),
        np.full(spec.actions.continuous, log_std, np.float32),  # type: ignore[arg-type]
        RunningMeanStd.empty(layout.features) if normalized else None,
        RunningMeanStd.empty(),
        spec,
    )


def act(agent: Agent, observation: Array, mask: Any, memory: Memory, noise: Array) -> Any:
    """The action rows and the next memory. The compiler drops the critic where it can."""
    output = agent(observation, mask, memory)
    return output.distribution.sample(noise), output.memory


def bind(function: Callable[..., Any], agent: Agent) -> Callable[..., Any]:
    """`function(agent, ...)`, jitted, as a function of the remaining arguments.

    The agent is taken apart once; on every call, that would cost more than a small network.
    """
    leaves, structure = jax.tree.flatten(agent)
    return partial(_on_leaves(function, structure), leaves)


@cache
def _on_leaves(function: Callable[..., Any], structure: Any) -> Any:
    return jax.jit(lambda leaves, *rest: function(jax.tree.unflatten(structure, leaves), *rest))


def _built_in(spec: AgentSpec, rng: np.random.Generator) -> ActorCritic:
    def trunk(sizes: tuple[int, ...]) -> Trunk:
        return Trunk.create(
            rng,
            spec.observations.features,
            spec.observations.image_shapes,
            hidden_sizes=sizes,
            activation=spec.activation,
            lstm_size=spec.lstm_size if spec.recurrent else 0,
        )

    actor = trunk(spec.hidden_sizes)
    critic = None if spec.shared_trunk else trunk(spec.critic_sizes or spec.hidden_sizes)
    return ActorCritic.create(rng, actor, critic, spec.outputs)


def _adopt(network: Any, spec: AgentSpec, rng: np.random.Generator) -> UserNetwork:
    """Build the user's network if need be, and check what it returns without running it."""
    layout, outputs = spec.observations, spec.outputs
    module = build_module(network, "network", {"inputs": layout.features, "outputs": outputs}, rng)
    adopted = UserNetwork(module)  # type: ignore[call-arg]
    size = adopted.memory_size
    if spec.recurrent and not size:
        raise InputError(
            "recurrent=True needs a network with a `memory_size`. Add one, or unset it."
        )
    images = tuple(np.zeros(shape, np.float32) for shape in layout.image_shapes)
    vector: Any = np.zeros(layout.features, np.float32)
    arguments = [Inputs(vector, images) if images else vector]  # type: ignore[arg-type]
    arguments += [np.zeros(size, np.float32)] if size else []
    result = eqx.filter_eval_shape(adopted.module, *arguments)
    shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), result)
    wanted = [((outputs,), value, *[(size,)] * bool(size)) for value in ((), (1,))]
    if shapes not in wanted:
        names = "(outputs, value, memory)" if size else "(outputs, value)"
        raise InputError(
            f"For one observation the network must return {names} with shapes {wanted[0]}, but "
            f"it returns {shapes}."
        )
    return adopted
