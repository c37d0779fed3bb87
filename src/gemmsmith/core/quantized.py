"""Quantised arrays, and the operand form in which back ends receive any array."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import importers
from .arrays import Array, Spec, as_array, compact, export, host_array
from .dtypes import INT16
from .formats import BLOCK_UNIT, FORMATS, read_format
from .scaling import Scaling, read_block, read_integers, read_scale, read_zero_point

__all__ = ["BLOCK_UNIT", "Operand", "Quantized", "Scaling", "as_operand", "broadcasts_to", "quantized_result"]
__all__ += ["read_block", "read_integers", "read_scale", "read_zero_point"]


class Operand(NamedTuple):
    """A plain array (`scaling` is None) or a quantised one."""

    array: Array
    scaling: Scaling | None = None

    @property
    def spec(self) -> Spec:
        return self.array.spec


class Quantized:
    """Levels that stand for the real values `scale · (data − zero_point)`.

    `scale` and `zero_point` broadcast against `data`. With `block`, each covers that many rows of a K×N
    weight, and they have the shape (⌈K/block⌉, N). Imported weights may also have an `offset` and an `order`.
    """

    __slots__ = ("_data", "_scaling")
    __module__ = "gemmsmith"
    __array_ufunc__ = None  # NumPy's operators must not treat this as an array of objects

    def __init__(self, data: Any, scale: Any, zero_point: Any = 0, *, block: int | None = None) -> None:
        array = as_array(data, "data")
        dtype, shape = array.spec.dtype, array.spec.shape
        if dtype.name not in FORMATS and dtype is not INT16:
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
        if block is None or dtype is INT16:
            self._scaling = Scaling.of(scale, zero_point, block)
        else:
            self._scaling = Scaling.in_blocks(dtype, scale, zero_point, block)

    @property
    def data(self) -> Any:
        format = self._scaling.format
        return format.levels_of(self._data, self._scaling.fields) if format else self._data

    @property
    def scale(self) -> NDArray[np.float32]:
        return self._scaling.scale

    @property
    def zero_point(self) -> NDArray[Any]:
        return self._scaling.zero_point

    @property
    def offset(self) -> NDArray[np.float32]:
        """What is added to each block's values, in the formats that have such a thing; otherwise 0."""
        format = self._scaling.format
        if format is None or not format.offset:
            return np.zeros((), np.float32)
        return format.product(format.offset, self._scaling.fields)

    @property
    def order(self) -> NDArray[np.int32] | None:
        """For GPTQ's act-order, the row of the weights that each row of `data` is."""
        return self._scaling.order

    @property
    def format(self) -> str:
        """A GGUF type such as "Q4_K", or else the type of `data` and anything unusual about its blocks."""
        return str(self._scaling.format or as_array(self._data, "data").spec.dtype)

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
        format = self._scaling.format
        return np.dtype(np.int8) if format and (format.high or format.looks_up) else self._data.dtype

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
        array, block, depth = as_array(self.data, "data"), self.block, self.shape[-2:][:1]

        def by_row(values: NDArray[Any]) -> NDArray[Any]:
            values = values.astype(np.float32, copy=False)
            return values.take(np.arange(*depth) // block, axis=-2) if block and values.size != 1 else values

        real = np.asarray((array.numpy().astype(np.float32) - by_row(self.zero_point)) * by_row(self.scale))
        if (offset := self.offset).ndim:
            real += by_row(offset)
        if self.order is not None:
            real = real[np.argsort(self.order)]
        exported = export(host_array(real), array.kind)
        return exported.to(self._data.device) if array.kind == "torch" else exported

    @staticmethod
    def from_gguf(tensor: Any) -> Quantized:
        """Read a `gguf.GGUFReader`'s tensor of (…, N, K) weights; the result is (…, K, N)."""
        return quantized_result(*importers.import_gguf(tensor))

    @staticmethod
    def from_q4_0(blocks: Any, shape: tuple[int, int]) -> Quantized:
        """Read GGUF's Q4_0 bytes of an (N, K) weight; the result is K×N."""
        return quantized_result(*importers.import_q4_0(blocks, shape))

    @staticmethod
    def from_matmulnbits(
        b: Any, scales: Any, zero_points: Any = None, *, k: int, block: int, bits: int = 4
    ) -> Quantized:
        """Read the tensors of ONNX Runtime's MatMulNBits; the result is K×N."""
        block = read_block(block, may_be_short=True)
        return quantized_result(*importers.import_matmulnbits(b, scales, zero_points, k, block, bits))

    @staticmethod
    def from_gptq(
        qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, version: int = 1
    ) -> Quantized:
        """Read a layer of a 4-bit GPTQ checkpoint; the result is K×N. `version` 2 is "gptq_v2"."""
        return quantized_result(*importers.import_gptq(qweight, qzeros, scales, g_idx, version))

    @staticmethod
    def from_awq(qweight: Any, qzeros: Any, scales: Any) -> Quantized:
        """Read a layer of a 4-bit AWQ checkpoint in the GEMM layout; the result is K×N."""
        return quantized_result(*importers.import_awq(qweight, qzeros, scales))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        raise TypeError("a gs.Quantized is not a plain array; use its .dequantize() or its .data")

    def __getstate__(self) -> dict[str, Any]:
        format, state = self._scaling.format, {"data": self._data, "block": self.block}
        if format is None or (format.plain and not format.source):
            return state | {"scale": self.scale, "zero_point": self.zero_point}
        fields = {field.name: self._scaling.entries(field) for field in format.fields}
        return state | {"format": format.described(), "fields": fields, "order": self.order}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" not in state:
            Quantized.__init__(self, **state)
            return
        format, self._data = read_format(state["format"], state["block"]), state["data"]
        self._scaling = Scaling.from_fields(format, state["block"], state["fields"], state["order"])

    def __repr__(self) -> str:
        def show(values: NDArray[Any]) -> str:
            return str(values.reshape(())) if values.size == 1 else f"<{values.shape}>"

        block = f", block={self.block}" if self.block else ""
        return (
            f"Quantized(<{self.format} {self.shape}>, "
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
