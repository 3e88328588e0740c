"""Collecting from compiled environments: a whole rollout is one scan."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array
from surefoot.core.compiler import Compiler
from surefoot.envs.actions import ActionLayout
from surefoot.envs.as_gymnasium import as_key, draw_keys
from surefoot.envs.checks import StepChecker
from surefoot.envs.compiled import CompiledEnv, Outcome
from surefoot.envs.masks import pack_mask
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.ppo.agent import Agent, act
from surefoot.ppo.batch import Batch, RunnerState


class CompiledCollector:
    backend = "compiled"

    def __init__(
        self, env: CompiledEnv, size: int, options: VecEnvOptions, label: str, compiler: Compiler
    ) -> None:
        for name in ("observation_space", "action_space"):
            if not hasattr(env, name):
                raise InputError(f"{label} must have an attribute {name}, a Gymnasium space.")
        self.env, self.size = env, size
        self.observations = ObservationLayout(env.observation_space)
        self.actions = ActionLayout(env.action_space, rescale=options.rescale_actions)
        self._wants_masks = options.action_masks
        self._params = jax.device_put(env.params)
        self._checker = StepChecker(label, self.observations, self.actions)
        self._rollout = compiler.compiled(jax.jit(self._scan))

    def start(self, seed: int, steps: int, params: Any = None) -> RunnerState:
        """Blanks that the first step resets, which saves compiling the reset on its own."""
        params = self._params if params is None else params
        keys = np.zeros((self.size, 2), np.uint32)
        shapes = jax.eval_shape(jax.vmap(self._reset, (0, None)), keys, params)
        blank: RunnerState = jax.tree.map(_zeros, shapes)
        return blank._replace(ended=np.ones(self.size, bool))

    def collect(
        self,
        agent: Agent,
        cursor: RunnerState,
        rng: np.random.Generator,
        length: int,
        steps: int,
        params: Any = None,
    ) -> tuple[RunnerState, Batch]:
        """`params`, if given, stand in for the environment's own."""
        params = self._params if params is None else params
        noise = self.actions.draw_noise(rng, (length, self.size))
        keys = draw_keys(rng, (2, length, self.size))
        cursor, batch = self._rollout(agent, cursor, params, noise, keys)
        batch = jax.tree.map(np.asarray, batch)._replace(valid=np.ones(noise.shape[:2], bool))
        self._checker.check_rollout(
            batch.observation, batch.action_mask, batch.successor, batch.reward, steps
        )
        return cursor, batch

    def close(self) -> None:
        """There is nothing to release."""

    def _scan(
        self, agent: Agent, cursor: RunnerState, params: Any, noise: Array, keys: Array
    ) -> tuple[RunnerState, Batch]:
        def step(
            cursor: RunnerState, now: tuple[Array, Array, RunnerState]
        ) -> tuple[RunnerState, Batch]:
            noise, keys, fresh = now
            fresh = fresh._replace(memory=agent.initial_carry(self.size), ended=cursor.ended)
            observation, mask, memory, env_state, _ = jax.tree.map(
                lambda new, old: jax.vmap(jnp.where)(cursor.ended, new, old), fresh, cursor
            )
            action, remembered = act(agent, observation, mask, memory, noise)
            after, reward, terminated, truncated = jax.vmap(self._step, (0, 0, 0, None))(
                keys, env_state, action, params
            )
            result = (after.observation, reward, terminated, truncated, None)
            after = after._replace(memory=remembered, ended=terminated | truncated)
            return after, Batch(observation, mask, memory, action, *result)

        # A start for every step, in case it is needed: drawn at once, they cost next to nothing.
        starts = jax.vmap(jax.vmap(self._reset, (0, None)), (0, None))(keys[0], params)
        return jax.lax.scan(step, cursor, (noise, keys[1], starts))

    def _reset(self, key: Array, params: Any) -> RunnerState:
        state, observation = self.env.reset(as_key(self.env, key), params)
        return self._cursor(state, observation, jnp.int32(0), params)

    def _step(
        self, key: Array, env_state: Any, row: Array, params: Any
    ) -> tuple[RunnerState, Any, Any, Any]:
        state, length = env_state
        action = self.actions.decode(row, jnp)
        outcome = Outcome(*self.env.step(as_key(self.env, key), state, action, params))
        cursor = self._cursor(outcome.state, outcome.observation, length + 1, params)
        if _signature(cursor.env_state) != _signature(env_state):
            raise InputError(
                f"{type(self.env).__name__}.step must return a state with the shapes and dtypes "
                f"of reset's, {_signature(state)}, but it returns {_signature(outcome.state)}."
            )
        truncated = jnp.asarray(outcome.truncated, bool).reshape(())
        if self.env.max_episode_steps:
            truncated |= length + 1 >= self.env.max_episode_steps
        reward = jnp.asarray(outcome.reward, jnp.float32).reshape(())
        return cursor, reward, jnp.asarray(outcome.terminated, bool).reshape(()), truncated

    def _cursor(self, state: Any, observation: Any, length: Array, params: Any) -> RunnerState:
        mask = self.env.action_masks(state, params) if self._wants_masks else None
        packed_mask = None if mask is None else pack_mask(mask, self.actions, xp=jnp)
        return RunnerState(
            self.observations.pack(observation, xp=jnp), packed_mask, None, (state, length)
        )


def _zeros(like: Any) -> Any:
    is_key = jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
    return (jnp if is_key else np).zeros(like.shape, like.dtype)


def _signature(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)
