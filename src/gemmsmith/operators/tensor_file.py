"""safetensors files whose tensors are used in place.

The safetensors package checks each file, but can neither map tensors into NumPy nor align them.
"""

import contextlib
import errno
import json
import math
import mmap
import os
import stat
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..core.atomic_file import open_replaceable

_LENGTH_BYTES = 8
_ALIGNMENT = 64  # a cache line, and the widest vector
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
_DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Entry:
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""


def check_mappable(path: str | os.PathLike[str]) -> None:
    """Comes before opening the file, since opening a pipe can wait for ever."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return  # opening it will say so
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not stat.S_ISREG(mode):
        kind = "a pipe" if stat.S_ISFIFO(mode) else "a device or a socket"
        raise ValueError(f"{path} is {kind}, which cannot be mapped into memory; save it to a file first")


class TensorFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        check_mappable(path)
        with open_replaceable(path) as file:
            try:
                with safe_open(self.path, framework="numpy"):
                    self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except SafetensorError as error:
                problem = f"{self.path} is truncated or is not a safetensors file ({error})"
                raise ValueError(problem + _first_cut_off(file)) from None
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

    def read_into(self, name: str, target: NDArray[Any]) -> None:
        """Copy a tensor's bytes into a dense array, leaving none of the mapping's pages resident."""
        with open(self.path, "rb") as file:
            file.seek(self.entries[name].offset)
            if file.readinto(target.reshape(-1).view(np.uint8).data) != target.nbytes:
                raise ValueError(f"{self.path} ends inside tensor {name!r}")


def _first_cut_off(file: BinaryIO) -> str:
    """Words that name the first tensor to reach past the end of the file, if its header can be read."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(_LENGTH_BYTES), "little")
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        header = json.loads(file.read(min(length, size)))
        ends = [
            (fields["data_offsets"][1], name) for name, fields in header.items() if name != "__metadata__"
        ]
        return (
            f"; it ends before {min(end for end in ends if _LENGTH_BYTES + length + end[0] > size)[1]!r} does"
        )
    return ""


def write_tensors(file: BinaryIO, tensors: dict[str, NDArray[Any]], metadata: dict[str, str]) -> None:
    """Start each tensor on a cache line. The format allows no gaps, so tensors of padding fill them."""
    header: dict[str, Any] = {"__metadata__": metadata}
    pieces = []
    offset = 0
    for index, (name, tensor) in enumerate(tensors.items()):
        padding = np.zeros(-tensor.nbytes % _ALIGNMENT, np.uint8)
        for label, array in [(name, tensor), *([(f"padding.{index}", padding)] if padding.size else [])]:
            span = [offset, offset := offset + array.nbytes]
            header[label] = {"dtype": _DTYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
            pieces.append(array)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for array in pieces:
        file.write(array.ravel().data)
