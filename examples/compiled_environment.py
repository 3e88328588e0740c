"""Write an environment in JAX, so that whole rollouts are compiled."""

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

import surefoot


class Docking(surefoot.CompiledEnv):
    """Bring a puck to rest at the origin. `params` is its friction."""

    observation_space = Box(-10, 10, (4,))
    action_space = Box(-1, 1, (2,))
    max_episode_steps = 50
    params = 0.05

    def reset(self, key, params):
        state = jnp.concatenate([jax.random.uniform(key, (2,), minval=-1), jnp.zeros(2)])
        return state, state

    def step(self, key, state, action, params):
        velocity = (1 - params) * state[2:] + 0.2 * action
        state = jnp.concatenate([state[:2] + 0.1 * velocity, velocity])
        distance = jnp.linalg.norm(state[:2])
        return surefoot.Outcome(state, state, -distance, terminated=False)


if __name__ == "__main__":
    policy = surefoot.train(Docking(), steps=100_000)
    result = surefoot.evaluate(policy, Docking(), baseline=True)
    print(f"return {result.mean_return:.0f}, against {result.random.mean_return:.0f} at random")
