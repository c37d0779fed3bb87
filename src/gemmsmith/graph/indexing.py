"""Counters and gathers. Every gather is a `lookup`, which is a load in a row step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.dtypes import BOOLEAN, INT64, NIBBLES, DType
from ..core.sizes import Int, same
from .arithmetic import apply, cast, elementwise, is_nan, reduce
from .ir import OPS, Declined, Graph, Node, Op, evaluate, is_one, same_shape, sizes_of
from .lowering import Lowering, Place
from .views import axis_of, broadcast_shapes, concat, narrow, order_of, peel, replaced, reshape, transpose

_FEW_INDICES = 1 << 8  # a scatter may compare each place with these, however many places there are
_COMPARISONS_PER_POINT = 1 << 13  # as slow as one turn of a Python loop over the grid's points


def counter(graph: Graph, count: Int, start: Int = 0, step: int = 1, dtype: DType = INT64) -> Node:
    """`count` integers. They take no memory, through any views."""
    return graph.add("counter", (), (count,), dtype, start=start, step=step)


def positions(x: Node, axis: int) -> Node:
    """Each element's index along `axis`, in a shape that broadcasts to that of `x`."""
    return reshape(counter(x.graph, x.shape[axis]), replaced((1,) * x.rank, axis, x.shape[axis]))


def triangle(x: Node, diagonal: Node | Int, upper: bool) -> Node:
    """As `np.triu` or `np.tril`."""
    rows, columns = (positions(x, axis_of(axis, x.rank)) for axis in (-2, -1))
    edge = apply("add", rows, diagonal)
    return apply("select", apply("le", *(edge, columns)[:: 1 if upper else -1]), x, 0)


def lookup(table: Node, indices: Sequence[Node], from_end: bool = True) -> Node:
    """The indices choose along the first axes of `table`; they and its other axes broadcast together.

    A negative one counts `from_end`, or else is out of range.
    """
    shape = broadcast_shapes(table.shape[len(indices) :], *(index.shape for index in indices))
    nodes = [table, *map(_as_indices, indices)]
    return table.graph.add("lookup", nodes, shape, table.dtype, from_end=from_end)


def _as_indices(node: Node) -> Node:
    if node.dtype.is_float or node.dtype is BOOLEAN:
        raise TypeError(f"indices have the type {node.dtype}; they must be integers")
    return cast(node, INT64)


def gather(x: Node, indices: Node, axis: int, from_end: bool = True) -> Node:
    """As `np.take`."""
    axis, indices = axis_of(axis, x.rank), _as_indices(indices)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if indices.static and indices.is_scalar:
        (index,) = sizes_of(indices)
        if not -size * from_end <= index < size:
            raise IndexError(f"the index {index} is out of range for an axis of {size}")
        chosen = narrow(x, axis, index + size if index < 0 else index, 1)
        return reshape(chosen, before + indices.shape + after)
    if indices.rank == 1 and (order := order_of(x)):
        return transpose(gather(x.inputs[0], indices, order[axis], from_end), order)
    if x.op == "dequantize" and x.inputs[0].dtype not in NIBBLES and all(p.is_scalar for p in x.inputs[1:]):
        parameters = [reshape(each, ()) for each in x.inputs[1:]]  # so that the table stays small
        return elementwise("dequantize", [gather(x.inputs[0], indices, axis, from_end), *parameters], x.dtype)
    table = reshape(_to_front(x, axis), (size, *before, *(1,) * indices.rank, *after))
    return lookup(table, [reshape(indices, indices.shape + (1,) * len(after))], from_end)


def gather_elements(x: Node, indices: Node, axis: int, from_end: bool = True) -> Node:
    """As `torch.gather`."""
    axis = axis_of(axis, x.rank)
    if indices.rank != x.rank:
        raise ValueError(f"the indices have shape {indices.shape}, but the data has {x.rank} axes")
    for other in range(x.rank):
        x = x if other == axis else narrow(x, other, 0, indices.shape[other])
    table = reshape(_to_front(x, axis), (x.shape[axis], *replaced(x.shape, axis, 1)))
    return lookup(table, [indices], from_end)


