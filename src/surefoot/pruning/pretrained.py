"""Hugging Face models: stating pruned shapes in the config, and saving and loading folders.

Where the config's own fields can state the shapes, plain transformers loads the folder. Otherwise
they are listed under `SHAPES`, which `from_pretrained` applies as the model is built.
"""

import copy
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra
from surefoot.base.paths import StrPath, user_path
from surefoot.pruning import attention, layers
from surefoot.pruning.budget import Restriction
from surefoot.pruning.isolation import isolated
from surefoot.pruning.layers import KeepIndices
from surefoot.pruning.structure import Group, keep_indices
from surefoot.runs.files import partial_path, wrap_os_error

SHAPES = "surefoot_shapes"
NOT_STATABLE = "hf_compatible is set, and the model's config cannot state another width for it"
_MLP_WIDTHS = ("intermediate_size", "hidden_dim", "n_inner", "ffn_dim", "d_ff")

Settings = dict[str, int]


def is_pretrained(model: nn.Module) -> bool:
    bases = (f"{base.__module__}.{base.__name__}" for base in type(model).__mro__)
    return "transformers.modeling_utils.PreTrainedModel" in bases


def require_pretrained(model: nn.Module, what: str, instead: str) -> None:
    if not is_pretrained(model) or _skeleton(model) is None:
        raise InputError(
            f"{what} needs a Hugging Face model that its config alone builds, and this is a "
            f"{type(model).__name__}. {instead}"
        )


def restrict(model: nn.Module, groups: Sequence[Group]) -> tuple[list[Group], list[Restriction]]:
    """The groups whose widths the config of the unpruned `model` can state, and those widths."""
    require_pretrained(model, "hf_compatible", "Leave it out, or pass that model itself.")
    skeleton = _skeleton(model)
    assert skeleton is not None
    if _differences(model, skeleton)["tensors"]:
        raise InputError(
            "hf_compatible is set, but the model's shapes already differ from its config."
        )

    def can_state(tied: list[Group], width: int) -> bool:
        rankings = [group.rank(torch.zeros(group.size)) for group in tied]
        kept = keep_indices(tied, rankings, [width] * len(tied))
        return _settings_that_state(layers.apply_pruning(skeleton, kept), kept) is not None

    statable = {}
    for kind in ("heads", "units"):
        tied = [group for group in groups if group.kind == kind]
        if len({(group.size, group.num_parts) for group in tied}) != 1:
            continue
        size, step = tied[0].size, tied[0].num_parts
        if kind == "units" and can_state(tied, size - 1):
            statable[kind] = list(range(1, size + 1))
            continue
        if kind == "units":  # It may be a whole multiple of the stream's width.
            step = getattr(model.config, "hidden_size", size)
        if widths := [width for width in range(step, size, step) if can_state(tied, width)]:
            statable[kind] = [*widths, size]
    groups = [group for group in groups if group.kind in statable or group.kind == "blocks"]
    return groups, [
        Restriction([i for i, group in enumerate(groups) if group.kind == kind], np.array(widths))
        for kind, widths in statable.items()
    ]


def state_shapes(model: nn.Module, kept: KeepIndices) -> None:
    """Make the config of a freshly pruned model describe it."""
    if not is_pretrained(model) or (skeleton := _skeleton(model)) is None:
        return
    config: Any = model.config
    if (settings := _settings_that_state(model, kept)) is None:
        setattr(config, SHAPES, _differences(model, skeleton))
    else:
        vars(config).pop(SHAPES, None)
        config.update(settings)


def is_stated(model: nn.Module) -> bool:
    """Whether the config's own fields describe the model."""
    return not hasattr(model.config, SHAPES)


def save_pretrained(
    model: Any, folder: Path, check: Callable[[nn.Module], None], processor: Any = None
) -> None:
    """Nothing reaches `folder` unless it passes `check` once it has been loaded again."""
    require_pretrained(model, "save_pretrained", "Use save, and surefoot.pruning.load.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder.")
    partial = partial_path(folder.resolve())
    try:
        with wrap_os_error(folder):
            partial.mkdir(parents=True)
            model.save_pretrained(partial)
            if processor is not None:
                processor.save_pretrained(partial)
        check(from_pretrained(partial, type(model)))
        with wrap_os_error(folder):
            folder.mkdir(exist_ok=True)
            for file in sorted(partial.iterdir()):
                shutil.move(file, folder / file.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@isolated()
def from_pretrained(path: StrPath, model_class: type[nn.Module] | None = None) -> nn.Module:
    """Load a pruned Hugging Face model from the folder that `save_pretrained` wrote.

    `model_class` is needed only for a class of your own. No code in the folder is run.
    """
    transformers = import_extra("transformers", extra="prune", purpose="from_pretrained")
    folder = user_path(path)
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. Give a folder that save_pretrained wrote.")
    try:
        if model_class is None:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            model_class = architecture(config)
        model, missing = load_model(model_class, str(folder))
    except InputError:
        raise
    except Exception as error:  # transformers raises many kinds for a damaged folder.
        reason = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"{folder} cannot be loaded: {reason}") from None
    if missing:
        raise InputError(f"{folder} cannot be loaded: it has no {missing[0]}.")
    return model


