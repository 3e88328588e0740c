"""Turning a Stable-Baselines3 MLP policy into one of ours."""

import contextlib
import dataclasses
import re
import zipfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import MultiBinary

from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.core.layers import ACTIVATIONS, Dense
from surefoot.core.statistics import RunningMeanStd
from surefoot.core.trees import to_arrays
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.make import make_vec_env
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.ppo.agent import create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.exchange.sb3_archive import Archive, read_archive, read_space
from surefoot.ppo.policy import Policy

_MLP_WEIGHT = re.compile(
    r"log_std|(mlp_extractor\.(policy|value)_net\.\d+|action_net|value_net)\.(weight|bias)"
)
_SAVE_STATISTICS = "np.savez('stats.npz', **vars(vec_normalize.obs_rms))"


def import_sb3(
    path: str | PathLike[str],
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    statistics: str | PathLike[str] | bool | None = None,
) -> Policy:
    """The policy in a zip that PPO, A2C or MaskablePPO saved with an MLP. Nothing in it is run.

    Args:
        path: The zip.
        env: Where to take the spaces from; needed only for a Dict observation.
        env_kwargs: Keyword arguments for making `env`.
        statistics: For a policy trained under `VecNormalize`, an `.npz` file with the
            observations' `mean` and `var`; or False if only rewards were normalised.
    """
    archive = read_archive(Path(path))
    actor, critic = _layers(archive, "policy", "action_net"), _layers(archive, "value", "value_net")
    moments = _moments(archive, statistics)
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
        doubled: Any = [np.stack([0 * x, x], 1).reshape(-1, *x.shape[1:]) for x in actor[-1]]
        actor[-1] = Dense(*doubled)

    like: Any = create_agent(spec, np.random.default_rng(0))
    heads = [
        head._replace(
            trunk=dataclasses.replace(head.trunk, layers=tuple(layers[:-1])), output=layers[-1]
        )
        for head, layers in zip(like.network, (actor, critic), strict=True)
    ]
    log_std = _log_std(archive) if "log_std" in archive.weights else like.log_std
    agent = dataclasses.replace(
        like, network=like.network._make(heads), log_std=log_std, moments=moments
    )
    shapes = [{name: x.shape for name, x in to_arrays(a, "policy").items()} for a in (like, agent)]
    if spec.observations.image_parts or shapes[0] != shapes[1]:
        raise InputError(
            f"The weights or statistics do not fit an MLP from {spec.observations.space} to "
            f"{spec.actions.space}. Images cannot be imported."
        )
    return Policy(agent)


def _layers(archive: Archive, net: str, head: str) -> list[Dense]:
    weights: dict[str, Any] = archive.weights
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


def _activation(archive: Archive) -> Any:
    settings = archive.data.get("policy_kwargs") or {}
    extractor = str(settings.get("features_extractor_class", "FlattenExtractor"))
    if str(settings.get("squash_output")) == "True" or not re.search(
        "(Flatten|Combined)Extractor", extractor
    ):
        raise InputError(
            "A policy with squash_output or its own features extractor cannot be imported."
        )
    name = re.findall(r"\w+", str(settings.get("activation_fn", "Tanh")))[-1]
    if name.lower() not in ACTIVATIONS:
        raise InputError(f"The activation {name} must be one of {', '.join(ACTIVATIONS)}.")
    return name.lower()


def _log_std(archive: Archive) -> Any:
    log_std = archive.weights["log_std"]
    if log_std.ndim == 1:
        return log_std
    log_message(
        "This policy explored with gSDE. Its likeliest actions carry over; its noise does not."
    )
    return np.resize(log_std.mean(axis=0), len(archive.weights["action_net.bias"]))


def _spaces(archive: Archive, env: EnvLike | None, kwargs: Any) -> tuple[Any, Any]:
    if env is None:
        return read_space(archive.data, "observation"), read_space(archive.data, "action")
    with contextlib.closing(
        make_vec_env(EnvFactory.of(env, kwargs), range(1), VecEnvOptions(False, False))
    ) as pool:
        return pool.observations.space, pool.actions.space


def _moments(archive: Archive, source: str | PathLike[str] | bool | None) -> RunningMeanStd | None:
    if source is None and archive.data.get("_last_original_obs") is not None:
        raise InputError(
            "This policy was trained under VecNormalize, whose statistics are in a pickle that "
            f"Surefoot does not open. Save them with {_SAVE_STATISTICS} and pass --statistics "
            "stats.npz; or, if only rewards were normalised, --raw-observations (statistics=False)."
        )
    if source is None or isinstance(source, bool):
        return None
    try:
        with np.load(source) as file:
            arrays = file.get("count", 1e6), file["mean"].ravel(), file["var"].ravel()
        moments = RunningMeanStd(*(np.asarray(array, np.float32) for array in arrays))
        if not (np.isfinite(moments.mean).all() and (moments.variance >= 0).all()):
            raise ValueError("they must be finite, and no variance negative")
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read mean and var from {source}: {error}. Make it with {_SAVE_STATISTICS}."
        ) from None
    return moments
