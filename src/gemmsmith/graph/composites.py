"""Operations made of simpler ones. Those in `EXPANSIONS` stay whole until rewrites have seen them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.dtypes import FLOAT32, FLOAT64, INT32, NIBBLES, DType
from ..core.sizes import Int, same
from .arithmetic import apply, cast, elementwise, mean, number, reduce, widened
from .indexing import counter, gather
from .ir import OPS, Declined, Node, Op, number_of
from .views import axis_of, concat, expand, inverse, narrow, order_of, replaced, reshape, transpose


def power(x: Node, exponent: Node) -> Node:
    """The result has the type of `x`."""
    known = number_of(exponent)
    if known in (1, 2, 3, 4):
        result = x if known == 1 else apply("mul", x, x)
        result = result if known <= 2 else apply("mul", result, x if known == 3 else result)
        return expand(result, exponent.shape)
    if not x.dtype.is_float:
        raise Declined("a power of integers would not be exact")
    wide = x.dtype if exponent.dtype is x.dtype else FLOAT64
    return cast(apply("pow", cast(x, wide), cast(exponent, wide)), x.dtype)


def clamp(x: Node, low: Node | float | None, high: Node | float | None) -> Node:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def softmax(x: Node, axis: int, zeros: bool = False) -> Node:
    """A row of −∞ gives NaN, or else `zeros`."""
    if not x.dtype.is_float:
        raise TypeError(f"a softmax needs floats, not {x.dtype}")
    node = x.graph.add("softmax", [x], x.shape, x.dtype, axis=axis_of(axis, x.rank), zeros=zeros)
    return _expand_softmax(node) if x.static else node


def _expand_softmax(node: Node) -> Node:
    x, axes = widened(node.inputs[0]), [node.attributes["axis"]]
    peak = reduce("reduce_max", x, axes)
    powers = apply("exp_of_negative", apply("sub", x, peak))
    shares = apply("mul", powers, apply("div", 1, reduce("reduce_sum", powers, axes)))
    if node.attributes["zeros"]:
        shares = apply("select", apply("eq", peak, -np.inf), 0, shares)
    return cast(shares, node.dtype)


def log_softmax(x: Node, axis: int) -> Node:
    shifted = apply("sub", widened(x), reduce("reduce_max", widened(x), [axis]))
    # The largest power is 1, and adding the others to it would round small ones away.
    is_largest = apply("eq", shifted, 0)
    others = reduce("reduce_sum", apply("select", is_largest, 0, apply("exp_of_negative", shifted)), [axis])
    ties = apply("sub", reduce("reduce_sum", cast(is_largest, shifted.dtype), [axis]), 1)
    return cast(apply("sub", shifted, log1p(apply("add", others, ties))), x.dtype)


def log1p(x: Node) -> Node:
    """Kahan's way: the quotient makes up for the rounding of 1 + x."""
    wide = widened(x)
    total = apply("add", wide, 1)
    plain = apply("log", total)
    mended = apply("mul", plain, apply("div", wide, apply("sub", total, 1)))
    result = apply("select", apply("lt", total, 2), mended, plain)
    return cast(apply("select", apply("eq", total, 1), wide, result), x.dtype)


def normalize(x: Node, axes: Sequence[int], epsilon: float, centred: bool = True) -> tuple[Node, Node, Node]:
    """Gives `x` at unit variance or RMS along `axes`, its mean, and the factor; all of 32 bits or more."""
    x = widened(x)
    centre = mean(x, axes)
    x = apply("sub", x, centre) if centred else x
    factor = apply("div", 1, apply("sqrt", apply("add", mean(apply("mul", x, x), axes), epsilon)))
    return apply("mul", x, factor), centre, factor


def affine(x: Node, scale: Node | None, bias: Node | None, dtype: DType) -> Node:
    """x · scale + bias, rounded once to `dtype`."""
    x = x if scale is None else apply("mul", x, cast(scale, x.dtype))
    return cast(x if bias is None else apply("add", x, cast(bias, x.dtype)), dtype)


def layer_norm(
    x: Node, axes: Sequence[int], scale: Node | None, bias: Node | None, epsilon: float, centred: bool = True
) -> Node:
    """RMSNorm, if not `centred`."""
    return affine(normalize(x, axes, epsilon, centred)[0], scale, bias, x.dtype)


def quantize(x: Node, scale: Node, zero: Node) -> Node:
    """round(x / scale) + zero, clipped to the type of `zero`."""
    if zero.dtype.is_float or zero.dtype.bits not in (8, 16):
        raise Declined(f"nothing is quantised to {zero.dtype}")
    return elementwise("quantize", [x, scale, zero], zero.dtype)


