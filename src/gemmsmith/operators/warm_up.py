"""One input from each size class below a given one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from ..core.arrays import as_array, dense_strides
from ..core.quantized import Quantized
from ..core.scope import class_tops


def smaller_inputs(a: Any) -> Iterator[Any]:
    """Parts of `a` with its last axis whole. They are dense if `a` is, as a caller's own would be."""
    if isinstance(a, Quantized):
        for corner in _corners(a.shape):
            part = a[corner]
            yield Quantized(_part(a.data, corner), part.scale, part.zero_point)
        return
    array = as_array(a, "a")
    values = array.handle if array.kind == "numpy" else a
    yield from (_part(values, corner) for corner in _corners(array.spec.shape))


def _corners(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    return (tuple(map(slice, sizes)) for sizes in itertools.product(*map(class_tops, shape[:-1])))


def _part(values: Any, corner: tuple[slice, ...]) -> Any:
    array, part = as_array(values, "a"), values[corner]
    shape, strides, dtype = array.spec[:3]
    dense = zip(shape, strides, dense_strides(shape, dtype.itemsize), strict=True)
    if array.kind == "pyopencl" or any(size > 1 and stride != wanted for size, stride, wanted in dense):
        return part
    return part.contiguous() if array.kind == "torch" else part.copy()
