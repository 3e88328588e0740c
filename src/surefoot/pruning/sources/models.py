"""A user's factory with its weights, or a Hugging Face image classifier."""

import inspect
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra
from surefoot.base.user_code import is_code_name, load_object
from surefoot.pruning.result import load_weights

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")


class Loaded(NamedTuple):
    model: nn.Module
    processor: Any = None
    labels: Mapping[str, int] | None = None


def load(name: str, weights: str | None) -> Loaded:
    if name.endswith((".py", ".pt", ".pth", ".safetensors", ".onnx")):
        raise InputError(
            f"{name} does not say how to build the model. Name its class or a function that "
            "returns it, as in: surefoot prune model.py:Net --weights net.safetensors"
        )
    loaded = _from_factory(name, weights) if is_code_name(name) else _from_hub(name)
    if weights is not None:
        load_weights(
            loaded.model, _without_prefix(read_weights(Path(weights)), loaded.model), weights
        )
    return loaded


def read_weights(path: Path) -> Mapping[str, Tensor]:
    """From safetensors or `torch.save`, without running any code in the file."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        read: Any = safetensors.torch.load_file if is_safetensors else _load_checkpoint
        found = read(path)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except Exception as error:  # Both readers raise many kinds for a damaged file.
        holds_code = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        why = "it holds objects that would run code" if holds_code else "it is damaged or not one"
        raise InputError(
            f"{path} cannot be read as a file of weights: {why}. "
            "Save them with torch.save(model.state_dict(), path), or as safetensors."
        ) from None
    if isinstance(found, Mapping):
        found = next((found[k] for k in _WRAPPERS if isinstance(found.get(k), Mapping)), found)
        if tensors := {name: x for name, x in found.items() if isinstance(x, Tensor)}:
            return tensors
    raise InputError(f"{path} holds no named tensors. Save the model's state_dict().")


def _load_checkpoint(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


def _without_prefix(weights: Mapping[str, Tensor], model: nn.Module) -> Mapping[str, Tensor]:
    """As DataParallel, torch.compile and training frameworks add."""
    for prefix in _PREFIXES:
        if all(k.startswith(prefix) for k in weights) and not weights.keys() & model.state_dict():
            weights = {name.removeprefix(prefix): x for name, x in weights.items()}
    return weights


def _from_factory(name: str, weights: str | None) -> Loaded:
    found = load_object(name)
    builds = callable(found) and not isinstance(found, nn.Module)
    try:
        if builds:
            inspect.signature(found).bind()
    except TypeError as error:
        raise InputError(
            f"{name} cannot be called on its own: {error}. Name a function that takes no "
            "arguments and returns the model."
        ) from None
    if isinstance(found, type) and weights is None:
        log_message(f"No --weights were given, so {name} is pruned as its constructor leaves it.")
    model = found() if builds else found
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must give a torch.nn.Module, and gave a {type(model).__name__}.")
    return Loaded(model)


def _from_hub(name: str) -> Loaded:
    hub = import_extra("transformers", extra="prune", purpose="A Hugging Face model")
    try:
        options = {"trust_remote_code": False}
        model, loading = hub.AutoModelForImageClassification.from_pretrained(
            name, output_loading_info=True, **options
        )
        processor = hub.AutoImageProcessor.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(
            f"{name!r} is not file.py:name, and cannot be loaded as a Hugging Face image "
            f"classifier: {str(error).strip().splitlines()[0][:300]}"
        ) from None
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name} is not a trained classifier: it has no {missing[0]}.")
    return Loaded(model, processor, {label: int(i) for i, label in model.config.id2label.items()})
