"""The PPO update (Schulman et al. 2017), from a rollout to a better agent.

`update` is pure, so `jit`, `scan` and `vmap` can be applied to it from outside. Called directly,
it compiles only the network's passes, and does the once-per-rollout arithmetic in NumPy.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, Integer

from surefoot.core import losses
from surefoot.core.advantages import generalized_advantage, subtract_group_mean
from surefoot.core.arrays import Array, PyTree, Scalar, namespace
from surefoot.core.compiler import compiled, is_tracing, to_host
from surefoot.core.devices import targets_accelerator
from surefoot.core.networks import Carry
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import Key, SGDState, minibatch_indices, minibatch_sgd
from surefoot.core.statistics import Valid, explained_variance, masked_mean, standardize
from surefoot.ppo import curiosity as curiosity_module
from surefoot.ppo.agent import Agent, AgentOutput
from surefoot.ppo.batch import Batch
from surefoot.ppo.curiosity import CuriosityHyperparameters, CuriosityState
from surefoot.ppo.episode_stats import EpisodeStats
from surefoot.ppo.intrinsic_reward import BonusModel, CuriosityBatch, model_loss
from surefoot.ppo.numpy_inference import values

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """As in `PPOConfig`, after their schedules. The numbers are traced; None leaves a term out."""

    optimizer: OptimizerSpec = OptimizerSpec(3e-4, 0.5)
    lr_scale: Scalar = 1.0
    """The schedule's factor on the step of every optimiser."""
    gamma: Scalar = 0.99
    gae_lambda: Scalar = 0.95
    clip: Scalar = 0.2
    dual_clip: Scalar | None = None
    value_weight: Scalar = 1.0
    value_clip: Scalar | None = None
    entropy_weight: Scalar = 0.0
    kl_weight: Scalar | None = None
    target_kl: Scalar | None = None
    min_log_std: Scalar | None = None
    max_log_std: Scalar | None = None
    reward_scale: Scalar = 1.0
    """The weight of the environment's reward, after any normalisation."""
    curiosity: CuriosityHyperparameters | None = None

    # These set shapes or choose formulas, so changing one compiles again.
    epochs: int = field(default=1, metadata=_STATIC)
    minibatch_size: int = field(default=64, metadata=_STATIC)
    sequence_length: int = field(default=16, metadata=_STATIC)
    normalize_rewards: bool = field(default=False, metadata=_STATIC)
    normalize_advantages: Literal["minibatch", "rollout", "off"] = field(
        default="off", metadata=_STATIC
    )
    value_target: Literal["gae", "returns"] = field(default="gae", metadata=_STATIC)
    group_size: int = field(default=1, metadata=_STATIC)
    """So many neighbouring environments share a problem, and their mean advantage is a baseline."""


class Models(NamedTuple):
    """What the policy's optimiser trains. It includes a curiosity model that has no other."""

    agent: Agent
    curiosity: BonusModel | None

    @classmethod
    def of(cls, agent: Agent, curiosity: CuriosityState | None) -> Self:
        shares_optimizer = curiosity is not None and curiosity.optimizer is None
        return cls(agent, curiosity.model if curiosity and shares_optimizer else None)

    def weights(self) -> "Models":
        return Models(self.agent.weights(), eqx.filter(self.curiosity, eqx.is_inexact_array))


class TrainState(NamedTuple):
    """Everything that an update changes."""

    agent: Agent
    optimizer: optax.OptState
    episodes: EpisodeStats | None = None
    """For rollouts that cut across episodes. Normalising rewards needs it."""
    curiosity: CuriosityState | None = None

    @classmethod
    def create(
        cls,
        agent: Agent,
        optimizer: OptimizerSpec,
        episodes: EpisodeStats | None = None,
        curiosity: CuriosityState | None = None,
    ) -> Self:
        weights = Models.of(agent, curiosity).weights()
        return cls(agent, optimizer.init(weights), episodes, curiosity)


class PolicyOutputs(NamedTuple):
    """What an agent makes of each step of a rollout."""

    log_prob: Float[Array, "*batch"]
    value: Float[Array, "*batch"]
    entropy: Float[Array, "*batch"]

    @classmethod
    def of(cls, output: AgentOutput, action: Array) -> Self:
        distribution = output.distribution
        return cls(distribution.log_prob(action), output.value, distribution.entropy())


