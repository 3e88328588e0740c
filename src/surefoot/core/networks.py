"""Actor-critic networks: the built-in one, and the adapter for a user's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from surefoot.core.arrays import Array
from surefoot.core.layers import ACTIVATIONS, LSTM, ConvNet, Dense, dense_stack, reset_carry
from surefoot.core.trees import ArraysOnly

Memory = Float[Array, "*envs memory"] | None
Ended = Bool[Array, "time *envs"] | None
"""Given for sequences only: where an episode ended, so that memory is wiped after that step."""


class Inputs(NamedTuple):
    """What a network sees of an observation."""

    vector: Float[Array, "*batch features"]
    images: tuple[Float[Array, "*batch height width channels"], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Trunk:
    """Convolutions for images, then an LSTM if there is memory, then dense layers."""

    encoders: tuple[ConvNet, ...]
    lstm: LSTM | None
    layers: tuple[Dense, ...]
    activation: str = field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        features: int,
        images: Sequence[tuple[int, ...]] = (),
        *,
        hidden_sizes: Sequence[int],
        activation: str,
        lstm_size: int = 0,
    ) -> Self:
        encoders = tuple(ConvNet.create(rng, shape) for shape in images)
        features += sum(encoder.output.bias.size for encoder in encoders)
        lstm = LSTM.create(rng, features, lstm_size) if lstm_size else None
        return cls(
            encoders, lstm, dense_stack(rng, [lstm_size or features, *hidden_sizes]), activation
        )

    def __call__(
        self, inputs: Inputs, memory: Memory = None, ended: Ended = None
    ) -> tuple[Float[Array, "width samples"], Memory]:
        """One column of features for each sample, with the batch axes flattened."""
        seen = [encoder(image) for encoder, image in zip(self.encoders, inputs.images, strict=True)]
        x = jnp.concatenate([inputs.vector, *seen], axis=-1)
        if self.lstm is not None and memory is not None:
            x, memory = self.lstm(x, memory, ended)
        x = x.reshape(-1, x.shape[-1]).T
        for layer in self.layers:
            x = ACTIVATIONS[self.activation](layer.apply_transposed(x))
        return x, memory


class Head(NamedTuple):
    trunk: Trunk | None
    """None for a critic that reads the actor's trunk."""
    output: Dense


class ActorCritic(NamedTuple):
    """The built-in network. With two trunks, memory is the actor's half and then the critic's."""

    actor: Head
    critic: Head

    @classmethod
    def create(
        cls, rng: np.random.Generator, actor: Trunk, critic: Trunk | None, outputs: int
    ) -> Self:
        width, critic_width = (trunk.layers[-1].bias.size for trunk in (actor, critic or actor))
        # A small first policy is nearly uniform, whatever it observes.
        return cls(
            Head(actor, Dense.create(rng, width, outputs, gain=0.01)),
            Head(critic, Dense.create(rng, critic_width, 1, gain=1.0)),
        )

    @property
    def memory_size(self) -> int:
        trunks = [trunk for trunk in (self.actor.trunk, self.critic.trunk) if trunk is not None]
        return sum(2 * trunk.lstm.recurrent.shape[1] for trunk in trunks if trunk.lstm is not None)

    def __call__(self, inputs: Inputs, memory: Memory, ended: Ended) -> tuple[Array, Array, Memory]:
        assert self.actor.trunk is not None
        if self.critic.trunk is None:
            actor_features, memory = self.actor.trunk(inputs, memory, ended)
            critic_features = actor_features
        else:
            first, second = (None, None) if memory is None else jnp.split(memory, 2, axis=-1)
            actor_features, first = self.actor.trunk(inputs, first, ended)
            critic_features, second = self.critic.trunk(inputs, second, ended)
            if first is not None and second is not None:
                memory = jnp.concatenate([first, second], axis=-1)
        batch = inputs.vector.shape[:-1]
        outputs = self.actor.output.apply_transposed(actor_features).T.reshape(*batch, -1)
        return outputs, self.critic.output.apply_transposed(critic_features).reshape(batch), memory


class UserNetwork(ArraysOnly):
    """Runs a module written for one observation over batches and sequences.

    The module maps `x` to `(outputs, value)`; or, if it has a `memory_size`, `(x, memory)` to
    `(outputs, value, memory)`. `x` is the feature vector, or `Inputs` where there are images.
    """

    @property
    def memory_size(self) -> int:
        return int(getattr(self.module, "memory_size", 0))

    def __call__(self, inputs: Inputs, memory: Memory, ended: Ended) -> tuple[Array, Array, Memory]:
        if ended is None or memory is None:
            return self._batched(inputs, memory)

        def step(memory: Any, now: Any) -> tuple[Any, tuple[Array, Array]]:
            outputs, value, memory = self._batched(now[0], memory)
            return reset_carry(memory, now[1]), (outputs, value)

        scanned: Any = jax.lax.scan(step, memory, (inputs, ended))
        memory, (outputs, value) = scanned
        return outputs, value, memory

    def _batched(self, inputs: Inputs, memory: Memory) -> Any:
        call = self._single
        for _ in range(inputs.vector.ndim - 1):
            call = jax.vmap(call)
        return call(inputs, memory)

    def _single(self, inputs: Inputs, memory: Memory) -> tuple[Array, Array, Memory]:
        x = inputs if inputs.images else inputs.vector
        if memory is None:
            outputs, value = self.module(x)
        else:
            outputs, value, memory = self.module(x, memory)
        return outputs, jnp.reshape(value, ()), memory
