"""Resizing along any one axis, as a weighted sum of gathers. It serves what has no window step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from ..core.dtypes import FLOAT64, INT64
from ..core.sizes import Int
from .arithmetic import apply, cast, number, widened
from .composites import clamp
from .indexing import counter, gather
from .ir import Declined, Graph, Node
from .views import replaced, reshape

_NEAREST: dict[str, Callable[[Node], Node]] = {
    "floor": partial(apply, "floor"),
    "ceil": partial(apply, "ceil"),
    "round_prefer_floor": lambda x: apply("ceil", apply("sub", x, 0.5)),
    "round_prefer_ceil": lambda x: apply("floor", apply("add", x, 0.5)),
}


def resample(
    x: Node,
    axis: int,
    size: Int,
    mode: str,
    coordinates: str,
    scale: float | None = None,
    cubic: float = -0.75,
) -> Node:
    """The words are those of `Resizing`, and `mode` may be "cubic" too."""
    positions = _positions(x.graph, x.shape[axis], size, coordinates, scale)

    def taken(indices: Node) -> Node:
        return gather(x, clamp(cast(indices, INT64), 0, x.shape[axis] - 1), axis)

    if mode in _NEAREST:
        return taken(_NEAREST[mode](positions))
    if not x.dtype.is_float:
        raise Declined(f"{x.dtype} is not interpolated")
    # Each tap's weight is a polynomial in its distance, highest power first.
    near, far = (cubic + 2, -cubic - 3, 0, 1), (cubic, -5 * cubic, 8 * cubic, -4 * cubic)
    taps: Any = {"linear": {0: (-1, 1), 1: (-1, 1)}, "cubic": {-1: far, 0: near, 1: near, 2: far}}[mode]
    terms = []
    for tap, (weights, *coefficients) in taps.items():
        indices = apply("add", apply("floor", positions), tap)
        distances, values = apply("abs", apply("sub", indices, positions)), widened(taken(indices))
        for coefficient in coefficients:
            weights = apply("add", apply("mul", distances, weights), coefficient)
        weights = reshape(cast(weights, values.dtype), replaced((1,) * x.rank, axis, size))
        terms.append(apply("mul", values, weights))
    return cast(reduce(partial(apply, "add"), terms), x.dtype)


def _positions(graph: Graph, old: Int, new: Int, coordinates: str, scale: float | None) -> Node:
    """Where each new element lies among the old."""
    index = cast(counter(graph, new), FLOAT64)
    factor = scale or apply("div", number(new, FLOAT64, graph), old)
    if coordinates == "asymmetric":
        return apply("div", index, factor)
    if coordinates != "half_pixel" and new == 1:
        return index
    if coordinates == "align_corners":
        return apply("div", apply("mul", index, old - 1), new - 1)
    return apply("sub", apply("div", apply("add", index, 0.5), factor), 0.5)
