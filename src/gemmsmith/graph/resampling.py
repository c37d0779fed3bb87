"""Resizing along any one axis, as a weighted sum of gathers. It serves what has no window step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arithmetic import apply, cast, widened
from .indexing import gather
from .ir import Declined, Node
from .views import replaced

_NEAREST: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def resample(
    x: Node,
    axis: int,
    size: int,
    mode: str,
    coordinates: str,
    scale: float | None = None,
    cubic: float = -0.75,
) -> Node:
    """The words are those of `Resizing`, and `mode` may be "cubic" too. It fixes the sizes."""
    old = int(x.shape[axis])
    positions = _positions(old, size, coordinates, scale or size / max(old, 1))

    def taken(indices: NDArray[Any]) -> Node:
        return gather(x, x.graph.constant(np.clip(indices, 0, max(old - 1, 0)).astype(np.int64)), axis)

    if mode in _NEAREST:
        return taken(_NEAREST[mode](positions))
    if not x.dtype.is_float:
        raise Declined(f"{x.dtype} is not interpolated")
    terms = []
    for tap in {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        indices = np.floor(positions) + tap
        d = abs(indices - positions)
        near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, ((d - 5) * d + 8) * d * cubic - 4 * cubic
        weights = 1 - d if mode == "linear" else np.where(d <= 1, near, far)
        values = widened(taken(indices))
        terms.append(
            apply(
                "mul",
                values,
                x.graph.constant(weights.reshape(replaced((1,) * x.rank, axis, size)), values.dtype),
            )
        )
    return cast(reduce(partial(apply, "add"), terms), x.dtype)


def _positions(old: int, new: int, coordinates: str, scale: float) -> NDArray[Any]:
    """Where each new element lies among the old."""
    index = np.arange(new, dtype=np.float64)
    if coordinates == "asymmetric":
        return index / scale
    if new == 1 and coordinates != "half_pixel":
        return index
    return index * (old - 1) / (new - 1) if coordinates == "align_corners" else (index + 0.5) / scale - 0.5