def _expand_quantize(node: Node) -> Node:
    x, scale, zero = node.inputs
    ratios = apply("div", cast(x, FLOAT32), cast(scale, FLOAT32))
    return to_levels(ratios, zero, node.dtype.lowest, node.dtype.highest)


def to_levels(ratios: Node, zero: Node, lowest: int, highest: int) -> Node:
    """Round, add `zero` and clip. The bounds are whole, so clipping before rounding gives the same levels."""
    bounds = (apply("sub", bound, cast(zero, FLOAT32)) for bound in (lowest, highest))
    steps = elementwise("round_within", [ratios, *bounds], INT32)
    return cast(apply("add", steps, cast(zero, INT32)), zero.dtype)


def _fold_quantize(node: Node, x: NDArray[Any], scale: NDArray[Any], zero: NDArray[Any]) -> Any:
    steps = np.rint(x.astype(np.float32) / scale.astype(np.float32)) + zero
    return np.clip(steps, node.dtype.lowest, node.dtype.highest)


def dequantize(x: Node, scale: Node, zero: Node | None = None) -> Node:
    """(x − zero) · scale, in the type of `scale`."""
    if x.dtype.is_float or (x.dtype in NIBBLES and not (x.constant and scale.constant)):
        raise Declined(f"{x.dtype} is not dequantised")
    return elementwise("dequantize", [x, scale, zero or x.graph.constant(0, x.dtype)], scale.dtype)


def _expand_dequantize(node: Node) -> Node:
    x, scale, zero = (cast(each, FLOAT32) for each in node.inputs)
    return cast(apply("mul", apply("sub", x, zero), scale), node.dtype)


def _fold_dequantize(_: Node, *arrays: NDArray[Any]) -> Any:
    x, scale, zero = (array.astype(np.float32) for array in arrays)
    return (x - zero) * scale


def pad(
    x: Node, amounts: Sequence[tuple[Int, Int]], mode: str = "constant", value: Node | None = None
) -> Node:
    """Add elements before and after each axis, or remove them. `mode` is as `np.pad`'s."""
    for axis, (before, after) in enumerate(amounts):
        cut_before, cut_after = max(0, -before), max(0, -after)
        size = x.shape[axis] + before + after
        if mode == "constant" and cut_before + cut_after > x.shape[axis] and size >= 0:
            x, amounts = narrow(x, axis, 0, 0), replaced(amounts, axis, (0, size))  # only filler is left
        else:
            x = narrow(x, axis, cut_before, x.shape[axis] - cut_before - cut_after)
    amounts = tuple((max(before, 0), max(after, 0)) for before, after in amounts)
    padded = [axis for axis, pair in enumerate(amounts) if not (same(pair[0], 0) and same(pair[1], 0))]
    if mode != "constant":
        for axis in padded:
            x = gather(x, _sources(x, x.shape[axis], *amounts[axis], mode), axis)
    if mode != "constant" or not padded:
        return x
    if order := order_of(x):
        return transpose(pad(x.inputs[0], [amounts[axis] for axis in inverse(order)], mode, value), order)
    value = number(0, x.dtype, x.graph) if value is None else reshape(value, ())
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, amounts, strict=True))
    node = x.graph.add("pad", [x, value], shape, x.dtype, amounts=amounts)
    return _expand_pad(node) if x.static else node


def _sources(x: Node, size: Int, before: Int, after: Int, mode: str) -> Node:
    """Which element each position of a padded axis repeats."""
    position = counter(x.graph, size + before + after, -before)
    if mode == "edge":
        return clamp(position, 0, size - 1)
    if mode == "wrap":
        return apply("mod", position, size)
    if mode != "reflect":
        raise ValueError(f"the padding mode {mode!r} is unknown")
    folded = apply("mod", position, 2 * size - 2)
    return apply("min", folded, apply("sub", 2 * size - 2, folded))


def _expand_pad(node: Node) -> Node:
    x, value = node.inputs
    for axis, amounts in reversed(list(enumerate(node.attributes["amounts"]))):
        before, after = (expand(value, replaced(x.shape, axis, amount)) for amount in amounts)
        x = concat([before, x, after], axis)
    return x


EXPANSIONS: dict[str, Callable[[Node], Node]] = {
    "softmax": _expand_softmax,
    "quantize": _expand_quantize,
    "dequantize": _expand_dequantize,
    "pad": _expand_pad,
}
OPS.update(softmax=Op(), pad=Op(), quantize=Op(_fold_quantize), dequantize=Op(_fold_dequantize))
