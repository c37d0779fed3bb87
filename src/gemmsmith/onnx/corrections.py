"""Where `onnx.reference` departs from an operator's definition: what it is given instead, or is refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from .file import FileNode

_ML = "ai.onnx.ml"
# These give float32, whatever type they are given.
_TO_FLOAT32 = (
    "FeatureVectorizer",
    "LinearClassifier",
    "LinearRegressor",
    "Normalizer",
    "Scaler",
    "SVMClassifier",
    "SVMRegressor",
    "TreeEnsembleClassifier",
    "TreeEnsembleRegressor",
)


def is_beyond_correction(node: FileNode) -> bool:
    """Its labels or scores would not be ONNX Runtime's, which converters write these operators for."""
    attributes = node.attributes
    if node.domain != _ML:
        return node.kind == "BatchNormalization" and not attributes.get("spatial", 1)
    labels = sum(len(value) for name, value in attributes.items() if name.startswith("classlabels"))
    wrong: dict[str, bool] = {
        "LinearClassifier": len(attributes.get("intercepts", ())) < 2,
        "Normalizer": attributes.get("norm", "MAX") == "MAX",
        "SVMClassifier": labels < 3 or bool(attributes.get("prob_a")),
        "TreeEnsembleClassifier": labels < 3,
    }
    return wrong.get(node.op_type, False)


def corrected_inputs(node: FileNode, inputs: Sequence[Any]) -> Sequence[Any]:
    kind, attributes = node.kind, node.attributes
    if attributes.get("broadcast") and "axis" in attributes:  # before operator set 7
        return inputs[0], _from_axis(inputs[1], inputs[0].ndim, attributes["axis"])
    if kind == "PRelu" and node.version < 7 and inputs[1].ndim == 1:
        return inputs[0], _from_axis(inputs[1], inputs[0].ndim, 1)
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize" and inputs[1] is not None:
        # In float32, a region that ends at the image's edge is rounded past it.
        return inputs[0], inputs[1].astype(np.float64), *inputs[2:]
    if kind == f"{_ML}.OneHotEncoder" and inputs[0].dtype.kind == "f":
        return [inputs[0].astype(np.int64)]
    if node.domain == _ML and node.op_type in _TO_FLOAT32:
        return [x if x.dtype.kind == "f" else x.astype(np.float32) for x in inputs]
    return inputs


def _from_axis(x: Any, rank: int, axis: int) -> Any:
    """In a shape that broadcasts with its first axis at `axis`."""
    return x.reshape(x.shape + (1,) * (rank - x.ndim - (axis + rank if axis < 0 else axis)))


def results_at_an_edge(node: FileNode, inputs: Sequence[Any]) -> list[Any] | None:
    """Those of the cases that `onnx.reference` refuses or mistakes, and None for any other."""
    if node.kind == "TopK" and len(inputs) > 1 and not np.any(inputs[1]):  # a detector has found nothing
        values = np.take(inputs[0], np.arange(0), node.attributes.get("axis", -1))
        results = values, np.empty(values.shape, np.int64)
        return [result for name, result in zip(node.outputs, results, strict=True) if name]
    if node.kind == "Hardmax" and not inputs[0].size:
        return [inputs[0]]
    if node.kind == "SequenceInsert" and len(inputs) > 2 and np.all(inputs[2] == len(inputs[0])):
        return [[*inputs[0], inputs[1]]]
    return None


def corrected_result(node: FileNode, result: Any) -> Any:
    if not isinstance(result, np.ndarray | np.generic):
        return result
    result = np.asarray(result)
    if result.dtype.kind == "f" and node.domain == _ML and node.op_type in _TO_FLOAT32:
        return result.astype(np.float32, copy=False)
    return result.astype(object) if result.dtype.kind == "U" else result


def in_current_terms(node: FileNode) -> list[onnx.NodeProto]:
    """`onnx.reference` has these operators only as the newest operator set defines them."""
    proto: onnx.NodeProto = onnx.NodeProto.FromString(node.proto)
    proto.domain = node.domain
    if node.kind == "Pow":  # `corrected_inputs` has done what its old attributes ask
        del proto.attribute[:]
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
    if node.op_type in ("LinearClassifier", "TreeEnsembleClassifier") and "post_transform" in node.attributes:
        # The label is chosen before the transform, which can round large scores to the same number.
        labels = onnx.NodeProto.FromString(node.proto)
        labels.attribute.remove(next(each for each in labels.attribute if each.name == "post_transform"))
        labels.output[1], proto.output[0] = f"{node.name} raw scores", f"{node.name} rounded labels"
        return [labels, proto]
    if node.kind == "Hardmax" and node.version < 13:
        (x,), (y,), make = node.inputs, node.outputs, onnx.helper.make_node
        return [
            make("Flatten", [x], [f"{y} rows"], axis=node.attributes.get("axis", 1)),
            make("Hardmax", [f"{y} rows"], [f"{y} peaks"], axis=1),
            make("Shape", [x], [f"{y} shape"]),
            make("Reshape", [f"{y} peaks", f"{y} shape"], [y]),
        ]
    return [proto]