class Behavior(NamedTuple):
    """The estimates of the behaviour policy, which collected the rollout."""

    log_prob: Float[Array, "time envs"]
    value: Float[Array, "time envs"]
    next_value: Float[Array, "time envs"]
    """The value of each step's successor."""


class Targets(NamedTuple):
    """What is fixed for each sample during the gradient steps."""

    log_prob: Float[Array, "*batch"]
    value: Float[Array, "*batch"]
    advantage: Float[Array, "*batch"]
    value_target: Float[Array, "*batch"]
    valid: Valid


class Losses(NamedTuple):
    loss: Float[Array, ""]
    policy_loss: Float[Array, ""]
    value_loss: Float[Array, ""]
    entropy: Float[Array, ""]
    kl: Float[Array, ""]
    clip_fraction: Float[Array, ""]


class Minibatches(NamedTuple):
    """Which samples each gradient step takes. It is all that an update uses its key for."""

    policy: Integer[Array, "steps *minibatch"]
    curiosity: Integer[Array, "model_steps samples"] | None

    @classmethod
    def draw(cls, key: Key, shape: tuple[int, ...], hp: Hyperparameters, recurrent: bool) -> Self:
        length = hp.sequence_length if recurrent else 0
        policy = minibatch_indices(
            key, "minibatches", shape, size=hp.minibatch_size, epochs=hp.epochs, length=length
        )
        if (model := hp.curiosity) is None or model.optimizer is None:
            return cls(policy, None)
        size, epochs = model.minibatch_size, model.epochs
        return cls(
            policy, minibatch_indices(key, "curiosity minibatches", shape, size=size, epochs=epochs)
        )


ExtraLoss = Callable[[AgentOutput], Array]
"""A further term of the loss on a minibatch, as a pytree such as `jax.tree_util.Partial`."""


@np.errstate(all="ignore")  # The caller checks the results, and says what went wrong.
def update(
    state: TrainState,
    batch: Batch,
    hyperparameters: Hyperparameters,
    key: Key | Minibatches,
    *,
    behavior: Behavior | None = None,
    extra_loss: ExtraLoss | None = None,
    diagnostics: bool = True,
) -> tuple[TrainState, dict[str, Array]]:
    """Learn from a rollout that `state.agent` collected.

    A collector that already has the agent's estimates passes them as `behavior`. `diagnostics`
    measures the change in the losses, which takes one more pass over the rollout.
    """
    hp, (agent, optimizer_state, episodes, curiosity) = hyperparameters, state
    if is_tracing():
        batch = jax.tree.map(jnp.asarray, batch)
    if not isinstance(key, Minibatches):
        key = Minibatches.draw(key, batch.reward.shape, hp, recurrent=batch.memory is not None)
    metrics: dict[str, Array] = {}

    # 1. The rewards to learn from.
    reward = batch.reward
    if episodes is not None:
        episodes, metrics = episodes.add(batch)
        if hp.normalize_rewards:
            episodes, returns = episodes.discounted_returns(batch, hp.gamma)
            agent = replace(agent, return_moments=agent.return_moments.update(returns, batch.valid))
            reward = agent.return_moments.scale(reward)
    reward, curiosity_batch = hp.reward_scale * reward, None
    if curiosity is not None and hp.curiosity is not None:
        curiosity, curiosity_batch, bonus, measured = curiosity_module.update(
            curiosity,
            batch,
            agent.spec,
            hp.curiosity,
            key.curiosity,
            gamma=hp.gamma,
            lr_scale=hp.lr_scale,
        )
        reward, metrics = reward + bonus, metrics | measured

    # 2. Advantages and value targets.
    if behavior is None:
        behavior = _evaluate_behavior(agent, batch)
    targets = compute_targets(batch, reward, behavior, hp)

    # 3. Every epoch of gradient steps, in one compiled loop.
    models = Models.of(agent, curiosity)
    end = _optimize(
        models, optimizer_state, (batch, targets, curiosity_batch), key.policy, hp, extra_loss
    )
    agent = agent.with_weights(end.weights.agent)
    for side, bound in ((-1, hp.min_log_std), (1, hp.max_log_std)):
        if bound is not None and agent.log_std.size:
            before, after = to_host((state.agent.log_std, agent.log_std))
            crossed = (side * before <= side * bound) & (side * after > side * bound)
            agent = replace(agent, log_std=namespace(after).where(crossed, bound, after))
    if curiosity is not None and models.curiosity is not None:
        curiosity = curiosity._replace(model=eqx.combine(end.weights.curiosity, curiosity.model))
    sums, minibatches, stopped = to_host((end.metric_sums, end.minibatches, end.stopped))
    metrics |= dict(zip((*Losses._fields, "curiosity_loss"), sums / minibatches, strict=False))
    if diagnostics:
        metrics |= _diagnostics(agent, batch, targets, hp)
    metrics["gradient_steps"] = minibatches - stopped

    # 4. The observation statistics come last, so that the first probability ratio was 1.
    if agent.moments is not None:
        features = agent.spec.observations.vector(batch.observation)
        agent = replace(agent, moments=agent.moments.update(features, batch.valid))
    return TrainState(agent, end.optimizer, episodes, curiosity), metrics


