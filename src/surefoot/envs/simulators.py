"""Recognising other libraries' ids and live environments, without importing the libraries."""

import re
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from surefoot.base.user_code import load_object
from surefoot.envs.foreign_vectors import EnvPool, SB3VecEnv

ML1_EPISODE_STEPS = 500
_ML1 = "surefoot.envs.metaworld:ML1"
_MAKERS = {
    "gymnax": "surefoot.envs.gymnax_adapter:make",
    "brax": "surefoot.envs.brax_adapter:make",
}


def unregistered_spec(env_id: str) -> EnvSpec | None:
    """For an id such as gymnax/Breakout-MinAtar or brax/hopper, which is in no registry.

    Meta-World's ML1 ids are made here too, as its own are vectors that mix up the two splits.
    """
    if found := re.fullmatch(r"Meta-World/ML1(?:-(train|test))?(?:-([\w-]+-v\d+))?", env_id):
        kwargs = {"split": found[1] or "train"} | ({"env_name": found[2]} if found[2] else {})
        return EnvSpec(env_id, _ML1, max_episode_steps=ML1_EPISODE_STEPS, kwargs=kwargs)
    found = re.fullmatch(r"(\w+)/([\w.-]+)", env_id)
    if found is None or found[1] not in _MAKERS or env_id in gymnasium.registry:
        return None
    return EnvSpec(env_id, _MAKERS[found[1]], kwargs={"name": found[2]})


def is_simulator(spec: EnvSpec) -> bool:
    return spec.entry_point in _MAKERS.values()


def adapt_simulator(env: Any) -> Any:
    """A gymnax or Brax environment, or the pair from `gymnax.make`, as a `CompiledEnv`.

    EnvPool's and Stable-Baselines3's become Gymnasium vectors. Anything else is returned as it is.
    """
    first, *params = env if type(env) is tuple and len(env) == 2 else [env]
    if _is_a(first, "gymnax.environments.environment", "Environment") or _is_a(
        first, "gymnax.wrappers.purerl", "GymnaxWrapper"
    ):
        return load_object("surefoot.envs.gymnax_adapter:GymnaxEnv")(first, *params)
    if _is_a(env, "brax.envs.base", "Env"):
        return load_object("surefoot.envs.brax_adapter:BraxEnv")(env)
    if _is_a(env, "envpool.python.gymnasium_envpool", "GymnasiumEnvPoolMixin"):
        return EnvPool(env)
    if _is_a(env, "stable_baselines3.common.vec_env.base_vec_env", "VecEnv"):
        return SB3VecEnv(env)
    return env


def _is_a(thing: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(thing, getattr(sys.modules[module], name))
