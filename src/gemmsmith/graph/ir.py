"""The graph: nodes of one result each, whose sizes may be formulas of the inputs' sizes."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.dtypes import ALL, BOOLEAN, INT64, DType
from ..core.sizes import Int, Size, same, variables_of

if TYPE_CHECKING:
    from .lowering import Lowering
    from .settings import Settings
    from .weights import Weights

Shape = tuple[Int, ...]
SMALL = 64  # elements; a constant up to this may be a shape, and is worked out at once
MOST_AXES = 32
_DTYPES = {dtype.name: dtype for dtype in (*ALL, BOOLEAN)}


class Declined(Exception):
    """The graph cannot express this operation, so its reader must run it some other way."""


class NeedsValues(Declined):
    """The graph could express the operation only if the values of `node` were constant."""

    def __init__(self, node: Node) -> None:
        super().__init__("it needs values that are known only when the model runs")
        self.node = node


class WrongSize(ValueError):
    """An input's open `size` must be `wanted`. A reader that had only guessed it can try again."""

    def __init__(self, message: str, size: Int, wanted: Int) -> None:
        super().__init__(message)
        self.corrections = dict.fromkeys(variables_of(size), int(wanted))


class Op(NamedTuple):
    """One row of `OPS`."""

    # Its result from the node and its inputs' arrays, for constants. Without one it always runs.
    fold: Callable[..., Any] | None = None
    # Gives the node its place, and adds any steps. Row operations have none: they are lowered in groups.
    lower: Callable[[Lowering, Node], None] | None = None
    # As `fold`, for object arrays of ints and `Size`s, so that arithmetic on shapes leaves no step.
    fold_sizes: Callable[..., Any] | None = None
    # Runs before lowering, from the last node back. It enters in `Lowering.wanted` where its inputs should be
    # written, so that it need not copy them.
    request: Callable[[Lowering, Node], None] | None = None


OPS: dict[str, Op] = {
    "input": Op(),
    "packed": Op(),
    "constant": Op(fold=lambda node: node.graph.weights.values(node.attributes["name"])),
    "sizes": Op(fold=lambda node: np.array([int(size) for size in node.values.flat], np.int64)),
}


class Node:
    """An operation and its result."""

    def __init__(
        self,
        graph: Graph,
        op: str,
        inputs: Iterable[Node],
        shape: Shape,
        dtype: DType,
        attributes: dict[str, Any],
    ) -> None:
        self.graph, self.op, self.inputs, self.attributes = graph, op, tuple(inputs), attributes
        self.shape, self.dtype = shape, dtype
        self.roles: tuple[str, ...] = ()  # a name for each input, where some are optional
        self.names = graph.source  # of the file's or torch's nodes that it stands for
        self.users: dict[Node, int] = {}  # how often each reads it; empty unless a result depends on it
        self.static = False  # it depends only on constants and sizes
        self.key: bytes | None = None  # a constant's digest, which is the same in every graph of a model
        self.values: Any = None  # if it is small and has been worked out
        self.memo: Any = None  # what its lowering keeps from one class of sizes to the next

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> bool:
        return self.key is not None

    @property
    def operands(self) -> dict[str, Node]:
        return dict(zip(self.roles, self.inputs, strict=True))

    @property
    def used_once(self) -> bool:
        return len(self.users) == 1 and sum(self.users.values()) == 1

    @property
    def is_scalar(self) -> bool:
        return all(map(is_one, self.shape))

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


