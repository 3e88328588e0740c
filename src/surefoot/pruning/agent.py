"""The RL agent: an LSTM policy that visits the groups in order and samples a keep ratio for each.

It follows the static agent of Chen, Chen and Pan (NeurIPS 2020). PPO trains it on masks, with one
episode for each sample of a forward pass.

It starts from given ratios, and learns what those miss: how the groups interact.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Box
from jaxtyping import Float

from surefoot.base.seeds import rng_for
from surefoot.core.arrays import Array, PyTree
from surefoot.core.compiler import compiled, to_host
from surefoot.core.devices import Devices
from surefoot.core.layers import LSTM, Dense
from surefoot.core.networks import Carry, Done, Inputs
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import HostKey
from surefoot.core.statistics import RunningMeanStd
from surefoot.core.trees import from_arrays, to_arrays
from surefoot.ppo.agent import Agent, AgentOutput
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.batch import Batch
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.update import Behavior, Hyperparameters, TrainState, update
from surefoot.pruning.context import PruningContext
from surefoot.pruning.masks import MaskedModel
from surefoot.pruning.samples import draw
from surefoot.pruning.schedule import episodes_per_update
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics

HIDDEN_SIZE = 64
INITIAL_STD = 0.15
SUBLAYER_RANGE = 1.4
"""How far the ratio of heads or MLP units moves for a unit of action, relative to its start."""
OTHER_BUDGET_FRACTION = 0.25
"""The fraction of the episodes whose budget is drawn from the whole curve."""
LOSS_SCALE_WARMUP = 200
LOSS_SCALE_DECAY = 0.995

EPISODES_PER_MINIBATCH = 64
HYPERPARAMETERS = Hyperparameters(
    optimizer=OptimizerSpec(learning_rate=2e-3, max_gradient_norm=0.5),
    gamma=0.999,
    gae_lambda=0.95,
    clip=0.2,
    value_weight=0.5,
    value_clip=0.2,
    normalize_advantages="minibatch",
    value_target="returns",
)


class ActorCritic(NamedTuple):
    embedding: Dense
    lstm: LSTM
    heads: Dense

    @property
    def memory_size(self) -> int:
        return 2 * HIDDEN_SIZE

    def __call__(self, inputs: Inputs, carry: Carry, done: Done) -> tuple[Array, Array, Carry]:
        """The outputs are the mean, around feature 0 (the start), and a log-std offset."""
        assert carry is not None
        output, carry = self.lstm(jax.nn.relu(self.embedding(inputs.vector)), carry, done)
        shift, raw_std, value = jnp.split(self.heads(output), 3, axis=-1)
        outputs = jnp.concatenate([inputs.vector[..., :1] + shift, jnp.tanh(raw_std)], axis=-1)
        return outputs, value[..., 0], carry


def create_agent(rng: np.random.Generator, features: int) -> Agent:
    """The heads start near 0, so the initial policy chooses the ratios that it starts from."""
    network = ActorCritic(
        embedding=Dense.create(rng, features, HIDDEN_SIZE, math.sqrt(HIDDEN_SIZE) / 2),
        lstm=LSTM.create(rng, HIDDEN_SIZE, HIDDEN_SIZE),
        heads=Dense.create(rng, HIDDEN_SIZE, 3, 0.01),
    )
    config = PPOConfig(state_dependent_std=True, normalize_observations=False)
    return Agent(
        network=network,
        log_std=np.log([INITIAL_STD], dtype=np.float32),
        moments=None,
        return_moments=RunningMeanStd.empty(),
        spec=AgentSpec.of(Box(-np.inf, np.inf, (features,)), Box(0, 1, (1,)), config),
        learns_log_std=False,
    )


class LossScale(NamedTuple):
    """Normalises rewards: the plain mean of the first batches' losses, then a moving average."""

    value: float = 0.0
    batches: int = 0

    def updated(self, loss: float) -> "LossScale":
        warming_up = self.batches < LOSS_SCALE_WARMUP
        weight = 1 / (self.batches + 1) if warming_up else 1 - LOSS_SCALE_DECAY
        return LossScale(self.value + weight * (loss - self.value), self.batches + 1)


