"""Finding a transformer's attention heads, MLP units and blocks, from the order of its layers."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from surefoot.pruning import attention, tree
from surefoot.pruning.blocks import Stack, stream_of
from surefoot.pruning.layers import RunModel, parameter_uses, temporary_hooks
from surefoot.pruning.structure import IGNORED, RESIDUAL_STREAM, Group, Member
from surefoot.pruning.verification import check_block_removal, check_groups


class Transformer(NamedTuple):
    groups: list[Group]
    skipped: dict[str, str]
    """Why a layer keeps its outputs, an attention module its heads or a stack its blocks."""
    layers: set[str]
    """The linear layers that are accounted for."""
    writers: set[str]
    """Those of them that add to the residual stream."""
    attention: list[str]
    stack: Stack | None
    """If blocks can be removed. Their group is the last."""


class _Call(NamedTuple):
    name: str
    layer: nn.Linear
    input: Tensor


@torch.no_grad()
def find_transformer(
    model: nn.Module,
    run: RunModel,
    structures: Container[str],
    ignored: Container[str],
    min_ratio: float | None,
) -> Transformer:
    """Every group is verified. A model without attention has none."""
    found = {n: heads for n, m in model.named_modules() if (heads := attention.find_heads(m))}
    if not found:
        return Transformer([], {}, set(), set(), [], None)
    calls = _linear_calls(model, run)
    head_groups = [g for name, heads in found.items() if (g := _head_group(name, heads, calls))]
    claimed = {member.layer for group in head_groups for member in group.members}
    claimed |= {_child(g.name, child) for g in head_groups for child in found[g.name].projections}
    mlps = list(_mlp_groups(calls, claimed, {group.consumers[0].layer for group in head_groups}))

    groups, skipped = [], {}
    shared = _layers_with_shared_weights(model)
    for group in (*head_groups, *mlps):
        if reason := _reason_to_skip(group, structures, ignored, shared):
            skipped[group.name] = reason
        else:
            groups.append(group)
    failures = _failures(model, groups, run, min_ratio)
    groups = [group for group in groups if group.name not in failures]
    skipped |= {group.name: failures[group.name] for group in head_groups if group.name in failures}
    for group in (*head_groups, *mlps):
        if group.kind == "heads" or group.name not in failures:  # The graph may know a wider MLP.
            claimed |= {member.layer for member in group.members}
            skipped[group.consumers[0].layer] = RESIDUAL_STREAM

    names = [group.name for group in head_groups]
    stacks = _find_stacks(model, run, names)
    reasons = {s.name: _reason_to_keep(model, stacks, run, structures, ignored) for s in stacks}
    skipped |= {name: reason for name, reason in reasons.items() if reason}
    stack = next((stack for stack in stacks if not reasons[stack.name]), None)
    if stack is not None:
        count = len(stack.blocks)
        member = Member(stack.name, "blocks", count, torch.arange(count)[:, None])
        groups.append(Group(stack.name, count, 1, (member,), "blocks"))
    writers = {name for name, reason in skipped.items() if reason == RESIDUAL_STREAM}
    return Transformer(groups, skipped, claimed, writers, names, stack)


def _linear_calls(model: nn.Module, run: RunModel) -> list[_Call]:
    calls: dict[str, _Call] = {}

    def record(name: str, layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        calls.setdefault(name, _Call(name, layer, inputs[0]))

    linears = ((n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear))
    with temporary_hooks(m.register_forward_pre_hook(partial(record, n)) for n, m in linears):
        run(model)
    return list(calls.values())


def _child(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _head_group(name: str, heads: attention.Heads, calls: Sequence[_Call]) -> Group | None:
    """The output projection is the next layer to run that takes all the heads."""
    order = {call.name: index for index, call in enumerate(calls)}
    projections = {_child(name, child): rows for child, rows in heads.projections.items()}
    if not projections.keys() <= order.keys():
        return None
    width = heads.num_heads * heads.dim
    later = calls[max(map(order.__getitem__, projections)) + 1 :]
    output = next((call for call in later if call.layer.in_features == width), None)
    if output is None:
        return None
    members = (
        Member(name, "heads", heads.num_heads, torch.arange(heads.num_heads)[:, None]),
        *(
            Member(n, "out", calls[order[n]].layer.out_features, x)
            for n, x in projections.items()
            if x is not None
        ),
        Member(output.name, "in", width, torch.arange(width).reshape(heads.num_heads, -1)),
    )
    num_parts = 1 if heads.key_value_heads == heads.num_heads else heads.key_value_heads
    return Group(name, heads.num_heads, num_parts, members, "heads")


def _mlp_groups(
    calls: Sequence[_Call], claimed: Container[str], attention_outputs: Container[str]
) -> Iterator[Group]:
    """After attention: one layer, a gated pair or a fused pair, and the layer that reads it."""
    for index, call in enumerate(calls):
        if call.name not in attention_outputs:
            continue
        following = calls[index + 1 : index + 4]
        is_gated = len(following) == 3 and following[0].input is following[1].input
        mlp = following[: 3 if is_gated else 2]
        if len(mlp) < 2 or any(each.name in claimed for each in mlp):
            continue
        *producers, consumer = mlp
        size = consumer.layer.in_features
        widths = {producer.layer.out_features for producer in producers}
        returns_to_stream = consumer.layer.out_features == producers[0].layer.in_features
        if returns_to_stream and widths in ({size}, {2 * size}):
            rows = torch.arange(widths.pop()).reshape(-1, size).T
            members = [Member(producer.name, "out", rows.numel(), rows) for producer in producers]
            members.append(Member(consumer.name, "in", size, torch.arange(size)[:, None]))
            yield Group(producers[0].name, size, 1, tuple(members), "units")


def _layers_with_shared_weights(model: nn.Module) -> set[str]:
    """Or with computed ones, which are not their own parameters."""
    uses = parameter_uses(model)
    linears = ((n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear))
    return {name for name, layer in linears if uses[id(layer.weight)] != 1}


def _reason_to_skip(
    group: Group, structures: Container[str], ignored: Container[str], shared: Container[str]
) -> str | None:
    structure = "heads" if group.kind == "heads" else "channels"
    if structure not in structures:
        return f"structures does not include {structure}"
    if any(member.side != "in" and member.layer in ignored for member in group.members):
        return IGNORED
    if any(member.layer in shared for member in group.members):
        return "one of its weights is shared or computed"
    return f"it has no {group.kind[:-1]} to spare" if group.size == group.num_parts else None


def _failures(
    model: nn.Module, groups: Sequence[Group], run: RunModel, min_ratio: float | None
) -> dict[str, str]:
    """All are checked at once, and by halves only if that fails."""
    if not groups or not (reason := check_groups(model, groups, run, min_ratio)):
        return {}
    if len(groups) == 1:
        return {groups[0].name: reason}
    halves = groups[: len(groups) // 2], groups[len(groups) // 2 :]
    return {k: v for half in halves for k, v in _failures(model, half, run, min_ratio).items()}


def _find_stacks(model: nn.Module, run: RunModel, attention_names: Sequence[str]) -> list[Stack]:
    """Lists of modules that each hold attention, run once and return the shape that they take."""
    lists = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1:
            stack = Stack(name, [_child(name, child) for child, _ in module.named_children()], 0)
            if set(map(stack.block_of, attention_names)) >= set(range(len(module))):
                lists[name] = stack
    output_lengths: dict[str, list[int | None]] = {}

    def record(name: str, _block: nn.Module, args: object, kwargs: object, output: object) -> None:
        is_block = (
            isinstance(output, Tensor | tuple)
            and tree.float_leaves((args, kwargs))
            and stream_of(args, kwargs).shape == stream_of(output).shape
        )
        length = len(output) if isinstance(output, tuple) else 0
        output_lengths.setdefault(name, []).append(length if is_block else None)

    with temporary_hooks(
        model.get_submodule(name).register_forward_hook(partial(record, name), with_kwargs=True)
        for stack in lists.values()
        for name in stack.blocks
    ):
        run(model)
    stacks = []
    for stack in lists.values():
        first, *others = (output_lengths.get(name, []) for name in stack.blocks)
        if len(first) == 1 and first[0] is not None and all(each == first for each in others):
            stacks.append(stack._replace(output_length=first[0]))
    return stacks


def _reason_to_keep(
    model: nn.Module,
    stacks: Sequence[Stack],
    run: RunModel,
    structures: Container[str],
    ignored: Container[str],
) -> str | None:
    """Why no block can be removed."""
    stack, *others = stacks
    if "blocks" not in structures:
        return "structures does not include blocks"
    if others:
        return "blocks are removed only from a model that has one stack of them"
    if any(
        name in ignored for name, _ in model.named_modules() if stack.block_of(name) is not None
    ):
        return "it holds a layer that is ignored"
    if len({tuple(model.get_submodule(name).state_dict()) for name in stack.blocks}) > 1:
        return "its blocks are not all of one kind"
    indices = torch.arange(len(stack.blocks))
    reasons = (check_block_removal(model, stack, kept, run) for kept in (indices[1:], indices[:1]))
    return next(filter(None, reasons), None)
