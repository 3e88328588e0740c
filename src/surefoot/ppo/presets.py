"""Tuned settings for well-known tasks."""

from typing import Any, NamedTuple

from surefoot.base.errors import InputError, did_you_mean

DEFAULT_STEPS = 200_000


class Preset(NamedTuple):
    steps: int
    settings: dict[str, Any]


# What most presets were tuned with, where the defaults differ.
_BASE: dict[str, Any] = {
    "normalize_advantages": "minibatch",
    "entropy_weight": 0.0,
    "initial_log_std": 0.0,
    "min_log_std": None,
    "max_log_std": None,
    "stagger_resets": False,
}
_CLASSIC = _BASE | {
    "num_envs": 16,
    "rollout_steps": 128,
    "minibatch_size": 256,
    "learning_rate": 1e-3,
    "learning_rate_schedule": "linear",
}
_CARTPOLE = _CLASSIC | {
    "rollout_steps": 64,
    "epochs": 6,
    "gamma": 0.995,
    "clip_schedule": "linear",
    "entropy_weight": 0.005,
}
_MEMORY = _CLASSIC | {"recurrent": True, "lstm_size": 32, "clip_schedule": "linear"}
_MUJOCO = _BASE | {
    "minibatch_size": 256,
    "learning_rate": 4e-4,
    "learning_rate_schedule": "linear",
    "hidden_sizes": (128, 128),
    "activation": "relu",
    "initial_log_std": -0.5,
}
# After PureJaxRL's settings for MinAtar (Lu et al. 2022).
_MINATAR = _BASE | {
    "num_envs": 64,
    "rollout_steps": 128,
    "minibatch_size": 1024,
    "epochs": 4,
    "learning_rate": 5e-3,
    "learning_rate_schedule": "linear",
    "entropy_weight": 0.01,
    "activation": "relu",
    "normalize_observations": False,
}
# After RL Baselines3 Zoo's settings for Atari (Raffin 2020).
_ATARI = _BASE | {
    "rollout_steps": 128,
    "minibatch_size": 256,
    "epochs": 4,
    "learning_rate": 2.5e-4,
    "learning_rate_schedule": "linear",
    "clip": 0.1,
    "entropy_weight": 0.01,
    "cnn": "nature",
    "hidden_sizes": (),
    "eval_episodes": 8,
    "eval_max_steps": 27_000,
}
_STAGGERED = _BASE | {
    "stagger_resets": True,
    "normalize_advantages": "rollout",
    "minibatch_size": 256,
    "learning_rate_schedule": "linear",
}
_LANDER = _STAGGERED | {
    "num_envs": 16,
    "epochs": 8,
    "learning_rate": 1.5e-3,
    "gamma": 0.999,
    "gae_lambda": 0.98,
    "entropy_weight": 0.005,
    "initial_log_std": -0.25,
}
_BRAX = {"num_envs": 64, "rollout_steps": 64, "minibatch_size": 256, "epochs": 8}

PRESETS = {
    "CartPole-v1": Preset(80_000, _CARTPOLE),
    "Pendulum-v1": Preset(200_000, _CLASSIC | {"gamma": 0.95, "learning_rate": 2e-3}),
    "Acrobot-v1": Preset(500_000, _CLASSIC | {"gae_lambda": 0.94, "epochs": 4}),
    "MountainCar-v0": Preset(
        1_000_000,
        _CLASSIC | {"gamma": 0.995, "epochs": 4, "learning_rate": 2e-3, "entropy_weight": 0.01},
    ),
    "MountainCarContinuous-v0": Preset(150_000, _CLASSIC | {"gamma": 0.999}),
    "LunarLander-v3": Preset(1_000_000, _LANDER),
    "LunarLanderContinuous-v3": Preset(1_000_000, _LANDER),
    "BipedalWalker-v3": Preset(
        1_000_000,
        _STAGGERED
        | {"num_envs": 16, "learning_rate": 5e-4, "gamma": 0.995, "entropy_weight": 0.002}
        | {"critic_sizes": (128, 128), "initial_log_std": -0.25},
    ),
    "HalfCheetah-v5": Preset(
        1_000_000,
        _MUJOCO
        | {"num_envs": 4, "rollout_steps": 512, "minibatch_size": 128, "learning_rate": 5e-4}
        | {"gamma": 0.98, "gae_lambda": 0.9, "activation": "tanh", "initial_log_std": -1.0},
    ),
    "Hopper-v5": Preset(1_000_000, _MUJOCO | {"gamma": 0.995, "gae_lambda": 0.97}),
    "Walker2d-v5": Preset(
        1_000_000,
        _MUJOCO | {"critic_sizes": (256, 256), "activation": "tanh", "initial_log_std": -1.0},
    ),
    "Ant-v5": Preset(
        1_000_000,
        _STAGGERED
        | {"epochs": 6, "learning_rate": 4e-4, "gamma": 0.98, "gae_lambda": 0.9}
        | {"critic_sizes": (128, 128), "initial_log_std": -1.2},
    ),
    "Humanoid-v5": Preset(
        1_500_000,
        _STAGGERED
        | {"rollout_steps": 512, "epochs": 4, "learning_rate": 3e-4, "gamma": 0.98}
        | {"gae_lambda": 0.9, "hidden_sizes": (128, 128), "initial_log_std": -1.0},
    ),
    "Taxi-v4": Preset(
        300_000, _CLASSIC | {"epochs": 4, "learning_rate": 2e-3, "entropy_weight": 0.01}
    ),
    **{
        f"gymnax/{game}-MinAtar": Preset(5_000_000, _MINATAR)
        for game in ("Asterix", "Breakout", "Freeway", "SpaceInvaders")
    },
    "ALE/*": Preset(10_000_000, _ATARI),
    "brax/hopper": Preset(1_000_000, _MUJOCO | _BRAX),
    "brax/halfcheetah": Preset(
        500_000,
        _MUJOCO
        | _BRAX
        | {"learning_rate": 5e-4, "gamma": 0.98, "gae_lambda": 0.9}
        | {"activation": "tanh", "initial_log_std": -1.0},
    ),
    "surefoot/CartPoleNoVel-v0": Preset(200_000, _MEMORY | _CARTPOLE | {"hidden_sizes": (64,)}),
    "surefoot/PendulumNoVel-v0": Preset(400_000, _MEMORY | {"gamma": 0.95, "gae_lambda": 0.9}),
    "surefoot/SparseMaze-v0": Preset(
        1_000_000,
        _CLASSIC
        | {"epochs": 4, "learning_rate_schedule": "constant"}
        | {"entropy_weight": 0.01, "entropy_schedule": "linear"},
    ),
}


def find_preset(env: str) -> Preset:
    if _key(env) not in PRESETS:
        hint = did_you_mean(env, PRESETS) or f" There are presets for {', '.join(PRESETS)}."
        raise InputError(f"There is no preset for {env!r}.{hint} Other tasks use PPOConfig().")
    return PRESETS[_key(env)]


def preset_or_defaults(env: str) -> Preset:
    return PRESETS.get(_key(env), Preset(DEFAULT_STEPS, {}))


def _key(env: str) -> str:
    """An id may come after the module that registers it."""
    env = env.rpartition(":")[2]
    return "ALE/*" if env.startswith("ALE/") or "NoFrameskip-v" in env else env
