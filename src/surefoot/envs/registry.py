"""Surefoot's Gymnasium ids, and which ids have a compiled twin."""

import inspect
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from surefoot.base.checks import whole_number
from surefoot.base.user_code import load_object
from surefoot.envs.compiled import CompiledEnv

_ENTRY_POINT = "surefoot.envs.as_gymnasium:make"

# Class name: (module, time limit). Each is registered as surefoot/<name>-v0.
_OURS = {
    "CartPole": ("classic", 500),
    "Pendulum": ("classic", 200),
    "Acrobot": ("classic", 500),
    "MountainCar": ("classic", 200),
    "MountainCarContinuous": ("classic", 999),
    "CartPoleNoVel": ("challenges", 500),
    "PendulumNoVel": ("challenges", 200),
    "SparsePendulum": ("challenges", 200),
    "SparseMaze": ("challenges", 150),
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
_TWINS = {
    f"gymnasium.envs.classic_control.{original}": f"surefoot.envs.classic:{twin}"
    for original, twin in {
        "cartpole:CartPoleEnv": "CartPole",
        "pendulum:PendulumEnv": "Pendulum",
        "acrobot:AcrobotEnv": "Acrobot",
        "mountain_car:MountainCarEnv": "MountainCar",
        "continuous_mountain_car:Continuous_MountainCarEnv": "MountainCarContinuous",
    }.items()
}


def register_compiled(name: str, compiled: str, limit: int | None = None) -> None:
    """Register the `CompiledEnv` named `compiled` as surefoot/<name>-v0."""
    env_id, kwargs = f"surefoot/{name}-v0", {"compiled": compiled}
    if env_id not in gymnasium.registry:
        gymnasium.register(env_id, _ENTRY_POINT, max_episode_steps=limit, kwargs=kwargs)


def register_environments() -> None:
    for name, (module, limit) in _OURS.items():
        register_compiled(name, f"surefoot.envs.{module}:{name}", limit)
    for name in _MUJOCO:
        if f"surefoot/{name}-v0" not in gymnasium.registry:
            entry_point = f"surefoot.envs.locomotion:{name}"
            gymnasium.register(f"surefoot/{name}-v0", entry_point, max_episode_steps=100)


def find_jax_port(spec: EnvSpec, kwargs: dict[str, Any]) -> CompiledEnv | None:
    """The compiled equal of `gymnasium.make(spec, **kwargs)`, if there is one."""
    kwargs = spec.kwargs | kwargs
    limit = kwargs.pop("max_episode_steps", None) or spec.max_episode_steps
    entry_point = str(spec.entry_point)
    name = kwargs.pop("compiled") if entry_point == _ENTRY_POINT else _TWINS.get(entry_point)
    if name is None or spec.additional_wrappers:
        return None
    build = load_object(name)
    if limit not in (None, -1):
        limit = whole_number("max_episode_steps", limit, least=1)
    if not kwargs.keys() <= inspect.signature(build).parameters.keys():
        return None
    twin: CompiledEnv = build(**kwargs)
    twin.max_episode_steps = None if limit == -1 else limit
    return twin
