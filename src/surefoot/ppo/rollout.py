"""Collecting a rollout: stepped from Python, or for a compiled environment in one scan."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Shaped

from surefoot.base.errors import InputError
from surefoot.base.seeds import derive_seed
from surefoot.core.arrays import Array, PyTree
from surefoot.core.compiler import compiled, to_host
from surefoot.core.networks import Carry
from surefoot.envs.actions import ActionLayout
from surefoot.envs.as_gymnasium import as_key, draw_keys
from surefoot.envs.checks import StepChecker, checked_compiled_reset, checked_outcome
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.masks import pack_mask
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.vec_env import VecEnv, VecEnvOptions
from surefoot.ppo.agent import Agent, act
from surefoot.ppo.batch import Batch, batch_row
from surefoot.ppo.numpy_inference import make_actor


class RunnerState(NamedTuple):
    """Where the environments stand between two rollouts."""

    observation: Shaped[Array, "*envs packed"]
    action_mask: Bool[Array, "*envs options"] | None
    carry: Carry = None
    env_state: PyTree = None
    """For compiled environments, their state and how long each episode has run."""
    done: Bool[Array, "*envs"] | None = None
    """For compiled environments, which of them reset before their next step."""


class GymnasiumCollector:
    """The loop computes only actions. Values and log-probabilities follow in the update."""

    backend = "gymnasium"

    def __init__(self, envs: VecEnv, label: str) -> None:
        self.envs, self.size = envs, envs.size
        self.observations, self.actions = envs.observations, envs.actions
        self._checker = StepChecker(label, self.observations, self.actions)

    def start(self, seed: int, steps: int) -> RunnerState:
        first = self.envs.reset(derive_seed(seed, "training", steps))
        self._checker.check_observation(first, steps)
        return RunnerState(first.observation, first.action_mask)

    def collect(
        self, agent: Agent, runner: RunnerState, rng: np.random.Generator, length: int, steps: int
    ) -> tuple[RunnerState, Batch]:
        actor, rows = make_actor(agent), []
        observation, mask, carry = runner.observation, runner.action_mask, runner.carry
        for time, noise in enumerate(self.actions.draw_noise(rng, (length, self.size))):
            action, next_carry = actor(observation, mask, carry, noise)
            step = self.envs.step(action)
            self._checker.check_step(step, steps + time * self.size)
            rows.append(batch_row(observation, mask, carry, action, step))
            observation, mask = step.obs
            if next_carry is not None:
                carry = np.where((step.terminated | step.truncated)[:, None], 0, next_carry)
        return RunnerState(observation, mask, carry), Batch.stack(rows)

    def close(self) -> None:
        self.envs.close()


class CompiledCollector:
    backend = "compiled"

    def __init__(self, env: CompiledEnv, size: int, options: VecEnvOptions, label: str) -> None:
        for name in ("observation_space", "action_space"):
            if not hasattr(env, name):
                raise InputError(f"{label} must have an attribute {name}, a Gymnasium space.")
        self.env, self.size = env, size
        self.observations = ObservationLayout(env.observation_space)
        self.actions = ActionLayout(env.action_space, rescale=options.rescale_actions)
        self._wants_masks = options.action_masks
        self._params = jax.device_put(env.params)
        self._checker = StepChecker(label, self.observations, self.actions)
        self._rollout = compiled(self._scan)

    def start(self, seed: int, steps: int, params: PyTree = None) -> RunnerState:
        """Zeros that the first step resets, which saves compiling the reset on its own."""
        params = self._params if params is None else params
        keys = np.zeros((self.size, 2), np.uint32)
        shapes = jax.eval_shape(jax.vmap(self._reset, (0, None)), keys, params)
        zeros: RunnerState = jax.tree.map(_zeros, shapes)
        return zeros._replace(done=np.ones(self.size, bool))

    def collect(
        self,
        agent: Agent,
        runner: RunnerState,
        rng: np.random.Generator,
        length: int,
        steps: int,
        params: PyTree = None,
    ) -> tuple[RunnerState, Batch]:
        """`params`, if given, replace the environment's own."""
        params = self._params if params is None else params
        noise = self.actions.draw_noise(rng, (length, self.size))
        keys = draw_keys(rng, (2, length, self.size))
        runner, columns = self._rollout(agent, runner, params, noise, keys)
        batch = Batch._make([*to_host(columns), np.ones((length, self.size), bool)])
        self._checker.check_rollout(
            batch.observation, batch.action_mask, batch.successor, batch.reward, steps
        )
        return runner, batch

    def close(self) -> None:
        """There is nothing to release."""

    def _scan(
        self, agent: Agent, runner: RunnerState, params: PyTree, noise: Array, keys: Array
    ) -> tuple[RunnerState, tuple[Array | None, ...]]:
        """The new state, and the fields of a `Batch` without `valid`."""

        where: Callable[..., Array] = jax.vmap(jnp.where)

        def step(runner: RunnerState, inputs: PyTree) -> tuple[RunnerState, PyTree]:
            noise, keys, fresh = inputs
            fresh = fresh._replace(carry=agent.initial_carry(self.size), done=runner.done)
            observation, mask, carry, env_state, _ = jax.tree.map(
                lambda new, old: where(runner.done, new, old), fresh, runner
            )
            action, next_carry = act(agent, observation, mask, carry, noise)
            after, reward, terminated, truncated = jax.vmap(self._step, (0, 0, 0, None))(
                keys, env_state, action, params
            )
            row = observation, mask, carry, action, after.observation, reward, terminated, truncated
            return after._replace(carry=next_carry, done=terminated | truncated), row

        reset_keys, step_keys = keys
        # A start for every step, in case it is needed: drawn at once, they cost next to nothing.
        starts = jax.vmap(jax.vmap(self._reset, (0, None)), (0, None))(reset_keys, params)
        runner, columns = jax.lax.scan(step, runner, (noise, step_keys, starts))
        return runner, columns

    def _reset(self, key: Array, params: PyTree) -> RunnerState:
        result = self.env.reset(as_key(self.env, key), params)
        state, observation = checked_compiled_reset(self.env, result)
        return self._observe(state, observation, jnp.int32(0), params)

    def _step(
        self, key: Array, env_state: PyTree, row: Array, params: PyTree
    ) -> tuple[RunnerState, Array, Array, Array]:
        state, length = env_state
        action = self.actions.decode(row, jnp)
        outcome = checked_outcome(
            self.env, self.env.step(as_key(self.env, key), state, action, params)
        )
        after = self._observe(outcome.state, outcome.observation, length + 1, params)
        if _signature(after.env_state) != _signature(env_state):
            raise InputError(
                f"{type(self.env).__name__}.step must return a state with the shapes and dtypes "
                f"of reset's, {_signature(state)}, but it returns {_signature(outcome.state)}."
            )
        truncated = jnp.asarray(outcome.truncated, bool)
        if self.env.max_episode_steps:
            truncated |= length + 1 >= self.env.max_episode_steps
        reward = jnp.asarray(outcome.reward, jnp.float32)
        return after, reward, jnp.asarray(outcome.terminated, bool), truncated

    def _observe(
        self, state: PyTree, observation: PyTree, length: Array, params: PyTree
    ) -> RunnerState:
        mask = self.env.action_masks(state, params) if self._wants_masks else None
        return RunnerState(
            observation=self.observations.pack(observation, xp=jnp),
            action_mask=None if mask is None else pack_mask(mask, self.actions, xp=jnp),
            env_state=(state, length),
        )


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    is_key = jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
    return (jnp if is_key else np).zeros(like.shape, like.dtype)


def _signature(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)
