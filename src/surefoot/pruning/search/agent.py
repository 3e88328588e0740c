"""The RL agent: an LSTM policy that visits the groups in order and samples a keep ratio for each.

It follows the static agent of Chen, Chen and Pan (NeurIPS 2020). PPO trains it on masks, with one
episode for each sample.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Bool, Float

from surefoot.base.seeds import rng_for
from surefoot.core.advantages import generalized_advantage
from surefoot.core.arrays import Array
from surefoot.core.compiler import Compiler, find_device
from surefoot.core.distributions import Gaussian
from surefoot.core.layers import LSTM, Dense
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import SGDState, minibatch_indices, minibatch_sgd
from surefoot.core.trees import from_arrays, to_arrays
from surefoot.ppo.loss import Dials, Losses, LossSpec, PolicyOutputs, Targets, ppo_loss
from surefoot.pruning.context import PruningContext
from surefoot.pruning.search.masks import MaskedModel
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics

HIDDEN_SIZE = 64
INITIAL_STD = 0.15
OTHER_BUDGET_FRACTION = 0.25
"""The fraction of the episodes whose budget is drawn from the whole curve."""
LOSS_SCALE_WARMUP = 200
LOSS_SCALE_DECAY = 0.995

LEARNING_RATE = 2e-3
MAX_GRAD_NORM = 0.5
GAMMA = 0.999
GAE_LAMBDA = 0.95
CLIP = 0.2
EPISODES_PER_MINIBATCH = 64
_LOSS_SPEC = LossSpec(
    normalize_advantages="minibatch",
    dual_clip=None,
    value_weight=0.5,
    value_clip=CLIP,
    kl_weight=0.0,
    target_kl=None,
    curiosity_loss_weight=0.0,
)


class ActorCritic(NamedTuple):
    embedding: Dense
    lstm: LSTM
    heads: Dense

    @classmethod
    def create(cls, rng: np.random.Generator, features: int) -> Self:
        """The heads start near 0, so the initial policy chooses the uniform ratio."""
        return cls(
            embedding=Dense.create(rng, features, HIDDEN_SIZE, math.sqrt(HIDDEN_SIZE) / 2),
            lstm=LSTM.create(rng, HIDDEN_SIZE, HIDDEN_SIZE),
            heads=Dense.create(rng, HIDDEN_SIZE, 3, 0.01),
        )

    def __call__(
        self,
        observation: Float[Array, "*batch features"],
        carry: Float[Array, "episodes carry"],
        done: Bool[Array, "*batch"] | None = None,
    ) -> tuple[Gaussian, Float[Array, "*batch"], Float[Array, "episodes carry"]]:
        """The policy, the value and the next carry. Feature 0 is the budget's uniform ratio."""
        output, carry = self.lstm(jax.nn.relu(self.embedding(observation)), carry, done)
        shift, raw_std, value = jnp.split(self.heads(output), 3, axis=-1)
        policy = Gaussian(observation[..., :1] + shift, math.log(INITIAL_STD) + jnp.tanh(raw_std))
        return policy, value[..., 0], carry


class AgentState(NamedTuple):
    network: ActorCritic
    optimizer: optax.OptState


