"""Attention's geometry, derived and checked once: softmax(scale · q·kᵀ + mask) · v."""

from __future__ import annotations

import math
from typing import NamedTuple

from .arrays import Spec, dense_strides
from .dtypes import FLOAT64, FLOATS, INT32, DType
from .errors import UnsupportedError
from .geometry import Walk, check_no_self_overlap
from .scope import top

MOST_KEYS = 1 << 30  # kernels count them in 32 bits
_LARGEST_FLOAT32 = 3.4e38


class Heads(NamedTuple):
    """An array of (…, heads, rows, columns), by its strides in bytes."""

    dtype: DType
    batch: Walk
    head: int
    row: int
    step: int


class Attention(NamedTuple):
    """Any size may be a `Size`, but for `group` and the depths."""

    batches: int
    kv_heads: int
    group: int  # query heads to a KV head
    queries: int
    keys: int
    depth: int
    value_depth: int
    q: Heads
    k: Heads
    v: Heads
    out: Heads
    mask: Heads | None  # of floats that are added, or of bytes that are not zero where a key is seen
    lengths: Walk | None  # over an int32 for each batch
    length_offset: int
    causal: bool
    window: int | None
    scale: float
    result_shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        """The queries that share one KV head."""
        return self.group * self.queries

    @property
    def empty(self) -> bool:
        return any(size == 0 for size in self.result_shape)

    def __str__(self) -> str:
        types = "/".join(dict.fromkeys(array.dtype.name for array in (self.q, self.k, self.v)))
        return (
            f"{types} attention of {self.batches}×{self.kv_heads * self.group} heads, "
            f"{self.group} to a KV head, {self.queries} queries, {self.keys} keys, depth {self.depth}"
            f"{', causal' * self.causal}{', masked' * (self.mask is not None)}"
        )


class AttentionExplanation(NamedTuple):
    """How a call of `attention` would run."""

    problem: str
    chosen: str  # the kernel's name
    tasks: int
    key_parts: int  # the most into which a KV head's keys are split
    threads: int
    estimate: float  # seconds, for the largest sizes of the class

    def __repr__(self) -> str:
        parts = f", with keys in up to {self.key_parts} parts" if self.key_parts > 1 else ""
        return (
            f"{self.problem} on cpu\n* {self.chosen}: {self.tasks} tasks on {self.threads} threads{parts}; "
            f"about {self.estimate * 1e6:,.1f} µs at the top of its size class"
        )


def describe_attention(
    q: Spec,
    k: Spec,
    v: Spec,
    out: Spec | None = None,
    mask: Spec | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    lengths: Spec | None = None,
    length_offset: int = 0,
    window: int | None = None,
) -> Attention:
    """With no `out`, the result is dense and has `q`'s type. All are in this machine's byte order.

    `lengths` plus `length_offset` is the number of valid keys, n, of each batch, read when the step runs.
    A causal query i then sees the keys up to i + max(n − L, 0), and only the last `window` of those.
    """
    for name, spec in (("q", q), ("k", k), ("v", v), ("out", out)):
        if spec is not None and spec.dtype not in FLOATS:
            raise TypeError(f"{name} has type {spec.dtype}; attention takes float32, float16 or bfloat16")
    batch, (heads, queries, depth), (kv_heads, keys, value_depth) = _sizes(q, k, v)
    rank = max(len(spec.shape) for spec in (q, k, v))
    result_shape = (*batch, heads, queries, value_depth)[-rank:]
    if out is None:
        out = Spec(result_shape, dense_strides(result_shape, q.dtype.itemsize), q.dtype)
    elif out.shape != result_shape:
        raise ValueError(f"out has shape {out.shape}; it must be the result's, {result_shape}")
    else:
        check_no_self_overlap(out)
    if mask is not None:
        _check_mask(mask, (*result_shape[:-1], keys))
    if lengths is not None and (lengths.dtype is not INT32 or not _broadcasts(lengths.shape, batch)):
        raise ValueError(
            f"the keys' lengths are {lengths.dtype} of shape {lengths.shape}; they must be int32 of {batch}"
        )
    if scale is not None and not abs(scale) <= _LARGEST_FLOAT32:
        raise ValueError(f"scale is {scale}; it must be a finite float32")
    if window is not None and (not causal or window < 1):
        raise ValueError(f"the sliding window is {window}; it must be positive, and the attention causal")
    if max(top(keys), top(queries)) > MOST_KEYS:
        raise UnsupportedError(f"q has {queries} queries and k {keys} keys; the limit is {MOST_KEYS:,}")
    depth = int(depth)
    return Attention(
        batches=math.prod(batch),
        kv_heads=kv_heads,
        group=1 if heads == kv_heads else int(heads // kv_heads),
        queries=queries,
        keys=keys,
        depth=depth,
        value_depth=int(value_depth),
        q=heads_of(q, batch),
        k=heads_of(k, batch),
        v=heads_of(v, batch),
        out=heads_of(out, batch),
        mask=mask and heads_of(mask, batch),
        lengths=lengths and Walk.over(zip(batch, _strides(lengths, len(batch)), strict=True)),
        length_offset=length_offset,
        causal=causal,
        window=window,
        scale=max(depth, 1) ** -0.5 if scale is None else float(scale),
        result_shape=result_shape,
    )


def _sizes(q: Spec, k: Spec, v: Spec) -> tuple[tuple[int, ...], ...]:
    """The batch axes, (H, L, D) and (G, S, Dv)."""
    for name, spec, axes in (("q", q, "H, L, D"), ("k", k, "G, S, D"), ("v", v, "G, S, Dv")):
        if len(spec.shape) < 2:
            raise ValueError(f"{name} has shape {spec.shape}; it must be (…, {axes})")
    rank = max(3, *(len(spec.shape) for spec in (q, k, v)))
    of_q, of_k, of_v = shapes = [(1,) * (rank - len(spec.shape)) + spec.shape for spec in (q, k, v)]
    if of_q[-1] != of_k[-1]:
        raise ValueError(f"q has shape {q.shape} and k has shape {k.shape}: their last axes must be equal")
    if of_k[-3:-1] != of_v[-3:-1]:
        raise ValueError(
            f"k has shape {k.shape} and v has shape {v.shape}: they must have the same heads and keys"
        )
    heads, kv_heads = of_q[-3], of_k[-3]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"q has {heads} heads, which k's {kv_heads} do not divide; the axes are (…, heads, tokens, depth)"
        )
    batch = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))[:-3]
    if not all(_broadcasts(shape[:-3], batch) for shape in shapes):
        raise ValueError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}: their batch axes do not broadcast"
        )
    return batch, of_q[-3:], of_v[-3:]


def _check_mask(mask: Spec, scores: tuple[int, ...]) -> None:
    if mask.dtype not in FLOATS | {FLOAT64} and mask.dtype.bits != 8:
        raise TypeError(f"mask has type {mask.dtype}; pass booleans, or floats to add to the scores")
    if not _broadcasts(mask.shape, scores):
        raise ValueError(f"mask has shape {mask.shape}, which does not broadcast to the scores' {scores}")


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == wanted for size, wanted in pairs)


def _strides(spec: Spec, rank: int) -> list[int]:
    """When broadcast to `rank` axes."""
    own = [0 if size == 1 else stride for size, stride in zip(spec.shape, spec.strides, strict=True)]
    return [0] * (rank - len(own)) + own


def heads_of(spec: Spec, batch: tuple[int, ...]) -> Heads:
    *leading, head, row, step = _strides(spec, len(batch) + 3)
    return Heads(spec.dtype, Walk.over(zip(batch, leading, strict=True)), head, row, step)