def gather_nd(x: Node, indices: Node, batch_axes: int = 0) -> Node:
    """The last axis of `indices` holds coordinates along the axes of `x` that follow its batch axes."""
    *outer, count = indices.shape
    stop = batch_axes + int(count)
    if not 0 <= batch_axes < stop <= x.rank or x.shape[:batch_axes] != tuple(outer[:batch_axes]):
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    table = transpose(x, (*range(batch_axes, stop), *range(batch_axes), *range(stop, x.rank)))
    table = reshape(table, table.shape[:stop] + (1,) * (len(outer) - batch_axes) + table.shape[stop:])
    shape = (*outer, *(1,) * (x.rank - stop))
    return lookup(table, [reshape(narrow(indices, len(outer), i, 1), shape) for i in range(count)])


def scatter_nd(x: Node, indices: Node, updates: Node) -> Node:
    """`x` with `updates` at the coordinates in `indices`, which must form a grid, as those of slices do.

    It is a gather: each element looks for the update that lands on it.
    """
    *outer, count = indices.shape
    if count > x.rank or updates.shape != (*outer, *x.shape[int(count) :]):
        raise ValueError(f"indices {indices.shape} and updates {updates.shape} do not fit data {x.shape}")
    if 0 in updates.shape:
        return x
    lines = [_line_of(narrow(indices, len(outer), axis, 1)) for axis in range(count)]
    along = [axis for _, axis in lines if axis is not None]
    if along != sorted(set(along)) or not all(is_one(n) or axis in along for axis, n in enumerate(outer)):
        raise Declined("its indices do not form a grid")
    updates = reshape(updates, (*(line.shape[0] for line, _ in lines), *x.shape[len(lines) :]))
    lands = x.graph.constant(True)
    for axis, (line, _) in enumerate(lines):
        size = x.shape[axis]
        if _counts_to(line, size):
            continue
        sources = _sources(line, size, math.prod(outer))
        if not is_one(updates.shape[axis]):
            updates = gather(updates, apply("max", sources, 0), axis)
        lands = apply("and", lands, reshape(apply("lt", -1, sources), replaced((1,) * x.rank, axis, size)))
    return apply("select", lands, updates, x)


def _sources(line: Node, size: Int, points: Int) -> Node:
    """For each of `size` places, the position in `line` of the last index that names it, or −1."""
    graph, (count,) = line.graph, line.shape
    places = counter(graph, size)
    if line.op == "counter":
        start, step = line.attributes.values()
        if all(0 <= end < size for end in (start, start + (count - 1) * step)):
            return _place_in_steps(apply("sub", places, start), step, count)
    if line.constant:
        values = evaluate(line).astype(np.int64)
        values = np.where(values < 0, values + size, values) if type(size) is int else values
        if values.min() >= 0 and (last := int(values.max())) < size:
            table = np.full(last + 2, -1)
            np.maximum.at(table, values, np.arange(len(values)))
            return gather(graph.constant(table, INT64), apply("min", places, last + 1), 0)
    if count > _FEW_INDICES and size * count > _COMPARISONS_PER_POINT * points:
        raise Declined("it has too many indices to search")
    hits = apply("eq", reshape(places, (size, 1)), gather(places, line, 0))  # the gather checks them
    return reshape(reduce("reduce_max", apply("select", hits, positions(line, 0), -1), [1]), (size,))


def _place_in_steps(distance: Node, step: int, count: Int) -> Node:
    """Which of the first `count` multiples of `step` it is, or −1."""
    nearest = apply("min", apply("max", apply("div", distance, step), 0), count - 1)
    return apply("select", apply("eq", apply("mul", nearest, step), distance), nearest, -1)


