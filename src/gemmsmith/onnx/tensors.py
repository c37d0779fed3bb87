"""A file's tensors as arrays, whether they lie in it or beside it."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ..cpu.host.memory import copy_in_own_pages


def read_tensor(tensor: onnx.TensorProto, name: str, model: Path | None) -> NDArray[Any]:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = _external_bytes(tensor, name, model)
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        values = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ValueError(f"the tensor {name!r} of shape {tuple(tensor.dims)} is damaged: {error}") from None
    return copy_in_own_pages(values)


def read_sparse(sparse: onnx.SparseTensorProto, name: str, model: Path | None) -> NDArray[Any]:
    values, indices = (read_tensor(part, name, model) for part in (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _external_bytes(tensor: onnx.TensorProto, name: str, model: Path | None) -> bytes:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    what = f"the tensor {name!r} is kept in the file {location!r}"
    if model is None:
        raise ValueError(f"{what}, so the model must be opened by its path rather than from bytes")
    # In a hub's cache both files are links into one other folder.
    path, folders = (model.parent / location).resolve(), (model.parent.resolve(), model.resolve().parent)
    if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
        raise ValueError(f"{what}, which lies outside the model's folder")
    if not path.is_file():
        raise FileNotFoundError(f"{what}, which is missing from {model.parent}")
    offset, length, size = fields.get("offset", "0"), fields.get("length"), path.stat().st_size
    if length is None and offset.isdecimal():
        itemsize = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).itemsize
        length = str(min(math.prod(tensor.dims) * itemsize, size - int(offset)))
    if not (offset.isdecimal() and length and length.isdecimal() and int(offset) + int(length) <= size):
        raise ValueError(f"{what}, whose {size:,} bytes do not hold {length} from {offset} on")
    with open(path, "rb") as file:
        file.seek(int(offset))
        return file.read(int(length))