def compute_targets(
    batch: Batch, reward: Float[Array, "time envs"], behavior: Behavior, hp: Hyperparameters
) -> Targets:
    def estimate(lam: Scalar) -> Array:
        return generalized_advantage(
            reward,
            behavior.value,
            behavior.next_value,
            batch.terminated,
            batch.truncated,
            gamma=hp.gamma,
            lam=lam,
            valid=batch.valid,
        )

    advantage = estimate(hp.gae_lambda)
    value_target = behavior.value + (advantage if hp.value_target == "gae" else estimate(1.0))
    advantage = subtract_group_mean(advantage, hp.group_size)
    if hp.normalize_advantages == "rollout":
        advantage = standardize(advantage, batch.valid)
    return Targets(behavior.log_prob, behavior.value, advantage, value_target, batch.valid)


def ppo_loss(outputs: PolicyOutputs, targets: Targets, hp: Hyperparameters) -> Losses:
    """The clipped surrogate, the value loss and the entropy bonus (Schulman et al. 2017, eq. 9)."""
    targets = _normalize_advantages(targets, hp)
    valid, log_ratio = targets.valid, outputs.log_prob - targets.log_prob
    policy, value = _policy_and_value_loss(outputs.log_prob, outputs.value, targets, hp)
    entropy, kl = masked_mean(outputs.entropy, valid), losses.kl_estimate(log_ratio, valid)
    total = policy + hp.value_weight * value - hp.entropy_weight * entropy
    if hp.kl_weight is not None:
        total += hp.kl_weight * kl
    clip_fraction = losses.clip_fraction(log_ratio, clip=hp.clip, valid=valid)
    return Losses(total, policy, value, entropy, kl, clip_fraction)


@compiled
def _optimize(
    models: Models,
    optimizer_state: optax.OptState,
    rollout: tuple[Batch, Targets, CuriosityBatch | None],
    indices: Integer[Array, "steps *minibatch"],
    hp: Hyperparameters,
    extra_loss: ExtraLoss | None,
) -> SGDState:
    """Its metrics are `Losses`, and then the loss of any curiosity model that is trained here."""

    def loss(weights: Models, minibatch: PyTree) -> tuple[list[Array], Array | None]:
        agent, curiosity = eqx.combine(weights, models)
        batch, targets, curiosity_batch = minibatch
        if batch.memory is None:
            output = agent(batch.observation, batch.action_mask)
        else:
            output = agent(batch.observation, batch.action_mask, batch.memory[0], batch.ended)
        terms = ppo_loss(PolicyOutputs.of(output, batch.action), targets, hp)
        total, *metrics = terms
        if extra_loss is not None:
            total += extra_loss(output)
        if curiosity is not None and hp.curiosity is not None:
            metrics.append(model_loss(curiosity, curiosity_batch))
            total += hp.curiosity.loss_weight * metrics[-1]
        return [total, *metrics], None if hp.target_kl is None else terms.kl > 1.5 * hp.target_kl

    return minibatch_sgd(
        loss,
        models.weights(),
        hp.optimizer.build(),
        optimizer_state,
        rollout,
        indices,
        metric_count=len(Losses._fields) + (0 if models.curiosity is None else 1),
        lr_scale=hp.lr_scale,
    )


