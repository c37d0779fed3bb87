"""Reductions, softmax and normalisation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gemmsmith.core.dtypes import BOOLEAN, FLOAT64
from gemmsmith.core.sizes import largest
from gemmsmith.graph.arithmetic import apply, cast, cumsum, log_sum_exp, mean, reduce, widened
from gemmsmith.graph.composites import layer_norm, log_softmax, softmax
from gemmsmith.graph.images import batch_norm, by_channel, group_norm
from gemmsmith.graph.indexing import arg_extreme, extremes, gather_elements
from gemmsmith.graph.ir import Declined, Node
from gemmsmith.graph.views import reshape, without_axes
from gemmsmith.torch.compiler.operators.table import Context, reads

_MOST_CHOSEN = 16  # by topk, each of which is a pass over the row


def _axes(x: Node, dim: Any) -> Sequence[int]:
    return [dim] if isinstance(dim, int) and x.rank else dim if dim and x.rank else range(x.rank)


def _reduction(
    function: Callable[[Node, Sequence[int]], Node],
    context: Context,
    x: Node,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Node:
    axes = _axes(x, dim)
    result = context.typed(function(widened(context.typed(x)), axes))
    return result if keepdim else without_axes(result, axes)


_REDUCTIONS: dict[tuple[str, ...], Callable[[Node, Sequence[int]], Node]] = {
    ("sum",): partial(reduce, "reduce_sum"),
    ("prod",): partial(reduce, "reduce_prod"),
    ("amax", "max."): partial(reduce, "reduce_max"),
    ("amin", "min."): partial(reduce, "reduce_min"),
    ("any",): lambda x, axes: reduce("reduce_max", cast(x, BOOLEAN), axes),
    ("all",): lambda x, axes: reduce("reduce_min", cast(x, BOOLEAN), axes),
    ("mean",): mean,
    ("logsumexp",): log_sum_exp,
}
for _names, _function in _REDUCTIONS.items():
    reads(*_names)(partial(_reduction, _function))


@reads("linalg_vector_norm")
def _norm(context: Context, x: Node, ord: float = 2, *where: Any, dtype: Any = None) -> Node:
    def norm(values: Node, axes: Sequence[int]) -> Node:
        if ord == 2:
            return apply("sqrt", reduce("reduce_sum", apply("mul", values, values), axes))
        sizes = apply("abs", values)
        if op := {1: "reduce_sum", math.inf: "reduce_max", -math.inf: "reduce_min"}.get(ord):
            return reduce(op, sizes, axes)
        if ord == 0:
            raise Declined("it counts")
        return apply("pow", reduce("reduce_sum", apply("pow", sizes, ord), axes), 1 / ord)

    return _reduction(norm, context, x, *where)


@reads("var_mean.correction")
def _moments(_: Context, x: Node, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    axes, wide = _axes(x, dim), widened(x)
    if correction not in (None, 0, 1):
        raise Declined("it has an unusual correction")
    count = largest(math.prod(x.shape[axis] for axis in axes) - int(correction != 0), 0)
    centre = mean(wide, axes)
    offsets = apply("sub", wide, centre)
    variance = apply("div", reduce("reduce_sum", apply("mul", offsets, offsets), axes), count)
    return [without_axes(cast(each, x.dtype), () if keepdim else axes) for each in (variance, centre)]


reads("var.correction")(lambda *arguments, **keywords: _moments(*arguments, **keywords)[0])


def _arg_extreme(op: str, _: Context, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None:
        return reshape(arg_extreme(op, reshape(x, [math.prod(x.shape)]), 0), [1] * x.rank * keepdim)
    return without_axes(arg_extreme(op, x, dim), () if keepdim else [dim])


def _extreme(op: str, context: Context, x: Node, dim: int, keepdim: bool = False) -> Any:
    values = without_axes(reduce(op, x, [dim]), () if keepdim else [dim])
    return values, _arg_extreme(op, context, x, dim, keepdim)


for _name in ("max", "min"):
    reads(f"arg{_name}")(partial(_arg_extreme, f"reduce_{_name}"))
    reads(f"{_name}.dim")(partial(_extreme, f"reduce_{_name}"))


@reads("topk")
def _top(_: Context, x: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if type(k) is not int or not 0 < k <= _MOST_CHOSEN or not largest or not x.dtype.is_float:
        raise Declined("it is not a choice of the few largest floats")
    indices = extremes(x, dim, k)
    return gather_elements(x, indices, dim), indices


@reads("cumsum")
def _cumsum(context: Context, x: Node, dim: int, *, dtype: Any = None) -> Node:
    x = context.typed(x)
    return context.typed(cumsum(cast(x, FLOAT64) if x.dtype.is_float else x, dim))  # as torch sums


reads("_softmax")(lambda context, x, dim, half_to_float: softmax(context.typed(x), dim))
reads("_safe_softmax")(lambda context, x, dim, dtype=None: softmax(context.typed(x), dim, zeros=True))
reads("_log_softmax")(lambda context, x, dim, half_to_float: log_softmax(context.typed(x), dim))


@reads("native_layer_norm")
def _layer_norm(_: Context, x: Node, shape: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    return layer_norm(x, range(x.rank - len(shape), x.rank), scale, bias, epsilon), None, None


@reads("_fused_rms_norm")
def _rms_norm(_: Context, x: Node, shape: Any, scale: Any, epsilon: float | None) -> Any:
    if epsilon is None:
        raise Declined("it leaves epsilon to torch")
    return layer_norm(x, range(x.rank - len(shape), x.rank), scale, None, epsilon, centred=False), None


@reads("native_group_norm")
def _group_norm(_: Context, x: Node, scale: Any, bias: Any, *sizes: Any) -> Any:
    *_sizes, groups, epsilon = sizes
    return group_norm(x, int(groups), scale, bias, epsilon), None, None


@reads("_native_batch_norm_legit_no_training")
def _batch_norm(
    context: Context, x: Node, scale: Any, bias: Any, mean: Node, variance: Node, *rest: Any
) -> Any:
    scale, bias = scale or context.typed(1, mean.dtype), bias or context.typed(0, mean.dtype)
    return batch_norm(x, scale, bias, mean, variance, rest[-1]), None, None


@reads("_native_batch_norm_legit.no_stats")
def _norm_of_this_batch(_: Context, x: Node, scale: Any, bias: Any, *rest: Any) -> Any:
    """Instance norm comes as this."""
    rows = (row and by_channel(row, x) for row in (scale, bias))
    return layer_norm(x, [0, *range(2, x.rank)], next(rows), next(rows), rest[-1]), None, None
