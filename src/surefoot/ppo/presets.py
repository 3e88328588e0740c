"""Tuned settings for well-known tasks."""

from typing import Any, NamedTuple

from surefoot.base.errors import InputError, did_you_mean

DEFAULT_STEPS = 200_000


class Preset(NamedTuple):
    steps: int
    settings: dict[str, Any]


PRESETS: dict[str, Preset] = {
    "CartPole-v1": Preset(
        60_000,
        dict(
            num_envs=16,
            rollout_steps=64,
            minibatch_size=256,
            epochs=10,
            learning_rate=1e-3,
            learning_rate_schedule="linear",
            gamma=0.98,
            gae_lambda=0.8,
        ),
    ),
}


def find_preset(env: str) -> Preset:
    if env not in PRESETS:
        hint = did_you_mean(env, PRESETS) or f" There are presets for {', '.join(PRESETS)}."
        raise InputError(f"There is no preset for {env!r}.{hint} Other tasks use PPOConfig().")
    return PRESETS[env]


def preset_or_defaults(env: str) -> Preset:
    return PRESETS.get(env, Preset(DEFAULT_STEPS, {}))
