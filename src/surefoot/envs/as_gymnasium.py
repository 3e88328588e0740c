"""A compiled environment behind Gymnasium's interface, and the keys that it is given."""

from dataclasses import dataclass, field
from typing import Any, cast

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array, PyTree
from surefoot.core.devices import Devices, is_sharding
from surefoot.core.philox import SHARDABLE_PHILOX
from surefoot.envs.checks import checked_compiled_reset, checked_outcome
from surefoot.envs.compiled import CompiledEnv, Outcome
from surefoot.envs.observations import MASK_KEY, check_pixels, image_shape, leaf_array
from surefoot.envs.registry import build_compiled
from surefoot.envs.spaces import KeyPath, leaves, unflatten
from surefoot.envs.vec_env import Info

KEY_WORDS = 2
"""How many 32-bit words are drawn for each key."""


class AsGymnasium(gymnasium.Env[Any, Any]):
    """Steps `compiled` one call at a time, on the CPU. The time limit is left to a wrapper."""

    def __init__(self, compiled: CompiledEnv) -> None:
        self.compiled = compiled
        self.observation_space = compiled.observation_space
        self.action_space = compiled.action_space
        self.state: PyTree = None
        self._leaves = dict(leaves(self.observation_space, "observation"))
        self._bright: set[KeyPath] = set()
        self._host = Devices.host()
        self._params = self._host.put(compiled.params)
        self._jitted = _Jitted(id(compiled), compiled)
        if hasattr(compiled, "sample_tasks"):
            self.sample_tasks, self.set_task = self._sample_tasks, self._set_task

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[PyTree, Info]:
        super().reset(seed=seed)
        key = draw_keys(self.np_random, ())
        with self._host.use():
            self.state, observation, mask = self._jitted.reset(key, self._params)
        return self._to_numpy(observation), _info(None, mask)

    def step(self, action: PyTree) -> tuple[PyTree, float, bool, bool, Info]:
        key = draw_keys(self.np_random, ())
        with self._host.use():
            outcome, mask = self._jitted.step(key, self.state, action, self._params)
        self.state = outcome.state
        return (
            self._to_numpy(outcome.observation),
            float(np.asarray(outcome.reward)),
            bool(np.asarray(outcome.terminated)),
            bool(np.asarray(outcome.truncated)),
            _info(outcome.info, mask),
        )

    def _sample_tasks(self, count: int) -> object:
        return self.compiled.sample_tasks(count, self.np_random)  # type: ignore[attr-defined]

    def _set_task(self, task: object) -> None:
        self._params = self._host.put(self.compiled.task_params(task))

    def _to_numpy(self, observation: PyTree) -> PyTree:
        def convert(path: KeyPath) -> object:
            space = self._leaves[path]
            array = leaf_array(observation, path)
            if isinstance(space, gymnasium.spaces.Box) and image_shape(space):
                check_pixels(array, path, space, self._bright)
            array = np.array(array, space.dtype)
            return array[()] if isinstance(space, gymnasium.spaces.Discrete) else array

        return unflatten(self.observation_space, convert)


def make(compiled: str, **kwargs: object) -> AsGymnasium:
    """The entry point of the `surefoot/` ids. Equal arguments share their compiled code."""
    return AsGymnasium(build_compiled(compiled, **kwargs))


def draw_keys(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """The raw data of JAX keys, for `as_key`."""
    return rng.integers(2**32, size=(*shape, KEY_WORDS), dtype=np.uint32)


def as_key(env: CompiledEnv, data: Array) -> jax.Array:
    """A key of the PRNG implementation that `env` asks for, from the raw data of one key."""
    try:
        words = jax.random.key_dtype(env.generator).itemsize // 4
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{type(env).__name__}.generator={env.generator!r} must name one of JAX's PRNG "
            f"implementations. Try generator='threefry2x32'. JAX says: {error}"
        ) from None
    bits = jnp.asarray(data)
    if words != KEY_WORDS:
        seed = jax.random.wrap_key_data(bits, impl="threefry2x32")
        bits = jax.random.bits(seed, (words,), "uint32")
    if env.generator == "philox4x32" and is_sharding():
        return jax.random.wrap_key_data(bits, impl=cast(str, SHARDABLE_PHILOX))
    return jax.random.wrap_key_data(bits, impl=env.generator)


@dataclass(frozen=True)
class _Jitted:
    """An environment's functions, compiled once for each instance, as it need not be hashable."""

    identity: int
    env: CompiledEnv = field(compare=False)

    @jax.jit(static_argnums=0)
    def reset(self, key: Array, params: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        result = self.env.reset(as_key(self.env, key), params)
        state, observation = checked_compiled_reset(self.env, result)
        return state, observation, self.env.action_masks(state, params)

    @jax.jit(static_argnums=0)
    def step(
        self, key: Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[Outcome, PyTree]:
        result = self.env.step(as_key(self.env, key), state, action, params)
        outcome = checked_outcome(self.env, result)
        return outcome, self.env.action_masks(outcome.state, params)


def _info(info: PyTree, mask: PyTree) -> Info:
    entries = dict(info or {})
    if mask is not None:
        entries[MASK_KEY] = mask
    return jax.tree.map(lambda array: np.asarray(array)[()], entries)