class Graph:
    """A model's nodes. A reader builds it inside a `Scope`, with the functions of the modules beside this."""

    def __init__(self, weights: Weights, settings: Settings, releases: bool = False) -> None:
        """If it `releases`, an array that has been packed goes as soon as nothing else needs it."""
        self.weights, self.settings, self._releases = weights, settings, releases
        self.source: tuple[str, ...] = ()  # the names that new nodes get
        self.inputs: list[Node] = []
        self.known: dict[Hashable, Node] = {}  # so that what is asked for twice is computed once
        self._end = Node(self, "end", (), (), BOOLEAN, {})

    @property
    def outputs(self) -> tuple[Node, ...]:
        return self._end.inputs

    def input(self, shape: Shape, dtype: DType) -> Node:
        self.inputs.append(Node(self, "input", (), shape, dtype, {}))
        return self.inputs[-1]

    def constant(self, values: Any, dtype: DType | None = None) -> Node:
        """Values that the reader made itself; for a model's own, see `weight`."""
        with np.errstate(over="ignore"):
            array = np.asarray(values) if dtype is None else np.asarray(values).astype(dtype.numpy)
        dtype = dtype or dtype_of(array.dtype)
        key = _digest(repr((array.shape, dtype)).encode() + array.tobytes())
        if key not in self.known:
            node = self.known[key] = Node(self, "constant", (), array.shape, dtype, {})
            node.static, node.key, node.values, node.names = True, key, array, ()
        return self.known[key]

    def weight(self, name: str) -> Node:
        """One of the arrays in `weights`."""
        shape, _ = self.weights.describe(name)
        if math.prod(shape) <= SMALL and len(shape) < 2:
            return self.constant(self.weights.values(name))
        return self.named(name)

    def named(self, name: str) -> Node:
        """As `weight`, but even a small one keeps its name, so that its owner can replace it."""
        shape, dtype = self.weights.describe(name)
        return self.add("constant", (), shape, dtype_of(dtype), name=name)

    def packed(self, weights: Any, quantize_input: str | None = None) -> Node:
        """A `gs.Packed`, which only a product can read."""
        shape, dtype = weights.shape, weights._side.spec.dtype
        return self.add("packed", (), shape, dtype, weights=weights, quantize_input=quantize_input)

    def sizes(self, sizes: Any, dtype: DType = INT64) -> Node:
        """An array of sizes, such as a shape."""
        values = np.array(sizes, object)
        if Size not in map(type, values.flat):
            return self.constant(values, dtype)
        key = values.shape, dtype, *values.flat
        if key not in self.known:
            node = self.known[key] = Node(self, "sizes", (), values.shape, dtype, {})
            node.static, node.values = True, values
        return self.known[key]

    def add(
        self,
        op: str,
        inputs: Sequence[Node] | Mapping[str, Node],
        shape: Shape,
        dtype: DType,
        /,
        **attributes: Any,
    ) -> Node:
        """The node for this operation, just as it is given. Attributes must be hashable."""
        roles = tuple(inputs) if isinstance(inputs, Mapping) else ()
        nodes = tuple(inputs.values() if isinstance(inputs, Mapping) else inputs)
        identity: Any = op, nodes, roles, shape, dtype, *attributes.items()
        if (found := self.known.get(identity)) is not None:
            return found
        if len(shape) > MOST_AXES:
            raise ValueError(f"a result has {len(shape)} axes; at most {MOST_AXES} are supported")
        node, row = Node(self, op, nodes, shape, dtype, attributes), OPS[op]
        node.roles = roles
        node.static = row.fold is not None and all(each.static for each in nodes)
        if node.static and Size not in map(type, (*shape, *attributes.values())):
            at_hand = _is_small(node) and all(each.values is not None for each in nodes)
            if all(each.constant for each in nodes):
                node.key = _digest(repr((op, [each.key for each in nodes], *identity[2:])).encode())
                if at_hand:
                    evaluate(node)
            elif at_hand and row.fold_sizes and not any(each.dtype.is_float for each in (node, *nodes)):
                sizes = row.fold_sizes(node, *(each.values.astype(object) for each in nodes))
                node = self.sizes(np.array(sizes, object).reshape(shape), dtype)
        self.known[identity] = node
        return node

    def finish(self, outputs: Iterable[Node]) -> None:
        self._end.inputs = tuple(outputs)
        self._count_uses(self._end)

    def order(self) -> list[Node]:
        """What the results depend on, with each node after its inputs. It does not look into constants."""
        return ancestors(self.outputs, lambda node: node.key is None)

    def replace(self, old: Node, new: Node) -> list[str]:
        """Make the users of `old` read `new`. Gives the names of the nodes that are then needed no more."""
        assert old.dtype is new.dtype and old.rank == new.rank
        unused, users = not new.users, old.users
        old.users = {}
        for user, count in users.items():
            user.inputs = tuple(new if each is old else each for each in user.inputs)
            new.users[user] = new.users.get(user, 0) + count
        if unused:
            self._count_uses(new)
        dead, names = [old], list[str]()
        while dead:
            node = dead.pop()
            names += () if node.constant else reversed(node.names)
            if self._releases and node.op == "constant":
                self.weights.drop(node.attributes.get("name"))
            for each in dict.fromkeys(node.inputs):
                del each.users[node]
                dead += [] if each.users else [each]
        return names[::-1]

    def _count_uses(self, start: Node) -> None:
        waiting = [start]
        while waiting:
            node = waiting.pop()
            for each in node.inputs:
                waiting += [] if each.users else [each]
                each.users[node] = each.users.get(node, 0) + 1


def ancestors(results: Sequence[Node], enter: Callable[[Node], bool]) -> list[Node]:
    """In depth-first order, without recursion, and through the inputs only of the nodes that pass `enter`."""
    order: dict[Node, None] = {}
    waiting = [(node, False) for node in reversed(results)]
    while waiting:
        node, entered = waiting.pop()
        if node in order:
            continue
        if entered or not enter(node):
            order[node] = None
        else:
            waiting += [(node, True), *[(each, False) for each in reversed(node.inputs)]]
    return list(order)


def evaluate(node: Node) -> NDArray[Any]:
    """The values of a static node. If they depend on sizes, the graph then serves those sizes alone."""
    if node.constant and node.values is not None:
        values: NDArray[Any] = node.values
        return values
    if not node.static:
        raise NeedsValues(node)
    arrays: dict[Node, NDArray[Any]] = {}
    for each in ancestors([node], lambda each: each.values is None):
        if each.constant and each.values is not None:
            arrays[each] = each.values
            continue
        fold = OPS[each.op].fold
        assert fold is not None
        with np.errstate(all="ignore"):
            result = np.asarray(fold(each, *[arrays[source] for source in each.inputs]))
            arrays[each] = result.astype(each.dtype.numpy, copy=False).reshape(tuple(map(int, each.shape)))
        if each.constant and _is_small(each):
            each.values = arrays[each].copy()
    return arrays[node]


def sizes_of(node: Node) -> list[Int]:
    """The elements of a node that a reader needs as a shape, as axes or as bounds."""
    sizes: list[Int] = (node.values if node.op == "sizes" else evaluate(node)).ravel().tolist()
    return sizes


def number_of(node: Node) -> Any:
    """The value of a constant with one element; otherwise None."""
    return evaluate(node).item() if node.constant and node.is_scalar else None


def dtype_of(dtype: np.dtype[Any]) -> DType:
    if dtype.name not in _DTYPES:
        raise Declined(f"it has the type {dtype}")
    return _DTYPES[dtype.name]


def is_one(size: Int) -> bool:
    return type(size) is not Size and size == 1


def same_shape(first: Shape, second: Shape) -> bool:
    return first is second or (len(first) == len(second) and all(map(same, first, second)))


def _is_small(node: Node) -> bool:
    return Size not in map(type, node.shape) and math.prod(node.shape) <= SMALL


def _digest(description: bytes) -> bytes:
    return hashlib.blake2b(description, digest_size=16).digest()
