"""Removing whole blocks from a transformer's stack, and bypassing them instead."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from surefoot.pruning import tree

_DEPTH = ("num_layers", "n_layers", "n_layer", "num_hidden_layers", "depth")


class Stack(NamedTuple):
    """A list of blocks, each of which maps the residual stream to the next one's input."""

    name: str
    blocks: list[str]
    output_length: int
    """That of the tuple that a block returns, or 0 if it returns the stream alone."""

    def block_of(self, layer: str) -> int | None:
        """The index of the block that is, or holds, this module or parameter."""
        prefixes = (f"{block}." for block in self.blocks)
        return next((i for i, each in enumerate(prefixes) if f"{layer}.".startswith(each)), None)

    def bypass(self, model: nn.Module, indices: Iterable[int]) -> None:
        """Make these blocks return their input. Unlike their removal, this renames no layer."""
        for index in indices:
            block = model.get_submodule(self.blocks[index])
            block.forward = partial(_pass_through, self.output_length)

    @contextlib.contextmanager
    def bypassing(self, model: nn.Module, indices: list[int]) -> Iterator[None]:
        self.bypass(model, indices)
        try:
            yield
        finally:
            for index in indices:
                del model.get_submodule(self.blocks[index]).forward


def stream_of(*values: object) -> Tensor:
    """The residual stream comes first among a block's arguments, and among its results."""
    return tree.float_leaves(values)[0]


def _pass_through(output_length: int, *args: object, **kwargs: object) -> object:
    stream = stream_of(args, kwargs)
    return (stream, *[None] * (output_length - 1)) if output_length else stream


def remove_blocks(model: nn.Module, name: str, kept: list[int]) -> None:
    """Keep these blocks of the named stack, and renumber all that counts them."""
    stack = model.get_submodule(name)
    if not isinstance(stack, nn.ModuleList | nn.Sequential):
        raise AttributeError(f"{name} is not a list of blocks")
    blocks = [stack[index] for index in kept]
    before = len(stack)
    del stack[:]
    stack.extend(blocks)
    for new, (old, block) in enumerate(zip(kept, blocks, strict=True)):
        for module in block.modules():
            if vars(module).get("layer_idx") == old:  # It is the block's place in the cache.
                vars(module)["layer_idx"] = new
    parts = name.split(".")
    ancestors = [model.get_submodule(".".join(parts[:end])) for end in range(len(parts))][::-1]
    for attribute in _DEPTH:
        if vars(ancestors[0]).get(attribute) == before:
            setattr(ancestors[0], attribute, len(kept))
    configs = (getattr(module, "config", None) for module in ancestors)
    if config := next((c for c in configs if getattr(c, "num_hidden_layers", 0) == before), None):
        _remove_from_config(config, before, kept)


def _remove_from_config(config: Any, before: int, kept: list[int]) -> None:
    """`config` is that of a Hugging Face model."""
    config.num_hidden_layers = len(kept)
    for name, value in list(vars(config).items()):
        if "layer" in name and isinstance(value, list) and len(value) == before:
            setattr(config, name, [value[index] for index in kept])
    if len(getattr(config, "stage_names", ())) == before + 1:  # The stem, and one for each block.
        stages = sorted(
            {sum(i < stage % (before + 1) for i in kept) for stage in config.out_indices}
        )
        config.stage_names = config.stage_names[: len(kept) + 1]
        config.out_indices = stages