class AgentSearch:
    """Trains the agent for the budget and its multiples in `scales`, and asks it for ratios."""

    def __init__(
        self, context: PruningContext, masked: MaskedModel, scales: Sequence[float]
    ) -> None:
        self._masked_model = masked
        self._context, budget, count = context, context.budget, len(context.groups)
        self._log_scale_range = np.log(min([1.0, *scales])), np.log(max([1.0, *scales]))
        self._min_ratios = budget.min_widths / budget.sizes
        self.start = budget.uniform_ratios()
        """The ratios of the untrained policy. Their depth is kept."""
        without_each = budget.usage(budget.sizes - np.diag(budget.sizes))
        cost_fractions = 1 - without_each / budget.usage(budget.sizes)
        self._group_features = np.column_stack(
            [np.log2(budget.sizes) / 10, cost_fractions, np.arange(count) / count, np.eye(count)]
        )
        self.num_episodes = episodes_per_update(context.stats)
        minibatch_size = count * min(EPISODES_PER_MINIBATCH, self.num_episodes)
        self._hp = replace(HYPERPARAMETERS, sequence_length=count, minibatch_size=minibatch_size)
        # The agent stays on the CPU, and leaves any accelerator to the model being pruned.
        self._device = Devices.host()
        agent = create_agent(rng_for(context.seed, "agent"), 3 + self._group_features.shape[1])
        self.state = TrainState.create(agent, HYPERPARAMETERS.optimizer)
        self.loss_scale = LossScale()

    @property
    def updates(self) -> int:
        return self.loss_scale.batches

    def train(self, progress: float) -> Metrics:
        """Make one PPO update. Each sample is rolled out twice, with antithetic noise."""
        budget, search_set = self._context.budget, self._context.search_set
        rng = rng_for(self._context.seed, "episodes", self.updates)
        pairs = self.num_episodes // 2
        other_scales = np.exp(rng.uniform(*self._log_scale_range, pairs))
        scales = np.where(rng.random(pairs) < OTHER_BUDGET_FRACTION, other_scales, 1).repeat(2)
        noise = rng.standard_normal((len(self._group_features), pairs, 1)) * [1, -1]
        batch, behavior, ratios = self.rollout(scales, noise.reshape(len(noise), -1))
        samples = draw(search_set, rng, pairs).take(np.arange(pairs).repeat(2))
        widths = budget.fit_many(ratios, scales)
        if budget.costs.has_depth:  # One forward pass has one depth.
            widths[:, -1] = widths[:, -1].max()
        losses = self._masked_model.losses(samples, widths)
        losses = worst_if_not_finite(losses)

        loss_scale = self.loss_scale.updated(float(np.abs(losses).mean()))
        usage = budget.usage(ratios * budget.sizes) / scales
        batch.reward[-1] = paired_rewards(losses, loss_scale, usage)
        with self._device.use():
            self.state, metrics = update(
                self.state,
                batch,
                replace(self._hp, lr_scale=1 - progress),
                HostKey(self._context.seed, self.updates),
                behavior=behavior,
                extra_loss=jax.tree_util.Partial(_range_loss, float(self._min_ratios.min())),
                diagnostics=False,
            )
        self.loss_scale = loss_scale
        return {
            "episodes": self.updates * self.num_episodes,
            "masked_loss": float(losses.mean()),
            "budget_use": float(usage.mean()),
            **{name: value.item() for name, value in metrics.items()},
        }

    def ratios(self, scale: float = 1.0, noise: np.ndarray | None = None) -> np.ndarray:
        """The policy's ratio for each group. Without `noise` it is deterministic."""
        if noise is None:
            noise = np.zeros(len(self._group_features))
        # Rolling out as many episodes as in training saves a compilation.
        ones = np.ones(self.num_episodes)
        _, _, ratios = self.rollout(scale * ones, np.outer(noise, ones))
        return ratios[0]

    def rollout(
        self, scales: Float[np.ndarray, " episodes"], noise: Float[np.ndarray, "groups episodes"]
    ) -> tuple[Batch, Behavior, Float[np.ndarray, "episodes groups"]]:
        """The policy sees its previous change, and the budget left if the rest were unchanged."""
        budget, agent = self._context.budget, self.state.agent
        start = budget.shifted(np.tile(self.start, (len(scales), 1)), scales)
        centers, ranges = self._action_ranges(start)
        ratios, change = start.copy(), np.zeros(len(scales))
        carry = agent.initial_carry(len(scales))
        steps = []
        for group, features in enumerate(self._group_features):
            budget_left = 1 - budget.usage(ratios * budget.sizes) / scales
            columns = centers[:, group], change, budget_left, np.tile(features, (len(scales), 1))
            observation = np.column_stack(columns).astype(np.float32)
            drawn = noise[group, :, None].astype(np.float32)
            with self._device.use():
                action, log_prob, value, carry = to_host(_act(agent, observation, carry, drawn))
            moved = start[:, group] + ranges[:, group] * (action[:, 0] - centers[:, group])
            ratios[:, group] = np.clip(moved, self._min_ratios[group], 1)
            change = ratios[:, group] - start[:, group]
            steps.append((observation, action, log_prob, value))
        observation, action, log_prob, value = map(np.stack, zip(*steps, strict=True))
        done = np.zeros(noise.shape, bool)
        done[-1] = True
        batch = Batch(
            observation=observation,
            action_mask=None,
            memory=agent.initial_carry(*noise.shape),  # Only row 0 is read.
            action=action,
            successor=np.roll(observation, -1, axis=0),
            reward=np.zeros(noise.shape, np.float32),  # The caller rewards the last step.
            terminated=done,
            truncated=np.zeros_like(done),
            valid=np.ones_like(done),
        )
        return batch, Behavior(log_prob, value, np.roll(value, -1, axis=0)), ratios

    def _action_ranges(self, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The action that keeps each start, and how far a unit of action moves the ratio.

        For channels the action is the ratio. A transformer's ratios range from 0.01 to 1, so there
        it is a relative change, wide enough to reach the next head.
        """
        budget = self._context.budget
        is_sublayer = np.array([group.is_sublayer for group in self._context.groups])
        steps = np.array([group.num_parts for group in self._context.groups]) / budget.sizes
        relative = np.maximum(SUBLAYER_RANGE * np.minimum(start, 0.5), 0.5 * steps / INITIAL_STD)
        ranges = np.where(is_sublayer, relative, 1) * budget.is_free(start * budget.sizes)
        return np.where(is_sublayer, 0.5, start), ranges

    def to_checkpoint(self) -> Checkpoint:
        return Checkpoint(to_arrays(self._trained(), "agent"), {"loss_scale": self.loss_scale})

    def restore(self, saved: Checkpoint) -> None:
        trained = from_arrays(self._trained(), saved.arrays, "agent")
        agent = replace(self.state.agent, network=trained["network"])
        self.state = TrainState(agent, trained["optimizer"])
        self.loss_scale = LossScale(*saved.metadata["loss_scale"])

    def _trained(self) -> dict[str, PyTree]:
        return {"network": self.state.agent.network, "optimizer": self.state.optimizer}


def worst_if_not_finite(losses: np.ndarray) -> np.ndarray:
    """An episode that broke the model counts as clearly worse than any that did not."""
    finite = losses[np.isfinite(losses)]
    if not len(finite):
        return np.zeros_like(losses)
    margin = np.ptp(finite) or abs(finite[0]) or 1.0
    return np.where(np.isfinite(losses), losses, finite.max() + margin)


def paired_rewards(losses: np.ndarray, scale: LossScale, usage: np.ndarray) -> np.ndarray:
    """Adjacent episodes share a sample, so their mean is a baseline for its difficulty."""
    baseline = losses.reshape(-1, 2).mean(axis=1).repeat(2)
    return -(losses - baseline) / max(scale.value, 1e-12) + budget_penalty(usage)


def budget_penalty(usage: np.ndarray) -> np.ndarray:
    """For ratios that use `usage` times the budget. It is bounded, so it cannot drown the loss.

    Using too little is penalised too: the widths are then raised, and are not the agent's choice.
    """
    return -np.tanh((usage - 1) ** 2)


def range_penalty(mean: Array, min_ratio: float) -> Array:
    """Pulls a mean back between `min_ratio` and 1. Outside, all samples are clipped alike."""
    return optax.huber_loss(mean, jax.lax.stop_gradient(jnp.clip(mean, min_ratio, 1))).mean()


def _range_loss(min_ratio: float, output: AgentOutput) -> Array:
    return range_penalty(output.distribution.gaussian.mean, min_ratio)


@compiled
def _act(agent: Agent, observation: Array, carry: Carry, noise: Array) -> PyTree:
    """The action, its log-probability, the value and the next carry."""
    policy, value, next_carry = agent(observation, None, carry)
    action = policy.sample(noise)
    return action, policy.log_prob(action), value, next_carry
