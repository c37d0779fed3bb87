"""Reading nodes of torch's graph into gemmsmith's."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import sympy
from torch import SymInt, Tensor, fx

from gemmsmith.core.scope import Scope
from gemmsmith.core.sizes import Int
from gemmsmith.graph.guarded import LARGEST_SIZE
from gemmsmith.graph.ir import Declined, Graph, Node
from gemmsmith.torch.calls import view_of
from gemmsmith.torch.compiler.operators import Context, reader_for
from gemmsmith.torch.compiler.values import (
    SYMBOLIC,
    element_type,
    formula_of,
    is_dense,
    is_exact,
    is_plain,
    is_view,
    samples_of,
    size_of,
)
from gemmsmith.torch.packed_module import log

# The inputs that are constants: a weight's name, or a `HeldLayer` for its handle.
Held = Mapping[fx.Node, Any]
_READ = ("call_function", "get_attr")
Source = tuple[fx.Node, int | None]  # a size, or a tensor and one of its axes


class Reader:
    def __init__(self, graph: Graph, held: Held) -> None:
        self.graph, self._held = graph, held
        self.values: dict[fx.Node, Any] = {}
        self.symbols: dict[sympy.Symbol, Int] = {}

    def read(self, node: fx.Node) -> Any:
        """A node of the graph, or several. Those that torch's node reads must be in `values`."""
        graph, like = self.graph, node.meta.get("val")
        graph.source = (_name_of(node),)
        if node in self._held:
            held = self._held[node]
            return graph.named(held) if isinstance(held, str) else held
        if node.op == "get_attr":
            tensor = operator.attrgetter(str(node.target))(node.graph.owning_module)
            if type(tensor) is not Tensor or not is_plain(tensor):
                raise Declined("it is no plain tensor")
            return graph.constant(view_of(tensor, element_type(tensor.dtype).numpy).copy())
        if (read := reader_for(node.target)) is None:
            raise Declined("it has no native step")
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), self._value)
        return read(Context(graph, node, like), *arguments, **keywords)

    def _value(self, node: fx.Node) -> Any:
        like = node.meta.get("val")
        if isinstance(like, (*SYMBOLIC, int, float)):
            return size_of(formula_of(like), self.symbols)
        if node not in self.values:
            raise Declined("an operand is no plain tensor on the CPU")
        return self.values[node]


def _name_of(node: fx.Node) -> str:
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"{modules[-1].partition('.')[2]}/{node.name}".lstrip("/") if modules else node.name


class Survey(NamedTuple):
    native: set[fx.Node]  # that gemmsmith's graph can express
    static: set[fx.Node]  # those of them that depend only on constants and sizes
    sources: dict[sympy.Symbol, Source]  # where each variable size first appears


def survey(nodes: list[fx.Node], graph: Graph, held: Held) -> Survey:
    """Read all the nodes on trial, at the sizes that they were traced with."""
    found, reader = Survey(set(), set(), {}), Reader(graph, held)
    with Scope().active() as scope:

        def assume(size: Any) -> Int:
            (sample,) = samples_of([size])
            return scope.assume(str(size), sample, 1, LARGEST_SIZE) if sample > 0 else sample

        def unknown(like: Tensor) -> Node:
            formulas = [formula_of(size) for size in like.shape]
            shape = [
                size_of(formula, reader.symbols) if is_derived(formula, reader.symbols) else assume(size)
                for formula, size in zip(formulas, like.shape, strict=True)
            ]
            return graph.input(tuple(shape), element_type(like.dtype))

        for node in nodes:
            like: Any = node.meta.get("val")
            sizes = enumerate(like.shape) if isinstance(like, Tensor) else [(None, like)]
            for axis, size in sizes:
                symbol = formula_of(size) if isinstance(size, SymInt) else None
                is_new = symbol is not None and symbol.is_Symbol and symbol not in found.sources
                if is_new and abs(samples_of([size])[0]) <= LARGEST_SIZE:
                    found.sources[symbol], reader.symbols[symbol] = (node, axis), assume(size)
            result = _attempt(reader, node) if node.op in _READ or node in held else None
            if result is not None:
                found.native.add(node)
                reader.values[node] = result
                tensors = [each for each in node.all_input_nodes if each in reader.values]
                if found.static.issuperset(tensors) and _is_static(result):
                    found.static.add(node)
            # Each stage reads a static node again, and takes any other as an input.
            if is_plain(like) and node not in found.static and (result is None or _is_static(result)):
                reader.values[node] = unknown(like)
    return found


def is_derived(formula: sympy.Expr, known: Any) -> bool:
    return is_exact(formula) and all(symbol in known for symbol in formula.free_symbols)


def _is_static(result: Any) -> bool:
    if type(result) in (list, tuple):
        return all(each is None or each.static for each in result)
    return result.static if isinstance(result, Node) else True


def _attempt(reader: Reader, node: fx.Node) -> Any:
    """None if torch has to run it."""
    try:
        result, like = reader.read(node), node.meta.get("val")
        if node.op == "call_function" and isinstance(like, list | tuple):
            for user in node.users:
                _check(result[user.args[1]], user, reader)
        elif node.op == "call_function":
            _check(result, node, reader)
    except (Declined, ValueError, TypeError, IndexError) as reason:
        log.debug("torch runs %s: %s", node.name, reason)
        return None
    return result


def _is_read_by_strides(node: fx.Node) -> bool:
    return any(
        "as_strided" in str(user.target) or (is_view(user) and _is_read_by_strides(user))
        for user in node.users
    )


def _check(result: Any, node: fx.Node, reader: Reader) -> None:
    like: Any = node.meta.get("val")
    if not isinstance(result, Node) or not is_plain(like):
        raise Declined("one of its results has no native step")
    if not is_view(node) and _is_read_by_strides(node) and not is_dense(like):
        raise Declined("torch reads the memory around its result")
    formulas = [formula_of(size) for size in like.shape]
    if (
        result.dtype is not element_type(like.dtype)
        or result.rank != like.ndim
        or any(
            is_derived(formula, reader.symbols) and size != size_of(formula, reader.symbols)
            for size, formula in zip(result.shape, formulas, strict=True)
        )
    ):
        raise Declined(f"torch's result is not {result}")
