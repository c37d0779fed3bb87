"""What ONNX Runtime's interface tells of a model, under its names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx


@dataclass
class SessionOptions:
    intra_op_num_threads: int = 0  # 0 stands for `gs.get_num_threads()` at each call


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. An open axis has a name or None in `shape`."""

    name: str
    type: str
    shape: list[int | str | None]
    dtype: np.dtype[Any] | None = None  # None unless it is a tensor
    ranked: bool = False  # whether the file gives `shape`

    @staticmethod
    def of(value: onnx.ValueInfoProto) -> NodeArg:
        tensor = value.type.tensor_type
        if not tensor.elem_type:
            return NodeArg(value.name, _type_name(value.type), [])
        shape = [
            size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
            for size in tensor.shape.dim
        ]
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        return NodeArg(value.name, _type_name(value.type), shape, dtype, tensor.HasField("shape"))


def _type_name(type: onnx.TypeProto) -> str:
    kind = str(type.WhichOneof("value")).removesuffix("_type")
    if kind == "tensor":
        return f"tensor({onnx.TensorProto.DataType.Name(type.tensor_type.elem_type).lower()})"
    if kind == "sequence":
        return f"seq({_type_name(type.sequence_type.elem_type)})"
    return f"optional({_type_name(type.optional_type.elem_type)})" if kind == "optional" else kind


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def of(model: onnx.ModelProto) -> ModelMetadata:
        graph, custom = model.graph, {entry.key: entry.value for entry in model.metadata_props}
        return ModelMetadata(
            model.producer_name,
            graph.name,
            graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version,
            custom,
        )
