"""The arrays in `out`, and which of them a program can write straight into."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from ..core.arrays import Spec
from ..core.dtypes import BY_NAME, COMPLEX128
from ..core.geometry import overlaps_itself
from ..cpu.host.memory import new_result
from ..cpu.runtime.ndarrays import address_of
from ..graph.model import Model
from .feed import host_values


def read_targets(outputs: Sequence[str], out: Any) -> dict[str, NDArray[Any]]:
    if not isinstance(out, Mapping):
        raise TypeError(f"out is a {type(out).__name__}; give a dict from outputs' names to arrays")
    if unknown := out.keys() - outputs:
        raise ValueError(f"out has {unknown.pop()!r}, but the model's outputs are {list(outputs)}")
    targets, names = {}, dict[int, str]()
    for name, given in out.items():
        targets[name] = array = given if type(given) is np.ndarray else host_values(given, f"out[{name!r}]")
        if not isinstance(array, np.ndarray):
            raise TypeError(f"out[{name!r}] is a {type(array).__name__}; give an array")
        if not array.flags.writeable:
            raise ValueError(f"out[{name!r}] is read-only; give a writeable array")
        if not array.flags.c_contiguous and _overlaps_itself(array):
            raise ValueError(f"out[{name!r}] has strides {array.strides}, so its elements overlap")
        if (first := names.setdefault(id(given), name)) != name:
            raise ValueError(f"out[{name!r}] is also out[{first!r}]; give each output its own array")
    return targets


def _overlaps_itself(array: NDArray[Any]) -> bool:
    stand_in = BY_NAME.get(f"uint{8 * array.itemsize}", COMPLEX128)  # only its size matters
    return overlaps_itself(Spec(array.shape, array.strides, stand_in))


def check_target(
    name: str, target: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype[Any], inputs: Iterable[Any]
) -> None:
    if target.dtype != dtype:
        raise TypeError(f"out[{name!r}] has type {target.dtype}, but that output has {dtype}")
    if target.shape == shape:
        return
    shorter = target.ndim == len(shape) == 4 and target.shape[2] < shape[2]
    if shorter and any(isinstance(each, np.ndarray) and np.may_share_memory(target, each) for each in inputs):
        raise ValueError(
            f"the cache is too short: out[{name!r}] has room for {target.shape[2]} tokens, "
            f"but this call needs {shape[2]}"
        )
    raise ValueError(f"out[{name!r}] has shape {target.shape}, but that output has {shape}")


def arrays_to_write(
    model: Model, inputs: Sequence[NDArray[Any]], names: Sequence[str], targets: Mapping[str, NDArray[Any]]
) -> list[NDArray[Any]]:
    """For each output its target, or a new array if that is absent, strided or shares memory."""
    results, caches = model.results(inputs), model.overwritable(inputs)
    spans = [_span(array) for array in inputs]
    owned: dict[int, int] = {}  # the index of each usable target's span
    for index, name in enumerate(names):
        if (target := targets.get(name)) is None:
            continue
        check_target(name, target, results[index][0], results[index][1].numpy, inputs)
        if not target.flags.c_contiguous:
            continue
        past = caches.get(index)
        if past is not None and _is_same(inputs[past], target):
            owned[index] = past
        else:
            owned[index] = len(spans)
            spans.append(_span(target))
    shared = _overlapping(spans)
    return [
        targets[name] if index in owned and owned[index] not in shared else new_result(shape, dtype.numpy)
        for index, (name, (shape, dtype)) in enumerate(zip(names, results, strict=True))
    ]


def _is_same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return first is second or first.__array_interface__ == second.__array_interface__


def _span(array: NDArray[Any]) -> tuple[int, int]:
    if not array.flags.c_contiguous:
        return byte_bounds(array)
    start = address_of(array)
    return start, start + array.nbytes


def _overlapping(spans: Sequence[tuple[int, int]]) -> set[int]:
    """The indices of those that meet another. A decoder has too many to try each pair."""
    found, reach, furthest = set(), 0, 0
    for index in sorted(range(len(spans)), key=spans.__getitem__):
        start, stop = spans[index]
        if start < reach:
            found |= {index, furthest}
        if stop > reach:
            reach, furthest = stop, index
    return found
