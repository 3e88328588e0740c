"""Tuned settings for the built-in families, and for Meta-World's reach."""

from typing import Any, NamedTuple

from surefoot.base.errors import InputError, did_you_mean
from surefoot.envs.registry import FAMILIES

DEFAULT_ITERATIONS = 200


class Preset(NamedTuple):
    iterations: int
    settings: dict[str, Any]


_LEARNED_RATES = {"meta_sgd": True, "learning_rate_schedule": "linear"}
_LOCOMOTION = _LEARNED_RATES | {
    "tasks": 4,
    "episodes": 10,
    "epochs": 10,
    "gamma": 0.95,
    "initial_log_std": -0.5,
    "min_log_std": -1.2,
    "eval_tasks": 4,
}

_PLANE = _LEARNED_RATES | {
    "inner_steps": 2,
    "loss_every_step": True,
    "hidden_sizes": (32, 32),
    "learning_rate": 2e-3,
    "meta_sgd_speed": 10,
}
_ANT = {"tasks": 2, "initial_log_std": -1.2, "min_log_std": -1.5, "gae_lambda": 0.8}
_REACH = _LEARNED_RATES | {
    "tasks": 5,
    "episodes": 4,
    "epochs": 10,
    "learning_rate": 4e-3,
    "meta_sgd_speed": 3,
    "gamma": 0.9,
    "gae_lambda": 0.5,
    "hidden_sizes": (32, 32),
    "initial_log_std": -0.5,
    "min_log_std": -1.2,
    "normalize_observations": False,  # Many entries move by micrometres, which it would magnify.
    "eval_tasks": 5,
}

# A large kl_weight keeps the unadapted policy exploring, which the first update depends on.
PRESETS = {
    "navigation": Preset(160, _PLANE | {"kl_weight": 2, "gae_lambda": 0.5, "max_kl": 0.2}),
    "corners": Preset(84, _PLANE | {"tasks": 8, "kl_weight": 0.5, "gamma": 0.95}),
    "cheetah-direction": Preset(1248, _LOCOMOTION),
    "cheetah-velocity": Preset(
        1248, _LOCOMOTION | {"tasks": 8, "episodes": 5, "min_log_std": -1.5}
    ),
    "ant-direction": Preset(748, _LOCOMOTION | _ANT | {"meta_sgd_speed": 3}),
    "Meta-World/ML1-reach-v3": Preset(40, _REACH),
}
_BY_ID = {env_id: PRESETS[name] for name, env_id in FAMILIES.items()}


def find_preset(family: str) -> Preset:
    if family not in PRESETS | _BY_ID:
        hint = did_you_mean(family, PRESETS) or f" There are presets for {', '.join(PRESETS)}."
        raise InputError(f"There is no preset for {family!r}.{hint} Others use MetaConfig().")
    return preset_or_defaults(family)


def preset_or_defaults(family: str) -> Preset:
    return (PRESETS | _BY_ID).get(family, Preset(DEFAULT_ITERATIONS, {}))
