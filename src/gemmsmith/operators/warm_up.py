"""Smaller operands of the same types and layouts as those of a given call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Spec, as_array, dense_strides
from ..core.geometry import Walk
from ..core.quantized import Quantized
from ..core.scope import size_class


def smaller_inputs(a: Any, sizes: Sequence[Sequence[int]]) -> Iterator[Any]:
    """A part of `a` for each choice among its leading axes' `sizes`, laid out like a caller's own."""
    choices = list(itertools.product(*sizes))
    if _is_transposed(as_array(a.data if isinstance(a, Quantized) else a, "a").spec):
        choices = [other for chosen in choices for other in _with_odd_strides(chosen, sizes)]
    for chosen in dict.fromkeys(choices):
        corner = tuple(map(slice, chosen))
        if isinstance(a, Quantized):
            part = a[corner]
            yield Quantized(_part(a.data, corner), part.scale, part.zero_point)
        else:
            yield _part(a, corner)


def _with_odd_strides(chosen: tuple[int, ...], sizes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """The choice, the bottom of its classes, and just under it.

    A transposed array's strides follow its sizes. Round ones, as at a class's top, have plans of their own.
    """
    bottom = tuple(max(size_class(size)[0], min(axis)) for size, axis in zip(chosen, sizes, strict=True))
    return [chosen, bottom, tuple(max(size - 1, least) for size, least in zip(chosen, bottom, strict=True))]


def smaller_indices(rows: Any, counts: list[int], experts: Any, input_rows: int) -> Iterator[dict[str, Any]]:
    """`rows` and `experts` for an input of so many rows: one pair for each of the `counts` of `rows`."""
    if rows is None:
        yield {"experts": None if experts is None else experts[:input_rows]}
        return
    rows = np.asarray(rows, np.int64) if isinstance(rows, list | tuple | range) else rows
    rows = _indexable(rows)
    for count in counts if input_rows else ():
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
    whole, spec = _indexable(values), array.spec
    part = whole[corner]
    if array.kind == "pyopencl":
        return part
    if _is_dense_in_some_order(spec):
        return part.clone() if array.kind == "torch" else part.copy("K")
    if len(spec.shape) > 2 and len(Walk.over(zip(spec.shape[:-1], spec.strides, strict=False)).axes) == 1:
        # Some columns of a dense array: the rows of a smaller one are evenly spaced too.
        rows = whole.reshape(math.prod(spec.shape[:-1]), spec.shape[-1])
        return rows[: math.prod(part.shape[:-1])].reshape(part.shape)
    return part


def _indexable(values: Any) -> Any:
    array = as_array(values, "a")
    return array.handle if array.kind == "numpy" else values


def _is_transposed(spec: Spec) -> bool:
    strides = [abs(stride) for stride, size in zip(spec.strides, spec.shape, strict=True) if size > 1]
    return strides != sorted(strides, reverse=True)


def _is_dense_in_some_order(spec: Spec) -> bool:
    axes = sorted((axis for axis in zip(spec.strides, spec.shape, strict=True) if axis[1] > 1), reverse=True)
    wanted = dense_strides(tuple(size for _, size in axes), spec.dtype.itemsize)
    return tuple(stride for stride, _ in axes) == wanted