class Episodes(NamedTuple):
    observation: Float[np.ndarray, "groups episodes features"]
    action: Float[np.ndarray, "groups episodes 1"]
    log_prob: Float[np.ndarray, "groups episodes"]
    value: Float[np.ndarray, "groups episodes"]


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

    def __init__(self, context: PruningContext, scales: Sequence[float], seed: int) -> None:
        self._context = context
        self._seed = seed
        self._log_scale_range = np.log(min([1.0, *scales])), np.log(max([1.0, *scales]))
        budget = context.budget
        count = len(context.groups)
        self._min_ratios = budget.min_widths / budget.sizes
        without_each = budget.usage(budget.sizes - np.diag(budget.sizes))
        cost_fractions = 1 - without_each / budget.usage(budget.sizes)
        self._group_features = np.column_stack(
            [np.log2(budget.sizes) / 10, cost_fractions, np.arange(count) / count, np.eye(count)]
        )
        self.num_episodes = 128 if context.working_copy.stats.seconds < 0.002 else 32
        self._learner = Learner(float(self._min_ratios.min()))
        self.state = self._learner.init(rng_for(seed, "agent"), 3 + self._group_features.shape[1])
        self.loss_scale = LossScale()

    @property
    def updates(self) -> int:
        return self.loss_scale.batches

    def train(self, progress: float) -> Metrics:
        """Make one PPO update. Each sample is rolled out twice, with antithetic noise."""
        budget, search_set = self._context.budget, self._context.search_set
        rng = rng_for(self._seed, "episodes", self.updates)
        pairs = self.num_episodes // 2
        other_scales = np.exp(rng.uniform(*self._log_scale_range, pairs))
        scales = np.where(rng.random(pairs) < OTHER_BUDGET_FRACTION, other_scales, 1).repeat(2)
        noise = rng.standard_normal((len(self._group_features), pairs, 1)) * [1, -1]
        episodes, ratios = self.rollout(scales, noise.reshape(len(noise), -1))
        samples = search_set.take(rng.integers(search_set.size, size=pairs).repeat(2))
        losses = self._masked_model.losses(samples, budget.fit_many(ratios, scales))
        losses = np.nan_to_num(losses, nan=0, posinf=0, neginf=0)

        loss_scale = self.loss_scale.updated(float(np.abs(losses).mean()))
        usage = budget.usage(ratios * budget.sizes) / scales
        reward = paired_rewards(losses, loss_scale, usage)
        self.state, metrics = self._learner.learn(self.state, episodes, reward, rng, 1 - progress)
        self.loss_scale = loss_scale
        return {
            "episodes": self.updates * self.num_episodes,
            "masked_loss": float(losses.mean()),
            "budget_use": float(usage.mean()),
            **metrics,
        }

    def ratios(self, scale: float = 1.0, noise: np.ndarray | None = None) -> np.ndarray:
        """The policy's ratio for each group. Without `noise` it is deterministic."""
        if noise is None:
            noise = np.zeros(len(self._group_features))
        # Rolling out as many episodes as in training saves a compilation.
        ones = np.ones(self.num_episodes)
        _, ratios = self.rollout(scale * ones, np.outer(noise, ones))
        return ratios[0]

    def rollout(
        self, scales: Float[np.ndarray, " episodes"], noise: Float[np.ndarray, "groups episodes"]
    ) -> tuple[Episodes, Float[np.ndarray, "episodes groups"]]:
        """The policy sees its previous ratio, and the budget left if the rest were uniform."""
        budget = self._context.budget
        uniform = previous = budget.uniform_ratio(scales)
        ratios = uniform[:, None].repeat(len(noise), axis=1)
        carry = np.zeros((len(scales), 2 * HIDDEN_SIZE), np.float32)
        steps = []
        for group, features in enumerate(self._group_features):
            budget_left = 1 - budget.usage(ratios * budget.sizes) / scales
            columns = [
                uniform,
                previous - uniform,
                budget_left,
                np.tile(features, (len(scales), 1)),
            ]
            observation = np.column_stack(columns).astype(np.float32)
            action, log_prob, value, carry = self._learner.act(
                self.state, observation, carry, noise[group, :, None].astype(np.float32)
            )
            ratios[:, group] = previous = np.clip(action[:, 0], self._min_ratios[group], 1)
            steps.append((observation, action, log_prob, value))
        return Episodes(*map(np.stack, zip(*steps, strict=True))), ratios

    def to_checkpoint(self) -> Checkpoint:
        return Checkpoint(to_arrays(self.state, "agent"), {"loss_scale": self.loss_scale})

    def restore(self, saved: Checkpoint) -> None:
        self.state = from_arrays(self.state, saved.arrays, "agent")
        self.loss_scale = LossScale(*saved.metadata["loss_scale"])

    @cached_property
    def _masked_model(self) -> MaskedModel:
        context = self._context
        return MaskedModel(
            context.dense,
            context.task,
            context.groups,
            context.rankings,
            context.config.repair,
            calibration_set=context.search_set.first(max(context.search_set.size // 8, 64)),
        )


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


class Learner:
    """PPO for the agent. It stays on the CPU, and leaves any accelerator to the pruned model."""

    def __init__(self, min_ratio: float) -> None:
        self._min_ratio = min_ratio
        self._optimizer = OptimizerSpec(LEARNING_RATE, MAX_GRAD_NORM)
        self._device = find_device("cpu", prefer_cpu=True)
        compiler = Compiler()
        self._act = compiler.for_any_shape(jax.jit(_act))
        self._learn = compiler.compiled(jax.jit(self._descend))

    def init(self, rng: np.random.Generator, features: int) -> AgentState:
        network = ActorCritic.create(rng, features)
        return AgentState(network, self._optimizer.init(network))

    def act(
        self, state: AgentState, observation: np.ndarray, carry: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The action, its log-probability, the value and the next carry."""
        with jax.default_device(self._device):
            return jax.device_get(self._act(state.network, observation, carry, noise))

    def learn(
        self,
        state: AgentState,
        episodes: Episodes,
        reward: Float[np.ndarray, " episodes"],
        rng: np.random.Generator,
        lr_scale: float,
    ) -> tuple[AgentState, dict[str, float]]:
        """Train for one epoch. `reward` comes at the last step of each episode."""
        value = episodes.value
        length = len(value)
        done = np.broadcast_to(np.arange(length)[:, None] == length - 1, value.shape)
        rewards = np.where(done, reward.astype(np.float32), np.float32(0))
        transitions = (rewards, value, np.roll(value, -1, 0), done, done)
        advantage = generalized_advantage(*transitions, gamma=GAMMA, lam=GAE_LAMBDA)
        returns = value + generalized_advantage(*transitions, gamma=GAMMA, lam=1.0)
        targets = Targets(episodes.log_prob, value, advantage, returns, valid=None)
        size = length * min(EPISODES_PER_MINIBATCH, len(reward))
        order = minibatch_indices(rng, value.shape, size=size, epochs=1, length=length)
        batch = (episodes.observation, episodes.action, targets)
        with jax.default_device(self._device):
            final = self._learn(state, batch, order, np.float32(lr_scale))
        metrics = dict(zip(Losses._fields, final.means().tolist(), strict=True))
        return AgentState(final.weights, final.optimizer), metrics

    def _descend(
        self, state: AgentState, batch: tuple[Array, Array, Targets], order: Array, lr_scale: Array
    ) -> SGDState:
        dials = Dials(lr_scale=lr_scale, clip=CLIP, entropy_weight=0.0, curiosity_weight=0.0)

        def loss(
            network: ActorCritic, minibatch: tuple[Array, Array, Targets]
        ) -> tuple[Losses, None]:
            observation, action, targets = minibatch
            carry = jnp.zeros((action.shape[1], 2 * HIDDEN_SIZE))
            policy, value, _ = network(observation, carry, jnp.zeros(action.shape[:2], bool))
            outputs = PolicyOutputs(policy.log_prob(action), value, policy.entropy())
            losses = ppo_loss(outputs, targets, dials, _LOSS_SPEC)
            penalty = range_penalty(policy.mean, self._min_ratio)
            return losses._replace(loss=losses.loss + penalty), None

        return minibatch_sgd(
            loss,
            state.network,
            self._optimizer.build(),
            state.optimizer,
            batch,
            order,
            figures=len(Losses._fields),
            lr_scale=lr_scale,
        )


def _act(network: ActorCritic, observation: Array, carry: Array, noise: Array) -> tuple[Array, ...]:
    policy, value, carry = network(observation, carry)
    action = policy.sample(noise)
    return action, policy.log_prob(action), value, carry
