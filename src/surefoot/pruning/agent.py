"""The RL agent: an LSTM policy that visits the groups in order and samples a keep ratio for each.

It follows the static agent of Chen, Chen and Pan (NeurIPS 2020). PPO trains it on masks, with one
episode for each sample of a forward pass.

A plain mask predicts little of a repaired model. So each masked channel is replaced by what
least-squares reconstruction could recover of it: its best linear prediction from the kept
channels. In the Gram-Schmidt basis of the ranked channels, that prediction is again a plain mask.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from gymnasium.spaces import Box
from jaxtyping import Float
from torch import Tensor, nn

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
from surefoot.pruning.data import Samples
from surefoot.pruning.layers import channel_axis, temporary_hooks
from surefoot.pruning.reconstruction import damped_cholesky
from surefoot.pruning.structure import Member
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics

Tensors = tuple[Tensor, ...]

HIDDEN_SIZE = 64
INITIAL_STD = 0.15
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
        """The outputs are the mean, around feature 0 (the uniform ratio), and a log-std offset."""
        assert carry is not None
        output, carry = self.lstm(jax.nn.relu(self.embedding(inputs.vector)), carry, done)
        shift, raw_std, value = jnp.split(self.heads(output), 3, axis=-1)
        outputs = jnp.concatenate([inputs.vector[..., :1] + shift, jnp.tanh(raw_std)], axis=-1)
        return outputs, value[..., 0], carry


def create_agent(rng: np.random.Generator, features: int) -> Agent:
    """The heads start near 0, so the initial policy chooses the uniform ratio."""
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

    def __init__(self, context: PruningContext, scales: Sequence[float]) -> None:
        self._context, budget, count = context, context.budget, len(context.groups)
        self._log_scale_range = np.log(min([1.0, *scales])), np.log(max([1.0, *scales]))
        self._min_ratios = budget.min_widths / budget.sizes
        without_each = budget.usage(budget.sizes - np.diag(budget.sizes))
        cost_fractions = 1 - without_each / budget.usage(budget.sizes)
        self._group_features = np.column_stack(
            [np.log2(budget.sizes) / 10, cost_fractions, np.arange(count) / count, np.eye(count)]
        )
        self.num_episodes = 128 if context.stats.seconds < 0.002 else 32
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
        samples = search_set.take(rng.integers(search_set.size, size=pairs).repeat(2))
        losses = self._masked_model.losses(samples, budget.fit_many(ratios, scales))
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
        """The policy sees its previous ratio, and the budget left if the rest were uniform."""
        budget, agent = self._context.budget, self.state.agent
        uniform = previous = budget.uniform_ratio(scales)
        ratios = uniform[:, None].repeat(len(noise), axis=1)
        carry = agent.initial_carry(len(scales))
        steps = []
        for group, features in enumerate(self._group_features):
            budget_left = 1 - budget.usage(ratios * budget.sizes) / scales
            columns = uniform, previous - uniform, budget_left, np.tile(features, (len(scales), 1))
            observation = np.column_stack(columns).astype(np.float32)
            draw = noise[group, :, None].astype(np.float32)
            with self._device.use():
                action, log_prob, value, carry = to_host(_act(agent, observation, carry, draw))
            ratios[:, group] = previous = np.clip(action[:, 0], self._min_ratios[group], 1)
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

    def to_checkpoint(self) -> Checkpoint:
        return Checkpoint(to_arrays(self._trained(), "agent"), {"loss_scale": self.loss_scale})

    def restore(self, saved: Checkpoint) -> None:
        trained = from_arrays(self._trained(), saved.arrays, "agent")
        agent = replace(self.state.agent, network=trained["network"])
        self.state = TrainState(agent, trained["optimizer"])
        self.loss_scale = LossScale(*saved.metadata["loss_scale"])

    def _trained(self) -> dict[str, PyTree]:
        return {"network": self.state.agent.network, "optimizer": self.state.optimizer}

    @cached_property
    def _masked_model(self) -> "MaskedModel":
        samples = self._context.search_set
        return MaskedModel(self._context, samples.first(max(samples.size // 8, 64)))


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


class MaskedModel:
    """The dense model, with masks at the inputs of every group's consumers."""

    def __init__(self, context: PruningContext, calibration_set: Samples) -> None:
        self._model, self._task = context.dense, context.task
        self._consumers = [(i, m) for i, g in enumerate(context.groups) for m in g.consumers]
        grams: dict[int, Tensor] = {}

        def accumulate(index: int, layer: nn.Module, inputs: Tensors) -> None:
            _, member = self._consumers[index]
            x = _group_channels(inputs[0].movedim(channel_axis(layer), -1), member)
            rows = x.flatten(0, -2)
            stride = (len(rows) // 8192) | 1  # An even stride could stay in one column of pixels.
            rows = nn.functional.pad(rows[::stride], (0, 1), value=1).double()
            grams[index] = grams.get(index, 0) + rows.T @ rows

        with self._hook_consumers(accumulate):
            self._task.predict(self._model, calibration_set)
        self._bases = {
            index: _gram_schmidt_basis(grams[index], context.rankings[group], context.config.repair)
            for index, (group, _) in enumerate(self._consumers)
            if index in grams
        }

    @torch.no_grad()
    def losses(self, samples: Samples, widths: np.ndarray) -> np.ndarray:
        """The loss of each sample, under its own row of `widths`."""
        task = self._task
        chunks = list(samples.chunks(task.chunk_size))
        rows = torch.from_numpy(widths).to(task.device).split([chunk.size for chunk in chunks])
        losses = []
        for chunk, chunk_widths in zip(chunks, rows, strict=True):
            with self._hook_consumers(partial(self._mask, chunk_widths)):
                losses.append(task.sample_losses(task.run(self._model, chunk.inputs), chunk))
        return np.concatenate(losses)

    def _mask(self, widths: Tensor, index: int, layer: nn.Module, args: Tensors) -> Tensors | None:
        group, member = self._consumers[index]
        mean, to_basis, from_basis = self._bases[index]
        x = args[0].movedim(channel_axis(layer), -1)
        if len(x) % len(widths):
            return None  # Its rows are not the samples, so it is not masked.
        channels = _group_channels(x, member)
        rows = channels.reshape(len(widths), -1, len(mean))
        first = int(widths[:, group].min())  # Every sample keeps the channels before this one.
        removed = torch.arange(first, len(mean), device=x.device) >= widths[:, group, None]
        lost = (rows @ to_basis[:, first:]).sub_(mean @ to_basis[:, first:]).mul_(removed[:, None])
        masked = torch.addmm(rows.flatten(0, 1), lost.flatten(0, 1), from_basis[first:], alpha=-1)
        if _spans_layer(member):
            x = masked.reshape(x.shape)
        else:
            x = x.clone()
            x[..., member.indices.T] = masked.reshape(channels.shape)
        return x.movedim(-1, channel_axis(layer)), *args[1:]

    def _hook_consumers(
        self, hook: Callable[[int, nn.Module, Tensors], Tensors | None]
    ) -> AbstractContextManager[None]:
        return temporary_hooks(
            self._model.get_submodule(member.layer).register_forward_pre_hook(partial(hook, index))
            for index, (_, member) in enumerate(self._consumers)
        )


def _group_channels(x: Tensor, member: Member) -> Tensor:
    """Select the group's channels along the last axis."""
    return x if _spans_layer(member) else x[..., member.indices.T]


def _spans_layer(member: Member) -> bool:
    return torch.equal(member.indices, torch.arange(member.width)[:, None])


def _gram_schmidt_basis(gram: Tensor, ranking: Tensor, repair: str) -> Tensors:
    """The mean, and the maps to and from the basis. `gram` ends with a constant channel of 1."""
    rows = int(gram[-1, -1])
    ranking = ranking.to(gram.device)
    mean = gram[-1, :-1] / rows
    if repair == "least-squares":
        scatter = (gram[:-1, :-1] - rows * mean.outer(mean))[ranking[:, None], ranking]
        factor = damped_cholesky(scatter, rows) / rows**0.5
    else:
        factor = torch.eye(len(mean)).to(gram)
    if repair == "none":  # Nothing replaces a removed channel, not even its mean.
        mean = torch.zeros_like(mean)
    from_basis = factor.T[:, ranking.argsort()]
    return mean.float(), from_basis.inverse().float(), from_basis.float()
