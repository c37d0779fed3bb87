"""Reading a model without its large tensors. Parsing it whole would hold them twice, beside their arrays."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

ITSELF = "\0"  # the location of data in the model's own file; no file has this name
_LARGE = 1 << 16  # bytes
_VARINT, _SIZED = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}  # of the others
# The numbers of the fields that lead to a tensor's bytes.
_WAY = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)


def skim(path: Path) -> bytes:
    """The file's bytes, with each large tensor turned into external data that lies in the file itself."""
    if not path.is_file():  # a pipe cannot be read twice
        return path.read_bytes()
    with open(path, "rb") as file:
        return b"".join(_fields(file, path.stat().st_size, _WAY))


def _fields(file: BinaryIO, end: int, way: tuple[int, ...]) -> Iterator[bytes]:
    last = b""  # protobuf merges messages that follow each other, and the later fields win
    while (start := file.tell()) < end:
        tag = _read_varint(file)
        number, kind = divmod(tag, 8)
        value = _read_varint(file) if kind in (_VARINT, _SIZED) else 0
        stop = file.tell() + (value if kind == _SIZED else _FIXED_BYTES.get(kind, 0))
        if stop > end or not number:
            raise DecodeError(f"the field at byte {start:,} is not whole")
        if (number, kind) != (way[0], _SIZED) or value < _LARGE:
            file.seek(start)
            yield file.read(stop - start)
        elif way[1:]:
            inner = b"".join(_fields(file, stop, way[1:]))
            yield _varint(tag) + _varint(len(inner)) + inner
        else:
            tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            for key, text in (("offset", str(file.tell())), ("length", str(value)), ("location", ITSELF)):
                tensor.external_data.add(key=key, value=text)
            last = tensor.SerializeToString()
            file.seek(stop)
    yield last


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError(f"the number before byte {file.tell():,} is not whole")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
