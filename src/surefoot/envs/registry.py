"""Surefoot's Gymnasium ids, and which of Gymnasium's tasks have a JAX implementation."""

import inspect
from collections.abc import Hashable, Mapping
from functools import lru_cache

import gymnasium
from gymnasium.envs.registration import EnvSpec

from surefoot.base.checks import whole_number
from surefoot.base.errors import InputError
from surefoot.base.user_code import load_object
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.simulators import is_simulator

_ENTRY_POINT = "surefoot.envs.as_gymnasium:make"

# Class name: (module, time limit). Each is registered as surefoot/<name>-v0.
_COMPILED = {
    "CartPole": ("classic", 500),
    "Pendulum": ("classic", 200),
    "Acrobot": ("classic", 500),
    "MountainCar": ("classic", 200),
    "MountainCarContinuous": ("classic", 999),
    "CartPoleNoVel": ("pomdp", 500),
    "PendulumNoVel": ("pomdp", 200),
    "SparsePendulum": ("sparse", 200),
    "SparseMaze": ("sparse", 150),
    "Navigation": ("navigation", 100),
    "Corners": ("navigation", 100),
}
_MUJOCO = ("CheetahDirection", "CheetahVelocity", "AntDirection")

FAMILIES = {
    "navigation": "surefoot/Navigation-v0",
    "corners": "surefoot/Corners-v0",
    "cheetah-direction": "surefoot/CheetahDirection-v0",
    "cheetah-velocity": "surefoot/CheetahVelocity-v0",
    "ant-direction": "surefoot/AntDirection-v0",
}
"""The built-in task families, by their short names."""

# By entry point, not by id: someone may have registered their own class under a classic id.
_JAX_PORTS = {
    f"gymnasium.envs.classic_control.{original}": f"surefoot.envs.classic:{port}"
    for original, port in {
        "cartpole:CartPoleEnv": "CartPole",
        "pendulum:PendulumEnv": "Pendulum",
        "acrobot:AcrobotEnv": "Acrobot",
        "mountain_car:MountainCarEnv": "MountainCar",
        "continuous_mountain_car:Continuous_MountainCarEnv": "MountainCarContinuous",
    }.items()
}


def register_compiled(name: str, compiled: str, limit: int | None = None) -> None:
    """Register the `CompiledEnv` named `compiled` as surefoot/<name>-v0."""
    env_id = f"surefoot/{name}-v0"
    if env_id not in gymnasium.registry:
        kwargs = {"compiled": compiled}
        gymnasium.register(env_id, _ENTRY_POINT, max_episode_steps=limit, kwargs=kwargs)


def register_environments() -> None:
    for name, (module, limit) in _COMPILED.items():
        register_compiled(name, f"surefoot.envs.{module}:{name}", limit)
    for name in _MUJOCO:
        if f"surefoot/{name}-v0" not in gymnasium.registry:
            entry_point = f"surefoot.envs.locomotion:{name}"
            gymnasium.register(f"surefoot/{name}-v0", entry_point, max_episode_steps=100)


def checked_time_limit(limit: object) -> int | None:
    """A user's `max_episode_steps`. As in Gymnasium, None is the id's own and -1 is no limit."""
    if limit is None:
        return None
    return -1 if limit == -1 else whole_number("max_episode_steps", limit, least=1)


def is_ported(spec: EnvSpec) -> bool:
    """Whether it is one of Gymnasium's own tasks, of which Surefoot has a JAX implementation."""
    return str(spec.entry_point) in _JAX_PORTS


def find_jax_port(spec: EnvSpec, kwargs: Mapping[str, object]) -> CompiledEnv | None:
    """The JAX implementation of `gymnasium.make(spec, **kwargs)`, if there is one."""
    arguments = {**spec.kwargs, **kwargs}
    limit = arguments.pop("max_episode_steps", None) or spec.max_episode_steps
    entry_point = str(spec.entry_point)
    if is_simulator(spec):
        if "name" in kwargs:
            raise InputError(f"{spec.id} takes no argument 'name'. Its id gives that.")
        return build_compiled(entry_point, max_episode_steps=checked_time_limit(limit), **arguments)
    name = arguments.pop("compiled") if entry_point == _ENTRY_POINT else _JAX_PORTS.get(entry_point)
    if name is None or spec.additional_wrappers:
        return None
    limit = checked_time_limit(limit)
    if not arguments.keys() <= inspect.signature(load_object(name)).parameters.keys():
        return None
    return build_compiled(name, limit or -1, **arguments)


def build_compiled(constructor: str, limit: int | None = None, /, **kwargs: object) -> CompiledEnv:
    """Equal arguments give the same instance, and so share what is traced and compiled for it."""
    cacheable = all(isinstance(value, Hashable) for value in kwargs.values())
    return (_build if cacheable else _build.__wrapped__)(constructor, limit, **kwargs)


@lru_cache(maxsize=32, typed=True)
def _build(constructor: str, limit: int | None, /, **kwargs: object) -> CompiledEnv:
    env: CompiledEnv = load_object(constructor)(**kwargs)
    if limit is not None:
        env.max_episode_steps = None if limit == -1 else limit
    return env
