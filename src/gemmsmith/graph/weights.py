"""A model's constants, shared by all its graphs. Each is folded or packed once, and held in one form only."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import compact
from ..core.importers import export_matmulnbits
from ..core.quantized import Quantized
from ..operators.packed import Packed
from .ir import Node, ancestors, evaluate

# How to get an array back from packed weights: their key, their part, then operations of `_UNDO`.
_Recipe = tuple[Any, ...]
_EXPORTS: dict[str, Callable[[Any], NDArray[Any]]] = {
    "matmulnbits_codes": lambda weights: export_matmulnbits(weights.data),
    "matmulnbits_scales": lambda weights: weights.scale.T,
}
_UNDO: dict[str, Callable[..., Any]] = {
    "reshape": np.reshape,
    "transpose": np.transpose,
    "slice": lambda values, axis, start, stop: values.take(range(start, stop), axis),
    "divide": np.divide,
}


class Weights:
    def __init__(self) -> None:
        self._descriptions: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self._arrays: dict[str, NDArray[Any]] = {}
        self._recipes: dict[str, _Recipe] = {}
        self._packed: dict[Hashable, Packed] = {}
        # Programs keep these alive. Some are made for one size alone, and must go with its programs.
        self._folded: WeakValueDictionary[Hashable, NDArray[Any]] = WeakValueDictionary()
        self._forms: dict[str, set[Hashable]] = {}  # the keys of all that has been made from each array

    def __contains__(self, name: str) -> bool:
        return name in self._descriptions

    def __iter__(self) -> Iterator[str]:
        return iter(self._descriptions)

    def add(self, name: str, values: NDArray[Any]) -> None:
        """It keeps the array itself, which must not change."""
        self._descriptions[name], self._arrays[name] = (values.shape, values.dtype), values

    def forget(self, name: str) -> None:
        """Drop an array, and all that has been folded or packed from it."""
        for key in self._forms.pop(name, ()):
            self._packed.pop(key, None)
            self._folded.pop(key, None)
        for table in (self._descriptions, self._arrays, self._recipes):
            table.pop(name, None)

    def _note(self, node: Node, key: Hashable) -> None:
        for source in ancestors([node], lambda _: True):
            if source.op == "constant" and "name" in source.attributes:
                self._forms.setdefault(source.attributes["name"], set()).add(key)

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        return self._descriptions[name]

    def values(self, name: str) -> NDArray[Any]:
        """The array as it was added. Once released it is unpacked, so packing's rounding shows."""
        if (values := self._arrays.get(name)) is not None:
            return values
        (key, part, *steps), dtype = self._recipes[name], self._descriptions[name][1]
        unpacked = self._packed[key].unpack()
        if part in _EXPORTS:
            unpacked = _EXPORTS[part](unpacked)
        elif isinstance(unpacked, Quantized):
            unpacked = unpacked.data if unpacked.dtype == dtype else unpacked.dequantize()
        for op, *arguments in steps:
            unpacked = _UNDO[op](unpacked, *arguments)
        return np.asarray(unpacked, dtype)

    def folded(self, node: Node) -> NDArray[Any]:
        """A constant node's values for steps to read: dense, except along axes that are broadcast."""
        if (folded := self._folded.get(node.key)) is None:
            values = evaluate(node)
            folded = np.broadcast_to(np.asarray(compact(values), order="C"), values.shape)
            self._folded[node.key] = folded
            self._note(node, node.key)
        return folded

    def packed(
        self, node: Node, form: Hashable, pack: Callable[[], Packed], parts: Mapping[Node, str] | None = None
    ) -> Packed:
        """The packed form of a constant node. `form` tells apart the ways of packing it.

        If the weights are not simply its values, `parts` names the way of `_EXPORTS` back to each source.
        """
        key = node.key, form
        if key not in self._packed:
            self._packed[key] = pack()
            self._note(node, key)
            for source, part in ({node: "values"} if parts is None else parts).items():
                for name, recipe in _recipes(source, (key, part, ("reshape", source.shape))):
                    self._recipes.setdefault(name, recipe)
        return self._packed[key]

    def release(self, needed: Iterable[Node]) -> None:
        """Drop the arrays that have been packed, except for those that the constants `needed` come from."""
        sources = ancestors(list(needed), lambda node: True)
        kept = {node.attributes.get("name") for node in sources if node.op == "constant"}
        for name in self._recipes.keys() - kept:
            self.drop(name)

    def drop(self, name: str | None) -> None:
        """Drop one array, if it has been packed."""
        if name in self._recipes:
            self._arrays.pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_folded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _folded=WeakValueDictionary())


def _recipes(start: Node, steps: _Recipe) -> Iterator[tuple[str, _Recipe]]:
    """The named arrays that the values of `start` can be turned back into."""
    waiting = [(start, steps)]
    while waiting:
        node, steps = waiting.pop()
        first = node.inputs[0] if node.inputs else node
        if node.op == "constant" and "name" in node.attributes:
            yield node.attributes["name"], steps
        elif node.op == "reshape":
            waiting.append((first, (*steps, ("reshape", first.shape))))
        elif node.op == "transpose":
            waiting.append((first, (*steps, ("transpose", np.argsort(node.attributes["order"])))))
        elif node.op == "concat":
            axis, stop = node.attributes["axis"], 0
            for part in node.inputs:
                stop += part.shape[axis]
                waiting.append((part, (*steps, ("slice", axis, stop - part.shape[axis], stop))))
        elif node.op == "mul" and first.shape == node.shape and node.inputs[1].rank == 1:
            factors = evaluate(node.inputs[1])
            if (abs(factors) > 2**-60).all():
                waiting.append((first, (*steps, ("divide", factors))))
