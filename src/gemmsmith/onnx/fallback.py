"""Nodes that run through `onnx.reference`, which is imported only if there are any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from .file import FileNode


class Fallback:
    def __init__(self, node: FileNode, opsets: Mapping[str, int]) -> None:
        self._node, self._opsets = node, opsets
        self._evaluators: dict[Any, Any] = {}  # by the inputs' types, on which a function's body may depend

    def exists(self) -> bool:
        from onnx.reference.op_run import RuntimeContextError

        try:
            self._evaluator({})
        except RuntimeContextError:
            return True
        except (RuntimeError, ValueError, TypeError, KeyError):
            return False
        return True

    def _evaluator(self, values: Mapping[str, Any]) -> Any:
        from onnx.reference import ReferenceEvaluator

        helper, node = onnx.helper, self._node
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        key = tuple((name, array.dtype, array.ndim) for name, array in arrays.items())
        if key not in self._evaluators:
            inputs = [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(arrays[name].dtype), [None] * arrays[name].ndim
                )
                if name in arrays
                else onnx.ValueInfoProto(name=name)
                for name in dict.fromkeys(filter(None, node.inputs))
            ]
            outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
            graph = helper.make_graph(_in_current_terms(node), node.name, inputs, outputs)
            self._evaluators[key] = ReferenceEvaluator(graph, opsets=dict(self._opsets))
        return self._evaluators[key]

    def __call__(self, inputs: Sequence[Any]) -> dict[str, Any]:
        node = self._node
        values = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
        try:
            with np.errstate(all="ignore"):
                results = _none_chosen(node, inputs) or self._evaluator(values).run(None, values)
        except MemoryError:
            raise
        except Exception as error:
            raise named(error, node) from error
        results = [np.asarray(each) if isinstance(each, np.generic) else each for each in results]
        return dict(zip(filter(None, node.outputs), results, strict=True))


def _none_chosen(node: FileNode, inputs: Sequence[Any]) -> list[Any] | None:
    """`onnx.reference` refuses the top 0, which is how a detector sorts when it has found nothing."""
    if node.kind != "TopK" or len(inputs) < 2 or np.any(inputs[1]):
        return None
    values = np.take(inputs[0], np.arange(0), node.attributes.get("axis", -1))
    results = values, np.empty(values.shape, np.int64)
    return [result for name, result in zip(node.outputs, results, strict=True) if name]


def _in_current_terms(node: FileNode) -> list[onnx.NodeProto]:
    """`onnx.reference` has these operators only as the newest operator set defines them."""
    proto: onnx.NodeProto = onnx.NodeProto.FromString(node.proto)
    proto.domain = node.domain
    if node.kind == "Scatter":
        proto.op_type = "ScatterElements"
    if node.kind == "RoiAlign" and node.version < 16:
        proto.attribute.append(
            onnx.helper.make_attribute("coordinate_transformation_mode", "output_half_pixel")
        )
    if node.kind == "STFT":  # torch writes a real signal without its last axis, and ONNX Runtime takes that
        x, make = node.inputs[0], onnx.helper.make_node
        proto.input[0] = f"{x} parts"
        return [
            make("Constant", [], [f"{x} shape"], value_ints=[0, 0, -1]),
            make("Reshape", [x, f"{x} shape"], [f"{x} parts"]),
            proto,
        ]
    if node.kind == "Hardmax" and node.version < 13:
        (x,), (y,), make = node.inputs, node.outputs, onnx.helper.make_node
        return [
            make("Flatten", [x], [f"{y} rows"], axis=node.attributes.get("axis", 1)),
            make("Hardmax", [f"{y} rows"], [f"{y} peaks"], axis=1),
            make("Shape", [x], [f"{y} shape"]),
            make("Reshape", [f"{y} peaks", f"{y} shape"], [y]),
        ]
    return [proto]


def named(error: Exception, node: FileNode) -> Exception:
    """An error of the nearest built-in kind, which says where it arose."""
    kind = next((kind for kind in (IndexError, TypeError) if isinstance(error, kind)), ValueError)
    return kind(f"{node}: {error}")
