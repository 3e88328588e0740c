"""Converting a Stable-Baselines3 MLP policy to a `Policy`, without loading its pickles."""

import contextlib
import dataclasses
import io
import json
import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiBinary

from surefoot.base.console import log_message, warn
from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra
from surefoot.base.paths import StrPath, user_path, wrap_read_error
from surefoot.core.layers import ACTIVATIONS, Dense
from surefoot.core.networks import ActorCritic, Head
from surefoot.core.statistics import NORM_CLIP, RunningMeanStd
from surefoot.core.trees import to_arrays
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.make import make_vec_env
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.envs.wrappers import Wrappers
from surefoot.ppo.agent import Agent, create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.policy import Policy
from surefoot.ppo.sb3_spaces import Settings, counted_from_zero, read_space, saved_key_order

Activation = Literal["tanh", "relu", "elu", "silu"]
Weights = dict[str, np.ndarray]

MAX_BYTES = 1 << 30
_PARSE_ERRORS = (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged zip raises, once the file is open."""
_MLP_WEIGHT = re.compile(
    r"log_std|(mlp_extractor\.(policy|value)_net\.\d+|action_net|value_net)\.(weight|bias)"
)
_SAVE_STATISTICS = "np.savez('stats.npz', **vars(vec_normalize.obs_rms))"
_SAVE_DICT_STATISTICS = (
    "np.savez('stats.npz', **{f'{key}.{name}': x for key, rms in vec_normalize.obs_rms.items() "
    "for name, x in vars(rms).items()})"
)
_SB3_EPSILON = 1e-8


def import_sb3(
    path: StrPath,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Wrappers | None = None,
    statistics: StrPath | bool | None = None,
) -> Policy:
    """The policy in a zip that PPO, A2C or MaskablePPO saved with an MLP. Nothing in it is run.

    Args:
        path: The zip file.
        env: The environment to take the spaces from. Only a Dict observation needs it.
        env_kwargs: Keyword arguments for making `env`.
        wrappers: Wrappers for `env`, as `train` takes them.
        statistics: For a policy trained under `VecNormalize`, an `.npz` file with the
            observations' `mean` and `var`; or False if only rewards were normalised.
    """
    data, weights = _read_archive(user_path(path))
    actor, critic = _layers(weights, "policy", "action_net"), _layers(weights, "value", "value_net")
    spaces = list(map(counted_from_zero, _spaces(data, env, env_kwargs, wrappers)))
    layout = ObservationLayout(spaces[0])
    if layout.image_leaves or actor[0].weight.shape[1] != layout.features:
        raise _misfit(*spaces)
    actor[0], critic[0] = (_in_environment_order(net[0], data, layout) for net in (actor, critic))
    moments = _read_statistics(data, statistics, layout)
    config = PPOConfig(
        hidden_sizes=tuple(len(layer.bias) for layer in actor[:-1]),
        critic_sizes=tuple(len(layer.bias) for layer in critic[:-1]),
        activation=_activation(data),
        normalize_observations=moments is not None,
        rescale_actions=False,
    )
    if config.critic_sizes == config.hidden_sizes:
        config = dataclasses.replace(config, critic_sizes=())
    masked = "maskable" in str(data.get("policy_class", {}).get("__module__"))
    spec = AgentSpec.of(spaces[0], spaces[1], config, masked=masked)
    spec = dataclasses.replace(spec, mask_in_observation=spec.mask_in_observation and masked)
    if isinstance(spec.actions.space, MultiBinary) and not masked:
        # SB3 has one logit a bit. Ours has one for each value, and that of 0 can stay 0.
        bits = np.arange(len(actor[-1].bias))
        actor[-1] = Dense(*(np.insert(array, bits, 0, axis=0) for array in actor[-1]))

    template = create_agent(spec, np.random.default_rng(0))
    assert isinstance(template.network, ActorCritic)
    network = ActorCritic(
        _with_layers(template.network.actor, actor), _with_layers(template.network.critic, critic)
    )
    log_std = _log_std(weights) if "log_std" in weights else template.log_std
    agent = dataclasses.replace(template, network=network, log_std=log_std, moments=moments)
    if _shapes(agent) != _shapes(template):
        raise _misfit(*spaces)
    return Policy(agent)


def _misfit(observations: Space[Any], actions: Space[Any]) -> InputError:
    return InputError(
        f"The weights or statistics do not fit an MLP from {observations} to {actions}. Images "
        "cannot be imported."
    )


def _with_layers(head: Head, layers: list[Dense]) -> Head:
    assert head.trunk is not None
    return Head(dataclasses.replace(head.trunk, layers=tuple(layers[:-1])), layers[-1])


def _shapes(agent: Agent) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in to_arrays(agent, "policy").items()}


def _layers(weights: Weights, net: str, head: str) -> list[Dense]:
    """The hidden layers of the `net` network, and then its output layer, `head`."""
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


def _activation(data: Settings) -> Activation:
    settings = data.get("policy_kwargs") or {}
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


def _log_std(weights: Weights) -> np.ndarray:
    log_std = weights["log_std"]
    if log_std.ndim == 1:
        return log_std
    log_message(
        "This policy explored with gSDE. Its deterministic actions carry over; its noise does not."
    )
    return np.resize(log_std.mean(axis=0), len(weights["action_net.bias"]))


def _spaces(
    data: Settings,
    env: EnvLike | None,
    env_kwargs: Mapping[str, Any] | None,
    wrappers: Wrappers | None,
) -> tuple[Space[Any], Space[Any]]:
    if env is None:
        if env_kwargs or wrappers:
            raise InputError(
                "env_kwargs and wrappers apply to an env. Name one, or leave them out."
            )
        return read_space(data, "observation"), read_space(data, "action")
    options = VecEnvOptions(rescale_actions=False, action_masks=False)
    envs = make_vec_env(EnvFactory.of(env, env_kwargs, wrappers), range(1), options)
    with contextlib.closing(envs):
        return envs.observations.space, envs.actions.space


def _in_environment_order(layer: Dense, data: Settings, layout: ObservationLayout) -> Dense:
    """A first layer, with its inputs in the order that the Dict's keys have here."""
    if not isinstance(layout.space, Dict):
        return layer
    columns = np.arange(layout.features)
    saved = [columns[layout.columns[key,]] for key in saved_key_order(data, layout.space)]
    return layer._replace(weight=layer.weight[:, np.argsort(np.concatenate(saved))])


def _read_statistics(
    data: Settings, source: StrPath | bool | None, layout: ObservationLayout
) -> RunningMeanStd | None:
    recipe = _SAVE_DICT_STATISTICS if isinstance(layout.space, Dict) else _SAVE_STATISTICS
    if source is None and data.get("_last_original_obs") is not None:
        raise InputError(
            "This policy was trained under VecNormalize, whose statistics are in a pickle that "
            f"Surefoot does not open. Save them with {recipe} and pass --statistics "
            "stats.npz; or, if only rewards were normalised, --raw-observations (statistics=False)."
        )
    if source is True:
        raise InputError(f"statistics=True must name an .npz file. Save one with {recipe}.")
    if source is None or source is False:
        return None
    with wrap_read_error(source):
        file = user_path(source).open("rb")
    try:
        with file, np.load(file) as saved:
            arrays = _join_by_key(saved, layout) if isinstance(layout.space, Dict) else dict(saved)
        variance = arrays["var"].ravel()
        if not (np.isfinite(arrays["mean"]).all() and (variance >= 0).all()):
            raise ValueError("they must be finite, and no variance negative")
        fields = arrays.get("count", 1e6), arrays["mean"].ravel(), variance + _SB3_EPSILON
        return RunningMeanStd(*(np.asarray(array, np.float32) for array in fields))
    except (*_PARSE_ERRORS, KeyError) as error:
        raise InputError(
            f"Cannot read mean and var from {source}: {error}. Make it with {recipe}."
        ) from None


def _join_by_key(saved: Mapping[str, np.ndarray], layout: ObservationLayout) -> Weights:
    """A key without statistics was not among `norm_obs_keys`."""
    mean, variance, counts = np.zeros(layout.features), np.ones(layout.features), []
    for (key, *_), part in layout.vector_parts:
        columns = layout.columns[key,]
        if f"{key}.mean" in saved:
            size = columns.stop - columns.start
            mean[columns] = saved[f"{key}.mean"].reshape(size)
            variance[columns] = saved[f"{key}.var"].reshape(size)
            counts.append(saved.get(f"{key}.count", 1e6))
        elif isinstance(part, Box) and np.abs([part.low, part.high]).max() > NORM_CLIP:
            warn(f"observation.{key} was not normalised, but is clipped to ±{NORM_CLIP:g} here.")
    if not counts:
        raise ValueError("it has no KEY.mean for any key of the observation")
    return {"mean": mean, "var": variance, "count": np.asarray(counts[0])}


def _read_archive(path: Path) -> tuple[Settings, Weights]:
    with wrap_read_error(path):
        # SB3 adds the suffix by itself, so people leave it out.
        if not path.is_file() and Path(f"{path}.zip").is_file():
            path = Path(f"{path}.zip")
        if not path.exists():
            raise InputError(f"There is no file {path}.")
        file = path.open("rb")
    try:
        with file, zipfile.ZipFile(file) as archive:
            data = json.loads(_read_member(archive, "data"))
            tensors = _read_member(archive, "policy.pth")
        torch = import_extra("torch", extra="sb3", purpose="Reading Stable-Baselines3's weights")
        state = torch.load(io.BytesIO(tensors), map_location="cpu", weights_only=True)
        return dict(data), {name: value.float().numpy() for name, value in state.items()}
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than weights in policy.pth, so it was not loaded."
        ) from None
    except (*_PARSE_ERRORS, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a valid zip from a Stable-Baselines3 `save`: {error}."
        ) from None


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    # Unpacking and packing again puts the files in a folder.
    members = {Path(info.filename).name: info for info in archive.infolist() if not info.is_dir()}
    if name not in members:
        raise ValueError(f"it has no {name}")
    if members[name].file_size > MAX_BYTES:
        raise InputError(f"{name} in {archive.filename} is over 1 GiB, the limit.")
    return archive.read(members[name])
