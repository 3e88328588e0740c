"""Recognising the ids and the live environments of gymnax and Brax, without importing either."""

import re
import sys
from typing import Any

from gymnasium.envs.registration import EnvSpec

from surefoot.base.user_code import load_object

_MAKERS = {
    "gymnax": "surefoot.envs.gymnax_adapter:make",
    "brax": "surefoot.envs.brax_adapter:make",
}


def simulator_spec(env_id: str) -> EnvSpec | None:
    """For an id such as gymnax/Breakout-MinAtar or brax/hopper. It is in no registry."""
    found = re.fullmatch(r"(\w+)/([\w.-]+)", env_id)
    if found is None or found[1] not in _MAKERS:
        return None
    return EnvSpec(env_id, _MAKERS[found[1]], kwargs={"name": found[2]})


def is_simulator(spec: EnvSpec) -> bool:
    return spec.entry_point in _MAKERS.values()


def adapt_simulator(env: Any) -> Any:
    """A gymnax or Brax environment, or the pair from `gymnax.make`, as a `CompiledEnv`.

    Anything else is returned as it is.
    """
    first, *params = env if type(env) is tuple and len(env) == 2 else [env]
    if _is_a(first, "gymnax.environments.environment", "Environment") or _is_a(
        first, "gymnax.wrappers.purerl", "GymnaxWrapper"
    ):
        return load_object("surefoot.envs.gymnax_adapter:GymnaxEnv")(first, *params)
    if _is_a(env, "brax.envs.base", "Env"):
        return load_object("surefoot.envs.brax_adapter:BraxEnv")(env)
    return env


def _is_a(thing: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(thing, getattr(sys.modules[module], name))
