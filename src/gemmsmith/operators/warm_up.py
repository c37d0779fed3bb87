"""Smaller inputs of the same type and layout as a given one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.arrays import Spec, as_array, dense_strides
from ..core.quantized import Quantized


def smaller_inputs(a: Any, sizes: Sequence[Sequence[int]]) -> Iterator[Any]:
    """A part of `a` for each choice among its leading axes' `sizes`; dense if `a` is, like a caller's own."""
    for chosen in itertools.product(*sizes):
        corner = tuple(map(slice, chosen))
        if isinstance(a, Quantized):
            part = a[corner]
            yield Quantized(_part(a.data, corner), part.scale, part.zero_point)
        else:
            yield _part(a, corner)


def part_for(values: Any, result: tuple[int, ...]) -> Any:
    """Of a residual or a gate, as much as suits a smaller result."""
    rank = len(getattr(values, "shape", ()))
    return _part(values, tuple(map(slice, result[-rank:]))) if rank else values


def _part(values: Any, corner: tuple[slice, ...]) -> Any:
    array = as_array(values, "a")
    part = (array.handle if array.kind == "numpy" else values)[corner]
    if array.kind == "pyopencl" or not _is_dense_in_some_order(array.spec):
        return part
    return part.clone() if array.kind == "torch" else part.copy("K")


def _is_dense_in_some_order(spec: Spec) -> bool:
    axes = sorted((axis for axis in zip(spec.strides, spec.shape, strict=True) if axis[1] > 1), reverse=True)
    wanted = dense_strides(tuple(size for _, size in axes), spec.dtype.itemsize)
    return tuple(stride for stride, _ in axes) == wanted
