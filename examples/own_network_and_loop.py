"""Bring an Equinox network and an Optax optimiser, and drive the loop by hand."""

import equinox as eqx
import jax
import optax

import surefoot


class Network(eqx.Module):
    actor: eqx.nn.MLP
    critic: eqx.nn.MLP

    def __init__(self, inputs, outputs, key):
        first, second = jax.random.split(key)
        self.actor = eqx.nn.MLP(inputs, outputs, 32, depth=2, key=first)
        self.critic = eqx.nn.MLP(inputs, "scalar", 128, depth=2, key=second)

    def __call__(self, x):
        return self.actor(x), self.critic(x)


if __name__ == "__main__":
    with surefoot.PPO("CartPole-v1", steps=60_000, network=Network, optimizer=optax.adamw) as ppo:
        state = ppo.init(seed=0)
        while state.steps < ppo.steps:
            state, batch = ppo.collect(state)
            state, metrics = ppo.update(state, batch)
    result = surefoot.evaluate(ppo.policy(state), "CartPole-v1", baseline=True)
    print(f"return {result.mean_return:.0f}, against {result.random.mean_return:.0f} at random")
