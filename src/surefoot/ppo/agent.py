"""The agent: from packed observations to an action distribution and a value."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array, PyTree
from surefoot.core.distributions import MASKED_LOGIT, Categorical, Gaussian, Joint
from surefoot.core.encoders import Encoder, create_encoder
from surefoot.core.networks import ActorCritic, Carry, Done, Inputs, Network, Trunk, UserNetwork
from surefoot.core.statistics import RunningMeanStd
from surefoot.core.trees import ModuleLike, build_module
from surefoot.ppo.agent_spec import AgentSpec

Result = TypeVar("Result")

STD_RANGE = (-10.0, 2.0)
"""How far a state-dependent log-std may lie from the learned constant one."""


class AgentOutput(NamedTuple):
    distribution: Joint
    value: Float[Array, "*batch"]
    carry: Carry


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Agent:
    network: Network
    log_std: Float[Array, " continuous"]
    moments: RunningMeanStd | None
    """Of the observations' features. They are frozen from a rollout to the end of its update."""
    return_moments: RunningMeanStd
    """Of the discounted return. The critic's values are in units of its standard deviation."""
    spec: AgentSpec = field(metadata={"static": True})
    learns_log_std: bool = field(default=True, metadata={"static": True})

    def __call__(
        self,
        observation: Shaped[Array, "*batch packed"],
        action_mask: Bool[Array, "*batch options"] | None = None,
        carry: Carry = None,
        done: Done = None,
    ) -> AgentOutput:
        outputs, value, carry = self.network(self.inputs(observation), carry, done)
        mask = self.spec.full_mask(observation, action_mask)
        return AgentOutput(self._distribution(outputs, mask), value, carry)

    def inputs(self, observation: Shaped[Array, "*batch packed"]) -> Inputs:
        layout = self.spec.observations
        vector = layout.vector(observation)
        if self.moments is not None:
            vector = jnp.where(layout.is_continuous, self.moments.normalize(vector), vector)
        images = zip(layout.images(observation), layout.image_maxima, strict=True)
        return Inputs(vector, tuple(image.astype(jnp.float32) / top for image, top in images))

    def weights(self) -> PyTree:
        """The agent with None for all that gradients do not change."""
        fixed = {"moments": None, "return_moments": None}
        if not self.learns_log_std:
            fixed["log_std"] = None
        return eqx.filter(replace(self, **fixed), eqx.is_inexact_array)  # type: ignore[arg-type]

    def with_weights(self, weights: PyTree) -> "Agent":
        network = weights.network
        if isinstance(self.network, UserNetwork):  # Only it may hold more than weights.
            network = eqx.combine(network, self.network)
        log_std = weights.log_std if self.learns_log_std else self.log_std
        return replace(self, network=network, log_std=log_std)

    def initial_carry(self, *batch: int) -> np.ndarray | None:
        """The recurrent state at the start of an episode; None for an agent that has none."""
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
    spec: AgentSpec,
    rng: np.random.Generator,
    *,
    log_std: float = 0.0,
    network: ModuleLike | None = None,
) -> Agent:
    layout = spec.observations
    normalized = spec.normalize_observations and layout.is_continuous.any()
    return Agent(
        _built_in_network(spec, rng) if network is None else _user_network(network, spec, rng),
        np.full(spec.actions.continuous, log_std, np.float32),
        RunningMeanStd.empty(layout.features) if normalized else None,
        RunningMeanStd.empty(),
        spec,
    )


def act(
    agent: Agent, observation: Array, mask: Array | None, carry: Carry, noise: Array
) -> tuple[Array, Carry]:
    """The action rows and the next carry. The compiler drops the critic where it can."""
    output = agent(observation, mask, carry)
    return output.distribution.sample(noise), output.carry


def bind(function: Callable[..., Result], agent: Agent) -> Callable[..., Result]:
    """`function(agent, ...)`, jitted, as a function of the remaining arguments.

    The agent is taken apart once; on every call, that would cost more than a small network.
    """
    leaves, structure = jax.tree.flatten(agent)
    return partial(_on_leaves(function, structure), leaves)


@cache
def _on_leaves(
    function: Callable[..., Result], structure: jax.tree_util.PyTreeDef
) -> Callable[..., Result]:
    return jax.jit(lambda leaves, *rest: function(jax.tree.unflatten(structure, leaves), *rest))


def _built_in_network(spec: AgentSpec, rng: np.random.Generator) -> ActorCritic:
    layout, lstm_size = spec.observations, spec.lstm_size if spec.recurrent else 0

    def create_encoders() -> tuple[Encoder, ...]:
        return tuple(create_encoder(rng, spec.cnn, shape) for shape in layout.image_shapes)

    encoders = create_encoders()
    features = layout.features + sum(encoder.output.bias.size for encoder in encoders)
    trunk = partial(Trunk.create, rng, features, activation=spec.activation, lstm_size=lstm_size)
    actor, critic = trunk(encoders, hidden_sizes=spec.hidden_sizes), None
    if not spec.shared_trunk:
        own = () if spec.shared_encoder else create_encoders()
        critic = trunk(own, hidden_sizes=spec.critic_sizes or spec.hidden_sizes)
    return ActorCritic.create(rng, actor, critic, lstm_size or features, spec.outputs)


def _user_network(network: ModuleLike, spec: AgentSpec, rng: np.random.Generator) -> UserNetwork:
    """Build the user's network if need be, and check what it returns without running it."""
    layout, outputs = spec.observations, spec.outputs
    module = build_module(network, "network", {"inputs": layout.features, "outputs": outputs}, rng)
    wrapped = UserNetwork(module)  # type: ignore[call-arg]
    size = wrapped.memory_size
    if spec.recurrent and not size:
        raise InputError(
            "recurrent=True needs a network with a `memory_size`. Add one, or unset it."
        )
    images = tuple(np.zeros(shape, np.float32) for shape in layout.image_shapes)
    vector = np.zeros(layout.features, np.float32)
    carry = [np.zeros(size, np.float32)] if size else []
    observation = Inputs(vector, images) if images else vector
    result = eqx.filter_eval_shape(wrapped.module, observation, *carry)
    shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), result)
    wanted = [((outputs,), value, *map(np.shape, carry)) for value in ((), (1,))]
    if shapes not in wanted:
        names = "(outputs, value, memory)" if size else "(outputs, value)"
        raise InputError(
            f"For one observation the network must return {names} with shapes {wanted[0]}, but "
            f"it returns {shapes}."
        )
    return wrapped
