"""Other libraries' weights, as K×N data and its `Scaling`. No value is rounded on the way."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arrays import as_array
from .dtypes import INT4, INT8, UINT4, UINT8, DType
from .errors import UnsupportedError
from .formats import BLOCK_UNIT, FORMATS, SHORT_BLOCK, WeightFormat
from .gguf_blocks import Q4_0
from .scaling import Scaling, check_finite, read_scale

Imported = tuple[NDArray[Any], Scaling]

_VALUES_TOGETHER = 1 << 19  # that are decoded while their bytes are in cache
_GGUF = {row.source.number: row for row in FORMATS.values() if row.source}
_NO_ZERO = np.zeros((), np.int32)
# Where each of eight neighbouring values lies in a word.
_IN_TURN, _AWQ_NIBBLES = tuple(range(8)), (0, 4, 1, 5, 2, 6, 3, 7)


def import_gguf(tensor: Any) -> Imported:
    if not (hasattr(tensor, "tensor_type") and hasattr(tensor, "data")):
        raise TypeError(f"tensor is a {type(tensor).__name__}; give one of a gguf.GGUFReader's tensors")
    kind = getattr(tensor.tensor_type, "name", tensor.tensor_type)
    label = f"tensor {tensor.name!r}" if hasattr(tensor, "name") else "tensor"
    row = next((row for number, row in _GGUF.items() if kind in (number, row.name)), None)
    if row is None or row.source is None:
        hint = "; floats need no importing, so use tensor.data.T" if kind in ("F32", "F16") else ""
        known = ", ".join(row.name for row in _GGUF.values())
        raise UnsupportedError(f"{label} has the GGUF type {kind}, and gemmsmith reads {known}{hint}")
    raw = np.frombuffer(tensor.data, np.uint8) if isinstance(tensor.data, bytes) else np.asarray(tensor.data)
    if raw.dtype != np.uint8:
        raise TypeError(f"{label} has data of {raw.dtype}, where {row} needs its bytes, as uint8")
    _, values, size, _ = row.source
    declared = tuple(map(int, getattr(tensor, "shape", ())))  # GGUF lists K first
    if raw.ndim == 1 and len(declared) > 1 and raw.size * values == math.prod(declared) * size:
        raw = raw.reshape(*declared[:0:-1], -1)
    if raw.ndim < 2 or raw.shape[-1] % size:
        raise ValueError(
            f"{label} has data of shape {raw.shape}; {row} needs (…, N, bytes), with {size} bytes for every "
            f"{values} values of a row"
        )
    shape = (*raw.shape[:-1], raw.shape[-1] // size * values)
    if declared and declared not in (shape, shape[::-1]):
        raise ValueError(f"{label} declares the shape {declared}, but as {row} its bytes make {shape[::-1]}")
    return _decode_gguf(raw, row, shape, label)


def import_q4_0(blocks: ArrayLike | bytes, shape: Sequence[int]) -> Imported:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape is {shape!r}; give the weight's (N, K) as integers") from None
    if len(sizes) != 2 or min(sizes) < 0 or sizes[1] % BLOCK_UNIT:
        raise ValueError(f"shape is {sizes}; Q4_0 holds (N, K) with K a multiple of {BLOCK_UNIT}")
    columns, depth = sizes
    count = depth // BLOCK_UNIT
    raw = _bytes("blocks", blocks, columns * count * Q4_0.size, f"shape {sizes}")
    rows = np.squeeze(blocks).shape[:-1] if raw.size and not isinstance(blocks, bytes) else ()
    if rows and rows[0] == depth != columns:
        raise ValueError(
            f"shape is {sizes}, but blocks has {depth} rows; reverse it to {sizes[::-1]}, since GGUF lists K "
            "first. If the shape is right, pass blocks.ravel()"
        )
    if not isinstance(blocks, bytes):
        _check_axes("blocks", np.shape(blocks), columns, count, f"shape {sizes}")
    return _decode_gguf(raw, FORMATS["Q4_0"], sizes, "blocks")


def _decode_gguf(raw: NDArray[np.uint8], row: WeightFormat, shape: tuple[int, ...], label: str) -> Imported:
    assert row.source is not None
    _, values, size, decode = row.source
    blocks = np.ascontiguousarray(raw).reshape(-1, size)
    parts = {field.name: np.empty((len(blocks), values // field.span), field.carrier) for field in row.fields}
    parts["codes"] = np.empty((len(blocks), values), np.uint8)
    for start in range(0, len(blocks), step := _VALUES_TOGETHER // values):
        for name, entries in decode(blocks[start : start + step]).items():
            parts[name][start : start + step] = entries.reshape(-1, parts[name].shape[1])
    fields = {
        name: part.reshape(*shape[:-1], shape[-1] // values * part.shape[1]).swapaxes(-1, -2)
        for name, part in parts.items()
    }
    data = fields.pop("codes").view(row.dtype.numpy)
    scaling = Scaling.from_fields(row, row.block, fields)
    check_finite(scaling.scale, f"in {label}, a scale")
    if row.offset:
        check_finite(row.offset[-1].decode(fields["offset"]), f"in {label}, an offset")
    return data, scaling


def import_matmulnbits(
    b: ArrayLike, scales: ArrayLike, zero_points: ArrayLike | None, k: int, block: int, bits: int
) -> Imported:
    """`b` is (N, blocks, bytes), with neighbours along K in one byte.

    Zero points are packed the same way, or are floats; without them they are half way up the levels.
    """
    if not hasattr(k, "__index__"):
        raise TypeError(f"k is {k!r}; give an integer")
    if k <= 0:
        raise ValueError(f"k is {k}; it is the positive length of the axis that is summed")
    if bits not in (4, 8):
        raise UnsupportedError(f"bits is {bits!r}; gemmsmith reads MatMulNBits of 4 and of 8 bits")
    signed, unsigned = (INT4, UINT4) if bits == 4 else (INT8, UINT8)
    count = -(-k // block)
    scale = read_scale(scales, "scales")
    if scale.size % count:
        raise ValueError(f"scales has {scale.size} values, but k={k} and block={block} need {count} a column")
    columns = scale.size // count
    source = f"{columns} columns of {count} blocks of {block}"
    raw = _bytes("b", b, columns * count * block * bits // 8, source)
    for name, given in {"b": b, "scales": scale, "zero_points": zero_points}.items():
        if given is not None and not isinstance(given, bytes):
            _check_axes(name, np.shape(given), columns, count, f"k={k} and block={block} ({source})")
    if zero_points is None:  # as signed levels, since the kernels are quicker without a zero point
        dtype, raw, zeros = signed, raw ^ np.uint8(0x88 if bits == 4 else 0x80), _NO_ZERO
    else:
        dtype, zeros = unsigned, _zero_points(zero_points, unsigned, columns, count, source).T
    data = _one_to_a_byte(raw, bits).view(dtype.numpy).reshape(columns, count * block)[:, :k].T
    return data, Scaling.in_blocks(dtype, scale.reshape(columns, count).T, zeros, block)


def export_matmulnbits(data: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes from which `import_matmulnbits` made this data, as (N, bytes), if K is whole blocks."""
    dtype = as_array(data, "data").spec.dtype
    codes: NDArray[Any] = (data.T.astype(np.int16) - dtype.lowest).astype(np.uint8)
    return codes if dtype.bits == 8 else codes[:, ::2] | (codes[:, 1::2] << 4)


