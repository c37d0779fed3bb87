"""Weights that are packed once and shared."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Spec, dense_strides, host_array
from ..core.backend import Backend, Purpose, State, Storage, is_host, table_of
from ..core.dtypes import ONE_OFF_ONLY, DType, as_dtype
from ..core.errors import UnsupportedError
from ..core.fast_math import FastMath, looser, read_fast_math
from ..core.formats import BLOCK_UNIT, FORMATS, read_format
from ..core.problem import check_weights
from ..core.quantized import Operand, Quantized, as_operand, quantized_result
from ..core.rules import Side
from ..core.scaling import Scaling, read_block
from ..core.selection import find_kernel
from .devices import canonical_name, devices, find_backend


class Packed:
    """A snapshot of a K×N weight, or a batch of them, in the layout that one device's kernels read.

    Make one with `gs.pack`, and use it as `b` anywhere.
    """

    __module__ = "gemmsmith"
    __array_ufunc__ = None

    def __init__(self, side: Side, storage: Storage, backend: Backend, fast_math: FastMath) -> None:
        shape, dtype = side.spec.shape, side.spec.dtype
        strides = (*dense_strides(shape[:-2], 1), 0, 0)[-len(shape) :]
        scaling = side.scaling
        if scaling is not None and scaling.block:
            # The storage holds the block parameters; only their presence matters outside it.
            zero_point = np.array(scaling.shifted, np.int32)
            scaling = Scaling.of(np.ones((), np.float32), zero_point, scaling.block, scaling.format)
        self._side = Side(Spec(shape, strides, dtype), scaling)
        self._storage = storage
        self._backend = backend
        self._fast_math = fast_math
        self._form = (self._side.spec, scaling and scaling.form, storage.layout, backend, fast_math)
        self._variants: dict[Hashable, Storage] = {storage.layout: storage}

    @property
    def shape(self) -> tuple[int, ...]:
        return self._side.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._side.spec.dtype.numpy

    @property
    def device(self) -> str:
        return self._backend.device

    @property
    def nbytes(self) -> int:
        scaling = self._side.scaling
        parameters = scaling.scale.nbytes + scaling.zero_point.nbytes if scaling and not scaling.block else 0
        return parameters + sum(storage.nbytes for storage in list(self._variants.values()))

    def unpack(self) -> Any:
        """A copy of the weights on the host: an ndarray, or a `Quantized` if they were given as one."""
        array, scaling = self._operand()
        if scaling is None:
            return array.numpy()
        return quantized_result(array.numpy(), scaling)

    def _is_on(self, device: Any) -> bool:
        """Whether `device` names these weights' place; None, and the bare family, do."""
        return device is None or canonical_name(device) in (self.device, self.device.partition(":")[0])

    def _operand(self) -> Operand:
        array, scaling = self._storage.unpack()
        return Operand(array, scaling or self._side.scaling)

    def _state(self) -> State:
        spec, scaling = self._side
        about = {"shape": list(spec.shape), "dtype": spec.dtype.name, "device": self.device}
        if is_host(self._backend):
            panels, arrays = self._backend.state_of(self._storage)
        else:
            array, scaling = self._operand()
            panels, arrays = None, {"data": np.ascontiguousarray(array.handle).view(spec.dtype.carrier)}
        if scaling is not None:
            arrays |= {"scale": scaling.scale, "zero_point": scaling.zero_point}
        return {
            **about,
            "fast_math": self._fast_math,
            "block": scaling and scaling.block,
            "format": scaling and scaling.format and scaling.format.described(),
            "panels": panels,
        }, arrays

    @staticmethod
    def _restore(about: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Packed:
        """Rebuild from `_state`. Damaged input raises ValueError, TypeError or KeyError."""
        shape, dtype = tuple(about["shape"]), as_dtype(about["dtype"], "dtype")
        if not shape or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"the weights' shape {shape} is not a shape")
        fast_math, device = read_fast_math(about["fast_math"]), about["device"]
        if about["panels"] is None:
            operand = _with_parameters(
                arrays["data"].view(dtype.numpy).reshape(shape), about["block"], arrays
            )
        else:
            side, host = _side_of_panels(shape, dtype, about, arrays), find_backend("cpu", {})
            check_weights(side)
            assert is_host(host)
            panels = host.restore(side, (about["panels"], arrays))
            saved = Packed(side, panels, host, fast_math)
            if host.prefers(panels, fast_math is True):
                return saved
            operand = saved._operand()
        if device != "cpu" and device not in devices():
            warnings.warn(
                f"these weights were on {device}, which is not here; they are now on the CPU", stacklevel=2
            )
            device = "cpu"
        return pack_operand(operand, find_backend(device, {}), fast_math)

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed._restore, self._state()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        raise TypeError("a gs.Packed can only be used as b; call its .unpack() for an array")

    def __rmatmul__(self, a: Any) -> Any:
        from .matmul import matmul  # which imports this module

        return matmul(a, self)

    def __repr__(self) -> str:
        return f"Packed({self._side.spec.dtype} {self.shape} on {self.device}, {self.nbytes:,} bytes)"


