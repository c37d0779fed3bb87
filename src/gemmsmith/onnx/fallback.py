"""Nodes that run through `onnx.reference`, which is imported only if there are any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from .corrections import (
    corrected_inputs,
    corrected_result,
    in_current_terms,
    is_beyond_correction,
    results_at_an_edge,
)
from .file import FileNode


class Fallback:
    def __init__(self, node: FileNode, opsets: Mapping[str, int]) -> None:
        self._node, self._opsets = node, opsets
        self._evaluators: dict[Any, Any] = {}  # by the inputs' types, on which a function's body may depend

    def exists(self) -> bool:
        from onnx.reference.op_run import RuntimeContextError

        if is_beyond_correction(self._node):
            return False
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
            graph = helper.make_graph(in_current_terms(node), node.name, inputs, outputs)
            self._evaluators[key] = ReferenceEvaluator(graph, opsets=dict(self._opsets))
        return self._evaluators[key]

    def __call__(self, inputs: Sequence[Any]) -> dict[str, Any]:
        node = self._node
        try:
            with np.errstate(all="ignore"):
                inputs = corrected_inputs(node, inputs)
                values = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
                results = results_at_an_edge(node, inputs) or self._evaluator(values).run(None, values)
        except MemoryError:
            raise
        except Exception as error:
            raise named(error, node) from error
        results = [corrected_result(node, each) for each in results]
        return dict(zip(filter(None, node.outputs), results, strict=True))


def named(error: Exception, node: FileNode) -> Exception:
    """An error of the nearest built-in kind, which says where it arose."""
    kind = next((kind for kind in (IndexError, TypeError) if isinstance(error, kind)), ValueError)
    return kind(f"{node}: {error}")
