"""Lowering views to strides, and writing results straight to where a view or a join wants them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.sizes import Int, same
from .ir import OPS, Node, Op, Shape, is_one
from .lowering import Lowering, Place, coincide, dense


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


def _fold_slice(node: Node, x: NDArray[Any]) -> NDArray[Any]:
    axis, start, step = node.attributes.values()
    before = (slice(None),) * axis
    return x[(*before, slice(int(start), None, step))][(*before, slice(int(node.shape[axis])))]


def _reshaped_strides(old: Shape, strides: Sequence[Int], new: Shape) -> list[Int] | None:
    """Strides that view the elements in the shape `new`, or None. It adds no guard, so it may miss some."""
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
    if strides is None and (target := _wanted_before(lowering, node)):
        lowering.copy(x, target, node.names)
        place = lowering.wanted[node]
        strides = list(place.strides)
    elif strides is None:
        place = lowering.copy_of(x, node.names)
        lowering.put(x, place)  # other reshapes of it then need no copy
        strides = list(dense(shape, node.dtype))
    lowering.put(node, place._replace(strides=tuple(strides)))


def _wanted_before(lowering: Lowering, node: Node) -> Place | None:
    """The place that is wanted for a reshape, in its input's shape."""
    wanted, (x,) = lowering.wanted.get(node), node.inputs
    strides = wanted and _reshaped_strides(lowering.shape(node), wanted.strides, lowering.shape(x))
    return None if wanted is None or strides is None else wanted._replace(strides=tuple(strides))


def _request_reshape(lowering: Lowering, node: Node) -> None:
    if wanted := _wanted_before(lowering, node):
        lowering.wanted.setdefault(node.inputs[0], wanted)


def _request_transpose(lowering: Lowering, node: Node) -> None:
    """Pass a wanted place back only if rows stay whole, or to a copy: other steps scatter rows slowly."""
    wanted, (x,), order = lowering.wanted.get(node), node.inputs, node.attributes["order"]
    is_copy = x.op == "reshape" and x.inputs[0].op == "transpose"
    if wanted and x.used_once and (is_copy or order[-1] == node.rank - 1):
        strides = tuple(wanted.strides[order.index(axis)] for axis in range(node.rank))
        lowering.wanted.setdefault(x, wanted._replace(strides=strides))


def _lower_transpose(lowering: Lowering, node: Node) -> None:
    place, order = lowering.place(node.inputs[0]), node.attributes["order"]
    lowering.put(node, place._replace(strides=tuple(place.strides[axis] for axis in order)))


def _lower_slice(lowering: Lowering, node: Node) -> None:
    (axis, start, step), place = node.attributes.values(), lowering.place(node.inputs[0])
    address = place.address + lowering.scope.resolve(start) * place.strides[axis]
    lowering.put(
        node, Place(address, replaced(place.strides, axis, place.strides[axis] * step), place.is_counter)
    )


def _lower_expand(lowering: Lowering, node: Node) -> None:
    lowering.put(node, lowering.broadcast(node.inputs[0], lowering.shape(node)))


def _parts_of(lowering: Lowering, node: Node, whole: Place) -> list[tuple[Node, Place]]:
    axis, parts = node.attributes["axis"], []
    for part in node.inputs:
        parts.append((part, whole))
        whole = whole._replace(address=whole.address + lowering.shape(part)[axis] * whole.strides[axis])
    return parts


def _request_concat(lowering: Lowering, node: Node) -> None:
    wanted = lowering.wanted
    if node not in wanted:
        wanted[node] = _already_joined(lowering, node) or lowering.allocate(lowering.shape(node), node.dtype)
    for part, place in _parts_of(lowering, node, wanted[node]):
        wanted.setdefault(part, place)


def _already_joined(lowering: Lowering, node: Node) -> Place | None:
    """The place where its parts already lie side by side, if a later and wider join has asked for that."""
    wanted = lowering.wanted
    if not all(part in wanted for part in node.inputs):
        return None
    whole = wanted[node.inputs[0]]
    parts = _parts_of(lowering, node, whole)
    return (
        whole if all(coincide(wanted[part], place, lowering.shape(node)) for part, place in parts) else None
    )


def _lower_concat(lowering: Lowering, node: Node) -> None:
    for part, place in _parts_of(lowering, node, lowering.wanted[node]):
        lowering.copy(part, place, node.names)
    lowering.new(node)


def _rearranging(fold: Callable[..., NDArray[Any]], lower: Any, request: Any = None) -> Op:
    return Op(fold, lower, fold, request)


OPS.update(
    reshape=_rearranging(
        lambda node, x: x.reshape(tuple(map(int, node.shape))), _lower_reshape, _request_reshape
    ),
    transpose=_rearranging(
        lambda node, x: x.transpose(node.attributes["order"]), _lower_transpose, _request_transpose
    ),
    slice=_rearranging(_fold_slice, _lower_slice),
    expand=_rearranging(lambda node, x: np.broadcast_to(x, tuple(map(int, node.shape))), _lower_expand),
    concat=_rearranging(
        lambda node, *parts: np.concatenate(parts, node.attributes["axis"]), _lower_concat, _request_concat
    ),
)
