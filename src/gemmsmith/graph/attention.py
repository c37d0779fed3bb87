"""Attention as one node."""

from __future__ import annotations

from typing import Any

from ..core.attention import describe_attention
from ..core.dtypes import FLOATS
from ..core.sizes import same
from ..cpu.attention.steps import add_attention
from ..cpu.runtime.program import Program
from .ir import OPS, Declined, Node, Op, same_shape
from .lowering import Lowering
from .views import broadcast_shapes, expand, replaced, reshape, transpose, with_rank, without_axes


def attend(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    last: Node | None = None,
    window: int | None = None,
) -> Node:
    """As `gs.attention`. `last` has each batch's last valid key; a query sees at most `window` keys."""
    if any(each.dtype not in FLOATS for each in (q, k, v)):
        raise Declined(f"there is no attention of {q.dtype}")
    rank = max(q.rank, k.rank, v.rank)
    q, k, v = (with_rank(each, max(rank, 3)) for each in (q, k, v))
    *_, heads, queries, depth = q.shape
    if (
        depth != k.shape[-1]
        or k.shape[-3:-1] != v.shape[-3:-1]
        or (heads != k.shape[-3] and heads % k.shape[-3])
    ):
        raise ValueError(f"queries {q.shape}, keys {k.shape} and values {v.shape} do not agree")
    if (keys := _unrepeated(k)) and (values := _unrepeated(v)) and same(keys.shape[-3], values.shape[-3]):
        k, v = keys, values
    batch = broadcast_shapes(*(each.shape[:-3] for each in (q, k, v)))
    operands, scores = {"q": q, "k": k, "v": v}, (*batch, heads, queries, k.shape[-2])
    if mask is not None:
        if expand(mask, scores).shape != scores:
            raise ValueError(f"the mask has shape {mask.shape}, but the scores have {scores}")
        operands["mask"] = mask
    options = {"causal": causal, "scale": scale, "window": window}
    if last is not None:
        operands["lengths"], options["length_offset"] = last, 1
    # Each query's heads lie side by side, as the product that follows wants them.
    shape = (*batch, queries, heads, v.shape[-1])
    result = _swap_heads(q.graph.add("attention", operands, shape, q.dtype, **options))
    return reshape(result, result.shape[-rank:])


def _unrepeated(x: Node) -> Node | None:
    """Undo the repeating of KV heads for each query head, since attention shares them without a copy."""
    if x.op != "reshape" or x.inputs[0].op != "expand":
        return None
    spread = x.inputs[0].shape
    heads = x.inputs[0].inputs[0]
    if len(spread) != x.rank + 1 or not same_shape(spread[:-4] + spread[-2:], x.shape[:-3] + x.shape[-2:]):
        return None
    return without_axes(heads, [-3]) if same_shape(heads.shape, replaced(spread, x.rank - 2, 1)) else None


def split_heads(x: Node, heads: int) -> Node:
    """From (…, L, H·D) to (…, H, L, D)."""
    return _swap_heads(reshape(x, (*x.shape[:-1], heads, x.shape[-1] // heads)))


def join_heads(x: Node) -> Node:
    x = _swap_heads(x)
    return reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _swapped(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*items[:-3], items[-2], items[-3], items[-1])


def _swap_heads(x: Node) -> Node:
    return transpose(x, _swapped(tuple(range(x.rank))))


def _lower(lowering: Lowering, node: Node) -> None:
    lowering.new(node)
    arrays = {**node.operands, "out": node}
    specs = {role: lowering.spec(each) for role, each in arrays.items()}
    out = specs["out"]
    specs["out"] = out._replace(shape=_swapped(out.shape), strides=_swapped(out.strides))

    def build(program: Program, places: dict[str, Any]) -> str:
        arguments: dict[str, Any] = specs | node.attributes
        kernel = add_attention(program, lowering.backend, describe_attention(**arguments), places)
        return kernel.name if kernel else ""

    places = {role: lowering.place(each).address for role, each in arrays.items()}
    key = *specs.items(), *node.attributes.items()
    lowering.emit("attention", node.names, specs["out"].shape, key, build, places)


OPS["attention"] = Op(lower=_lower)