@compiled
def _evaluate_actions(
    agent: Agent, observation: Array, mask: Array | None, carry: Carry, action: Array
) -> tuple[Array, Array, Carry]:
    """For each step of a rollout: the action's log-probability, the value and the next carry."""

    def evaluate(chunk: PyTree) -> tuple[Array, Array, Carry]:
        observation, mask, carry, action = chunk
        output = agent(observation, mask, carry)
        return output.distribution.log_prob(action), output.value, output.carry

    # A few rows at a time: hidden layers then stay in the cache, and images as floats fit at all.
    length, envs = observation.shape[:2]
    most = (64 if agent.spec.observations.image_leaves else 512) // envs
    if targets_accelerator():
        most = (4096 if agent.spec.observations.image_leaves else 1 << 20) // envs
    rows = max(n for n in range(1, max(most, 1) + 1) if length % n == 0)
    steps = observation, mask, carry, action
    chunks = jax.tree.map(lambda x: x.reshape(-1, rows, *x.shape[1:]), steps)
    results = jax.lax.map(evaluate, chunks)
    return jax.tree.map(lambda x: x.reshape(length, *x.shape[2:]), results)


def _evaluate_behavior(agent: Agent, batch: Batch) -> Behavior:
    log_prob, value, carry = to_host(
        _evaluate_actions(agent, batch.observation, batch.action_mask, batch.memory, batch.action)
    )
    if is_tracing():
        return Behavior(log_prob, value, _traced_next_values(agent, batch, value, carry))
    # Most successors are the next step's observation, so only the others need the critic.
    next_value, unknown = np.roll(value, -1, axis=0), np.array(batch.truncated)
    unknown[-1] = True
    unknown &= ~batch.terminated & batch.valid
    carry = None if carry is None else carry[unknown]
    next_value[unknown] = values(agent, batch.successor[unknown], carry)
    return Behavior(log_prob, value, next_value)


def _traced_next_values(agent: Agent, batch: Batch, value: Array, carry: Carry) -> Array:
    """On a CPU, the critic sees only the last time step and those at which an episode was cut."""
    if targets_accelerator():
        return _evaluate_actions(agent, batch.successor, None, carry, batch.action)[1]

    def evaluate_one(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        next_value, unknown = loop
        time = unknown.argmax()
        found = agent(batch.successor[time], None, None if carry is None else carry[time]).value
        return next_value.at[time].set(found), unknown.at[time].set(False)

    unknown = jnp.any(batch.truncated, axis=1).at[-1].set(True)
    first = jnp.roll(value, -1, axis=0), unknown
    return jax.lax.while_loop(lambda loop: loop[1].any(), evaluate_one, first)[0]


def _diagnostics(
    agent: Agent, batch: Batch, targets: Targets, hp: Hyperparameters
) -> dict[str, Array]:
    """What the update did, measured on its whole rollout."""
    log_prob, value, _ = to_host(
        _evaluate_actions(agent, batch.observation, batch.action_mask, batch.memory, batch.action)
    )
    if not is_tracing() and batch.valid.all():
        targets = targets._replace(valid=None)  # The same means, sooner.
    targets = _normalize_advantages(targets, hp)
    old_policy, old_value = _policy_and_value_loss(targets.log_prob, targets.value, targets, hp)
    new_policy, new_value = _policy_and_value_loss(log_prob, value, targets, hp)
    explained = explained_variance(targets.value, targets.value_target, targets.valid)
    return {
        "explained_variance": explained,
        "policy_loss_change": new_policy - old_policy,
        "value_loss_change": new_value - old_value,
    }


def _normalize_advantages(targets: Targets, hp: Hyperparameters) -> Targets:
    if hp.normalize_advantages != "minibatch":
        return targets
    return targets._replace(advantage=standardize(targets.advantage, targets.valid))


def _policy_and_value_loss(
    log_prob: Array, value: Array, targets: Targets, hp: Hyperparameters
) -> tuple[Array, Array]:
    log_ratio, valid = log_prob - targets.log_prob, targets.valid
    policy_loss = losses.policy_loss(
        log_ratio, targets.advantage, clip=hp.clip, dual_clip=hp.dual_clip, valid=valid
    )
    value_loss = losses.value_loss(
        value, targets.value, targets.value_target, clip=hp.value_clip, valid=valid
    )
    return policy_loss, value_loss
