"""The tensors of a safetensors file, as read-only arrays mapped in place.

The safetensors package checks the file. It can only copy tensors into NumPy, so the mapping is made here.
"""

import json
import math
import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

_LENGTH_BYTES = 8
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
    "BOOL": "?",
}


@dataclass(frozen=True)
class Entry:
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""


class TensorFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        with open(path, "rb") as file:
            try:
                with safe_open(self.path, framework="numpy"):
                    self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except SafetensorError as error:
                raise ValueError(f"{self.path} is truncated or is not a safetensors file ({error})") from None
        start = _LENGTH_BYTES + int.from_bytes(self._mapping[:_LENGTH_BYTES], "little")
        header = json.loads(self._mapping[_LENGTH_BYTES:start])
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.entries = {
            name: Entry(fields["dtype"], tuple(fields["shape"]), start + fields["data_offsets"][0])
            for name, fields in header.items()
        }

    def read(self, name: str) -> NDArray[Any]:
        entry = self.entries[name]
        if entry.dtype == "BF16":
            import ml_dtypes

            dtype = np.dtype(ml_dtypes.bfloat16)
        elif entry.dtype in _DTYPES:
            dtype = np.dtype(_DTYPES[entry.dtype])
        else:
            raise TypeError(f"tensor {name!r} in {self.path} has type {entry.dtype}, which is not supported")
        return np.frombuffer(self._mapping, dtype, math.prod(entry.shape), entry.offset).reshape(entry.shape)
