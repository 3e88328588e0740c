"""What the command line names: a factory and its weights or a Hugging Face model, and the data."""

import inspect
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn

from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra
from surefoot.base.paths import user_path, wrap_read_error
from surefoot.base.user_code import importable_name, is_code_name, load_object
from surefoot.pruning import datasets, pretrained, text_files
from surefoot.pruning.datasets import Preprocessing
from surefoot.pruning.isolation import isolated
from surefoot.pruning.result import load_weights
from surefoot.pruning.spec import Sources
from surefoot.pruning.texts import TextReader

_IMAGE_OPTIONS = ("mean", "std", "size", "resize", "gray")
_TEXT_OPTIONS = ("text_column", "label_column", "max_length")
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
"""DataParallel, torch.compile and training frameworks add these to the names of weights."""


class LoadedModel(NamedTuple):
    model: nn.Module
    processor: Any = None
    """A Hugging Face model's image processor or tokenizer."""
    labels: list[str] | None = None


class OpenedSources(NamedTuple):
    model: nn.Module
    batches: Iterable[object]
    validation: Iterable[object] | None
    processor: Any


@isolated()  # Building a model draws its initial weights.
def open_sources(sources: Sources, seed: int) -> OpenedSources:
    paths = [_existing_path(name) for name in (sources.data, sources.validation) if name]
    kinds = {path.suffix.lower() in text_files.SUFFIXES and path.is_file() for path in paths}
    if len(kinds) > 1:
        raise InputError("Only one of --data and --validation is text. Give files of one kind.")
    is_text = kinds.pop()
    for name in _IMAGE_OPTIONS if is_text else _TEXT_OPTIONS:
        if getattr(sources, name) not in (None, (), False):
            flag, kind = name.replace("_", "-"), "images" if is_text else "text"
            raise InputError(f"--{flag} is for {kind}, which {paths[0]} is not. Leave it out.")
    if is_text and is_code_name(sources.model):
        raise InputError(
            f"{paths[0]} needs a tokenizer, so give a Hugging Face model's name or folder. For "
            "another model, save the token ids as an .npz file, or call prune from Python."
        )
    loaded = load_model(sources.model, sources.weights, is_text=is_text)
    if is_text:
        batches: list[Iterable[object]] = [
            TextReader(loaded.model, loaded.processor, sources, seed).read(path) for path in paths
        ]
    else:
        batches = _read_arrays_or_images(paths, loaded, sources, seed)
    validation = batches[1] if sources.validation else None
    return OpenedSources(loaded.model, batches[0], validation, loaded.processor)


def _read_arrays_or_images(
    paths: list[Path], loaded: LoadedModel, sources: Sources, seed: int
) -> list[Iterable[object]]:
    # The user's normalisation replaces the model's own preprocessing.
    processor = None if sources.mean else loaded.processor
    preprocessing = Preprocessing(
        sources.mean, sources.std, sources.size, sources.resize, sources.gray, processor
    )
    classes = {} if loaded.labels == [] else datasets.class_indices(paths, loaded.labels)
    return [
        datasets.read_folder(path, preprocessing, classes, seed)
        if path.is_dir()
        else datasets.read_npz(path, preprocessing, seed)
        for path in paths
    ]


def with_absolute_paths(sources: Sources) -> Sources:
    """So that a run can be resumed from any folder."""
    paths = {"weights": sources.weights, "data": sources.data, "validation": sources.validation}
    if is_code_name(sources.model):
        sources = msgspec.structs.replace(sources, model=importable_name(sources.model))
    elif user_path(sources.model).is_dir():
        paths["model"] = sources.model
    absolute = {name: str(user_path(path).resolve()) for name, path in paths.items() if path}
    return msgspec.structs.replace(sources, **absolute)