def architecture(config: Any) -> Any:
    """The class of transformers that a config was saved from."""
    transformers = import_extra("transformers", extra="prune", purpose="A Hugging Face model")
    name = (config.architectures or ["AutoModel"])[0]
    found = getattr(transformers, name, None)
    if not isinstance(found, type):
        raise InputError(
            f"The model is a {name}, which transformers does not have. Pass its class."
        )
    return found


def load_model(model_class: Any, source: str) -> tuple[nn.Module, list[str]]:
    """The model in evaluation mode, pruned or not, and the weights that it lacks."""

    def build(model: Any, config: Any, *args: object, **kwargs: object) -> None:
        model_class.__init__(model, config, *args, **kwargs)
        _reshape(model, getattr(config, SHAPES, None) or {})

    loader = model_class
    if issubclass(model_class, nn.Module):  # transformers looks its class up by name and module.
        namespace = {"__init__": build, "__module__": model_class.__module__}
        loader = type(model_class.__name__, (model_class,), namespace)
    model, loading_info = loader.from_pretrained(source, output_loading_info=True)
    if type(model) is loader:
        model.__class__ = model_class
    missing = sorted(loading_info["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        model.pooler, missing = None, []  # It was built with add_pooling_layer=False.
    return model.eval(), missing


def _reshape(model: nn.Module, shapes: dict[str, dict[str, Any]]) -> None:
    for name, shape in shapes.get("tensors", {}).items():
        path, _, attribute = name.rpartition(".")
        old = getattr(owner := model.get_submodule(path), attribute)
        new = old.new_empty(shape)
        is_parameter = isinstance(old, nn.Parameter)
        setattr(owner, attribute, nn.Parameter(new, old.requires_grad) if is_parameter else new)
    for name, value in shapes.get("sizes", {}).items():
        path, _, attribute = name.rpartition(".")
        if attribute in _sizes(owner := model.get_submodule(path)):
            setattr(owner, attribute, tuple(value) if isinstance(value, list) else value)


def _skeleton(model: Any, settings: Settings | None = None) -> Any:
    """What the config builds, without weights. None if it is refused."""
    config = copy.deepcopy(model.config)
    try:
        config.update(settings or {})
        type(config).from_dict(config.to_dict())  # This validates it, as loading would.
        with torch.device("meta"):
            return type(model)(config)
    except Exception:
        return None


def _settings_that_state(model: Any, kept: KeepIndices) -> Settings | None:
    for settings in _candidate_settings(model, kept):
        skeleton = _skeleton(model, settings)
        if skeleton is not None and not _differences(model, skeleton)["tensors"]:
            return settings
    return None


def _candidate_settings(model: Any, kept: KeepIndices) -> Iterator[Settings]:
    config = model.config
    layouts = {h[:3] for module in model.modules() if (h := attention.find_heads(module))}
    widths = {len(indices) for (_, side), indices in kept.items() if side == "in"}
    if len(layouts) > 1 or len(widths) > 2:
        return
    heads: list[Settings] = [{}]
    for count, dim, key_value_heads in layouts:
        heads.append({"num_attention_heads": count, "head_dim": dim})
        if hasattr(config, "num_key_value_heads"):
            heads[-1]["num_key_value_heads"] = key_value_heads
    units: list[Settings] = [{}]
    for width in widths:
        units += [{name: width} for name in _MLP_WIDTHS if hasattr(config, name)]
        if hasattr(config, "mlp_ratio") and hasattr(config, "hidden_size"):
            units.append({"mlp_ratio": width // config.hidden_size})
    yield from (a | b for a, b in itertools.product(heads, units))


def _differences(model: nn.Module, skeleton: nn.Module) -> dict[str, dict[str, Any]]:
    """The shapes of `model`'s tensors, and the sizes in its modules, that `skeleton` lacks."""
    shapes, expected = (
        {k: list(x.shape) for k, x in m.state_dict().items()} for m in (model, skeleton)
    )
    sizes, expected_sizes = (
        {f"{path}.{k}": x for path, module in m.named_modules() for k, x in _sizes(module).items()}
        for m in (model, skeleton)
    )
    return {
        "tensors": {k: shape for k, shape in shapes.items() if expected.get(k, shape) != shape},
        "sizes": {k: size for k, size in sizes.items() if expected_sizes.get(k, size) != size},
    }


def _sizes(module: nn.Module) -> dict[str, Any]:
    def is_size(value: object) -> bool:
        items = value if isinstance(value, tuple) else [value]
        return all(type(item) in (int, float) for item in items)

    return {name: value for name, value in vars(module).items() if is_size(value)}
