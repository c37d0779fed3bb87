"""Operators that make, move or choose elements."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from gemmsmith.core.dtypes import FLOAT64
from gemmsmith.core.sizes import Int, ceil_div, same
from gemmsmith.graph import views
from gemmsmith.graph.arithmetic import apply, cast
from gemmsmith.graph.composites import pad
from gemmsmith.graph.indexing import counter, gather, gather_elements, lookup, triangle
from gemmsmith.graph.ir import Declined, Node
from gemmsmith.graph.views import axis_of, concat, expand, narrow, replaced, reshape, take_slice, transpose
from gemmsmith.torch.compiler.operators.table import Context, reads
from gemmsmith.torch.compiler.values import formula_of

reads("alias", "detach")(lambda _, x: x)
reads("view.", "_unsafe_view")(lambda _, x, shape: reshape(x, views.inferred(shape, x)))
reads("permute")(lambda _, x, order: transpose(x, [axis_of(axis, x.rank) for axis in order]))
reads("t")(lambda _, x: transpose(x, range(x.rank)[::-1]))
reads("flip")(lambda _, x, axes: reduce(views.flip, [axis_of(axis, x.rank) for axis in axes], x))
reads("repeat")(lambda _, x, counts: views.tile(views.with_rank(x, len(counts)), counts))
reads("triu")(lambda _, x, diagonal=0: triangle(x, diagonal, upper=True))
reads("tril")(lambda _, x, diagonal=0: triangle(x, diagonal, upper=False))


@reads("transpose")
def _transpose(_: Context, x: Node, first: int, second: int) -> Node:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return transpose(x, order)


@reads("as_strided")
def _as_strided(context: Context, x: Node, shape: Any, strides: Any, offset: Any = None) -> Node:
    """Torch uses it to set the strides of axes of size one."""

    def places(like: Any) -> list[Any]:
        pairs = [tuple(map(formula_of, pair)) for pair in zip(like.shape, like.stride(), strict=True)]
        return [formula_of(like.storage_offset()), *(pair for pair in pairs if pair[0] != 1)]

    if places(context.like) != places(context.traced(0)):
        raise Declined("it moves through memory")
    return reshape(x, shape)


@reads("unsqueeze")
def _unsqueeze(_: Context, x: Node, axis: int) -> Node:
    axis = axis_of(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@reads("squeeze")
def _squeeze(context: Context, x: Node, dim: Any = None) -> Node:
    axes = range(x.rank) if dim is None or not x.rank else [dim] if isinstance(dim, int) else dim
    return views.without_axes(x, [axis for axis in axes if formula_of(context.traced(0).shape[axis]) == 1])


@reads("expand")
def _expand(_: Context, x: Node, shape: Sequence[Int], *, implicit: bool = False) -> Node:
    return expand(x, [1 if same(size, -1) else size for size in shape])


@reads("slice")
def _slice(_: Context, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: Int = 1) -> Node:
    axis = axis_of(dim, x.rank)
    return take_slice(
        x, axis, 0 if start is None else start, x.shape[axis] if end is None else end, int(step)
    )


@reads("select")
def _select(_: Context, x: Node, dim: int, index: Int) -> Node:
    axis = axis_of(dim, x.rank)
    return views.without_axes(narrow(x, axis, index + x.shape[axis] if index < 0 else index, 1), [axis])


reads("unbind")(lambda context, x, dim=0: [_select(context, x, dim, i) for i in range(len(context.like))])


@reads("split_with_sizes", "unsafe_split_with_sizes")
def _split_with_sizes(_: Context, x: Node, counts: Sequence[Int], dim: int = 0) -> Any:
    return views.split(x, axis_of(dim, x.rank), counts)


@reads("split", "unsafe_split")
def _split(context: Context, x: Node, each: Int, dim: int = 0) -> Any:
    whole = len(context.like) - 1
    return _split_with_sizes(context, x, [*[each] * whole, x.shape[dim] - each * whole], dim)


@reads("unfold")
def _windows(context: Context, x: Node, dim: int, size: Int, step: Int) -> Node:
    axis = axis_of(dim, x.rank)
    starts = counter(context.graph, (x.shape[axis] - size) // step + 1, 0, int(step))
    windows = gather(x, apply("add", _unsqueeze(context, starts, 1), counter(context.graph, size)), axis)
    return transpose(windows, [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@reads("cat")
def _cat(context: Context, parts: Sequence[Node], dim: int = 0) -> Node:
    """An empty vector joins anything."""
    kept = [part for part in parts if part.rank != 1 or not same(part.shape[0], 0)] or parts[:1]
    return concat([context.typed(part) for part in kept], dim if kept[0].rank > 1 else 0)


@reads("slice_scatter")
def _slice_scatter(
    context: Context, x: Node, part: Node, dim: int = 0, start: Any = None, end: Any = None, step: Int = 1
) -> Node:
    axis = axis_of(dim, x.rank)
    if step != 1:
        along = replaced((1,) * x.rank, axis, x.shape[axis])
        first, count = _slice(context, x, dim, 0, start or 0).shape[axis], part.shape[axis]
        offsets = reshape(counter(context.graph, x.shape[axis], -first), along)
        sources = apply("min", apply("max", apply("div", offsets, step), 0), count - 1)
        spread = gather(context.typed(part), reshape(sources, [x.shape[axis]]), axis)
        return apply("select", apply("eq", apply("mul", sources, step), offsets), spread, x)
    before = _slice(context, x, dim, 0, 0 if start is None else start)
    after = _slice(context, x, dim, before.shape[axis] + part.shape[axis])
    return concat([before, context.typed(part), after], axis)


@reads("select_scatter")
def _select_scatter(context: Context, x: Node, part: Node, dim: int, index: Int) -> Node:
    return _slice_scatter(context, x, _unsqueeze(context, part, dim), dim, index)


def _pad(mode: str, context: Context, x: Node, amounts: Sequence[Int], value: Any = 0) -> Node:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode != "constant" and any(type(amount) is int and amount < 0 for amount in amounts):
        raise Declined("it both cuts and repeats")
    return pad(x, [(0, 0)] * (x.rank - len(pairs)) + pairs, mode, context.typed(value))


reads("constant_pad_nd")(partial(_pad, "constant"))
reads(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "reflect"))
reads(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "edge"))


def _full(context: Context, shape: Sequence[Int], value: Any, **_: Any) -> Node:
    return expand(context.typed(value), shape)


reads("full")(_full)
reads("new_full")(lambda context, _, *arguments, **kind: _full(context, *arguments))
reads("full_like")(lambda context, x, value, **_: _full(context, x.shape, value))
reads("scalar_tensor")(lambda context, value, **_: _full(context, (), value))
reads("zero")(lambda context, x: _full(context, x.shape, 0))
for _name, _value in {"zeros": 0, "ones": 1, "empty": 0}.items():
    reads(_name)(lambda context, shape, _value=_value, **_: _full(context, shape, _value))
    reads(f"new_{_name}")(lambda context, _, shape, _value=_value, **kind: _full(context, shape, _value))
    reads(f"{_name}_like")(lambda context, x, _value=_value, **_: _full(context, x.shape, _value))


@reads("arange")
def _arange(context: Context, *bounds: Any, **_: Any) -> Node:
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    start, stop, step = (
        int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, stop, step)
    )
    if float not in map(type, (start, stop, step)):
        step = int(step)
        count = max(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
        return context.typed(counter(context.graph, count, start, step))
    if not context.dtype.is_float:
        raise Declined("it counts in fractions, but gives integers")
    steps = counter(context.graph, max(math.ceil((float(stop) - float(start)) / float(step)), 0))
    return context.typed(apply("add", apply("mul", cast(steps, FLOAT64), step), start))


@reads("prims::iota")
def _iota(context: Context, count: Int, *, start: Int, step: Int, **_: Any) -> Node:
    return context.typed(counter(context.graph, count, start, int(step)))


@reads("embedding")
def _embedding(_: Context, table: Node, indices: Node, *for_gradients: Any) -> Node:
    return gather(table, indices, 0, from_end=False)


@reads("index_select")
def _index_select(_: Context, x: Node, dim: int, indices: Node) -> Node:
    return gather(x, views.with_rank(indices, 1), dim, from_end=False)


@reads("gather")
def _gather(_: Context, x: Node, dim: int, indices: Node, *, sparse_grad: bool = False) -> Node:
    return gather_elements(x, indices, dim, from_end=False)


@reads("index", "_unsafe_index")
def _index(_: Context, x: Node, indices: Sequence[Node | None]) -> Node:
    """As in NumPy, what neighbouring indices choose stays in their place; otherwise it goes first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype.bits == 8 for index in given.values()):
        raise Declined("it is given a mask")
    others = [axis for axis in range(x.rank) if axis not in given]
    leading = min(given) if max(given) - min(given) < len(given) else 0
    table, rank = transpose(x, [*given, *others]), max(index.rank for index in given.values())
    place = len(given) + leading
    table = reshape(table, (*table.shape[:place], *(1,) * rank, *table.shape[place:]))
    return lookup(table, [reshape(index, index.shape + (1,) * (x.rank - place)) for index in given.values()])
