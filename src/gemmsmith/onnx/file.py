"""Opening a model: its nodes in an order that can run, its weights, and the checks that need no shapes."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from ..core.errors import UnsupportedError
from ..graph.weights import Weights
from .metadata import ModelMetadata, NodeArg
from .skimming import skim
from .tensors import read_sparse, read_tensor

MOST_NODES = 1_000_000  # with local functions written out
_LITERALS = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_SUBGRAPHS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


class FileNode(NamedTuple):
    name: str
    op_type: str
    domain: str
    version: int  # of its domain's operator set
    inputs: tuple[str, ...]  # "" stands for one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    proto: bytes
    has_subgraph: bool

    @property
    def kind(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def is_random(self) -> bool:
        """Dropout counts only if it is given its third input, `training_mode`."""
        return self.op_type.startswith(_RANDOM) or (self.op_type == "Dropout" and len(self.inputs) > 2)

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


class ModelFile:
    """A checked model. It keeps no reference into the protobuf, whose memory is freed only as a whole."""

    def __init__(self, source: Any) -> None:
        model, self._path = _parse(source)
        graph, self.weights = model.graph, Weights()
        self.metadata = ModelMetadata.of(model)
        imports = [entry for part in (*model.functions, model) for entry in part.opset_import]
        self.opsets = {_domain(entry.domain): entry.version for entry in imports}
        for tensor in graph.initializer:
            self.weights.add(tensor.name, read_tensor(tensor, tensor.name, self._path))
        for sparse in graph.sparse_initializer:
            self.weights.add(sparse.values.name, read_sparse(sparse, sparse.values.name, self._path))
        try:
            self.inputs = [NodeArg.of(value) for value in graph.input if value.name not in self.weights]
            self.outputs = [NodeArg.of(value) for value in graph.output]
        except (KeyError, ValueError) as error:
            raise ValueError(f"an input or output of the model has the unknown type {error}") from None
        nodes = [read_node(proto, self.opsets, self._path) for proto in _without_functions(model)]
        for node in nodes:
            if node.kind == "Constant":
                values = constant_of(node)
                if node.outputs[0] in self.weights:
                    raise ValueError(f"{node} makes {node.outputs[0]!r}, which the model already has")
                self.weights.add(node.outputs[0], values)
        self.nodes = self._in_order([node for node in nodes if node.kind != "Constant"])

    def _in_order(self, nodes: Sequence[FileNode]) -> list[FileNode]:
        given, makers = {"", *self.weights, *(each.name for each in self.inputs)}, dict[str, int]()
        for index, node in enumerate(nodes):
            for name in filter(None, node.outputs):
                if name in given or makers.setdefault(name, index) != index:
                    raise ValueError(f"{node} makes {name!r}, which the model already has")
        readers: list[tuple[Any, Iterable[str]]] = [(node, node.inputs) for node in nodes]
        for reader, names in [*readers, ("the model's output", [each.name for each in self.outputs])]:
            for name in names:
                if name not in given and name not in makers:
                    raise ValueError(f"{reader} needs {name!r}, which nothing in the model makes")
        sources = {
            i: [makers[name] for name in node.inputs if name in makers] for i, node in enumerate(nodes)
        }
        if all(source < index for index, each in sources.items() for source in each):
            return list(nodes)
        try:
            return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()]
        except graphlib.CycleError as error:
            names = " → ".join(repr(nodes[index].name) for index in error.args[1][:8])
            raise ValueError(f"the model has a cycle, through the nodes {names}") from None


def read_node(proto: onnx.NodeProto, opsets: Mapping[str, int], path: Path | None) -> FileNode:
    name, domain = proto.name or next(iter(proto.output), proto.op_type), _domain(proto.domain)
    if domain not in opsets:
        raise ValueError(f"node {name!r} is of the domain {domain!r}, which the model does not import")
    return FileNode(
        name,
        proto.op_type,
        domain,
        opsets[domain],
        tuple(proto.input),
        tuple(proto.output),
        {attribute.name: _read_attribute(attribute, name, path) for attribute in proto.attribute},
        b"" if proto.op_type == "Constant" else proto.SerializeToString(),
        any(attribute.type in _SUBGRAPHS for attribute in proto.attribute),
    )


def constant_of(node: FileNode) -> NDArray[Any]:
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise ValueError(f"{node} needs one value and one output")
    ((kind, value),) = node.attributes.items()
    return np.asarray(value, _LITERALS.get(kind.removesuffix("s")))


def _read_attribute(attribute: onnx.AttributeProto, node: str, path: Path | None) -> Any:
    if attribute.type == attribute.TENSOR:
        return read_tensor(attribute.t, node, path)
    if attribute.type == attribute.SPARSE_TENSOR:
        return read_sparse(attribute.sparse_tensor, node, path)
    if attribute.type == attribute.STRING:
        return attribute.s.decode(errors="replace")
    plain = attribute.INT, attribute.INTS, attribute.FLOAT, attribute.FLOATS, attribute.STRINGS
    return onnx.helper.get_attribute_value(attribute) if attribute.type in plain else None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _parse(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    if path is None and not isinstance(source, bytes | bytearray | memoryview | onnx.ModelProto):
        raise TypeError(f"path_or_bytes is a {type(source).__name__}; give a path, or a model's bytes")
    what = f"the file {os.fspath(source)!r}" if path else "path_or_bytes"
    try:
        model = (
            source
            if isinstance(source, onnx.ModelProto)
            else onnx.load_model_from_string(skim(path) if path else bytes(source))
        )
    except DecodeError as error:
        raise ValueError(f"{what} is damaged, or is not an ONNX model: {error}") from None
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{what} is damaged, or is not an ONNX model: it has no outputs or no operator set")
    return model, path


def _without_functions(model: onnx.ModelProto) -> Any:
    """Its nodes, with local functions written out."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    counts: dict[Any, int] = {}

    def calls(nodes: Iterable[onnx.NodeProto]) -> list[Any]:
        return [(node.domain, node.op_type, node.overload) for node in nodes]

    try:
        for key in graphlib.TopologicalSorter(
            {key: calls(f.node) for key, f in functions.items()}
        ).static_order():
            counts[key] = (
                sum(counts[called] for called in calls(functions[key].node)) if key in functions else 1
            )
    except graphlib.CycleError as error:
        raise ValueError(f"the model's function {error.args[1][0][1]!r} calls itself") from None
    total = sum(counts.get(key, 1) for key in calls(model.graph.node)) if functions else len(model.graph.node)
    if total > MOST_NODES:
        raise UnsupportedError(f"the model has {total:,} nodes; the limit is {MOST_NODES:,}")
    if not functions:
        return model.graph.node
    from onnx.inliner import inline_local_functions

    names = [*(each.name for each in model.graph.input), *(each.name for each in model.graph.initializer)]
    inputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names)]
    graph = onnx.helper.make_graph(model.graph.node, "bare", inputs, model.graph.output)
    bare = onnx.helper.make_model(graph, functions=model.functions, opset_imports=model.opset_import)
    try:
        return inline_local_functions(bare).graph.node
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the model's functions are damaged: {error}") from None
