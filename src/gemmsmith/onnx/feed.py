"""A call's inputs: checking them, and making smaller ones to warm up on."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import as_array, tensor_of
from ..core.scope import class_tops
from ..graph.ir import dtype_of
from .metadata import NodeArg

_Group = tuple[int, tuple[int, ...]]  # axes that shrink together: their position, and the sizes to try


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def host_values(value: Any, argument: str) -> Any:
    """A torch tensor's own memory as an ndarray; anything else as it is."""
    if not is_tensor(value):
        return value
    if not value.is_cpu:
        raise ValueError(f"{argument} is on {value.device}; sessions run on the CPU")
    try:
        return as_array(value.detach(), "tensor").numpy()
    except TypeError as error:
        raise TypeError(f"{argument}: {error}") from None


def as_tensor(array: Any) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        return array
    return (
        tensor_of(array, dtype_of(array.dtype))
        if array.dtype.name == "bfloat16"
        else sys.modules["torch"].from_numpy(array)
    )


def read_feed(inputs: Sequence[NodeArg], feed: Any) -> dict[str, Any]:
    if not isinstance(feed, Mapping):
        raise TypeError(f"input_feed is a {type(feed).__name__}; give a dict from inputs' names to arrays")
    values = {each.name: _read_input(each, feed[each.name]) for each in inputs if each.name in feed}
    if len(values) < len(feed):
        unknown = next(name for name in feed if name not in values)
        raise ValueError(
            f"input_feed has {unknown!r}, but the model's inputs are {[each.name for each in inputs]}"
        )
    if len(values) < len(inputs):
        absent = [each for each in inputs if each.name not in values]
        if missing := [each.name for each in absent if not each.type.startswith("optional")]:
            raise ValueError(
                f"input_feed lacks the input{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))}"
            )
        values |= {each.name: None for each in absent}
    return values


def _read_input(declared: NodeArg, value: Any) -> Any:
    name, dtype = declared.name, declared.dtype
    if dtype is None:
        return value
    if type(value) is not np.ndarray or value.dtype != dtype:
        value = _converted(host_values(value, f"input {name!r}"), dtype, name)
    if declared.ranked and (
        value.ndim != len(declared.shape)
        or any(
            type(fixed) is int and fixed != size
            for fixed, size in zip(declared.shape, value.shape, strict=True)
        )
    ):
        raise ValueError(f"input {name!r} has shape {value.shape}, but the model takes {declared.shape}")
    return value


def _converted(value: Any, dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """Lists and numbers have no type of their own, so they take the model's if they fit it."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"input {name!r} is not an array: {error}") from None
    if array.dtype.newbyteorder("=") == dtype or (dtype.hasobject and array.dtype.kind in "US"):
        return array.astype(dtype, copy=False)
    if isinstance(value, list | tuple | int | float) and array.dtype.kind in "biuf":
        converted = array.astype(dtype)
        if dtype.kind not in "biu" or (converted == array).all():
            return converted
    raise TypeError(
        f"input {name!r} has type {array.dtype}, but the model takes {dtype}; pass it .astype('{dtype}')"
    )


def smaller_feeds(
    inputs: Sequence[NodeArg], values: Mapping[str, Any], chosen: Mapping[tuple[str, int], tuple[int, ...]]
) -> Iterator[dict[str, Any]]:
    """Dense parts of the inputs, at the top of each size class. Axes that look alike shrink together.

    `chosen` has the sizes for those axes of inputs that have classes of their own.
    """
    axes: dict[tuple[str, int], _Group] = {}  # for each open axis of each input
    by_name: dict[Any, _Group] = {}
    for each in inputs:
        for axis, size in enumerate(values[each.name].shape if each.dtype else ()):
            name = each.shape[axis] if each.ranked else None
            if type(name) is not int:
                group = axis, chosen.get((each.name, axis)) or tuple(class_tops(size))
                axes[each.name, axis] = by_name.setdefault((name, size), group) if name else group
    groups = list(dict.fromkeys(axes.values()))
    for sizes in itertools.product(*(sizes for _, sizes in groups)):
        stops, feed = dict(zip(groups, sizes, strict=True)), dict(values)
        for (name, axis), group in axes.items():
            if stops[group] != feed[name].shape[axis]:
                feed[name] = feed[name].take(range(stops[group]), axis)
        yield feed