def _line_of(coordinates: Node) -> tuple[Node, int | None]:
    """One coordinate of a grid, which is repeated along all axes but one: its values, and that axis."""
    source, _ = peel(coordinates, ("reshape",))
    long = [axis for axis, size in enumerate(coordinates.shape) if not is_one(size)]
    if coordinates.constant:
        values = evaluate(coordinates)
        long = [axis for axis in long if np.diff(values, axis=axis).any()]
    elif source.op == "expand" and same_shape(source.shape[: coordinates.rank - 1], coordinates.shape[:-1]):
        long = [axis for axis in long if not is_one(source.inputs[0].shape[axis])]
        coordinates = source.inputs[0]
    if len(long) > 1:
        raise Declined("its indices do not form a grid")
    for axis in set(range(coordinates.rank)).difference(long):
        coordinates = narrow(coordinates, axis, 0, 1)
    return reshape(coordinates, (coordinates.shape[long[0]] if long else 1,)), long[0] if long else None


def _counts_to(line: Node, size: Int) -> bool:
    if not same(line.shape[0], size):
        return False
    if line.constant:
        return np.array_equal(evaluate(line), np.arange(size))
    return line.op == "counter" and same_shape(tuple(line.attributes.values()), (0, 1))


def arg_extreme(op: str, x: Node, axis: int, last: bool = False) -> Node:
    """The index of the element that `op`, "reduce_max" or "reduce_min", finds. The axis stays."""
    axis = axis_of(axis, x.rank)
    if x.shape[axis] == 0:
        raise ValueError(f"axis {axis} of shape {x.shape} is empty, so it has no extreme")
    found = apply("or", apply("eq", x, reduce(op, x, [axis])), is_nan(x))
    candidates = apply("select", found, positions(x, axis), 0 if last else x.shape[axis])
    return reduce("reduce_max" if last else "reduce_min", candidates, [axis])


def extremes(x: Node, axis: int, count: int) -> Node:
    """The indices of the few largest floats, in order. NaN is the largest, and the first of equals wins."""
    axis = axis_of(axis, x.rank)
    places, free, found = positions(x, axis), x.graph.constant(True), []
    for _ in range(count):
        peak = reduce("reduce_max", apply("select", free, x, -np.inf), [axis])
        is_peak = apply("and", free, apply("or", apply("eq", x, peak), is_nan(x)))
        found.append(reduce("reduce_min", apply("select", is_peak, places, x.shape[axis]), [axis]))
        free = apply("and", free, apply("not", apply("eq", places, found[-1])))
    return concat(found, axis)


def _to_front(x: Node, axis: int) -> Node:
    return transpose(x, (axis, *range(axis), *range(axis + 1, x.rank)))


def _fold_lookup(_: Node, table: NDArray[Any], *indices: NDArray[Any]) -> Any:
    rest = np.indices(table.shape[len(indices) :], sparse=True)
    return table[(*(index.astype(np.int64) for index in indices), *rest)]


def _fold_counter(node: Node) -> Any:
    return np.arange(int(node.shape[0])) * node.attributes["step"] + int(node.attributes["start"])


def _lower_counter(lowering: Lowering, node: Node) -> None:
    lowering.put(node, Place(node.attributes["start"], (node.attributes["step"],), is_counter=True))


def _lower_sizes(lowering: Lowering, node: Node) -> None:
    if node.is_scalar:
        lowering.put(node, Place(node.values.item(), (0,) * node.rank, is_counter=True))
        return
    whole = lowering.new(node)
    for index in np.ndindex(node.shape):
        address = whole.address + sum(i * stride for i, stride in zip(index, whole.strides, strict=True))
        size = Place(node.values[index], (), is_counter=True)
        lowering.move(size, Place(address, ()), (), node.dtype, node.names)


OPS.update(
    lookup=Op(_fold_lookup, fold_sizes=_fold_lookup),
    counter=Op(_fold_counter, _lower_counter),
    sizes=OPS["sizes"]._replace(lower=_lower_sizes),
)
