"""Cutting a model into stages. Nearly every model is one, which is one native call.

A node runs apart if it has no native step, or if it needs as a constant what only a call provides. Arithmetic
on constants and shapes is *static*: it belongs to no stage, and each one that needs it reads it again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.plan_cache import PlanCache
from ..graph.ir import Declined, Graph, Node, dtype_of, evaluate
from ..graph.model import Input, Model
from ..graph.settings import Settings
from ..graph.weights import Weights
from .fallback import Fallback, named
from .file import FileNode, ModelFile
from .functions import has_body, read
from .operators import operator_for

_MODELS_KEPT = 16
_OF_SHAPES = ("Shape", "Size")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Refusal(Exception):
    """These nodes turn out to have no native step."""

    def __init__(self, nodes: Iterable[FileNode], reason: str) -> None:
        super().__init__(reason)
        self.nodes = list(nodes)


class ReferenceStage:
    def __init__(self, file: ModelFile, node: FileNode) -> None:
        self.node, self._weights = node, file.weights
        self._fallback = Fallback(node, file.opsets)

    def run(self, values: dict[str, Any]) -> None:
        weights = self._weights
        inputs = [weights.values(name) if name in weights else values.get(name) for name in self.node.inputs]
        values.update(self._fallback(inputs))


class NativeStage:
    def __init__(
        self,
        file: ModelFile,
        settings: Settings,
        nodes: list[FileNode],
        outputs: list[str],
        fixed: Collection[str] = (),
    ) -> None:
        """The values of the inputs `fixed` are built into the graph, so each new set of them plans again."""
        made = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys(name for node in nodes for name in node.inputs if name and name not in made)
        self.file, self.settings, self.nodes, self.outputs = file, settings, nodes, outputs
        self.inputs = [name for name in read if name not in file.weights and name not in fixed]
        self.fixed = [name for name in read if name in fixed]
        self.releases = False
        self._unused = made.difference(outputs, *(node.inputs for node in nodes))
        self._weights = [name for name in read if name in file.weights]
        self._models = PlanCache(_MODELS_KEPT)

    def model(self, values: Mapping[str, Any]) -> tuple[Model, list[Any]]:
        """And the arrays to give it."""
        arrays = [values[name] for name in self.inputs]
        key = tuple([getattr(array, "dtype", None) for array in arrays])
        for name in self.fixed:
            array = np.asarray(values[name], order="C")
            key += (array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest())
        if key not in self._models:
            self._models.add(key, model := self._new_model(values))
            return model, arrays
        return self._models.get(key, (None,))[0] or self._new_model(values), arrays

    def _new_model(self, values: Mapping[str, Any]) -> Model:
        declared = {each.name: tuple(each.shape) for each in self.file.inputs if each.ranked}
        inputs, weights = [], self.file.weights
        for name in self.inputs:
            try:
                if not isinstance(values[name], np.ndarray):
                    raise Declined("it is not given a tensor")
                inputs.append(Input(dtype_of(values[name].dtype), declared.get(name)))
            except Declined as reason:
                raise Refusal((node for node in self.nodes if name in node.inputs), str(reason)) from None
        if self.fixed:  # what is packed from them goes with the model
            weights = Weights()
            for name in self._weights:
                weights.add(name, self.file.weights.values(name))
            for name in self.fixed:
                weights.add(name, np.array(values[name]))
        return Model(self._read, inputs, weights, self.settings, self.releases)

    def _read(self, graph: Graph, inputs: list[Node]) -> list[Node]:
        values: dict[str, Any] = {"": None, **dict(zip(self.inputs, inputs, strict=True))}
        for node in self.nodes:
            graph.source = (node.name,)
            try:
                operands = [values[name] if name in values else graph.weight(name) for name in node.inputs]
                values.update(self._read_node(graph, node, operands))
            except Declined as reason:
                raise Refusal([node], str(reason)) from None
            except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
                raise named(error, node) from error
        return [values[name] for name in self.outputs]

    def _read_node(self, graph: Graph, node: FileNode, operands: list[Any]) -> Iterable[tuple[str, Node]]:
        try:
            return read(graph, node, operands, self._unused).items()
        except Declined:
            if _is_random(node) or not all(each is None or each.static for each in operands):
                raise
        arrays = Fallback(node, self.file.opsets)([each and evaluate(each) for each in operands])
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise Declined("it does not give a tensor")
        return [(name, graph.constant(array)) for name, array in arrays.items()]


Stage = NativeStage | ReferenceStage


def _is_random(node: FileNode) -> bool:
    return node.op_type.startswith(_RANDOM) and (node.op_type != "Dropout" or len(node.inputs) > 2)


def cut(file: ModelFile, settings: Settings, refused: Collection[tuple[str, ...]]) -> list[Stage]:
    """`refused` holds the outputs of the nodes that have been found to need `onnx.reference`."""
    nodes = _needed(file.nodes, [each.name for each in file.outputs])
    static = {"", *file.weights}
    levels: dict[str, int] = {}  # how many stages precede each value
    apart: dict[int, list[tuple[FileNode, list[str] | None]]] = {}  # by level, with any inputs to fix
    homes: dict[str, int] = {}  # the level of each value that a stage must make if others read it
    for node in nodes:
        level = max([levels.get(name, 0) for name in node.inputs], default=0)
        operator = None if node.outputs in refused else operator_for(node)
        known = static.issuperset(node.inputs) and not _is_random(node) and node.outputs not in refused
        fixed = [name for name in operator.constants_of(node) if name not in static] if operator else None
        if not operator and node.outputs not in refused and has_body(node) and not _is_random(node):
            fixed = []
        if known or (operator and node.op_type in _OF_SHAPES):
            static.update(node.outputs)
        elif fixed != []:
            apart.setdefault(level, []).append((node, fixed))
            level += 1
        else:
            homes.update(dict.fromkeys(filter(None, node.outputs), level))
        levels.update(dict.fromkeys(filter(None, node.outputs), level))
    makers = {name: node for node in nodes for name in node.outputs if name}
    places = {id(node): index for index, node in enumerate(nodes)}
    wanted: dict[int, dict[str, None]] = {}
    stages: list[Stage] = []

    def want(names: Iterable[str]) -> None:
        for name in names:
            if name in homes or (name in static and name in makers):
                wanted.setdefault(levels[name], {})[name] = None

    def native(outputs: list[str], level: int | None, fixed: Collection[str] = ()) -> NativeStage:
        found, waiting = {}, [makers[name] for name in outputs]
        while waiting:
            if id(node := waiting.pop()) not in found:
                found[id(node)] = node
                waiting += [
                    makers[n]
                    for n in node.inputs
                    if n in makers and (n in static or homes.get(n, -1) == level)
                ]
        stage = NativeStage(
            file, settings, [found[key] for key in sorted(found, key=places.__getitem__)], outputs, fixed
        )
        want((*stage.inputs, *stage.fixed))
        return stage

    want(each.name for each in file.outputs)
    for level in range(max(levels.values(), default=0), -1, -1):
        for node, fixed in reversed(apart.get(level, ())):
            if fixed is None:
                want(filter(None, node.inputs))
            stages.append(
                ReferenceStage(file, node)
                if fixed is None
                else native([*filter(None, node.outputs)], None, fixed)
            )
        if level in wanted:
            stages.append(native(list(wanted[level]), level))
    if len(stages) == 1 and isinstance(stages[0], NativeStage):
        stages[0].releases = True  # no other stage can need a weight as it was
    return stages[::-1]


def _needed(nodes: Sequence[FileNode], outputs: Iterable[str]) -> list[FileNode]:
    names, kept = set(outputs), []
    for node in reversed(nodes):
        if not names.isdisjoint(node.outputs):
            names.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]
