"""Brax's environments as compiled ones."""

import copy
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.extras import import_extra
from surefoot.core.arrays import PyTree
from surefoot.envs.compiled import CompiledEnv, Outcome

EPISODE_LENGTH = 1000
"""Brax's own default."""


def make(name: str, max_episode_steps: int | None = None, **kwargs: object) -> "BraxEnv":
    """`kwargs` go to the environment's constructor, such as `backend="mjx"`."""
    envs = import_extra("brax.envs", extra="brax", purpose=f"brax/{name}")
    if name not in (known := envs._envs):
        hint = did_you_mean(name, known) or f" It has {', '.join(known)}."
        raise InputError(f"Brax has no environment {name!r}.{hint}")
    try:
        env = BraxEnv(envs.get_environment(name, **kwargs))
    except (TypeError, ValueError) as error:
        if not kwargs:
            raise
        raise InputError(f"brax/{name} cannot be made with {kwargs}: {error}") from None
    if max_episode_steps is not None:
        env.max_episode_steps = None if max_episode_steps == -1 else max_episode_steps
    return env


class BraxEnv(CompiledEnv):
    """`env` may be inside Brax's wrappers, as `brax.envs.create` leaves it."""

    def __init__(self, env: Any) -> None:
        from brax import envs

        self.env, kind = _without_autoreset(env), type(env.unwrapped)
        names = (f"brax/{name}" for name, known in envs._envs.items() if known is kind)
        self.label = next(names, kind.__name__)
        first = jax.eval_shape(self.env.reset, np.zeros(2, np.uint32))
        self.observation_space = _space(first.obs)
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)
        self.max_episode_steps = None if "truncation" in first.info else EPISODE_LENGTH

    def reset(self, key: jax.Array, params: None) -> tuple[PyTree, PyTree]:
        state = self.env.reset(jax.random.key_data(key))
        return state, state.obs

    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: None) -> Outcome:
        state = self.env.step(state, action)
        truncated = state.info.get("truncation", 0) > 0
        terminated = (state.done > 0) > truncated
        return Outcome(state, state.obs, state.reward, terminated, truncated, dict(state.metrics))


def _without_autoreset(env: Any) -> Any:
    """Brax's autoreset hides the last observation, and always returns to the same first state."""
    from brax import envs
    from brax.envs.wrappers import training

    if isinstance(env, training.VmapWrapper | training.DomainRandomizationVmapWrapper):
        raise InputError(
            f"The Brax environment is already batched, by a {type(env).__name__}. Pass a single "
            "one, and set the number of copies with num_envs."
        )
    if not isinstance(env, envs.Wrapper):
        return env
    inner = _without_autoreset(env.env)
    if isinstance(env, training.AutoResetWrapper):
        return inner
    wrapper = copy.copy(env)
    wrapper.env = inner
    return wrapper


def _space(observation: PyTree) -> spaces.Space[Any]:
    if isinstance(observation, dict):
        return spaces.Dict({name: _space(part) for name, part in observation.items()})
    return spaces.Box(-np.inf, np.inf, observation.shape, np.float32)