def _zero_points(given: ArrayLike, dtype: DType, columns: int, count: int, source: str) -> NDArray[Any]:
    points = as_array(given, "zero_points").numpy()
    if points.dtype == np.uint8:
        stride = -(-count * dtype.bits // 8)  # each column starts on a whole byte
        values = _one_to_a_byte(_bytes("zero_points", points, columns * stride, source), dtype.bits)
        return values.reshape(columns, stride * 8 // dtype.bits)[:, :count].astype(np.int32)
    if points.size != columns * count:
        raise ValueError(f"zero_points has {points.size} values, but {source} need {columns * count}")
    with np.errstate(over="ignore"):
        reals = points.astype(np.float32).reshape(columns, count)
    check_finite(reals, "zero_points")
    whole = np.array_equal(reals, np.clip(np.rint(reals), 0, dtype.highest))
    return reals.astype(np.int32) if whole else reals


def _one_to_a_byte(raw: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    if bits == 8:
        return raw.copy()
    pairs = raw.astype(np.uint16)
    for part in np.array_split(pairs, pairs.size // _VALUES_TOGETHER + 1):
        part |= part << 4
        part &= 0x0F0F
    return pairs.view(np.uint8)


def import_gptq(qweight: Any, qzeros: Any, scales: Any, g_idx: Any, version: int) -> Imported:
    if version not in (1, 2):
        raise ValueError(
            f"version is {version!r}; use 1 for the checkpoint format 'gptq', or 2 for 'gptq_v2'"
        )
    codes = _nibbles_of(_words(qweight, "qweight"), 0, _IN_TURN)
    scale, zeros = _read_groups(codes.shape, qzeros, scales, _IN_TURN, "(K / 8, N)")
    if version == 1:
        zeros = (zeros + 1) & 15  # it stores each less one, so that 0 wraps round
    if g_idx is None:
        return _in_groups(codes, scale, zeros, _group_size(len(codes), len(scale)))
    groups = as_array(g_idx, "g_idx").numpy()
    if groups.dtype.kind not in "iu" or groups.shape != codes.shape[:1]:
        raise ValueError(
            f"g_idx is {groups.dtype} of shape {groups.shape}; it needs K = {len(codes)} integers"
        )
    order = np.argsort(groups, kind="stable").astype(np.int32)
    size = int(np.count_nonzero(groups == 0)) or 1
    if not np.array_equal(groups[order], np.arange(len(codes)) // size) or groups.max() + 1 != len(scale):
        raise ValueError(f"g_idx must share the rows evenly among the groups 0 to {len(scale) - 1} of scales")
    if np.array_equal(groups[order], groups):
        return _in_groups(codes, scale, zeros, size)
    return _in_groups(codes[order], scale, zeros, size, order)


def import_awq(qweight: Any, qzeros: Any, scales: Any) -> Imported:
    codes = _nibbles_of(_words(qweight, "qweight"), 1, _AWQ_NIBBLES)
    scale, zeros = _read_groups(codes.shape, qzeros, scales, _AWQ_NIBBLES, "(K, N / 8)")
    return _in_groups(codes, scale, zeros, _group_size(len(codes), len(scale)))


def _words(given: Any, name: str) -> NDArray[Any]:
    words = as_array(given, name).numpy()
    if words.dtype.name not in ("int32", "uint32"):
        raise TypeError(f"{name} has type {words.dtype}; it must be int32, with eight 4-bit values in each")
    if words.ndim != 2 or not words.size:
        raise ValueError(f"{name} has shape {words.shape}; it must be a matrix that is not empty")
    return words


def _nibbles_of(words: NDArray[Any], axis: int, places: Sequence[int]) -> NDArray[np.uint8]:
    """Each word as eight neighbours along `axis`."""
    shape = list(words.shape)
    values = np.empty((*shape[: axis + 1], 8, *shape[axis + 1 :]), np.uint8)
    for target, place in zip(np.moveaxis(values, axis + 1, 0), places, strict=True):
        np.right_shift(words, 4 * place, out=target, casting="unsafe")
    values &= 15
    shape[axis] *= 8
    return values.reshape(shape)


def _read_groups(
    shape: tuple[int, ...], qzeros: Any, scales: Any, places: Sequence[int], layout: str
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    scale, words, columns = read_scale(scales, "scales"), _words(qzeros, "qzeros"), shape[1]
    if scale.shape[1:] != (columns,):
        raise ValueError(
            f"scales has shape {scale.shape}, but a 4-bit qweight of {layout} makes it (groups, {columns})"
        )
    if words.shape != (wanted := (len(scale), -(-columns // 8))):
        raise ValueError(
            f"qzeros has shape {words.shape}; with 4 bits, scales of {scale.shape} need {wanted}"
        )
    return scale, _nibbles_of(words, 1, places)[:, :columns].astype(np.int32)


def _group_size(depth: int, groups: int) -> int:
    """If the last group is short, the others are taken to be a power of two."""
    if depth % groups == 0 and (groups == 1 or depth // groups % BLOCK_UNIT == 0):
        return depth // groups
    size = 1 << (-(-depth // groups) - 1).bit_length()
    if -(-depth // size) != groups:
        raise ValueError(f"scales has {groups} groups, which do not fit qweight's K = {depth}")
    return size


def _in_groups(
    codes: NDArray[np.uint8],
    scale: NDArray[np.float32],
    zeros: NDArray[np.int32],
    size: int,
    order: NDArray[np.int32] | None = None,
) -> Imported:
    block = size + -size % BLOCK_UNIT if len(scale) == 1 else size
    if block != SHORT_BLOCK and block % BLOCK_UNIT:
        raise UnsupportedError(
            f"scales has groups of {size} rows; use {SHORT_BLOCK} or a multiple of {BLOCK_UNIT}"
        )
    dtype = UINT4
    if (zeros == 8).all():  # a symmetric checkpoint, which is quicker as signed levels
        dtype, codes, zeros = INT4, codes ^ np.uint8(8), _NO_ZERO
    return codes.view(dtype.numpy), Scaling.in_blocks(dtype, scale, zeros, block, order)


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
