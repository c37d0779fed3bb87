"""Reading nodes into the graph. An operator with no reader is read as the body that ONNX defines it by."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import onnx

from ..graph.ir import Declined, Graph, Node
from .file import FileNode, constant_of, read_node
from .operators import Context, operator_for


def has_body(node: FileNode) -> bool:
    schema = _schema(node)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def read(graph: Graph, node: FileNode, operands: list[Any], unused: Container[str] = ()) -> dict[str, Node]:
    """Its outputs, by name. Raises `Declined` unless it has native steps for all but the `unused` ones."""
    try:
        if (operator := operator_for(node)) is None:
            raise Declined("it has no native step")
        made = operator.read(Context(graph, node), *operands, **node.attributes)
        return _named(node, [made] if isinstance(made, Node) else list(made), unused)
    except Declined:
        if not has_body(node):
            raise
    return _named(node, _read_body(graph, node, operands), unused)


def _named(node: FileNode, results: list[Any], unused: Container[str]) -> dict[str, Node]:
    results = results + [None] * (len(node.outputs) - len(results))
    pairs = zip(node.outputs, results, strict=False)
    outputs = {name: result for name, result in pairs if name and name not in unused}
    if None in outputs.values():
        raise Declined("one of its outputs has no native step")
    return outputs


def _schema(node: FileNode) -> Any:
    exists = onnx.defs.has(node.op_type, node.version, node.domain)
    return onnx.defs.get_schema(node.op_type, node.version, node.domain) if exists else None


def _read_body(graph: Graph, node: FileNode, operands: list[Any]) -> list[Any]:
    schema = _schema(node)
    function = _body(schema, node, operands)
    opsets = {"": onnx.defs.onnx_opset_version(), node.domain: node.version}
    opsets |= {entry.domain: entry.version for entry in function.opset_import}
    given = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    given |= {each.name: each for each in onnx.NodeProto.FromString(node.proto).attribute}
    values: dict[str, Any] = dict.fromkeys(("", *function.input))
    values.update(zip(function.input, operands, strict=False))
    for proto in function.node:
        attributes = list(_filled(proto, given))
        del proto.attribute[:]
        proto.attribute.extend(attributes)
        inner = read_node(proto, opsets, None)
        if inner.kind == "Constant":
            values[inner.outputs[0]] = graph.constant(constant_of(inner))
        else:
            values |= read(graph, inner, [values[name] for name in inner.inputs])
    return [values.get(name) for name in function.output]


def _body(schema: Any, node: FileNode, operands: list[Any]) -> Any:
    def described(operand: Node | None) -> bytes:
        if operand is None:
            return b""
        element = onnx.helper.np_dtype_to_tensor_dtype(operand.dtype.numpy)
        shape = [size if type(size) is int else None for size in operand.shape]
        return bytes(onnx.helper.make_tensor_type_proto(element, shape).SerializeToString())

    versions = (*schema.function_opset_versions, *schema.context_dependent_function_opset_versions)
    version = max((each for each in versions if each <= node.version), default=min(versions))
    if version in schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        types = list(map(described, operands))
        body = schema.get_context_dependent_function_with_opset_version(version, node.proto, types)
    if not (function := onnx.FunctionProto.FromString(body)).node:
        raise Declined("it has no definition for these types")
    return function


def _filled(proto: onnx.NodeProto, given: dict[str, Any]) -> Iterator[onnx.AttributeProto]:
    """Its attributes, with references to the function's own replaced by their values."""
    for attribute in proto.attribute:
        if source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            copy = onnx.AttributeProto.FromString(source.SerializeToString())
            copy.name = attribute.name
            yield copy