def _with_parameters(data: NDArray[Any], block: Any, arrays: dict[str, NDArray[Any]]) -> Operand:
    if "scale" in arrays or block is not None:
        return as_operand(Quantized(data, arrays["scale"], arrays["zero_point"], block=block), "b")
    return as_operand(data, "b")


def _side_of_panels(
    shape: tuple[int, ...], dtype: DType, about: dict[str, Any], arrays: dict[str, NDArray[Any]]
) -> Side:
    # This stands in for the data while parameters are checked. Its true type would import the slow ml_dtypes.
    array, scaling = host_array(np.broadcast_to(np.zeros((), dtype.carrier), shape), dtype), None
    if "scale" in arrays or about["block"] is not None:
        unit = None if about["block"] is None else BLOCK_UNIT
        scaling = Quantized(array, arrays["scale"], arrays["zero_point"], block=unit)._scaling
    if scaling is None or scaling.block is None:
        return Side(array.spec, scaling)
    block = read_block(about["block"], may_be_short=True)
    # Without a format, as in every file of version 1, block scales are float32.
    format = read_format(about["format"], block) if about.get("format") else None
    if dtype.name not in FORMATS or (format.dtype is not dtype if format else block % BLOCK_UNIT):
        raise ValueError(f"{dtype} weights cannot have the format {format} and block={block}")
    if format and format.source and shape[-2] % format.source.values:
        raise ValueError(f"{format} weights cannot have K = {shape[-2]}")
    return Side(array.spec, Scaling.of(scaling.scale, scaling.zero_point, block, format))


def pack(b: Any, *, fast_math: FastMath = False, device: Any = None) -> Packed:
    """Pack `b` once, for any number of products. `fast_math=True` may round float32 to bfloat16."""
    return pack_for(b, read_fast_math(fast_math), device, None)


def pack_for(b: Any, fast_math: FastMath, device: Any, kernel: str | None) -> Packed:
    if isinstance(b, Packed):
        if b._is_on(device):
            return b
        return pack_operand(b._operand(), find_backend(device, {}), looser(fast_math, b._fast_math), kernel)
    operand = as_operand(b, "b")
    return pack_operand(operand, find_backend(device, {"b": operand.array}), fast_math, kernel)


def pack_operand(b: Operand, backend: Backend, fast_math: FastMath, kernel: str | None = None) -> Packed:
    side = Side(b.spec, b.scaling)
    if b.spec.dtype in ONE_OFF_ONLY:
        raise TypeError(f"b has type {b.spec.dtype}, which cannot be packed; pass it to gs.matmul as it is")
    check_weights(side)
    if b.scaling and b.scaling.format and not (b.scaling.format.plain or is_host(backend)):
        raise UnsupportedError(
            f"b has the format {b.scaling.format}, which {backend.device} has no kernel for; use device='cpu'"
        )
    purpose = Purpose(fast_math is True, None if kernel is None else find_kernel(table_of(backend), kernel))
    return Packed(side, backend.pack(b, purpose), backend, fast_math)


def as_matrix(w: Operand) -> Operand:
    """A host copy or view of a (KH, KW, C, N) filter as a K×N weight."""
    *_, filters = shape = w.spec.shape
    depth = shape[0] * shape[1] * shape[2]
    scaling = w.scaling
    if scaling is not None:
        if scaling.block or any(size != 1 for p in scaling[:2] for size in p.shape[:-1]):
            raise ValueError(
                "w's scale or zero_point varies along K; use a scalar or (N,), without block, as from "
                "gs.quantize(w.reshape(-1, N), per='column').reshape(w.shape)"
            )
        scaling = Scaling.of(scaling.scale.reshape(-1), scaling.zero_point.reshape(-1))
    return Operand(host_array(w.array.numpy().reshape(depth, filters)), scaling)
