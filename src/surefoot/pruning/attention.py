"""Attention modules: where their heads lie, and how they are told that they have fewer."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor, nn
from torch.nn import functional

_SEPARATE = [
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("q", "k", "v"),
    ("to_q", "to_k", "to_v"),
    ("wq", "wk", "wv"),
    ("w_q", "w_k", "w_v"),
    ("linear_q", "linear_k", "linear_v"),
]
_FUSED = ("c_attn", "qkv", "qkv_proj", "to_qkv", "wqkv", "in_proj")
_INTERLEAVED = "query_key_value"
"""In this fused layer, each head's query, key and value are adjacent."""
_HEAD_DIM = ("head_dim", "attention_head_size", "head_size", "dim_head", "d_head", "d_k")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
_QUERIES_PER_KEY = ("num_key_value_groups", "n_rep")
_ALL_HEADS_WIDTH = ("all_head_size", "split_size", "inner_dim", "attn_dim", "embed_dim", "dim")


class Heads(NamedTuple):
    num_heads: int
    dim: int
    key_value_heads: int
    """With grouped-query attention there are fewer of these. They are then all kept."""
    projections: dict[str, Int[Tensor, "heads outputs"] | None]
    """The query, key and value layers by name, with each head's outputs; None if they share all."""


def find_heads(module: nn.Module) -> Heads | None:
    """By the usual names of its layers and sizes. Whatever is found still has to be verified."""
    children = list(module.named_children())
    names = {name.lower(): name for name, _ in children}
    widths = {name.lower(): width for name, child in children if (width := _outputs(child))}
    if keys := next((keys for keys in _SEPARATE if widths.keys() >= set(keys)), None):
        queries, key_width, value_width = (widths[key] for key in keys)
        dim = _head_dim(module, queries)
        if not dim or key_width != value_width or key_width % dim or queries % key_width:
            return None
        rows = torch.arange(queries).reshape(-1, dim)
        shared = rows if key_width == queries else None
        projections = dict(zip(map(names.__getitem__, keys), (rows, shared, shared), strict=True))
        return Heads(len(rows), dim, key_width // dim, projections)
    fused = next((key for key in (*_FUSED, _INTERLEAVED) if key in widths), None)
    shared_heads, dim = _size(module, *_KEY_VALUE_HEADS), _size(module, *_HEAD_DIM)
    if fused and shared_heads and dim and widths[fused] > 3 * shared_heads * dim:
        rows = torch.arange(widths[fused] // dim * dim).reshape(-1, dim)[: -2 * shared_heads]
        return Heads(len(rows), dim, shared_heads, {names[fused]: rows})
    if fused is None or widths[fused] % 3 or not (dim := _head_dim(module, widths[fused] // 3)):
        return None
    outputs, count = torch.arange(widths[fused]), widths[fused] // 3 // dim
    if fused != _INTERLEAVED:
        outputs = outputs.reshape(3, count, dim).transpose(0, 1)
    return Heads(count, dim, count, {names[fused]: outputs.reshape(count, -1)})


def set_head_count(module: nn.Module, count: int) -> None:
    """Change the module's sizes. This comes before its layers are cut."""
    old = find_heads(module)
    if old is None:
        raise AttributeError(f"a {type(module).__name__} has no attention heads")
    key_value_heads = count if old.key_value_heads == old.num_heads else old.key_value_heads
    for names, before, after in (
        (_HEADS, old.num_heads, count),
        (_KEY_VALUE_HEADS, old.key_value_heads, key_value_heads),
        (_QUERIES_PER_KEY, old.num_heads // old.key_value_heads, count // key_value_heads),
        (_ALL_HEADS_WIDTH, old.num_heads * old.dim, count * old.dim),
    ):
        for name in names:
            if _size(module, name) == before:
                setattr(module, name, after)


def _outputs(layer: nn.Module) -> int | None:
    """Those of a linear layer, or of transformers' Conv1D."""
    return layer.out_features if isinstance(layer, nn.Linear) else _size(layer, "nf")


def _size(module: nn.Module, *names: str) -> int | None:
    return next((value for name in names if type(value := vars(module).get(name)) is int), None)


def _head_dim(module: nn.Module, width: int) -> int | None:
    count = _size(module, *_HEADS)
    dim = _size(module, *_HEAD_DIM) or (count and width // count)
    return dim if dim and width % dim == 0 else None


class MultiheadAttention(nn.Module):
    """`nn.MultiheadAttention` with a linear layer for each projection, and any number of heads.

    PyTorch's own requires its heads to fill `embed_dim`, so it cannot lose one. This is called in
    the same way, except that a mask for each head no longer fits once some are gone.
    """

    # These keep nn.TransformerEncoderLayer from its fused kernel, which needs packed weights.
    in_proj_bias, _qkv_same_embed_dim = None, False

    def __init__(self, packed: nn.MultiheadAttention) -> None:
        super().__init__()
        self.num_heads, self.head_dim = packed.num_heads, packed.head_dim
        self.batch_first, self.dropout = packed.batch_first, packed.dropout
        if packed.in_proj_weight is None:
            weights = (packed.q_proj_weight, packed.k_proj_weight, packed.v_proj_weight)
        else:
            weights = packed.in_proj_weight.chunk(3)
        biases = [None] * 3 if packed.in_proj_bias is None else packed.in_proj_bias.chunk(3)
        trainable = packed.out_proj.weight.requires_grad
        self.q_proj, self.k_proj, self.v_proj = (
            linear_layer(weight, bias, trainable=trainable)
            for weight, bias in zip(weights, biases, strict=True)
        )
        output = packed.out_proj
        self.out_proj = linear_layer(output.weight, output.bias, trainable=trainable)
        self.train(packed.training)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """`is_causal` only describes `attn_mask`, as it does in PyTorch."""
        sequence_first = query.ndim == 3 and not self.batch_first

        def by_head(x: Tensor) -> Tensor:
            x = x.transpose(0, 1) if sequence_first else x
            return x.unflatten(-1, (-1, self.head_dim)).transpose(-3, -2)

        q, k, v = map(by_head, (self.q_proj(query), self.k_proj(key), self.v_proj(value)))
        bias = None if attn_mask is None else _additive(attn_mask, q)
        if bias is not None and bias.ndim == 3:
            bias = bias.unflatten(0, q.shape[:-2])
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q)[..., None, None, :]
            bias = padding if bias is None else bias + padding
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = q @ k.mT / math.sqrt(self.head_dim)
            weights = (scores if bias is None else scores + bias).softmax(-1)
            weights = functional.dropout(weights, dropout, self.training)
            mixed = weights @ v
            weights = weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, bias, dropout)
        mixed = mixed.transpose(-3, -2).flatten(-2)
        return self.out_proj(mixed.transpose(0, 1) if sequence_first else mixed), weights


def can_unpack(module: nn.Module) -> bool:
    """A subclass may compute something else."""
    is_plain = type(module) is nn.MultiheadAttention
    return is_plain and module.bias_k is None and not module.add_zero_attn


def unpack(model: nn.Module, name: str) -> None:
    """Replace the `nn.MultiheadAttention` of this name by one whose heads can be removed."""
    packed = model.get_submodule(name)
    assert isinstance(packed, nn.MultiheadAttention)
    model.set_submodule(name, MultiheadAttention(packed))
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # Only the fused kernel takes those.


def linear_layer(weight: Tensor, bias: Tensor | None, *, trainable: bool) -> nn.Linear:
    """A layer with copies of these."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    contiguous = torch.contiguous_format
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=contiguous), trainable)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), trainable)
    return layer


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)
