"""Actor-critic networks: the built-in one, and the adapter for a user's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from surefoot.core.arrays import Array, PyTree
from surefoot.core.convolution import with_fast_convolutions
from surefoot.core.encoders import Encoder
from surefoot.core.layers import ACTIVATIONS, LSTM, Dense, dense_stack, reset_carry
from surefoot.core.trees import ArraysOnly

Carry = Float[Array, "*envs carry"] | None
"""The recurrent state; None for a feed-forward network."""
Done = Bool[Array, "time *envs"] | None
"""Given for sequences only: where an episode ended, so that the carry is reset after that step."""


class Inputs(NamedTuple):
    """What a network sees of an observation."""

    vector: Float[Array, "*batch features"]
    images: tuple[Float[Array, "*batch height width channels"], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Trunk:
    """Convolutions for images, then an LSTM if it is recurrent, then dense layers."""

    encoders: tuple[Encoder, ...]
    """One for each image; or none, for a critic that reads the actor's."""
    lstm: LSTM | None
    layers: tuple[Dense, ...]
    activation: str = field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        rng: np.random.Generator,
        features: int,
        encoders: tuple[Encoder, ...] = (),
        *,
        hidden_sizes: Sequence[int],
        activation: str,
        lstm_size: int = 0,
    ) -> Self:
        """`features` counts the encoders' outputs too."""
        lstm = LSTM.create(rng, features, lstm_size) if lstm_size else None
        return cls(
            encoders, lstm, dense_stack(rng, [lstm_size or features, *hidden_sizes]), activation
        )

    def encode(self, inputs: Inputs) -> Float[Array, "*batch features"]:
        pairs = zip(self.encoders, inputs.images, strict=True)
        return jnp.concatenate([inputs.vector, *(encoder(x) for encoder, x in pairs)], axis=-1)

    def __call__(
        self, x: Float[Array, "*batch features"], carry: Carry = None, done: Done = None
    ) -> tuple[Float[Array, "width samples"], Carry]:
        """From what `encode` gave, a column for each sample, with the batch axes flattened."""
        if self.lstm is not None and carry is not None:
            x, carry = self.lstm(x, carry, done)
        x, activation = x.reshape(-1, x.shape[-1]), ACTIVATIONS[self.activation]
        if not self.layers:
            return x.T, carry
        x = activation(self.layers[0].rows_to_columns(x))
        for layer in self.layers[1:]:
            x = activation(layer.apply_transposed(x))
        return x, carry


class Network(Protocol):
    """A pytree from inputs to the actor's outputs, the value and the next carry."""

    @property
    def memory_size(self) -> int:
        """The length of the carry; 0 for a feed-forward network."""

    def __call__(self, inputs: Inputs, carry: Carry, done: Done) -> tuple[Array, Array, Carry]: ...


class Head(NamedTuple):
    trunk: Trunk | None
    """None for a critic that reads the actor's trunk."""
    output: Dense


class ActorCritic(NamedTuple):
    """The built-in network. With two trunks, the carry is the actor's and then the critic's."""

    actor: Head
    critic: Head

    @classmethod
    def create(
        cls, rng: np.random.Generator, actor: Trunk, critic: Trunk | None, inputs: int, outputs: int
    ) -> Self:
        """`inputs` is the width of a trunk that has no dense layers."""
        trunks = actor, critic or actor
        width, critic_width = (t.layers[-1].bias.size if t.layers else inputs for t in trunks)
        # A small first policy is nearly uniform, whatever it observes.
        return cls(
            Head(actor, Dense.create(rng, width, outputs, gain=0.01)),
            Head(critic, Dense.create(rng, critic_width, 1, gain=1.0)),
        )

    @property
    def memory_size(self) -> int:
        trunks = [trunk for trunk in (self.actor.trunk, self.critic.trunk) if trunk is not None]
        return sum(2 * trunk.lstm.recurrent.shape[1] for trunk in trunks if trunk.lstm is not None)

    def __call__(self, inputs: Inputs, carry: Carry, done: Done) -> tuple[Array, Array, Carry]:
        assert self.actor.trunk is not None
        x = self.actor.trunk.encode(inputs)
        if self.critic.trunk is None:
            actor_features, carry = self.actor.trunk(x, carry, done)
            critic_features = actor_features
        else:
            halves: Sequence[Carry] = [None, None] if carry is None else jnp.split(carry, 2, -1)
            actor_features, first = self.actor.trunk(x, halves[0], done)
            x = self.critic.trunk.encode(inputs) if self.critic.trunk.encoders else x
            critic_features, second = self.critic.trunk(x, halves[1], done)
            if first is not None and second is not None:
                carry = jnp.concatenate([first, second], axis=-1)
        batch = inputs.vector.shape[:-1]
        outputs = self.actor.output.apply_transposed(actor_features).T.reshape(*batch, -1)
        return outputs, self.critic.output.apply_transposed(critic_features).reshape(batch), carry


class UserNetwork(ArraysOnly):
    """Runs a module written for one observation over batches and sequences.

    The module maps `x` to `(outputs, value)`; or, if it has a `memory_size`, `(x, carry)` to
    `(outputs, value, carry)`. `x` is the feature vector, or `Inputs` where there are images.
    """

    @property
    def memory_size(self) -> int:
        return int(getattr(self.module, "memory_size", 0))

    def __call__(self, inputs: Inputs, carry: Carry, done: Done) -> tuple[Array, Array, Carry]:
        if done is None or carry is None:
            return self._batched(inputs, carry)

        def step(carry: PyTree, now: PyTree) -> tuple[Array, tuple[Array, Array]]:
            inputs, done = now
            outputs, value, next_carry = self._batched(inputs, carry)
            assert next_carry is not None
            return reset_carry(next_carry, done), (outputs, value)

        scanned: PyTree = jax.lax.scan(step, carry, (inputs, done))
        carry, (outputs, value) = scanned
        return outputs, value, carry

    def _batched(self, inputs: Inputs, carry: Carry) -> tuple[Array, Array, Carry]:
        call = UserNetwork._single
        for _ in range(inputs.vector.ndim - 1):
            call = jax.vmap(call, (None, 0, 0))
        results: tuple[Array, Array, Carry] = with_fast_convolutions(call, self, inputs, carry)
        return results

    def _single(self, inputs: Inputs, carry: Carry) -> tuple[Array, Array, Carry]:
        x = inputs if inputs.images else inputs.vector
        if carry is None:
            outputs, value = self.module(x)
        else:
            outputs, value, carry = self.module(x, carry)
        return outputs, jnp.reshape(value, ()), carry
