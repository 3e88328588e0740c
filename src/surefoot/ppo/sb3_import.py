"""Converting a Stable-Baselines3 MLP policy to a `Policy`, without opening its pickles."""

import contextlib
import dataclasses
import io
import json
import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from numpy.typing import DTypeLike

from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra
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

Activation = Literal["tanh", "relu", "elu", "silu"]
Settings = dict[str, Any]
"""The zip's JSON. Beside each pickled object, SB3 lists its attributes as text, which we read."""
Weights = dict[str, np.ndarray]

MAX_BYTES = 1 << 30
_PARSE_ERRORS = (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged zip raises, once the file is open."""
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
    data, weights = _read_archive(user_path(path))
    actor, critic = _layers(weights, "policy", "action_net"), _layers(weights, "value", "value_net")
    moments = _read_statistics(data, statistics)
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
    spec = AgentSpec.of(*_spaces(data, env, env_kwargs), config, masked=masked)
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
    if spec.observations.image_leaves or _shapes(agent) != _shapes(template):
        raise InputError(
            f"The weights or statistics do not fit an MLP from {spec.observations.space} to "
            f"{spec.actions.space}. Images cannot be imported."
        )
    return Policy(agent)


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
    data: Settings, env: EnvLike | None, env_kwargs: Mapping[str, Any] | None
) -> tuple[Space[Any], Space[Any]]:
    if env is None:
        return _read_space(data, "observation"), _read_space(data, "action")
    options = VecEnvOptions(rescale_actions=False, action_masks=False)
    envs = make_vec_env(EnvFactory.of(env, env_kwargs), range(1), options)
    with contextlib.closing(envs):
        return envs.observations.space, envs.actions.space


def _read_statistics(data: Settings, source: StrPath | bool | None) -> RunningMeanStd | None:
    if source is None and data.get("_last_original_obs") is not None:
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
    except (*_PARSE_ERRORS, KeyError) as error:
        raise InputError(
            f"Cannot read mean and var from {source}: {error}. Make it with {_SAVE_STATISTICS}."
        ) from None
    return moments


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


def _read_space(data: Settings, role: Literal["observation", "action"]) -> Space[Any]:
    fields = data.get(f"{role}_space") or {}
    try:
        kind = re.findall(r"\w+", fields[":type:"])[-1]
        shape = tuple(int(n) for n in _parse_array(fields.get("_shape", fields.get("shape"))))
        if kind == "Box":
            low = _parse_array(fields["low"], shape, fields["dtype"])
            high = _parse_array(fields["high"], shape, fields["dtype"])
            return Box(low, high, shape, fields["dtype"])
        if kind == "Discrete":
            return Discrete(int(fields["n"]), start=int(fields.get("start", 0)))
        if kind == "MultiDiscrete":
            return MultiDiscrete(_parse_array(fields["nvec"], shape, int))
        if kind == "MultiBinary":
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
    except (KeyError, IndexError, TypeError, ValueError):
        pass
    raise InputError(
        f"The {role} space cannot be read from the file's JSON alone. Name the environment: "
        "env=... in Python, or --env."
    )


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    # Unpacking and packing again puts the files in a folder.
    members = {Path(info.filename).name: info for info in archive.infolist() if not info.is_dir()}
    if name not in members:
        raise ValueError(f"it has no {name}")
    if members[name].file_size > MAX_BYTES:
        raise InputError(f"{name} in {archive.filename} is over 1 GiB, the limit.")
    return archive.read(members[name])


def _parse_array(
    printed: object, shape: tuple[int, ...] | None = None, dtype: DTypeLike = float
) -> np.ndarray:
    """An array from its printed form. NumPy shortens long ones, which is fine if all are equal."""
    words = re.split(r"[\s,\[\]()]+", str(printed))
    values = np.array([float(word) for word in words if word not in ("", "...")])
    if shape is None:
        return values
    if len(values) != math.prod(shape) and len(set(values)) == 1:
        return np.full(shape, values[0]).astype(dtype)
    return values.reshape(shape).astype(dtype)
