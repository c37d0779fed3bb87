"""Smaller operands of the same types and layouts as those of a given call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Spec, as_array, dense_strides
from ..core.quantized import Quantized
from ..core.scope import class_tops


def smaller_inputs(a: Any, sizes: Sequence[Sequence[int]]) -> Iterator[Any]:
    """A part of `a` for each choice among its leading axes' `sizes`; dense if `a` is, like a caller's own."""
    for chosen in itertools.product(*sizes):
        corner = tuple(map(slice, chosen))
        if isinstance(a, Quantized):
            part = a[corner]
            yield Quantized(_part(a.data, corner), part.scale, part.zero_point)
        else:
            yield _part(a, corner)


def smaller_indices(rows: Any, experts: Any, input_rows: int) -> Iterator[dict[str, Any]]:
    """`rows` and `experts` for an input of so many rows: one pair for each size class of the result."""
    if rows is None:
        yield {"experts": None if experts is None else experts[:input_rows]}
        return
    rows = np.asarray(rows) if isinstance(rows, list | tuple | range) else rows
    for count in class_tops(len(rows)) if input_rows else ():
        yield {"rows": rows[:count] * 0, "experts": None if experts is None else experts[:count]}


def parts_for(arrays: Mapping[str, Any], result: tuple[int, ...]) -> dict[str, Any]:
    """As much of each array as suits a smaller result. One that is given twice gives one part."""
    given = {name: values for name, values in arrays.items() if values is not None}
    parts = {id(values): _part_for(values, result) for values in given.values()}
    return {name: parts[id(values)] for name, values in given.items()}


def _part_for(values: Any, result: tuple[int, ...]) -> Any:
    values = np.asarray(values, np.float32) if isinstance(values, list | tuple) else values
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
