"""Operations that only move elements. All but `concat` become strides wherever they can."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.sizes import Int, same
from .ir import OPS, Node, Op, Shape, is_one, same_shape
from .lowering import Lowering, Place, dense

VIEWS = ("reshape", "transpose", "slice", "expand")


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Int] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if is_one(size) or same(size, known):
                continue
            if is_one(known) or known == size:
                result[axis] = known if type(known) is int and known != 1 else size
            elif known == 1:
                result[axis] = size
            elif size != 1:
                raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(result)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def reshape(x: Node, shape: Sequence[Int]) -> Node:
    shape = tuple(shape)
    if any(size < 0 for size in shape) or math.prod(shape) != math.prod(x.shape):
        raise ValueError(f"an array of shape {x.shape} cannot be given the shape {shape}")
    if x.op == "reshape":
        x = x.inputs[0]
    if same_shape(shape, x.shape):
        return x
    if x.op == "expand" and x.inputs[0].is_scalar:
        return expand(reshape(x.inputs[0], ()), shape)
    if order_of(x) == _last_swapped(x.rank) and same_shape(shape[-2:], x.shape[-2:]):
        return swap_last(reshape(x.inputs[0], (*shape[:-2], shape[-1], shape[-2])))
    return x.graph.add("reshape", [x], shape, x.dtype)


def inferred(shape: Sequence[Int], x: Node) -> Shape:
    """A shape for `x`, with any −1 in it worked out."""
    axes = [axis for axis, size in enumerate(shape) if size == -1]
    if not axes:
        return tuple(shape)
    rest = -math.prod(shape)
    if len(axes) > 1 or rest <= 0 or math.prod(x.shape) % rest != 0:
        raise ValueError(f"an array of shape {x.shape} cannot be given the shape {tuple(shape)}")
    return replaced(shape, axes[0], math.prod(x.shape) // rest)


def without_axes(x: Node, axes: Iterable[int]) -> Node:
    """They must have size one."""
    gone = {axis_of(axis, x.rank) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def with_rank(x: Node, rank: int) -> Node:
    """With leading axes of size one."""
    return x if x.rank == rank else reshape(x, (1,) * (rank - x.rank) + x.shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    order = tuple(order)
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{order} is not an order of {x.rank} axes")
    shape = tuple(x.shape[axis] for axis in order)
    if x.op == "transpose":
        x, order = x.inputs[0], tuple(x.attributes["order"][axis] for axis in order)
    if order == tuple(range(x.rank)):
        return x
    if x.op == "reshape" and _undoes(order, x):
        return reshape(x.inputs[0].inputs[0], shape)
    return x.graph.add("transpose", [x], shape, x.dtype, order=order)


def _undoes(order: tuple[int, ...], x: Node) -> bool:
    """Whether `order` puts a reshaped transposition back as it lay, as when pixels become tokens."""
    (turned,) = x.inputs
    if not (first := order_of(turned)):
        return False
    source = dense(turned.inputs[0].shape, x.dtype)
    strides = _reshaped_strides(turned.shape, [source[axis] for axis in first], x.shape)
    wanted = dense(tuple(x.shape[axis] for axis in order), x.dtype)
    return strides is not None and all(
        is_one(x.shape[axis]) or same(strides[axis], stride)
        for axis, stride in zip(order, wanted, strict=True)
    )


def swap_last(x: Node) -> Node:
    return transpose(x, _last_swapped(x.rank))


def _last_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def order_of(x: Node) -> tuple[int, ...] | None:
    """The order of a transposition that later work should move in front of, so that transpositions cancel.

    That is how images stay channels-last from one convolution to the next.
    """
    return x.attributes["order"] if x.op == "transpose" and not x.static else None


def expand(x: Node, shape: Sequence[Int]) -> Node:
    """Broadcast `x` together with `shape`."""
    if any(size < 0 for size in shape):
        raise ValueError(f"{tuple(shape)} is not a shape")
    shape = broadcast_shapes(x.shape, tuple(shape))
    x = with_rank(x.inputs[0] if x.op == "expand" else x, len(shape))
    return x if same_shape(shape, x.shape) else x.graph.add("expand", [x], shape, x.dtype)


def narrow(x: Node, axis: int, start: Int, count: Int, step: int = 1) -> Node:
    """`count` elements along `axis`, all of which must exist."""
    last, size = start + (count - 1) * step, x.shape[axis]
    if same(start, 0) and step == 1 and same(count, size):
        return x
    if count < 0 or (count > 0 and not (0 <= start < size and 0 <= last < size)):
        raise ValueError(f"{count} elements from {start} on do not fit along axis {axis} of shape {x.shape}")
    if order := order_of(x):
        return transpose(narrow(x.inputs[0], order[axis], start, count, step), order)
    shape = replaced(x.shape, axis, count)
    if x.op == "expand" and is_one(x.inputs[0].shape[axis]):
        return expand(x.inputs[0], shape)
    return x.graph.add("slice", [x], shape, x.dtype, axis=axis, start=start, step=step)


def take_slice(x: Node, axis: int, start: Int, stop: Int, step: int = 1) -> Node:
    """As Python's `start:stop:step`."""
    size, least = x.shape[axis], 0 if step > 0 else -1
    if step == 0:
        raise ValueError("a slice's step is 0")
    start, stop = (
        max(bound + size, least) if bound < 0 else min(bound, size + least) for bound in (start, stop)
    )
    distance = max(stop - start if step > 0 else start - stop, 0)
    return narrow(x, axis, start, (distance + abs(step) - 1) // abs(step), step)


def flip(x: Node, axis: int) -> Node:
    return take_slice(x, axis, -1, -x.shape[axis] - 1, -1)


def tile(x: Node, counts: Sequence[Int]) -> Node:
    pairs = list(zip(counts, x.shape, strict=True))
    if all(is_one(count) or is_one(size) for count, size in pairs):
        return expand(x, counts)
    spaced = reshape(x, [each for size in x.shape for each in (1, size)])
    return reshape(expand(spaced, [each for pair in pairs for each in pair]), list(map(math.prod, pairs)))


def split(x: Node, axis: int, counts: Sequence[Int]) -> list[Node]:
    if sum(counts) != x.shape[axis]:
        raise ValueError(f"parts of {list(counts)} do not make up axis {axis} of shape {x.shape}")
    parts, start = [], 0
    for count in counts:
        parts.append(narrow(x, axis, start, count))
        start += count
    return parts


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    axis = axis_of(axis, first.rank)
    for part in parts:
        if part.rank != first.rank or replaced(part.shape, axis, 1) != replaced(first.shape, axis, 1):
            raise ValueError(f"the shapes {first.shape} and {part.shape} cannot be joined along axis {axis}")
        if part.dtype is not first.dtype:
            raise TypeError(f"{first.dtype} and {part.dtype} cannot be joined")
    parts = [part for part in parts if not same(part.shape[axis], 0)] or [first]
    if len(parts) == 1:
        return parts[0]
    orders = {order_of(part) for part in parts if not part.static}
    if len(orders) == 1 and (order := orders.pop()):
        return transpose(concat([transpose(part, inverse(order)) for part in parts], order[axis]), order)
    shape = replaced(first.shape, axis, sum(part.shape[axis] for part in parts))
    return first.graph.add("concat", parts, shape, first.dtype, axis=axis)


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


def peel(x: Node, ops: Sequence[str] = VIEWS) -> tuple[Node, Callable[[Node], Node]]:
    """What `x` is a view of, and a function that takes the same view of another node of that shape."""
    views: list[Node] = []
    while x.op in ops:
        views.append(x)
        x = x.inputs[0]

    def view(of: Node) -> Node:
        for each in reversed(views):
            if each.op == "transpose":
                of = transpose(of, each.attributes["order"])
            elif each.op == "slice":
                axis, start, step = each.attributes.values()
                of = narrow(of, axis, start, each.shape[axis], step)
            else:
                of = (reshape if each.op == "reshape" else expand)(of, each.shape)
        return of

    return x, view


def _fold_slice(node: Node, x: NDArray[Any]) -> NDArray[Any]:
    axis, start, step = node.attributes.values()
    before = (slice(None),) * axis
    return x[(*before, slice(int(start), None, step))][(*before, slice(int(node.shape[axis])))]


def _reshaped_strides(old: Shape, strides: Sequence[Int], new: Shape) -> list[Int] | None:
    """None if the elements have to move. It asks nothing of the scope, so it may miss a way."""
    runs: list[tuple[Int, Int]] = []  # of evenly spaced elements, innermost first
    for size, stride in zip(reversed(old), reversed(strides), strict=True):
        if runs and same(runs[-1][0] * runs[-1][1], stride):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif not is_one(size):
            runs.append((size, stride))
    result: list[Int] = []
    run, covered = 0, 1
    for size in reversed(new):
        if run + 1 < len(runs) and same(covered, runs[run][0]):
            run, covered = run + 1, 1
        result.append(covered * runs[run][1] if runs else 0)
        covered *= size
    return result[::-1] if run + 1 >= len(runs) else None


def _lower_reshape(lowering: Lowering, node: Node) -> None:
    (x,), shape = node.inputs, lowering.shape(node)
    old, place = lowering.shape(x), lowering.place(x)
    strides = lowering.once((old, place.strides, shape), lambda: _reshaped_strides(old, place.strides, shape))
    if strides is None:
        place = lowering.copy_of(x, node.names)
        strides = list(dense(shape, node.dtype))
    lowering.put(node, place._replace(strides=tuple(strides)))


def _direct_reshape(lowering: Lowering, node: Node) -> None:
    wanted, (x,) = lowering.wanted.get(node), node.inputs
    if wanted and (strides := _reshaped_strides(lowering.shape(node), wanted.strides, lowering.shape(x))):
        lowering.wanted.setdefault(x, wanted._replace(strides=tuple(strides)))


def _lower_transpose(lowering: Lowering, node: Node) -> None:
    place, order = lowering.place(node.inputs[0]), node.attributes["order"]
    lowering.put(node, place._replace(strides=tuple(place.strides[axis] for axis in order)))


def _lower_slice(lowering: Lowering, node: Node) -> None:
    (axis, start, step), place = node.attributes.values(), lowering.place(node.inputs[0])
    address = place.address + lowering.scope.resolve(start) * place.strides[axis]
    lowering.put(
        node, Place(address, replaced(place.strides, axis, place.strides[axis] * step), place.counts)
    )


def _lower_expand(lowering: Lowering, node: Node) -> None:
    lowering.put(node, lowering.broadcast(node.inputs[0], lowering.shape(node)))


def _parts_of(lowering: Lowering, node: Node) -> list[tuple[Node, Place]]:
    whole, axis, parts = lowering.wanted[node], node.attributes["axis"], []
    for part in node.inputs:
        parts.append((part, whole))
        whole = whole._replace(address=whole.address + lowering.shape(part)[axis] * whole.strides[axis])
    return parts


def _direct_concat(lowering: Lowering, node: Node) -> None:
    if node not in lowering.wanted:
        lowering.wanted[node] = lowering.allocate(lowering.shape(node), node.dtype)
    for part, place in _parts_of(lowering, node):
        lowering.wanted.setdefault(part, place)


def _lower_concat(lowering: Lowering, node: Node) -> None:
    for part, place in _parts_of(lowering, node):
        lowering.copy(part, place, node.names)
    lowering.new(node)


def _moving(fold: Callable[..., NDArray[Any]], lower: Any, direct: Any = None) -> Op:
    return Op(fold, lower, fold, direct)


OPS.update(
    reshape=_moving(lambda node, x: x.reshape(tuple(map(int, node.shape))), _lower_reshape, _direct_reshape),
    transpose=_moving(lambda node, x: x.transpose(node.attributes["order"]), _lower_transpose),
    slice=_moving(_fold_slice, _lower_slice),
    expand=_moving(lambda node, x: np.broadcast_to(x, tuple(map(int, node.shape))), _lower_expand),
    concat=_moving(
        lambda node, *parts: np.concatenate(parts, node.attributes["axis"]), _lower_concat, _direct_concat
    ),
)
