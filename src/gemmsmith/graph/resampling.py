"""Resizing along any one axis, and sampling at given places: weighted sums of gathers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce

from ..core.dtypes import FLOAT32, FLOAT64, INT64
from ..core.sizes import Int
from ..cpu.window.resizing import TIE
from .arithmetic import add_all, apply, cast, number, widened
from .composites import clamp
from .indexing import counter, gather, lookup
from .ir import Declined, Node
from .views import narrow, replaced, reshape, transpose

COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
)
_NEAREST: dict[str, Callable[[Node], Node]] = {
    "floor": partial(apply, "floor"),
    "ceil": partial(apply, "ceil"),
    "round_prefer_floor": lambda x: _nearest(x, TIE),
    "round_prefer_ceil": lambda x: _nearest(x, -TIE),
}
_REACH = {"linear": 1, "cubic": 2}  # the distance from which an element has no weight
_MOST_TAPS = 128


def resample(
    x: Node,
    axis: int,
    size: Int,
    mode: str,
    coordinates: str,
    scale: float | None = None,
    cubic: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Node:
    """The words are those of ONNX's Resize, but `mode` is its `nearest_mode` if it does not interpolate."""
    old = x.shape[axis]
    # Rounding can decide which element is nearest, so that is worked out in float32, as ONNX Runtime does.
    index = cast(counter(x.graph, size), FLOAT32 if mode in _NEAREST else FLOAT64)
    positions = _positions(index, old, coordinates, scale)

    def taken(indices: Node) -> Node:
        return gather(x, clamp(cast(indices, INT64), 0, old - 1), axis)

    if mode in _NEAREST:
        return taken(_NEAREST[mode](positions))
    shrinking = min(scale or int(size) / int(old), 1) if antialias and size else 1
    reach = math.ceil(_REACH[mode] / shrinking)
    if not x.dtype.is_float or 2 * reach > _MOST_TAPS:
        raise Declined(f"{x.dtype} is not interpolated from {2 * reach} elements")
    taps = _taps(positions, reach, mode, cubic, shrinking)
    if exclude_outside:
        taps = [(indices, apply("select", _is_inside(indices, old), weights, 0)) for indices, weights in taps]
    if exclude_outside or shrinking < 1:
        total = add_all(weights for _, weights in taps)
        taps = [(indices, apply("div", weights, total)) for indices, weights in taps]
    dtype, shape = widened(x).dtype, replaced((1,) * x.rank, axis, size)
    terms = (apply("mul", widened(taken(at)), reshape(cast(weights, dtype), shape)) for at, weights in taps)
    return cast(add_all(terms), x.dtype)


def _nearest(positions: Node, past_middle: float) -> Node:
    """Rounded up from more than so far past the middle of two integers."""
    below = apply("floor", positions)
    moves = apply("lt", past_middle, apply("sub", apply("sub", positions, below), 0.5))
    return apply("select", moves, apply("add", below, 1), below)


def _taps(
    positions: Node, reach: int, mode: str, cubic: float = -0.75, shrinking: float = 1
) -> list[tuple[Node, Node]]:
    """The indices, as floats, of the elements within `reach` on each side, with their weights."""
    taps = []
    for tap in range(1 - reach, 1 + reach):
        indices = apply("add", apply("floor", positions), tap)
        distances = apply("mul", apply("abs", apply("sub", indices, positions)), shrinking)
        if mode == "linear":
            weights = apply("max", apply("sub", 1, distances), 0)
        else:
            near = _polynomial(distances, cubic + 2, -cubic - 3, 0, 1)
            far = _polynomial(apply("min", distances, 2), cubic, -5 * cubic, 8 * cubic, -4 * cubic)
            weights = apply("select", apply("le", distances, 1), near, far)
        taps.append((indices, weights))
    return taps


def _polynomial(x: Node, highest: float, *others: float) -> Node:
    result = number(highest, x.dtype, x.graph)
    for coefficient in others:
        result = apply("add", apply("mul", x, result), coefficient)
    return result


def _is_inside(indices: Node, size: Int) -> Node:
    return apply("and", apply("le", 0, indices), apply("lt", indices, size))


def _positions(index: Node, old: Int, coordinates: str, scale: float | None) -> Node:
    """Where each new element lies among the old."""
    (new,) = index.shape
    count = number(new, index.dtype, index.graph)
    factor = scale or apply("div", count, old)
    if coordinates == "asymmetric":
        return apply("div", index, factor)
    if coordinates in ("align_corners", "pytorch_half_pixel") and new == 1:
        return index
    if coordinates == "align_corners":
        return apply("div", apply("mul", index, old - 1), new - 1)
    centres = apply("div", apply("add", index, 0.5), factor)
    if coordinates == "half_pixel_symmetric":  # what rounding the size has cut off is shared by both ends
        lost = apply("sub", old, apply("div", count, factor))
        centres = apply("add", centres, apply("mul", lost, 0.5))
    return centres if coordinates == "tf_half_pixel_for_nn" else apply("sub", centres, 0.5)


def sample_grid(x: Node, grid: Node, mode: str, padding: str, align_corners: bool) -> Node:
    """As torch's `grid_sample`: `x` is (N, C, …), and `grid` (N, …, axes), with the last axis first."""
    axes = x.rank - 2
    if grid.rank != x.rank or grid.shape[-1] != axes or grid.shape[0] != x.shape[0]:
        raise ValueError(f"a grid of shape {grid.shape} does not suit an input of shape {x.shape}")
    if not x.dtype.is_float or 0 in x.shape[2:] or (mode == "cubic" and axes > 2):
        raise Declined("it samples integers or nothing, or a volume by cubics")
    table = transpose(x, (*range(2, x.rank), 0, 1))
    table = reshape(table, (*table.shape[:-1], *(1,) * axes, x.shape[1]))
    along = [
        _grid_taps(widened(narrow(grid, axes + 1, axes - 1 - axis, 1)), size, mode, padding, align_corners)
        for axis, size in enumerate(x.shape[2:])
    ]
    terms = []
    for corner in itertools.product(*along):
        values = widened(lookup(table, [indices for indices, _ in corner]))
        weights = cast(reduce(partial(apply, "mul"), (each for _, each in corner)), values.dtype)
        terms.append(apply("select", apply("eq", weights, 0), 0, apply("mul", values, weights)))
    return transpose(cast(add_all(terms), x.dtype), (0, axes + 1, *range(1, axes + 1)))


def _grid_taps(places: Node, size: Int, mode: str, padding: str, aligned: bool) -> list[tuple[Node, Node]]:
    """Indices inside one axis and their weights, for places that run from −1 to 1."""
    span, edge = (size - 1, 0.0) if aligned else (size, -0.5)
    positions = apply("add", apply("mul", apply("mul", apply("add", places, 1), 0.5), span), edge)

    def padded(at: Node) -> Node:
        if padding == "reflection" and span > 0:
            beyond = apply("sub", at, edge)
            periods = apply("mul", apply("round", apply("div", beyond, 2 * span)), 2 * span)
            at = apply("add", apply("abs", apply("sub", beyond, periods)), edge)
        return at if padding == "zeros" else clamp(at, 0, size - 1)

    if mode == "nearest":
        taps = [(apply("round", padded(positions)), number(1, places.dtype, places.graph))]
    elif mode == "linear":
        taps = _taps(padded(positions), 1, mode)
    else:
        taps = [(apply("round", padded(at)), weights) for at, weights in _taps(positions, _REACH[mode], mode)]
    return [
        (clamp(cast(at, INT64), 0, size - 1), apply("select", _is_inside(at, size), weights, 0))
        for at, weights in taps
    ]
