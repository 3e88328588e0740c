"""Converting a Stable-Baselines3 MLP policy to a `Policy`."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal, cast

import numpy as np
from gymnasium import Space
from gymnasium.spaces import MultiBinary

from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path, wrap_read_error
from surefoot.core.layers import ACTIVATIONS, Dense
from surefoot.core.networks import ActorCritic, Head
from surefoot.core.statistics import RunningMeanStd
from surefoot.core.trees import to_arrays
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.make import make_vec_env
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.ppo.agent import Agent, create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.policy import Policy
from surefoot.ppo.sb3_archive import PARSE_ERRORS, Archive, read_archive, read_space

Activation = Literal["tanh", "relu", "elu", "silu"]
_MLP_WEIGHT = re.compile(
    r"log_std|(mlp_extractor\.(policy|value)_net\.\d+|action_net|value_net)\.(weight|bias)"
)
_SAVE_STATISTICS = "np.savez('stats.npz', **vars(vec_normalize.obs_rms))"


def import_sb3(
    path: StrPath,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    statistics: StrPath | bool | None = None,
) -> Policy:
    """The policy in a zip that PPO, A2C or MaskablePPO saved with an MLP. Nothing in it is run.

    Args:
        path: The zip file.
        env: The environment to take the spaces from. Only a Dict observation needs it.
        env_kwargs: Keyword arguments for making `env`.
        statistics: For a policy trained under `VecNormalize`, an `.npz` file with the
            observations' `mean` and `var`; or False if only rewards were normalised.
    """
    archive = read_archive(user_path(path))
    actor = _layers(archive, "policy", "action_net")
    critic = _layers(archive, "value", "value_net")
    moments = _read_statistics(archive, statistics)
    config = PPOConfig(
        hidden_sizes=tuple(len(layer.bias) for layer in actor[:-1]),
        critic_sizes=tuple(len(layer.bias) for layer in critic[:-1]),
        activation=_activation(archive),
        normalize_observations=moments is not None,
        rescale_actions=False,
    )
    if config.critic_sizes == config.hidden_sizes:
        config = dataclasses.replace(config, critic_sizes=())
    masked = "maskable" in str(archive.data.get("policy_class", {}).get("__module__"))
    spec = AgentSpec.of(*_spaces(archive, env, env_kwargs), config, masked=masked)
    if isinstance(spec.actions.space, MultiBinary) and not masked:
        # SB3 has one logit a bit. Ours has one for each value, and that of 0 can stay 0.
        weight, bias = actor[-1]
        actor[-1] = Dense(
            _interleave_zeros(np.asarray(weight)), _interleave_zeros(np.asarray(bias))
        )

    template = create_agent(spec, np.random.default_rng(0))
    assert isinstance(template.network, ActorCritic)
    network = ActorCritic(
        _with_layers(template.network.actor, actor), _with_layers(template.network.critic, critic)
    )
    log_std = _log_std(archive) if "log_std" in archive.weights else template.log_std
    agent = dataclasses.replace(template, network=network, log_std=log_std, moments=moments)
    if spec.observations.image_parts or _shapes(agent) != _shapes(template):
        raise InputError(
            f"The weights or statistics do not fit an MLP from {spec.observations.space} to "
            f"{spec.actions.space}. Images cannot be imported."
        )
    return Policy(agent)


def _interleave_zeros(rows: np.ndarray) -> np.ndarray:
    return np.stack([0 * rows, rows], axis=1).reshape(-1, *rows.shape[1:])


def _with_layers(head: Head, layers: list[Dense]) -> Head:
    assert head.trunk is not None
    return Head(dataclasses.replace(head.trunk, layers=tuple(layers[:-1])), layers[-1])


def _shapes(agent: Agent) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in to_arrays(agent, "policy").items()}


def _layers(archive: Archive, net: str, head: str) -> list[Dense]:
    """The hidden layers of the `net` network, and then its output layer, `head`."""
    weights = archive.weights
    if other := next((name for name in weights if not _MLP_WEIGHT.fullmatch(name)), None):
        raise InputError(
            f"Only the MLP policies of PPO and A2C can be imported, and this one has weights "
            f"named {other}."
        )
    found = (re.fullmatch(rf"(mlp_extractor\.{net}_net\.(\d+))\.weight", name) for name in weights)
    names = [match[1] for match in sorted(filter(None, found), key=lambda match: int(match[2]))]
    if not names or f"{head}.weight" not in weights:
        raise InputError(f"The {net} network has no hidden layer, and Surefoot's needs one.")
    return [Dense(weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in (*names, head)]


def _activation(archive: Archive) -> Activation:
    settings = archive.data.get("policy_kwargs") or {}
    extractor = str(settings.get("features_extractor_class", "FlattenExtractor"))
    is_squashed = str(settings.get("squash_output")) == "True"
    if is_squashed or not re.search("(Flatten|Combined)Extractor", extractor):
        raise InputError(
            "A policy with squash_output or its own features extractor cannot be imported."
        )
    name = re.findall(r"\w+", str(settings.get("activation_fn", "Tanh")))[-1]
    if name.lower() not in ACTIVATIONS:
        raise InputError(f"The activation {name} must be one of {', '.join(ACTIVATIONS)}.")
    return cast(Activation, name.lower())


def _log_std(archive: Archive) -> np.ndarray:
    log_std = archive.weights["log_std"]
    if log_std.ndim == 1:
        return log_std
    log_message(
        "This policy explored with gSDE. Its deterministic actions carry over; its noise does not."
    )
    return np.resize(log_std.mean(axis=0), len(archive.weights["action_net.bias"]))


def _spaces(
    archive: Archive, env: EnvLike | None, env_kwargs: Mapping[str, Any] | None
) -> tuple[Space[Any], Space[Any]]:
    if env is None:
        return read_space(archive.data, "observation"), read_space(archive.data, "action")
    options = VecEnvOptions(rescale_actions=False, action_masks=False)
    with contextlib.closing(
        make_vec_env(EnvFactory.of(env, env_kwargs), range(1), options)
    ) as envs:
        return envs.observations.space, envs.actions.space


def _read_statistics(archive: Archive, source: StrPath | bool | None) -> RunningMeanStd | None:
    if source is None and archive.data.get("_last_original_obs") is not None:
        raise InputError(
            "This policy was trained under VecNormalize, whose statistics are in a pickle that "
            f"Surefoot does not open. Save them with {_SAVE_STATISTICS} and pass --statistics "
            "stats.npz; or, if only rewards were normalised, --raw-observations (statistics=False)."
        )
    if source is None or isinstance(source, bool):
        return None
    with wrap_read_error(source):
        file = user_path(source).open("rb")
    try:
        with file, np.load(file) as saved:
            arrays = saved.get("count", 1e6), saved["mean"].ravel(), saved["var"].ravel()
        moments = RunningMeanStd(*(np.asarray(array, np.float32) for array in arrays))
        if not (np.isfinite(moments.mean).all() and (moments.variance >= 0).all()):
            raise ValueError("they must be finite, and no variance negative")
    except (*PARSE_ERRORS, KeyError) as error:
        raise InputError(
            f"Cannot read mean and var from {source}: {error}. Make it with {_SAVE_STATISTICS}."
        ) from None
    return moments
