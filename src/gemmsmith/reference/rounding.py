"""Requantisation, in Python's unbounded integers where the rule is an integer one."""

import math
from typing import Any

import numpy as np

from gemmsmith.reference.activations import limits
from gemmsmith.reference.expected import Array, Expected


def fixed_point(multiplier: float) -> tuple[int, int]:
    """Q and s such that multiplier ≈ Q · 2^(−31−s), with |Q| in [2³⁰, 2³¹)."""
    fraction, exponent = math.frexp(abs(multiplier))
    q = math.floor(fraction * 2**31 + 0.5)
    if q == 2**31:
        q, exponent = q // 2, exponent + 1
    return (q if multiplier >= 0 else -q), -exponent


def scale_and_round(rounding: str, x: int, q: int, s: int) -> int:
    """R(x) under one of the three fixed-point rules."""
    left, right = max(-s, 0), max(s, 0)
    if rounding == "ruy":
        return ((x * q << left) + (1 << 30 + right)) >> 31 + right
    high = ((x * q << left) + (1 << 30)) >> 31
    half = (1 << right) // 2
    if rounding == "gemmlowp" and high < 0:
        return -((half - high) >> right)
    return (high + half) >> right


def requantize_sums(sums: Array, product_scale: Array, stage: Any, activation: Any) -> Expected:
    """The exact path, from integer sums whose unit is `product_scale`."""
    scale, origin = _result_scale(product_scale, stage), 0
    if stage.rounding == "floor":
        x, offset, q, s = (
            np.asarray(v).astype(object) for v in (sums, stage.offset, stage.multiplier, stage.shift)
        )
        steps = np.asarray(np.clip(np.asarray((x + offset) * q // 2**s, object), -(2**31), 2**31), np.float64)
        origin = np.rint(stage.offset * _given_multiplier(stage))
    elif stage.rounding == "nearest_away":
        real = (sums.astype(np.float32) * stage.multiplier + stage.offset).astype(np.float64)
        steps, origin = np.trunc(real + np.copysign(0.5, real)), np.rint(stage.offset)
    elif stage.rounding == "nearest_even":
        rounded = product_scale.astype(np.float32)
        normal = np.isfinite(rounded) & (np.abs(rounded) >= np.finfo(np.float32).smallest_normal)
        multiplier = np.where(normal, rounded / scale, (product_scale / scale).astype(np.float32))
        if stage.multiplier is not None:
            multiplier = _given_multiplier(stage).astype(np.float32)
        steps = np.rint(sums.astype(np.float32) * multiplier).astype(np.float64)
    else:
        q, s = stage.multiplier, stage.shift
        if q is None:
            q, s = np.vectorize(fixed_point, otypes=[np.int64] * 2)(product_scale / scale)
        rule = np.vectorize(lambda *row: scale_and_round(stage.rounding, *map(int, row)), otypes=[object])
        steps = np.asarray(np.clip(rule(sums, q, s), -(2**31), 2**31), np.float64)
    ends = [np.rint(np.float32(limit) / scale) + origin for limit in limits(activation) or ()]
    return Expected.exactly(_stored(np.clip(steps, np.minimum(*ends), np.maximum(*ends)), stage))


def requantize_reals(value: Array, error: Array, product_scale: Array, stage: Any) -> Expected:
    """Every other path: the float result, known to within `error`, over the result's scale."""
    scale = _result_scale(product_scale, stage)
    slack = error + 4 * 2.0**-24 * np.abs(np.nan_to_num(value))
    middle, low, high = (
        _stored(np.nan_to_num(np.rint(point / scale)), stage)
        for point in (value, value - slack, value + slack)
    )
    return Expected(middle, low, high, middle.dtype, np.isnan(value) | np.isinf(error))


def _given_multiplier(stage: Any) -> Array:
    shift = 0 if stage.shift is None else stage.shift + (0 if stage.rounding == "floor" else 31)
    return np.asarray(np.ldexp(np.asarray(stage.multiplier, np.float64), -shift))


def _result_scale(product_scale: Array, stage: Any) -> Array:
    if stage.multiplier is None:
        return np.asarray(stage.scale, np.float32)
    multiplier, largest = _given_multiplier(stage), np.finfo(np.float32).max
    return np.asarray(
        np.clip(np.where(multiplier, product_scale / multiplier, 1), -largest, largest), np.float32
    )


def _stored(steps: Array, stage: Any) -> Array:
    dtype = np.dtype(str(stage.dtype))
    whole_range = np.iinfo(dtype).min, np.iinfo(dtype).max
    bounded = np.clip(steps + stage.zero_point, *(stage.bounds or whole_range))
    return np.asarray(np.clip(bounded, *whole_range)).astype(dtype)
