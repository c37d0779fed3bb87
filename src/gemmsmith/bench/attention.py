"""Attention's operands, and a check of a sample of any contender's answer."""

import numpy as np

from gemmsmith import reference
from gemmsmith.bench.operands import Array, random_input
from gemmsmith.bench.shapes import Shape
from gemmsmith.bench.workloads import Recipe

_TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}
"""The largest error, relative to the largest value of a row."""


def operands(dtype: str, shape: Shape) -> list[Array]:
    """q, k and v, with scores whose standard deviation is about one."""
    assert shape.heads
    heads, recipe = shape.heads, Recipe(dtype)
    q = random_input(recipe, Shape(heads.queries * shape.m, 0, shape.k, shape.batch))
    k, v = random_input(recipe, Shape(shape.batch * heads.keys * shape.n + 1, 0, shape.k, batch=2))[:, 1:]
    return [
        (q * 3).astype(q.dtype).reshape(shape.batch, heads.queries, shape.m, shape.k),
        *(array.reshape(shape.batch, heads.keys, shape.n, shape.k) for array in (k, v)),
    ]


def find_error(result: Array, q: Array, k: Array, v: Array, causal: bool) -> str | None:
    if result.shape != q.shape:
        return f"the result has shape {result.shape}"
    queries, keys = q.shape[-2], k.shape[-2]
    rows = np.unique(np.linspace(0, queries - 1, 24).astype(int))
    mask = np.arange(keys) <= rows[:, None] + keys - queries if causal else None
    for head in ((0, 0), (-1, -1)):
        expected = reference.attention(q[head][rows], k[head], v[head], mask=mask).value
        errors = np.abs(result[head][rows].astype(np.float64) - expected)
        if not (errors <= _TOLERANCES[q.dtype.name] * np.abs(expected).max(axis=1, keepdims=True)).all():
            return f"sampled values are wrong by up to {errors.max():.3g}"
    return None
