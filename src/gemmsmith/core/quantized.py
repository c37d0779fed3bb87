"""Quantised arrays, and the operand form in which back ends receive any array."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import Array, Spec, as_array, compact, export, host_array
from .dtypes import BYTES, FLOAT8, INT16, NIBBLES, DType

BLOCK_UNIT = 32  # every block is a multiple of this many values along K
_ORDINARY_EXPONENT = 50


class Scaling(NamedTuple):
    """The parameters of a quantised array. The arrays are read-only, contiguous and on the host."""

    scale: NDArray[np.float32]
    zero_point: NDArray[np.int32]
    block: int | None
    form: tuple[Hashable, ...]  # what a plan may depend on
    token: Hashable  # equal tokens mean equal values

    @staticmethod
    def of(scale: NDArray[np.float32], zero_point: NDArray[np.int32], block: int | None = None) -> Scaling:
        scale.flags.writeable = zero_point.flags.writeable = False
        shifted = bool(np.count_nonzero(zero_point))
        exponent = (
            abs(math.frexp(scale.item())[1]) if scale.size == 1 else abs(np.frexp(scale)[1]).max(initial=0)
        )
        # The data's shape says how long each axis is that is not 1.
        varying = [tuple([size != 1 for size in values.shape]) for values in (scale, zero_point)]
        form = (shifted, *varying, block, bool(exponent > _ORDINARY_EXPONENT))
        single = scale.size == zero_point.size == 1
        return Scaling(
            scale, zero_point, block, form, (form, scale.item(), zero_point.item()) if single else object()
        )

    @property
    def shifted(self) -> bool:
        """Whether any zero point is not zero."""
        return bool(self.form[0])

    @property
    def extreme(self) -> bool:
        """Whether a scale is so far from 1 that the order of multiplying by it matters."""
        return bool(self.form[4])


class Operand(NamedTuple):
    """A plain array (`scaling` is None) or a quantised one."""

    array: Array
    scaling: Scaling | None = None

    @property
    def spec(self) -> Spec:
        return self.array.spec


class Quantized:
    """Integers that stand for the real values `scale · (data − zero_point)`.

    `scale` and `zero_point` broadcast against `data`. With `block`, each covers that many rows of a K×N
    weight, and they have the shape (⌈K/block⌉, N).
    """

    __slots__ = ("_data", "_scaling")
    __module__ = "gemmsmith"
    __array_ufunc__ = None  # NumPy's operators must not treat this as an array of objects

    def __init__(self, data: Any, scale: Any, zero_point: Any = 0, *, block: int | None = None) -> None:
        array = as_array(data, "data")
        dtype, shape = array.spec.dtype, array.spec.shape
        if dtype not in BYTES and dtype not in NIBBLES and dtype not in (INT16, FLOAT8):
            raise TypeError(
                f"data has type {dtype}; use int8, uint8, int4, uint4, int16 or float8_e4m3fn, "
                "or call gs.quantize on floats"
            )
        if block is not None:
            block = read_block(block)
            if len(shape) < 2:
                raise ValueError(f"block needs K×N data, but data has shape {shape}")
            shape = (*shape[:-2], -(-shape[-2] // block), shape[-1])
        scale, zero_point = read_scale(scale, "scale"), read_zero_point(zero_point, dtype)
        for name, values in (("scale", scale), ("zero_point", zero_point)):
            fits = broadcasts_to(values.shape, shape)
            if block is not None and values.size != 1:
                fits = fits and values.shape[-2:] == shape[-2:]
            if not fits:
                wanted = f"be {shape} for block={block}" if block else f"broadcast to data's shape {shape}"
                raise ValueError(f"{name} has shape {values.shape}; it must {wanted}")
        self._data = array.handle if array.kind == "numpy" else data
        self._scaling = Scaling.of(scale, zero_point, block)

    @property
    def data(self) -> Any:
        return self._data

    @property
    def scale(self) -> NDArray[np.float32]:
        return self._scaling.scale

    @property
    def zero_point(self) -> NDArray[np.int32]:
        return self._scaling.zero_point

    @property
    def block(self) -> int | None:
        return self._scaling.block

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._data.shape)

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def dtype(self) -> Any:
        return self._data.dtype

    @property
    def T(self) -> Quantized:
        scale, zero_point = self._spread("transposed")
        return Quantized(self._data.T, compact(scale.T), compact(zero_point.T))

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> Quantized:
        def pick(original: NDArray[Any], spread: NDArray[Any]) -> NDArray[Any]:
            if original.size == 1:
                return original.reshape(())
            picked = compact(np.asarray(spread[index]))
            if picked.size == 0:
                return np.array(original.flat[0] if original.size else 1)  # there is nothing left to describe
            # An index array copies, which hides the axes that were broadcast.
            for axis in range(picked.ndim):
                first = picked.take([0], axis) if picked.shape[axis] > 1 else picked
                picked = first if (picked == first).all() else picked
            return picked

        scale, zero_point = self._spread("sliced")
        return Quantized(self._data[index], pick(self.scale, scale), pick(self.zero_point, zero_point))

    def reshape(self, *shape: Any) -> Quantized:
        """Regroup the leading axes of an array whose parameters vary along its last axis at most."""
        data = self._data.reshape(*shape)
        scale, zero_point = (compact(values) for values in self._spread("reshaped"))
        for values in (scale, zero_point):
            if values.size != 1 and (values.size != values.shape[-1] or data.shape[-1:] != self.shape[-1:]):
                raise ValueError(
                    f"parameters of shape {values.shape} cannot follow a reshape to {tuple(data.shape)}"
                )
        return Quantized(data, *(p.reshape(() if p.size == 1 else -1) for p in (scale, zero_point)))

    def _spread(self, action: str) -> tuple[NDArray[Any], NDArray[Any]]:
        if self.block is not None:
            raise ValueError(
                f"an array with block={self.block} cannot be {action}; do that before quantising"
            )
        return np.broadcast_to(self.scale, self.shape), np.broadcast_to(self.zero_point, self.shape)

    def dequantize(self) -> Any:
        """The real values as float32, in a torch tensor for torch data and otherwise in an ndarray."""
        array = as_array(self._data, "data")
        scale: NDArray[Any] = self.scale
        zero_point: NDArray[Any] = self.zero_point
        if self.block is not None:
            owner = np.arange(self.shape[-2]) // self.block
            scale, zero_point = (p if p.size == 1 else p.take(owner, axis=-2) for p in (scale, zero_point))
        real = np.asarray((array.numpy().astype(np.float32) - zero_point.astype(np.float32)) * scale)
        exported = export(host_array(real), array.kind)
        return exported.to(self._data.device) if array.kind == "torch" else exported

    @staticmethod
    def from_q4_0(blocks: Any, shape: tuple[int, int]) -> Quantized:
        """Read GGUF's Q4_0 bytes of an (N, K) weight; the result is K×N."""
        from .formats import decode_q4_0

        return Quantized(*decode_q4_0(blocks, shape), block=BLOCK_UNIT)

    @staticmethod
    def from_matmulnbits(b: Any, scales: Any, zero_points: Any = None, *, k: int, block: int) -> Quantized:
        """Read the 4-bit tensors of ONNX Runtime's MatMulNBits; the result is K×N."""
        from .formats import decode_matmulnbits

        return Quantized(*decode_matmulnbits(b, scales, zero_points, k, read_block(block)), block=block)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        raise TypeError("a gs.Quantized is not a plain array; use its .dequantize() or its .data")

    def __getstate__(self) -> dict[str, Any]:
        return {"data": self._data, "scale": self.scale, "zero_point": self.zero_point, "block": self.block}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Quantized.__init__(self, **state)

    def __repr__(self) -> str:
        def show(values: NDArray[Any]) -> str:
            return str(values.reshape(())) if values.size == 1 else f"<{values.shape}>"

        block = f", block={self.block}" if self.block else ""
        return (
            f"Quantized(<{self.dtype} {self.shape}>, "
            f"scale={show(self.scale)}, zero_point={show(self.zero_point)}{block})"
        )


