"""gymnax's environments as compiled ones. Both its 0.0.9 and its 1.x interface are read."""

import dataclasses
from typing import Any

import gymnasium
import jax
import numpy as np

from surefoot.base.checks import require
from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.extras import import_extra
from surefoot.core.arrays import PyTree
from surefoot.envs.compiled import CompiledEnv, Outcome

NO_LIMIT = 2**31 - 1
_TERMINATED = "terminated"


def make(name: str, max_episode_steps: int | None = None, **kwargs: Any) -> "GymnaxEnv":
    """`kwargs` are fields of the environment's `EnvParams`, or arguments of its constructor."""
    gymnax = import_extra("gymnax", extra="gymnax", purpose=f"gymnax/{name}")
    if name not in (known := gymnax.registered_envs):
        hint = did_you_mean(name, known) or f" It has {', '.join(known)}."
        raise InputError(f"gymnax has no environment {name!r}.{hint}")
    env, params = gymnax.make(name)
    fields = [field.name for field in dataclasses.fields(params)]
    if arguments := {key: value for key, value in kwargs.items() if key not in fields}:
        try:
            env, params = gymnax.make(name, **arguments)
        except TypeError as error:
            raise InputError(
                f"gymnax/{name} cannot be made with {arguments}: {error}. The fields of its "
                f"params are {', '.join(fields)}."
            ) from None
    changes = {key: value for key, value in kwargs.items() if key in fields}
    for key, value in changes.items():
        default = getattr(params, key)
        if np.asarray(default).dtype.kind in "biuf":
            fits = np.asarray(value).dtype.kind in "biuf" and np.shape(value) == np.shape(default)
            require(fits, key, value, f"be numbers of shape {np.shape(default)}", default)
            changes[key] = np.asarray(value) if np.ndim(value) else value
    if max_episode_steps is not None:
        changes["max_steps_in_episode"] = NO_LIMIT if max_episode_steps == -1 else max_episode_steps
    return GymnaxEnv(env, params.replace(**changes))


class GymnaxEnv(CompiledEnv):
    """`env` may be inside gymnax's wrappers. It keeps its own time limit, from `params`."""

    def __init__(self, env: Any, params: PyTree = None) -> None:
        self.env, self.params = _without_autoreset(env), params or env.default_params
        self.label = f"gymnax/{env.name}"
        if env.reset_env.__module__.startswith("gymnax."):  # They use no sampler that it lacks.
            self.generator = "philox4x32"
        key = jax.eval_shape(lambda: jax.random.key(0))
        observation, state = jax.eval_shape(self.env.reset, key, self.params)
        self.observation_space = _space(env.observation_space(self.params), observation)
        self.action_space = _space(env.action_space(self.params))
        action = self.action_space.sample()
        self._later_state = jax.eval_shape(self.step, key, state, action, self.params).state

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        observation, state = self.env.reset(key, params)
        # Some start a sum at the integer 0, and add floats to it.
        return jax.tree.map(_cast_like, state, self._later_state), observation

    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        observation, state, reward, *flags, info = self.env.step(key, state, action, params)
        terminated = flags[0] if len(flags) == 2 else info[_TERMINATED]
        return Outcome(state, observation, reward, terminated, flags[-1] & ~terminated, info)


class _NoAutoreset:
    """gymnax's `step` builds a reset state at every step, and hides the last observation."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_env"), name)

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, ...]:
        env = self._env
        observation, after, reward, done, info = env.step_env(key, state, action, params)
        if hasattr(env, "is_truncated"):
            truncated = env.is_truncated(after, params)
            more = {_TERMINATED: done, "truncated": truncated, "final_observation": observation}
            return observation, after, reward, done, truncated, info | more
        # Here `done` includes the time limit, so ask again without one. XLA merges the two steps.
        terminated = done
        if hasattr(params, "max_steps_in_episode"):
            unlimited = params.replace(max_steps_in_episode=NO_LIMIT)
            terminated = done & env.step_env(key, state, action, unlimited)[3]
        return observation, after, reward, done, info | {_TERMINATED: terminated}


def _cast_like(x: PyTree, like: jax.ShapeDtypeStruct) -> PyTree:
    return x if getattr(x, "dtype", None) == like.dtype else jax.numpy.asarray(x, like.dtype)


def _without_autoreset(env: Any) -> Any:
    """A copy of any wrappers, around the same innermost environment."""
    if "_env" not in vars(env):
        return _NoAutoreset(env)
    wrapper = object.__new__(type(env))  # `copy` would recurse in the wrapper's `__getattr__`.
    vars(wrapper).update(vars(env), _env=_without_autoreset(env._env))
    return wrapper


def _space(space: Any, example: PyTree = None) -> gymnasium.Space[Any]:
    """Where an observation space declares another shape than `example` has, that one counts."""
    spaces = gymnasium.spaces
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        shape, dtype = tuple(np.atleast_1d(space.shape).astype(int).tolist()), np.dtype(space.dtype)
        if example is not None and example.shape != shape:
            return spaces.Box(-np.inf, np.inf, example.shape, np.float32)
        low, high = (np.broadcast_to(np.asarray(x, dtype), shape) for x in (space.low, space.high))
        return spaces.Box(low, high, shape, dtype.type)
    if isinstance(space.spaces, dict):
        return spaces.Dict({name: _space(part) for name, part in space.spaces.items()})
    return spaces.Tuple([_space(part) for part in space.spaces])
