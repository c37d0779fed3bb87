"""Attention as ONNX defines it, and as ONNX Runtime's optimiser fuses it."""

from __future__ import annotations

import math
from typing import Any

from ...core.dtypes import BOOLEAN, FLOAT32, INT64
from ...graph.arithmetic import apply, cast
from ...graph.attention import attend, join_heads, split_heads
from ...graph.indexing import counter, gather
from ...graph.ir import Declined, Node
from ...graph.products import matmul
from ...graph.views import concat, narrow, reshape, split, transpose
from .quantization import integer_to_float
from .table import MICROSOFT, Context, padded, reads


def _masked(mask: Node | None, seen: Node, filler: float) -> Node:
    """A mask to add, from one more condition."""
    if mask is not None and mask.dtype is BOOLEAN:
        mask = _masked(None, mask, -math.inf)
    term = apply("select", seen, seen.graph.constant(0, FLOAT32), filler)
    return term if mask is None else apply("add", cast(mask, FLOAT32), term)


def _not_later(q: Node, k: Node, past: Any) -> Node:
    """Whether each key is no later than each query, the first of which follows `past` keys."""
    queries = reshape(counter(q.graph, q.shape[-2], past), (q.shape[-2], 1))
    return apply("le", counter(q.graph, k.shape[-2]), queries)


def _after(past: Node | None, new: Node) -> Node:
    return concat([past, new], 2) if past else new


@reads("Attention")
def _attention(
    context: Context,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_k: Node | None = None,
    past_v: Node | None = None,
    lengths: Node | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
) -> Any:
    joined = q.rank == 3
    if joined:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v, past = _after(past_k, k), _after(past_v, v), past_k.shape[2] if past_k else 0
    if (
        softcap
        or lengths
        or (mask and (mask.shape[-1] != k.shape[2] or not (mask.dtype.is_float or mask.dtype is BOOLEAN)))
    ):
        raise Declined("it caps its scores, or has a rare kind of mask")
    causal = bool(is_causal) and past + q.shape[2] == k.shape[2]
    if is_causal and not causal:
        mask = _masked(mask, _not_later(q, k, past), -math.inf)
    result = attend(q, k, v, mask, causal=causal, scale=scale)
    return join_heads(result) if joined else result, k, v


def _seen(mask: Node, batch: Any, keys: Any) -> Node:
    """From any of ONNX Runtime's forms: lengths, ends followed by starts, or a flag for each key."""
    if mask.rank in (2, 3):
        return reshape(
            apply("lt", 0, mask), (mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, mask.shape[-1])
        )
    if mask.rank != 1 or mask.shape[0] not in (batch, 2 * batch):
        raise Declined(f"its mask has shape {mask.shape}")
    key = counter(mask.graph, keys)

    def bounds(start: Any) -> Node:
        return cast(reshape(narrow(mask, 0, start, batch), (batch, 1, 1, 1)), INT64)

    seen = apply("lt", key, bounds(0))
    return seen if mask.shape[0] == batch else apply("and", seen, apply("le", bounds(batch), key))


def _fused(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    bias: Node | None,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> Node:
    bias = _masked(bias, _seen(mask, q.shape[0], k.shape[2]), mask_filter_value) if mask else bias
    return join_heads(attend(q, k, v, bias, causal=bool(unidirectional), scale=scale or None))


def _of_projections(
    qkv: Node, sizes: Any, heads: int, mask: Any, past: Node | None, bias: Any, options: Any
) -> Any:
    q, k, v = (split_heads(part, heads) for part in split(qkv, 2, sizes or [qkv.shape[2] // 3] * 3))
    if past:
        k, v = (_after(gather(past, past.graph.constant(index), 0), new) for index, new in enumerate((k, v)))
    present = concat([reshape(each, (1, *each.shape)) for each in (k, v)], 0) if k.shape == v.shape else None
    return _fused(q, k, v, mask, bias, **options), present


_OPTIONS = ("unidirectional", "scale", "mask_filter_value")


@reads("Attention", domain=MICROSOFT, attributes=_OPTIONS)
def _projecting_attention(
    _: Context,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_length: Node | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Any = None,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> Any:
    if do_rotary or past_present_share_buffer:
        raise Declined("it rotates its queries, or shares its cache")
    qkv = apply("add", matmul(x, weights), bias) if bias else matmul(x, weights)
    return _of_projections(qkv, qkv_hidden_sizes, num_heads, mask, past, attention_bias, options)


@reads("QAttention", domain=MICROSOFT, attributes=_OPTIONS)
def _quantized_attention(context: Context, *inputs: Any, num_heads: int, **options: Any) -> Any:
    x, weights, bias, x_scale, scale, mask, x_zero, zero, past = padded(inputs, 9)
    qkv = integer_to_float(context, x, weights, x_scale, scale, x_zero, zero, bias)
    return _of_projections(qkv, None, num_heads, mask, past, None, options)


@reads("MultiHeadAttention", domain=MICROSOFT, attributes=_OPTIONS)
def _multi_head_attention(_: Context, *inputs: Any, num_heads: int, **options: Any) -> Any:
    q, k, v, bias, mask, attention_bias, past_k, past_v, *rest = (*inputs, *(None,) * 7)
    if any(rest):
        raise Declined("it shares its cache")
    if v is None:  # they are packed, as (batch, tokens, heads, 2 or 3, depth)
        packed = transpose(k or q, (3, 0, 1, 2, 4))
        parts = [gather(packed, q.graph.constant(index), 0) for index in range(packed.shape[0])]
        q, k, v = [q, *(reshape(part, (*part.shape[:2], math.prod(part.shape[2:]))) for part in parts)][-3:]
    if bias:
        rows = split(bias, 0, [q.shape[2], q.shape[2], bias.shape[0] - 2 * q.shape[2]])
        q, k, v = (
            apply("add", each, row) if each.rank == 3 else each
            for each, row in zip((q, k, v), rows, strict=True)
        )
    q, k, v = (split_heads(each, num_heads) if each.rank == 3 else each for each in (q, k, v))
    k, v = _after(past_k, k), _after(past_v, v)
    return _fused(q, k, v, mask, attention_bias, **options), k, v
