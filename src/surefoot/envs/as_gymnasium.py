"""A compiled environment played as an ordinary Gymnasium one."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import gymnasium
import jax
import numpy as np

from surefoot.base.user_code import load_object
from surefoot.envs.compiled import CompiledEnv, Outcome
from surefoot.envs.masks import INFO_KEY
from surefoot.envs.spaces import get_leaf, leaves, unflatten


class AsGymnasium(gymnasium.Env[Any, Any]):
    """Steps `compiled` one call at a time. The time limit is left to a wrapper."""

    def __init__(self, compiled: CompiledEnv) -> None:
        self.compiled = compiled
        self.observation_space = compiled.observation_space
        self.action_space = compiled.action_space
        self.state: Any = None
        self._parts = dict(leaves(self.observation_space, "observation"))
        self._params = jax.device_put(compiled.params)
        if hasattr(compiled, "sample_tasks"):
            self.sample_tasks, self.set_task = self._sample_tasks, self._set_task

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, observation, mask = _reset(_Static(self.compiled), self._key(), self._params)
        return self._observation(observation), _info(None, mask)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        outcome, mask = _step(_Static(self.compiled), self._key(), self.state, action, self._params)
        self.state = outcome.state
        return (
            self._observation(outcome.observation),
            float(np.asarray(outcome.reward)),
            bool(np.asarray(outcome.terminated)),
            bool(np.asarray(outcome.truncated)),
            _info(outcome.info, mask),
        )

    def _sample_tasks(self, count: int) -> Any:
        return self.compiled.sample_tasks(count, self.np_random)  # type: ignore[attr-defined]

    def _set_task(self, task: Any) -> None:
        self._params = jax.device_put(self.compiled.task_params(task))

    def _key(self) -> np.ndarray:
        return draw_keys(self.np_random, ())

    def _observation(self, observation: Any) -> Any:
        def convert(path: Any) -> Any:
            part = self._parts[path]
            array = np.array(get_leaf(observation, path), part.dtype)
            return array[()] if isinstance(part, gymnasium.spaces.Discrete) else array

        return unflatten(self.observation_space, convert)


def make(compiled: str, **kwargs: Any) -> AsGymnasium:
    """The entry point of the `surefoot/` ids."""
    shareable = all(isinstance(value, Hashable) for value in kwargs.values())
    return AsGymnasium((_built if shareable else _built.__wrapped__)(compiled, **kwargs))


@lru_cache(maxsize=32)
def _built(name: str, **kwargs: Any) -> CompiledEnv:
    env: CompiledEnv = load_object(name)(**kwargs)
    return env


def draw_keys(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """The raw data of JAX keys, for `as_key`."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def as_key(env: CompiledEnv, data: Any) -> Any:
    return jax.random.wrap_key_data(data, impl=env.generator)


class _Static:
    """An environment compared by identity, so that all views of it share their compiled code."""

    def __init__(self, env: CompiledEnv) -> None:
        self.env = env

    def __hash__(self) -> int:
        return id(self.env)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and other.env is self.env


@jax.jit(static_argnums=0)
def _reset(static: _Static, key: Any, params: Any) -> tuple[Any, Any, Any]:
    env = static.env
    state, observation = env.reset(as_key(env, key), params)
    return state, observation, env.action_masks(state, params)


@jax.jit(static_argnums=0)
def _step(static: _Static, key: Any, state: Any, action: Any, params: Any) -> tuple[Outcome, Any]:
    env = static.env
    outcome = Outcome(*env.step(as_key(env, key), state, action, params))
    return outcome, env.action_masks(outcome.state, params)


def _info(info: Any, mask: Any) -> dict[str, Any]:
    entries = dict(info or {}) | ({} if mask is None else {INFO_KEY: mask})
    return dict(jax.tree.map(lambda array: np.asarray(array)[()], entries))
