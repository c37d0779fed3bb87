"""What decoders add to attention: the KV cache, and rotary embedding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..core.sizes import Atom, Int, same, variables_of
from ..cpu.attention.append import add_append
from ..cpu.runtime.program import Program
from .arithmetic import apply, cast, widened
from .ir import OPS, Graph, Node, Op, WrongSize
from .lowering import Lowering
from .views import concat, narrow, peel, replaced, reshape


def append(past: Node, new: Node, starts: Node, length: Int) -> Node:
    """A cache of `length` tokens: those of `past` before each batch's start, then those of `new`.

    Both are (batches, heads, tokens, depth). The result may be given the memory of `past`.
    """
    if past.rank != 4 or replaced(past.shape, 2, 1) != replaced(new.shape, 2, 1):
        wanted = ", ".join(map(str, replaced(new.shape, 2, "tokens")))
        message = f"the cache has shape {past.shape}; it must be ({wanted})"
        raise WrongSize(message, past.shape[-1], new.shape[-1])
    if past.dtype is not new.dtype:
        raise TypeError(f"the cache has type {past.dtype}, but the new tokens have {new.dtype}")
    operands = {"past": past, "new": new, "starts": starts}
    return new.graph.add("append", operands, replaced(new.shape, 2, length), new.dtype)


def overwritten_input(node: Node) -> Node | None:
    """The model's input whose very array may also receive this result."""
    past = node.inputs[0] if node.op == "append" else None
    return past if past and past.op == "input" and past.used_once else None


def context_variables(graph: Graph) -> set[Atom]:
    """The open sizes that are only the length of a cache or of its mask, and not that of the new tokens."""
    nodes = graph.order()
    if caches := [node for node in nodes if node.op == "append"]:
        lengths = {name for node in caches for name in variables_of(node.shape[2])}
        return lengths.difference(*(variables_of(node.operands["new"].shape[2]) for node in caches))
    if not any(node.op == "attention" and _is_joined_cache(node.operands["k"]) for node in nodes):
        return set()
    return _variables_in(graph.inputs) - _variables_in(node for node in nodes if node.op == "product")


def _is_joined_cache(keys: Node) -> bool:
    return keys.op == "concat" and peel(keys.inputs[0])[0].op == "input"


def _variables_in(nodes: Iterable[Node]) -> set[Atom]:
    return {name for node in nodes for size in node.shape for name in variables_of(size)}


def _lower_append(lowering: Lowering, node: Node) -> None:
    if not same(lowering.new(node).strides[-1], node.dtype.itemsize):
        lowering.put(node, lowering.allocate(lowering.shape(node), node.dtype))
    if any(size == 0 for size in lowering.shape(node)):
        return
    arrays = {**node.operands, "out": node}
    for role in ("past", "new"):
        lowering.make_rows_contiguous(arrays[role])
    specs = {role: lowering.spec(each) for role, each in arrays.items()}

    def build(program: Program, places: dict[str, Any]) -> str:
        add_append(program, lowering.backend.vector_isa, specs, places)
        return "memcpy"

    places = {role: lowering.place(each).address for role, each in arrays.items()}
    lowering.emit("append", node.names, specs["new"].shape, ("append", *specs.items()), build, places)


def rotate(x: Node, cos: Node, sin: Node, interleaved: bool) -> Node:
    """Turn pairs of the first elements along the last axis, by one angle for each pair.

    A pair is two neighbours if `interleaved`, and otherwise one element from each half.
    """
    pairs, last = cos.shape[-1], x.rank - 1
    if not 0 < 2 * pairs <= x.shape[-1] or sin.shape != cos.shape:
        raise ValueError(
            f"there are {pairs} cosines and {sin.shape[-1]} sines for a head of {x.shape[-1]} elements"
        )

    def paired(shape: tuple[Int, ...], members: int) -> tuple[Int, ...]:
        return (*shape[:-1], *((shape[-1], members) if interleaved else (members, shape[-1])))

    turned = reshape(narrow(x, last, 0, 2 * pairs), paired((*x.shape[:-1], pairs), 2))
    partners = narrow(turned, last + interleaved, 1, 2, -1)
    cos, sin = (cast(reshape(each, paired(each.shape, 1)), widened(x).dtype) for each in (cos, sin))
    signs = reshape(x.graph.constant([-1, 1], sin.dtype), paired((1,), 2))
    result = apply(
        "add", apply("mul", widened(turned), cos), apply("mul", widened(partners), apply("mul", sin, signs))
    )
    result = reshape(cast(result, x.dtype), (*x.shape[:-1], 2 * pairs))
    return concat([result, narrow(x, last, 2 * pairs, x.shape[-1] - 2 * pairs)], last)


OPS["append"] = Op(lower=_lower_append)
