"""Other libraries' 4-bit weights, decoded to K×N data with a scale and a zero point per block."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arrays import as_array
from .dtypes import INT4, UINT4

Decoded = tuple[NDArray[Any], NDArray[np.float32], NDArray[np.int32]]

_Q4_0_BLOCK = 32
_Q4_0_LAYOUT = np.dtype([("scale", "<f2"), ("pairs", "u1", _Q4_0_BLOCK // 2)])


def decode_q4_0(blocks: ArrayLike | bytes, shape: Sequence[int]) -> Decoded:
    """Decode GGUF's Q4_0 bytes of an (N, K) weight.

    A block is a float16 scale and 16 bytes; byte j holds values j and j + 16, each plus 8.
    """
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape is {shape!r}; give the weight's (N, K) as integers") from None
    if len(sizes) != 2 or min(sizes) < 0 or sizes[1] % _Q4_0_BLOCK:
        raise ValueError(f"shape is {sizes}; Q4_0 holds (N, K) with K a multiple of {_Q4_0_BLOCK}")
    columns, depth = sizes
    count = depth // _Q4_0_BLOCK
    raw = _bytes("blocks", blocks, columns * count * _Q4_0_LAYOUT.itemsize, f"shape {sizes}")
    rows = np.squeeze(blocks).shape[:-1] if raw.size and not isinstance(blocks, bytes) else ()
    if rows and rows[0] == depth != columns:
        raise ValueError(
            f"shape is {sizes}, but blocks has {depth} rows; reverse it to {sizes[::-1]}, since GGUF lists K "
            "first. If the shape is right, pass blocks.ravel()"
        )
    if not isinstance(blocks, bytes):
        _check_axes("blocks", np.shape(blocks), columns, count, f"shape {sizes}")
    records = raw.view(_Q4_0_LAYOUT).reshape(columns, count)
    nibbles = np.concatenate([records["pairs"] & 15, records["pairs"] >> 4], axis=-1)
    return _signed(nibbles.reshape(sizes).T), records["scale"].astype(np.float32).T, np.zeros((), np.int32)


def decode_matmulnbits(
    b: ArrayLike, scales: ArrayLike, zero_points: ArrayLike | None, k: int, block: int
) -> Decoded:
    """Decode the 4-bit inputs of ONNX Runtime's MatMulNBits.

    `b` is (N, blocks, block / 2) with neighbours along K in one byte. Zero points are packed the same
    way, or are whole numbers in the type of `scales`; without them they are 8.
    """
    if not hasattr(k, "__index__"):
        raise TypeError(f"k is {k!r}; give an integer")
    if k <= 0:
        raise ValueError(f"k is {k}; it is the positive length of the axis that is summed")
    count = -(-k // block)
    scale = as_array(scales, "scales").numpy().astype(np.float32)
    if scale.size % count:
        raise ValueError(f"scales has {scale.size} values, but k={k} and block={block} need {count} a column")
    columns = scale.size // count
    source = f"{columns} columns of {count} blocks of {block}"
    raw = _bytes("b", b, columns * count * block // 2, source)
    for name, given in {"b": b, "scales": scale, "zero_points": zero_points}.items():
        if given is not None and not isinstance(given, bytes):
            _check_axes(name, np.shape(given), columns, count, f"k={k} and block={block} ({source})")
    scale = scale.reshape(columns, count).T
    nibbles = _split_bytes(raw).reshape(columns, count * block)[:, :k].T
    if zero_points is None:
        return _signed(nibbles), scale, np.zeros((), np.int32)
    return nibbles.astype(UINT4.numpy), scale, _zero_points(zero_points, columns, count, source).T


def _zero_points(given: ArrayLike, columns: int, count: int, source: str) -> NDArray[np.int32]:
    points = as_array(given, "zero_points").numpy()
    if points.dtype == np.uint8:
        # Each column starts on a whole byte.
        stride = -(-count // 2)
        raw = _bytes("zero_points", points, columns * stride, source)
        return _split_bytes(raw).reshape(columns, 2 * stride)[:, :count].astype(np.int32)
    if points.size != columns * count:
        raise ValueError(f"zero_points has {points.size} values, but {source} need {columns * count}")
    if not np.isin(points.astype(np.float64), np.arange(16)).all():
        raise ValueError("zero_points holds a fraction or a value out of range; use whole numbers, 0 to 15")
    return points.astype(np.int32).reshape(columns, count)


def _bytes(name: str, given: ArrayLike | bytes, expected: int, source: str) -> NDArray[np.uint8]:
    raw = np.frombuffer(given, np.uint8) if isinstance(given, bytes) else np.asarray(given)
    if raw.dtype != np.uint8:
        raise TypeError(f"{name} has dtype {raw.dtype}; pass its bytes, as uint8")
    if raw.size != expected:
        raise ValueError(f"{name} has {raw.size} bytes, where {expected} are needed for {source}")
    return raw.ravel()


def _check_axes(name: str, shape: Sequence[int], columns: int, count: int, source: str) -> None:
    """The right number of values can still be in the wrong order, which an array's own axes give away."""
    *rows, _ = [size for size in shape if size != 1] or [1]
    ends = {math.prod(rows[:axes]) for axes in range(1, len(rows) + 1)}
    if rows and 0 not in shape and columns != 1 and columns not in ends and rows != [columns * count]:
        raise ValueError(f"{name} has shape {tuple(shape)}, but needs {columns} rows for {source}")


def _split_bytes(raw: NDArray[np.uint8]) -> NDArray[Any]:
    return np.stack([raw & 15, raw >> 4], axis=-1)


def _signed(nibbles: NDArray[Any]) -> NDArray[Any]:
    """Values stored plus 8, as int4: the kernels are quicker without a zero point."""
    return (nibbles.astype(np.int8) - 8).astype(INT4.numpy)
