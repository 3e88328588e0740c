"""The agent: an LSTM that reads the groups in order and draws a keep ratio for each.

After the static agent of Chen, Chen and Pan (NeurIPS 2020), trained with the core's PPO.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float

from surefoot.core.advantages import generalized_advantage
from surefoot.core.arrays import Array
from surefoot.core.compiler import Compiler, find_device
from surefoot.core.distributions import Gaussian
from surefoot.core.layers import LSTM, Dense
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import minibatch_indices, minibatch_sgd
from surefoot.ppo.loss import Dials, Losses, LossSpec, PolicyOutputs, Targets, ppo_loss

SIZE = 64
FIRST_STD = 0.15
GAMMA, GAE_LAMBDA, CLIP = 0.999, 0.95, 0.2
RANGE_WEIGHT = 1.0
"""Of the penalty on a mean that no ratio can follow."""
MINIBATCH, EPOCHS = 64, 1
LEARNING_RATE = 2e-3
_LOSS = LossSpec("minibatch", None, 0.5, CLIP, 0.0, None, 0.0)


class Network(NamedTuple):
    embedding: Dense
    lstm: LSTM
    heads: Dense

    @classmethod
    def create(cls, rng: np.random.Generator, features: int) -> Self:
        """The heads start near 0, so the first choice is the uniform one."""
        embedding = Dense.create(rng, features, SIZE, math.sqrt(SIZE) / 2)
        return cls(embedding, LSTM.create(rng, SIZE, SIZE), Dense.create(rng, SIZE, 3, 0.01))

    def __call__(
        self, observation: Float[Array, "*batch features"], memory: Array, ended: Any = None
    ) -> tuple[Gaussian, Array, Array]:
        """The ratio, the value and the next memory. Feature 0 is the budget's uniform ratio."""
        output, memory = self.lstm(jax.nn.relu(self.embedding(observation)), memory, ended)
        shift, spread, value = jnp.split(self.heads(output), 3, axis=-1)
        ratio = Gaussian(observation[..., :1] + shift, math.log(FIRST_STD) + jnp.tanh(spread))
        return ratio, value[..., 0], memory


class State(NamedTuple):
    network: Network
    optimizer: Any


class Episodes(NamedTuple):
    observation: Float[np.ndarray, "groups episodes features"]
    action: Float[np.ndarray, "groups episodes 1"]
    log_prob: Float[np.ndarray, "groups episodes"]
    value: Float[np.ndarray, "groups episodes"]


def range_penalty(mean: Array, lowest: float) -> Array:
    """Pulls a mean back between `lowest` and 1. Outside, all draws act alike and teach nothing."""
    return optax.huber_loss(mean, jax.lax.stop_gradient(jnp.clip(mean, lowest, 1))).mean()


class Learner:
    """It stays on the CPU, and leaves any accelerator to the model being pruned."""

    def __init__(self, lowest: float) -> None:
        self._lowest, self._optimizer = lowest, OptimizerSpec(LEARNING_RATE, 0.5)
        self._device, compiler = find_device("cpu", prefer_cpu=True), Compiler()
        self._act = compiler.for_any_shape(jax.jit(_act))
        self._learn = compiler.compiled(jax.jit(self._descend))

    def init(self, rng: np.random.Generator, features: int) -> State:
        network = Network.create(rng, features)
        return State(network, self._optimizer.init(network))

    def act(self, state: State, observation: np.ndarray, memory: Any, noise: np.ndarray) -> Any:
        """The action, its log-probability, the value, and the memory, which starts as None."""
        memory = np.zeros((len(noise), 2 * SIZE), np.float32) if memory is None else memory
        with jax.default_device(self._device):
            return jax.device_get(self._act(state.network, observation, memory, noise))

    def learn(
        self,
        state: State,
        episodes: Episodes,
        reward: np.ndarray,
        rng: np.random.Generator,
        lr_scale: float,
    ) -> tuple[State, dict[str, float]]:
        """`reward` comes at the end of each episode."""
        value, length = episodes.value, len(episodes.value)
        ended = np.broadcast_to(np.arange(length)[:, None] == length - 1, value.shape)
        timeline = ended * reward.astype(np.float32), value, np.roll(value, -1, 0), ended, ended
        advantage = generalized_advantage(*timeline, gamma=GAMMA, lam=GAE_LAMBDA)
        returns = value + generalized_advantage(*timeline, gamma=GAMMA, lam=1.0)
        targets = Targets(episodes.log_prob, value, advantage, returns, None)
        size = length * min(MINIBATCH, len(reward))
        order = minibatch_indices(rng, value.shape, size=size, epochs=EPOCHS, length=length)
        rollout = episodes.observation, episodes.action, targets
        with jax.default_device(self._device):
            end = self._learn(state, rollout, order, np.float32(lr_scale))
        figures = dict(zip(Losses._fields, end.means().tolist(), strict=True))
        return State(end.weights, end.optimizer), figures

    def _descend(self, state: State, rollout: Any, order: Any, lr_scale: Any) -> Any:
        def loss(network: Network, minibatch: Any) -> Any:
            observation, action, targets = minibatch
            blank = jnp.zeros((action.shape[1], 2 * SIZE))
            ratio, value, _ = network(observation, blank, jnp.zeros(action.shape[:2], bool))
            scores = PolicyOutputs(ratio.log_prob(action), value, ratio.entropy())
            losses = ppo_loss(scores, targets, Dials(lr_scale, CLIP, 0.0, 0.0), _LOSS)
            penalty = RANGE_WEIGHT * range_penalty(ratio.mean, self._lowest)
            return losses._replace(loss=losses.loss + penalty), None

        return minibatch_sgd(
            loss,
            state.network,
            self._optimizer.build(),
            state.optimizer,
            rollout,
            order,
            figures=len(Losses._fields),
            lr_scale=lr_scale,
        )


def _act(network: Network, observation: Array, memory: Array, noise: Array) -> tuple[Array, ...]:
    ratio, value, memory = network(observation, memory)
    action = ratio.sample(noise)
    return action, ratio.log_prob(action), value, memory
