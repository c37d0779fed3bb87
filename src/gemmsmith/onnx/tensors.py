"""A file's tensors as arrays, whether they lie in it or beside it."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ..cpu.host.memory import in_own_pages
from .skimming import ITSELF

_FEW_BYTES = 8  # so few may hold just as many elements of a packed type, such as int4


def read_tensor(tensor: onnx.TensorProto, name: str, model: Path | None) -> NDArray[Any]:
    shape, data = tuple(tensor.dims), None
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        data = _external_bytes(tensor, name, model)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if data is not None:
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
            if data.size == math.prod(shape) * dtype.itemsize > _FEW_BYTES:
                return data.view(dtype).reshape(shape)
            tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes())
        values = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ValueError(f"the tensor {name!r} of shape {shape} is damaged: {error}") from None
    copy = in_own_pages(values.shape, values.dtype)
    copy[...] = values
    return copy


def read_sparse(sparse: onnx.SparseTensorProto, name: str, model: Path | None) -> NDArray[Any]:
    values, indices = (read_tensor(part, name, model) for part in (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _external_bytes(tensor: onnx.TensorProto, name: str, model: Path | None) -> NDArray[np.uint8]:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    what = f"the tensor {name!r} is kept in the file {location!r}"
    if model is None:
        raise ValueError(f"{what}, so the model must be opened by its path rather than from bytes")
    # In a hub's cache both files are links into one other folder.
    path = (model if location == ITSELF else model.parent / location).resolve()
    folders = model.parent.resolve(), model.resolve().parent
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
    data = in_own_pages((int(length),), np.dtype(np.uint8))
    with open(path, "rb") as file:
        file.seek(int(offset))
        if file.readinto(data.data) != data.size:
            raise ValueError(f"{what}, which was cut short while it was read")
    return data
