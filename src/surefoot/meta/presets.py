"""Tuned settings for the built-in families."""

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

PRESETS = {
    "navigation": Preset(200, {}),
    "corners": Preset(200, {}),
    "cheetah-direction": Preset(1248, _LOCOMOTION),
    "cheetah-velocity": Preset(200, {}),
    "ant-direction": Preset(200, {}),
}
_BY_ID = {FAMILIES[name]: preset for name, preset in PRESETS.items()}


def find_preset(family: str) -> Preset:
    if family not in PRESETS | _BY_ID:
        hint = did_you_mean(family, PRESETS) or f" There are presets for {', '.join(PRESETS)}."
        raise InputError(f"There is no preset for {family!r}.{hint} Others use MetaConfig().")
    return preset_or_defaults(family)


def preset_or_defaults(family: str) -> Preset:
    return (PRESETS | _BY_ID).get(family, Preset(DEFAULT_ITERATIONS, {}))
