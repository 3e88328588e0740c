"""A compiled environment on packed observations and action rows, as `jit` takes it."""

import hashlib
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from surefoot.base.compile_time import compiling
from surefoot.base.errors import InputError
from surefoot.core.arrays import Array, PyTree
from surefoot.core.trees import is_key
from surefoot.envs.actions import ActionLayout
from surefoot.envs.as_gymnasium import KEY_WORDS, as_key
from surefoot.envs.checks import checked_compiled_reset, checked_outcome
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.factory import EnvFactory
from surefoot.envs.masks import pack_mask
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.spaces import get_leaf
from surefoot.envs.vec_env import VecEnvOptions


class EnvState(NamedTuple):
    observation: Shaped[Array, "*envs packed"]
    action_mask: Bool[Array, "*envs options"] | None
    state: PyTree
    """The environment's own state, with any keys as raw data, and the episode's length so far."""


class Transition(NamedTuple):
    after: EnvState
    reward: Float[Array, "*envs"]
    terminated: Bool[Array, "*envs"]
    truncated: Bool[Array, "*envs"]
    info: dict[str, Array]
    """The entries that are single numbers."""


@jax.tree_util.register_static
class PackedEnv:
    """Two of these are equal if they compute the same, and then they share compiled code.

    That is told from the traced program itself, so a change to an attribute or a global that the
    environment reads is never missed. `params` is an example of those that it will be given.
    """

    def __init__(self, env: CompiledEnv, options: VecEnvOptions, params: PyTree, label: str):
        for name in ("observation_space", "action_space"):
            if not hasattr(env, name):
                raise InputError(f"{label} must have an attribute {name}, a Gymnasium space.")
        self.env, self._wants_masks = env, options.action_masks
        self.observations = ObservationLayout(env.observation_space)
        self.actions = ActionLayout(env.action_space, rescale=options.rescale_actions)
        self._keys: list[Any] = []
        """For each leaf of the state, its PRNG implementation if it is a key."""

        def program(key: Array, row: Array, params: PyTree) -> tuple[EnvState, PyTree]:
            first = self.reset(key, params)
            state = jax.lax.optimization_barrier(first.state)  # Or constants might hide a term.
            return first, self.step(key, state, row, params)

        key, row = np.zeros(KEY_WORDS, np.uint32), np.zeros(self.actions.size, np.float32)
        with compiling():
            traced = jax.jit(program).trace(key, row, params)
            text = traced.lower().as_text()
            if self.observations.image_leaves:
                self._check_pixels(key, params)
        self.shapes: EnvState = traced.out_info[0]
        self.info_keys = list(traced.out_info[1].info)
        # Python functions that the program calls back appear in it only by number.
        identity = id(env) if "callback" in text else None
        digest = hashlib.sha256(text.encode()).digest()
        self._identity = digest, identity, jax.tree.structure(traced.out_info)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackedEnv) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity[0])

    def reset(self, key: Array, params: PyTree) -> EnvState:
        result = self.env.reset(as_key(self.env, key), params)
        state, observation = checked_compiled_reset(self.env, result)
        leaves = jax.tree.leaves(state)
        self._keys = [jax.random.key_impl(leaf) if is_key(leaf) else None for leaf in leaves]
        return self._observe(state, observation, jnp.int32(0), params)

    def step(self, key: Array, env_state: PyTree, row: Array, params: PyTree) -> Transition:
        env, (raw, length) = self.env, env_state
        leaves, structure = jax.tree.flatten(raw)
        wrapped = (
            leaf if impl is None else jax.random.wrap_key_data(leaf, impl=impl)
            for leaf, impl in zip(leaves, self._keys, strict=True)
        )
        state = jax.tree.unflatten(structure, wrapped)
        action = self.actions.decode(row, jnp)
        outcome = checked_outcome(env, env.step(as_key(env, key), state, action, params))
        after = self._observe(outcome.state, outcome.observation, length + 1, params)
        if jax.tree.flatten(_signature(after.state)) != jax.tree.flatten(_signature(env_state)):
            raise InputError(
                f"{type(env).__name__}.step must return a state with the shapes and dtypes "
                f"of reset's, {_signature(raw)}, but it returns {_signature(outcome.state)}."
            )
        truncated = jnp.asarray(outcome.truncated, bool)
        if env.max_episode_steps:
            truncated |= length + 1 >= env.max_episode_steps
        reward, terminated = jnp.asarray(outcome.reward, jnp.float32), outcome.terminated
        info: dict[str, Array] = {
            name: jnp.asarray(value, jnp.float32).reshape(())
            for name, value in (outcome.info or {}).items()
            if _is_number(value)
        }
        return Transition(after, reward, jnp.asarray(terminated, bool), truncated, info)

    def passes_step_checks(
        self, observation: Array, mask: Array | None, successor: Array, reward: Array
    ) -> Bool[Array, "*steps"]:
        """For each step, whether `StepChecker` would accept it."""
        sound = jnp.isfinite(reward)
        for rows in (observation, successor):
            sound &= jnp.isfinite(self.observations.vector(rows)).all(axis=-1)
        if mask is not None:
            table = self.actions.option_table
            sound &= (mask[..., table] & (table >= 0)).any(axis=-1).all(axis=-1)
        return sound

    def _check_pixels(self, key: Array, params: PyTree) -> None:
        """Tracing shows no values, so look at a first observation if an image is not of bytes."""
        observe = jax.jit(lambda key, params: self.env.reset(as_key(self.env, key), params)[1])
        shapes = observe.eval_shape(key, params)
        dtypes = {get_leaf(shapes, path).dtype for path, _ in self.observations.image_leaves}
        if dtypes != {np.dtype(np.uint8)}:
            self.observations.pack(jax.device_get(observe(key, params)))

    def _observe(
        self, state: PyTree, observation: PyTree, length: Array, params: PyTree
    ) -> EnvState:
        mask = self.env.action_masks(state, params) if self._wants_masks else None
        raw = jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else jnp.asarray(x), state)
        return EnvState(
            observation=self.observations.pack(observation, xp=jnp),
            action_mask=None if mask is None else pack_mask(mask, self.actions, xp=jnp),
            state=(raw, length),
        )


def pack_env(env: CompiledEnv, options: VecEnvOptions, factory: EnvFactory) -> PackedEnv:
    """What an id makes cannot change, so it is traced only once."""
    if factory.spec is None:
        return PackedEnv(env, options, env.params, factory.label)
    return _pack_once(env, options, factory.label, jax.config.read("jax_enable_x64"))


@lru_cache(maxsize=32)
def _pack_once(env: CompiledEnv, options: VecEnvOptions, label: str, x64: bool) -> PackedEnv:
    return PackedEnv(env, options, env.params, label)


def _is_number(value: object) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.size == 1 and not is_key(value) and value.dtype.kind in "biuf"
    return isinstance(value, int | float)


def _signature(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", tree)