def quantized_result(data: Any, scaling: Scaling) -> Quantized:
    """Wrap data and parameters that are known to be valid."""
    result = Quantized.__new__(Quantized)
    result._data, result._scaling = data, scaling
    return result


def as_operand(value: Any, argument: str) -> Operand:
    if isinstance(value, Quantized):
        return Operand(as_array(value._data, "data"), value._scaling)
    return Operand(as_array(value, argument))


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def read_block(block: Any) -> int:
    try:
        size = operator.index(block)
    except TypeError:
        raise TypeError(f"block is {block!r}; give an integer multiple of {BLOCK_UNIT}") from None
    if not 0 < size <= 1 << 30 or size % BLOCK_UNIT:
        raise ValueError(f"block is {size}; it must be a positive multiple of {BLOCK_UNIT}, up to 2³⁰")
    return size


def read_scale(scale: Any, argument: str) -> NDArray[np.float32]:
    """A private float32 copy of finite scales."""
    with np.errstate(over="ignore"):
        values = as_array(scale, argument).numpy().astype(np.float32, order="C")
    finite = np.isfinite(values)
    if np.count_nonzero(finite) != values.size:
        raise ValueError(f"{argument} holds {values[~finite][0]}; it must be a finite float32")
    return values


def read_integers(values: Any, argument: str, lowest: int, highest: int, limit: str) -> NDArray[np.int32]:
    """A private int32 copy of whole numbers from `lowest` to `highest`, which `limit` describes."""
    if type(values) is int:
        if lowest <= values <= highest:
            return np.array(values, np.int32)
        bad = values
    else:
        exact = as_array(values, argument).numpy().astype(np.float64)
        valid = (exact >= lowest) & (exact <= highest) & (exact == np.floor(exact))
        if valid.all():
            return exact.astype(np.int32, order="C")
        bad = exact[~valid][0]
    raise ValueError(f"{argument} holds {bad:.12g}; use integers in {limit}, {lowest} to {highest}")


def read_zero_point(zero_point: Any, dtype: DType) -> NDArray[np.int32]:
    if dtype is FLOAT8:
        return read_integers(zero_point, "zero_point", 0, 0, f"the range that {dtype} allows")
    return read_integers(zero_point, "zero_point", dtype.lowest, dtype.highest, f"the range of {dtype}")
