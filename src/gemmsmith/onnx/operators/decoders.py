"""The attention and the norms of ONNX Runtime GenAI's decoders."""

from __future__ import annotations

import math
from typing import Any

from ...core.activation import Activation
from ...core.dtypes import FLOAT32, INT32, INT64
from ...core.sizes import Int, largest
from ...graph.arithmetic import activate, apply, cast, widened
from ...graph.attention import attend, join_heads
from ...graph.composites import affine, layer_norm, normalize, softmax
from ...graph.decoding import append, rotate
from ...graph.indexing import counter, gather
from ...graph.ir import Declined, Node, sizes_of
from ...graph.products import matmul
from ...graph.views import axis_of, concat, expand, narrow, replaced, reshape, split, swap_last, transpose
from .table import MICROSOFT, Context, padded, reads


@reads("SimplifiedLayerNormalization")
@reads("SimplifiedLayerNormalization", domain=MICROSOFT)
def _simplified_norm(
    _: Context, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    values, _mean, factor = normalize(x, range(axis_of(axis, x.rank), x.rank), epsilon, centred=False)
    return affine(values, scale, None, scale.dtype), cast(factor, FLOAT32)


@reads("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_simplified_norm(
    _: Context, x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> Any:
    total = apply("add", apply("add", x, bias) if bias else x, skip)
    values, mean, factor = normalize(total, [-1], epsilon, centred=False)
    return affine(values, scale, None, x.dtype), mean, factor, total


def _by_head(x: Node, heads: int) -> Node:
    if x.rank != 3 or heads <= 0 or x.shape[2] % heads:
        raise ValueError(f"an array of shape {x.shape} cannot be split into {heads} heads")
    return reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def _swap_heads(x: Node) -> Node:
    return transpose(x, (0, 2, 1, 3))


def _rotated(x: Node, tables: tuple[Node, Node], positions: Node | None, interleaved: int) -> Node:
    """`x` is (batches, tokens, heads, depth). Without `positions` the tables have a row for each token."""
    cos, sin = (gather(table, positions, 0) if positions else table for table in tables)
    cos, sin = (reshape(each, (*each.shape[:-1], 1, each.shape[-1])) for each in (cos, sin))
    return rotate(x, cos, sin, bool(interleaved))


def _rotary_embedding(
    x: Node, cos: Node, sin: Node, positions: Node | None, interleaved: int, num_heads: int, width: int
) -> Node:
    heads = _swap_heads(x) if x.rank == 4 else _by_head(x, num_heads)
    cos, sin = (narrow(each, each.rank - 1, 0, (width or heads.shape[3]) // 2) for each in (cos, sin))
    result = _rotated(heads, (cos, sin), positions, interleaved)
    return _swap_heads(result) if x.rank == 4 else reshape(result, x.shape)


@reads("RotaryEmbedding")
def _rotary(
    _: Context,
    x: Node,
    cos: Node,
    sin: Node,
    positions: Node | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    return _rotary_embedding(x, cos, sin, positions, interleaved, num_heads, rotary_embedding_dim)


@reads("RotaryEmbedding", domain=MICROSOFT)
def _microsoft_rotary(
    context: Context,
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Node:
    if is_packed_batching or scale != 1:
        raise Declined("its batches are ragged, or its angles scaled")
    if positions.rank < 2:  # the first token's
        positions = apply("add", cast(positions, INT64), counter(context.graph, x.shape[-2]))
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    return _rotary_embedding(x, cos, sin, positions, interleaved, heads, rotary_embedding_dim)


@reads("GroupQueryAttention", domain=MICROSOFT, constants=(6,))
def _group_query_attention(
    context: Context,
    q: Node,
    k: Node | None,
    v: Node | None,
    past_k: Node | None,
    past_v: Node | None,
    last: Node,
    total: Node,
    *optional: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    causal: int = 1,
    sliding_window_cache: int = 0,
) -> Any:
    """`last` is the position of each batch's last token, and `total` the most tokens that any may have."""
    cos, sin, positions, bias, sinks, k_scale, v_scale, q_norm, k_norm, *rest = padded(
        optional, max(len(optional), 9)
    )
    if k_scale or v_scale or any(rest) or sliding_window_cache or not causal:
        raise Declined("it is not causal, or has a quantised or a circular cache, or padded chunks")
    graph, (batches, tokens, *_), (keys,) = context.graph, q.shape, sizes_of(total)
    if tokens > keys:
        raise ValueError(
            f"there are {tokens} new tokens, but {keys} in all; the attention mask must cover old and new"
        )
    if k is None or v is None:
        together, v = split(
            _by_head(q, num_heads + 2 * kv_num_heads), 2, [num_heads + kv_num_heads, kv_num_heads]
        )
        parts = [together]  # so that one step rotates queries and keys
    else:
        parts, v = [_by_head(q, num_heads), _by_head(k, kv_num_heads)], _by_head(v, kv_num_heads)

    def apart(parts: list[Node]) -> list[Node]:
        return split(parts[0], 2, [num_heads, kv_num_heads]) if len(parts) == 1 else parts

    if q_norm or k_norm:
        pairs = zip(apart(parts), (q_norm, k_norm), strict=True)
        parts = [layer_norm(x, [3], weights, None, qk_norm_epsilon, centred=False) for x, weights in pairs]
    last = cast(reshape(last, (batches,)), INT32)
    # A first prompt may be padded at its end, and so have fewer tokens than rows.
    starts = apply("max", apply("sub", cast(last, INT64), tokens - 1), 0)
    places = apply("add", reshape(starts, (batches, 1)), counter(graph, tokens))
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("it has do_rotary, but no tables of cosines and sines")
        if keys > cos.shape[0]:
            raise ValueError(f"there are {keys} tokens, but the model's context holds {cos.shape[0]}")
        parts = [_rotated(x, (cos, sin), positions or places, rotary_interleaved) for x in parts]
    q, k = map(_swap_heads, apart(parts))

    def cached(past: Node | None, new: Node) -> Node:
        past = past or narrow(new, 2, 0, 0)
        return append(past, new, starts, largest(past.shape[-2], keys))

    k, v = cached(past_k, k), cached(past_v, _swap_heads(v))
    window = local_window_size if local_window_size > 0 else None
    plain = not (softcap or sinks or smooth_softmax == 1)
    seen_k, seen_v = (each if plain and not bias else narrow(each, 2, 0, keys) for each in (k, v))
    if bias:
        bias = narrow(bias, 3, 0, keys)
    if plain:
        result = attend(q, seen_k, seen_v, bias, causal=True, scale=scale or None, last=last, window=window)
    else:
        if smooth_softmax == 1 and not sinks:
            sinks = expand(graph.constant(0, q.dtype), (num_heads,))
        seen = _seen(places, last, keys, window)
        result = _spelled_out(q, seen_k, seen_v, seen, bias, scale, softcap, sinks)
    return join_heads(result), k, v


def _seen(places: Node, last: Node, keys: Int, window: int | None) -> tuple[Node, Node]:
    """Which keys exist, in a shape for the values, and which each query sees, in one for the scores."""
    (batches, tokens), key = places.shape, counter(places.graph, keys)
    ends = reshape(cast(last, INT64), (batches, 1, 1, 1))
    own = apply("min", reshape(places, (batches, 1, tokens, 1)), ends)
    seen = apply("le", key, own)
    if window:
        seen = apply("and", seen, apply("lt", apply("sub", own, window), key))
    return apply("le", reshape(key, (keys, 1)), ends), seen


def _spelled_out(
    q: Node,
    k: Node,
    v: Node,
    masks: tuple[Node, Node],
    bias: Node | None,
    scale: float,
    softcap: float,
    sinks: Node | None,
) -> Node:
    """As two products and a softmax, for capped scores and sinks, which the attention step lacks."""
    (batches, heads, tokens, depth), (kv_heads, keys), (exists, seen) = q.shape, k.shape[1:3], masks

    def by_kv_head(x: Node) -> Node:
        return reshape(x, (batches, kv_heads, heads // kv_heads * tokens, x.shape[3]))

    scores = reshape(matmul(by_kv_head(widened(q)), swap_last(widened(k))), (batches, heads, tokens, keys))
    scores = apply("mul", scores, scale or int(depth) ** -0.5)
    if softcap:
        scores = activate(scores, Activation("tanh", softcap, 1 / softcap))
    scores = apply("select", seen, apply("add", scores, widened(bias)) if bias else scores, -math.inf)
    if sinks:  # one more score, with no value
        scores = concat(
            [scores, expand(reshape(widened(sinks), (heads, 1, 1)), replaced(scores.shape, 3, 1))], 3
        )
    weights = narrow(softmax(scores, 3), 3, 0, keys)
    result = matmul(by_kv_head(weights), apply("select", exists, widened(v), 0))
    return cast(reshape(result, q.shape), q.dtype)