def load_model(name: str, weights: str | None, *, is_text: bool = False) -> LoadedModel:
    if name.endswith((".py", ".pt", ".pth", ".safetensors", ".onnx")):
        raise InputError(
            f"{name} does not say how to build the model. Name its class or a function that "
            "returns it, as in: surefoot prune model.py:Net --weights net.safetensors"
        )
    is_factory = is_code_name(name)
    loaded = (
        _from_factory(name, weights) if is_factory else _from_hugging_face(name, is_text=is_text)
    )
    if weights is not None:
        state = read_weights(_existing_path(weights, "file"))
        own_names = loaded.model.state_dict().keys()
        for prefix in _PREFIXES:
            if all(key.startswith(prefix) for key in state) and not state.keys() & own_names:
                state = {key.removeprefix(prefix): x for key, x in state.items()}
        load_weights(loaded.model, state, weights)
    return loaded


def read_weights(path: Path) -> Mapping[str, Tensor]:
    """Read a file from safetensors or `torch.save`, without running any code in it."""
    with wrap_read_error(path), path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    content: object
    try:
        if is_safetensors:
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Both readers raise many kinds for a damaged file.
        holds_code = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        why = "it holds objects that would run code" if holds_code else "it is damaged or not one"
        raise InputError(
            f"{path} cannot be read as a file of weights: {why}. "
            "Save them with torch.save(model.state_dict(), path), or as safetensors."
        ) from None
    if isinstance(content, Mapping):
        nested = (content.get(key) for key in _STATE_DICT_KEYS)
        state_dict = next((value for value in nested if isinstance(value, Mapping)), content)
        if tensors := {name: x for name, x in state_dict.items() if isinstance(x, Tensor)}:
            return tensors
    raise InputError(f"{path} holds no named tensors. Save the model's state_dict().")


def _from_factory(name: str, weights: str | None) -> LoadedModel:
    model = factory = load_object(name)
    if callable(factory) and not isinstance(factory, nn.Module):
        try:
            inspect.signature(factory).bind()
        except TypeError as error:
            raise InputError(
                f"{name} cannot be called on its own: {error}. Name a function that takes no "
                "arguments and returns the model."
            ) from None
        if isinstance(factory, type) and weights is None:
            log_message(f"No --weights were given, so {name} is pruned with its initial weights.")
        model = factory()
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must give a torch.nn.Module, and gave a {type(model).__name__}.")
    return LoadedModel(model)


def _from_hugging_face(name: str, *, is_text: bool) -> LoadedModel:
    transformers = import_extra("transformers", extra="prune", purpose="A Hugging Face model")
    path = user_path(name)
    source = str(path) if name.startswith("~") else name
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        is_backbone = (config.architectures or [""])[0].endswith("Model")
        if is_text or is_backbone:
            model_class = pretrained.architecture(config)
        else:
            model_class = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
            model_class = model_class[0] if isinstance(model_class, tuple) else model_class
        loader = transformers.AutoTokenizer if is_text else transformers.AutoImageProcessor
        model, missing = pretrained.load_model(model_class, source)
        processor = loader.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, ImportError, KeyError) as error:
        _check_readable(path)
        reason = "it is of another kind" if isinstance(error, KeyError) else str(error).strip()
        raise InputError(
            f"{name!r} is not file.py:name, and cannot be loaded as a Hugging Face "
            f"{'text' if is_text else 'image'} model: {reason.splitlines()[0][:300]}"
        ) from None
    if missing:
        raise InputError(f"{name} is not a trained {type(model).__name__}: it has no {missing[0]}.")
    if is_text and (config.is_encoder_decoder or model.main_input_name != "input_ids"):
        raise InputError(
            f"A {type(model).__name__} needs other inputs than a text's tokens. Give it images, "
            "or call prune from Python with its batches."
        )
    labels = [label for _, label in sorted(config.id2label.items(), key=lambda x: int(x[0]))]
    return LoadedModel(model, processor, [] if is_backbone else labels)


def _check_readable(folder: Path) -> None:
    """Name a file that may not be read, which transformers reports as missing or invalid."""
    with wrap_read_error(folder):
        if folder.is_dir():
            for entry in sorted(folder.iterdir()):
                if not entry.is_dir():
                    entry.open("rb").close()


def _existing_path(name: str, kind: str = "file or folder") -> Path:
    path = user_path(name)
    with wrap_read_error(path):
        try:
            path.stat()
        except FileNotFoundError:
            raise InputError(f"There is no {kind} {path}.") from None
    return path
