"""Attention with the whole matrix of scores in hand."""

from typing import Any

import numpy as np

from gemmsmith.reference.expected import Array, Expected

_ROUNDING = 2.0**-24
_NARROW_WEIGHTS = 2.0**-8 + 2e-4  # with bfloat16 throughout, weights may be cut to it, after a coarser exp


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    out_dtype: Any = None,
) -> Expected:
    """What `gemmsmith.attention` must return. A key that a row does not see plays no part in it."""
    given = [np.asarray(array) for array in (q, k, v)]
    narrow = all(array.dtype.name == "bfloat16" for array in given)
    dtype, rank = np.dtype(out_dtype or given[0].dtype).newbyteorder("="), max(array.ndim for array in given)
    with np.errstate(all="ignore"):
        q, k, v = (np.array(array, np.float64, ndmin=3) for array in given)
        k, v = (np.repeat(array, q.shape[-3] // max(array.shape[-3], 1), axis=-3) for array in (k, v))
        (queries, depth), keys = q.shape[-2:], k.shape[-2]
        scale = 1 / np.sqrt(max(depth, 1)) if scale is None else scale
        bias = _bias(mask)
        if causal:
            bias = np.where(np.tri(queries, keys, keys - queries, dtype=bool), bias, -np.inf)
        scores = np.where(bias == -np.inf, -np.inf, scale * (q @ k.mT) + bias)
        seen = scores != -np.inf
        highest = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        weights = np.where(seen, np.exp(scores - highest), 0)
        weights = np.where(seen, weights / weights.sum(axis=-1, keepdims=True), 0)
        finite = np.where(np.isfinite(v), v, 0)
        value = weights @ finite
        for special, found in ((np.inf, v == np.inf), (-np.inf, v == -np.inf), (np.nan, np.isnan(v))):
            value += np.where(seen.astype(float) @ found > 0, special, 0)
        # The error of a score is the relative error of its weight, and of its share in their sum.
        sizes = abs(scale) * (np.abs(q) @ np.abs(k).mT) * (np.sqrt(depth) + 2) + 2 * np.abs(bias)
        slips = _ROUNDING * (sizes + 4 * (highest - scores) + np.sqrt(keys) + 16) + _NARROW_WEIGHTS * narrow
        slips = np.where(weights > 0, weights * np.expm1(np.minimum(slips, 50)), 0)
        error = (slips + weights * slips.sum(axis=-1, keepdims=True)) @ np.abs(finite)
        error += 2.0**-100 * (seen.astype(float) @ np.abs(finite))  # lesser weights may count as zero
        error = np.where(np.isfinite(value), error, 0)
        shape = value.shape[-rank:]
        return Expected.within(value.reshape(shape), error.reshape(shape), dtype)


def _bias(mask: Any) -> Array:
    mask = np.asarray(True if mask is None else mask)
    if mask.dtype == bool:
        return np.where(mask, 0.0, -np.inf)
    return np.asarray(mask.astype(np.float32), np.float64)
