"""Where each layer's error is measured: after its BatchNorm, and after a shortcut is added.

A layer fitted to the sum also makes up for what earlier cuts did to the shortcut.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surefoot.pruning import nests
from surefoot.pruning.repair import patches
from surefoot.pruning.structure.layers import BATCH_NORMS, MIXERS, hooked
from surefoot.pruning.structure.twin import Run

MAX_FAN_IN = 8192
"""A wider layer's normal equations would take over half a gigabyte."""
_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__)


class Site(NamedTuple):
    layer: str
    norm: str | None
    summed: bool
    rectified: bool
    """Only a ReLU reads it, so any negative value will do for another."""


Visit = Callable[[Site, Tensor, Tensor, Tensor | None], None]
"""Gets the layer's input, the output that it may overwrite, and what is about to be added."""


class _Call(NamedTuple):
    node: Any
    shape: torch.Size
    plain: bool


def find_sites(model: nn.Module, run: Run) -> list[Site]:
    """One for each layer that runs once and is the plain product that `patches` takes it for."""
    calls, users = _trace(model, run)
    names = {call.node: name for name, call in calls.items()}

    def only_user(node: Any) -> Any:
        return users[node][0] if len(users[node]) == 1 else None

    found = []
    adders: dict[Any, tuple[int, str]] = {}
    for name, (node, shape, plain) in calls.items():
        if not (plain and isinstance(layer := model.get_submodule(name), MIXERS)):
            continue
        norm = names.get(only_user(node))
        aligned = not isinstance(layer, nn.Linear) or len(shape) == 2
        if not (norm and aligned and calls[norm].plain and _is_norm(model.get_submodule(norm))):
            norm = None
        node = calls[norm].node if norm else node
        found.append((name, norm, node))
        if _is(user := only_user(node), "AddBackward0"):  # The wider of two branches takes it.
            adders[user] = max(adders.get(user, (0, "")), (patches.fan_in(layer), name))
    sites = []
    for name, norm, node in found:
        summed = adders.get(only_user(node), (0, None))[1] == name
        last = only_user(node) if summed else node
        sites.append(Site(name, norm, summed, _is(only_user(last), "ReluBackward0")))
    return sites


@contextlib.contextmanager
def visiting(model: nn.Module, sites: Sequence[Site], visit: Visit) -> Iterator[None]:
    """Inside, a forward pass calls `visit` at each site."""
    inputs: dict[str, Tensor] = {}
    additions = _Additions()

    def enter(site: Site, _layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[site.layer] = arguments[0]

    def leave(site: Site, _layer: nn.Module, _arguments: Any, output: Tensor) -> None:
        arrive = partial(visit, site, inputs.pop(site.layer), output)
        if site.summed:  # The other side of the sum may not have been computed yet.
            additions.awaited[id(output)] = arrive
        else:
            arrive(None)

    def hooks(site: Site) -> Iterator[Any]:
        yield model.get_submodule(site.layer).register_forward_pre_hook(partial(enter, site))
        last = model.get_submodule(site.norm or site.layer)
        yield last.register_forward_hook(partial(leave, site))

    with hooked(hook for site in sites for hook in hooks(site)), additions:
        yield


class _Additions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.awaited: dict[int, Callable[[Tensor | None], None]] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.awaited and function in _ADDITIONS and len(args) == 2 and not kwargs:
            for ours, other in (args, args[::-1]):
                arrive = self.awaited.pop(id(ours), None)
                if arrive and isinstance(other, Tensor):
                    whole = torch.broadcast_shapes(ours.shape, other.shape) == ours.shape
                    arrive(other.expand_as(ours) if whole else None)
                elif arrive:
                    arrive(None)
        return function(*args, **kwargs or {})


def _trace(model: nn.Module, run: Run) -> tuple[dict[str, _Call], dict[Any, list[Any]]]:
    """Each layer's call, and for each node of autograd's graph those that read it."""
    calls: dict[str, _Call] = {}

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        plain = name not in calls and len(inputs) == 1 and _is_plain(layer, inputs[0], output)
        calls[name] = _Call(output.grad_fn, output.shape, plain)

    watched = ((n, m) for n, m in model.named_modules() if isinstance(m, MIXERS) or _is_norm(m))
    with hooked(layer.register_forward_hook(partial(note, name)) for name, layer in watched):
        ends = [x.grad_fn for x in nests.floats(run(model)) if x.grad_fn]
    users: dict[Any, list[Any]] = defaultdict(list, {end: [None] for end in ends})
    pending = list(users)
    while pending:
        node = pending.pop()
        for source, _ in node.next_functions:
            if source is not None:
                pending += [source] * (source not in users)
                users[source].append(node)
    return calls, users


@torch.no_grad()
def _is_plain(layer: Any, x: Tensor, output: Tensor) -> bool:
    """A subclass may pad, rescale or rectify on its own, so try it."""
    if _is_norm(layer):
        expected = torch.nn.functional.batch_norm(
            x, layer.running_mean, layer.running_var, layer.weight, layer.bias, eps=layer.eps
        )
        return _close(expected, output)
    batched = x.ndim == layer.weight.ndim or (isinstance(layer, nn.Linear) and x.ndim > 1)
    if not (batched and isinstance(layer.weight, nn.Parameter)):
        return False
    if patches.fan_in(layer) > MAX_FAN_IN:
        return False
    spots = patches.draw_spots(layer, output, 64)
    product = patches.patches(layer, x, output, spots) @ patches.matrix(layer).flatten(2).mT
    expected = product.transpose(0, 1).flatten(1) + (0 if layer.bias is None else layer.bias)
    return _close(expected, patches.rows_at(layer, output, spots))


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a - b).abs().max() <= 3e-3 * b.abs().max())


def _is_norm(layer: Any) -> bool:
    return isinstance(layer, BATCH_NORMS) and layer.running_mean is not None


def _is(node: Any, name: str) -> bool:
    return node is not None and node.name() == name
