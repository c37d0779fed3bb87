"""One description of NumPy, torch, CuPy, pyopencl and DLPack arrays, made without a copy."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dtypes import FLOAT8, ONE_OFF_ONLY, DType, as_dtype

Kind = Literal["numpy", "torch", "cupy", "pyopencl"]
_DLPACK_CUDA = 2


class Spec(NamedTuple):
    """Everything about an array that a plan may depend on: all but its address and its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    swapped: bool = False  # stored in the other byte order
    device: str = "cpu"  # or "cuda:N", or "opencl"
    context: Hashable = None  # the OpenCL context that holds it, and its queue's device


class Array(NamedTuple):
    """An array and its description.

    On the host `handle` is always an ndarray, possibly of `dtype.carrier`. On a device it is the caller's
    own object. `kind` is the library that the caller used.
    """

    handle: Any
    spec: Spec
    kind: Kind = "numpy"

    @property
    def on_host(self) -> bool:
        return self.spec.device == "cpu"

    def to_host(self) -> Array:
        """A copy of a device array; it waits for the device."""
        return as_array(self.handle.cpu() if self.kind == "torch" else self.handle.get(), "array")

    def numpy(self) -> NDArray[Any]:
        """The values as an ndarray of their true type; for a device array this copies and waits."""
        if self.kind == "pyopencl":
            return _from_opencl(self.handle)
        if not self.on_host:
            return self.to_host().numpy()
        values: NDArray[Any] = self.handle
        dtype = self.spec.dtype
        return values if dtype.carrier == dtype.numpy or self.spec.swapped else values.view(dtype.numpy)


def reach(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The range of bytes that a non-empty array's elements lie in, measured from its first element."""
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + itemsize


def _from_opencl(array: Any) -> NDArray[Any]:
    """pyopencl downloads only contiguous arrays, so this takes every byte that a view reaches."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    low, high = reach(array.shape, array.strides, array.dtype.itemsize)
    queue = array.queue or sys.modules["pyopencl"].CommandQueue(array.context)
    place = {"data": array.base_data, "offset": array.offset + low, "events": list(array.events)}
    span = type(array)(queue, (high - low,), np.uint8, **place).get()
    return np.ndarray(array.shape, array.dtype, span, -low, array.strides)


_known_dtypes: dict[Any, tuple[DType, bool]] = {}


def _read_dtype(dtype: Any, argument: str) -> tuple[DType, bool]:
    known = _known_dtypes.get(dtype) or _known_dtypes.get((dtype, argument))
    if known is None:
        known = as_dtype(dtype, argument), not getattr(dtype, "isnative", True)
        restricted = known[0] is FLOAT8 or known[0] in ONE_OFF_ONLY  # some arguments must refuse these
        _known_dtypes[(dtype, argument) if restricted else dtype] = known
    return known


def host_array(values: NDArray[Any], dtype: DType | None = None, kind: Kind = "numpy") -> Array:
    """Describe an ndarray; give `dtype` if `values` only carries its bits."""
    actual, swapped = _read_dtype(values.dtype, "array")
    return Array(values, Spec(values.shape, values.strides, dtype or actual, swapped), kind)


def as_array(value: Any, argument: str) -> Array:
    """Describe whatever the caller passed as `argument`."""
    if type(value) is np.ndarray:
        return Array(value, Spec(value.shape, value.strides, *_read_dtype(value.dtype, argument)))
    if type(value) is Array:
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(torch, value, argument)
    library = type(value).__module__.partition(".")[0]
    if library == "cupy":
        dtype = _read_dtype(value.dtype, argument)
        return Array(value, Spec(value.shape, value.strides, *dtype, f"cuda:{value.device.id}"), "cupy")
    if library == "pyopencl":
        dtype = _read_dtype(value.dtype, argument)
        place = (value.context, value.queue and value.queue.device)
        return Array(value, Spec(value.shape, value.strides, *dtype, "opencl", place), "pyopencl")
    if hasattr(value, "nnz") or hasattr(value, "todense"):
        raise TypeError(
            f"{argument} is a sparse matrix ({type(value).__name__}), and gemmsmith multiplies dense ones; "
            f"use its own @, or pass {argument}.{'toarray' if hasattr(value, 'toarray') else 'todense'}()"
        )
    if hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray):
        if value.__dlpack_device__()[0] == _DLPACK_CUDA:
            return _through_torch(value, argument)
        if not hasattr(value, "__array__"):
            try:
                return as_array(np.from_dlpack(value), argument)
            except (RuntimeError, BufferError):  # NumPy has no bfloat16
                return _through_torch(value, argument)._replace(kind="numpy")
    if hasattr(value, "mask") and isinstance(value, np.ndarray):
        raise TypeError(f"{argument} is a masked array; pass {argument}.filled(0)")
    try:
        values = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{argument} is not a rectangular array: {error}") from None
    return as_array(values, argument)


def _through_torch(producer: Any, argument: str) -> Array:
    try:
        from torch.utils.dlpack import from_dlpack

        return as_array(from_dlpack(producer), argument)
    except (ImportError, RuntimeError, BufferError) as error:
        raise TypeError(
            f"{argument} is a DLPack array that NumPy cannot take, and torch did not: {error}"
        ) from None


def _from_torch(torch: Any, tensor: Any, argument: str) -> Array:
    dtype, _ = _read_dtype(tensor.dtype, argument)
    if tensor.requires_grad:
        if argument in ("a", "x", "out", "residual", "gate", "q", "k", "v") and torch.is_grad_enabled():
            raise ValueError(
                f"{argument} requires gradients, and gemmsmith has no autograd; "
                f"call under torch.no_grad() or pass {argument}.detach()"
            )
        tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        raise TypeError(f"{argument} has layout {tensor.layout}; pass {argument}.to_dense()")
    if tensor.is_nested:
        raise TypeError(f"{argument} is a nested tensor; pass its parts one by one, or pad it")
    if tensor.is_neg() or tensor.is_conj():
        if argument == "out":
            raise ValueError("out is a lazily negated view, which cannot be written; pass a plain tensor")
        tensor = tensor.resolve_neg().resolve_conj()
    if tensor.is_cpu:
        try:
            values = tensor_values(torch, tensor)
        except (TypeError, RuntimeError) as error:
            raise TypeError(f"{argument} is a tensor whose memory gemmsmith cannot read: {error}") from None
        return Array(values, Spec(values.shape, values.strides, dtype), "torch")
    if not tensor.is_cuda:
        raise ValueError(f"{argument} is on torch's device {tensor.device}; move it to the CPU or to CUDA")
    size = dtype.itemsize
    strides = tuple([stride * size for stride in tensor.stride()])
    spec = Spec(tuple(tensor.shape), strides, dtype, False, f"cuda:{tensor.get_device()}")
    return Array(tensor, spec, "torch")


def export(array: Array, kind: Kind) -> Any:
    """Hand a result that we allocated to a caller who uses the library `kind`."""
    if not array.on_host:
        return array.handle
    if kind != "torch":
        return array.numpy() if array.spec.shape else array.numpy()[()]
    return tensor_of(array.handle, array.spec.dtype)


class _TensorMemory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """The bytes from a tensor's first element on, as a buffer that keeps the tensor alive."""

    tensor: Any


def tensor_values(torch: Any, tensor: Any, address: int | None = None) -> NDArray[Any]:
    """A CPU tensor's memory, until it is resized. NumPy carries the bits of bfloat16 as integers.

    `Tensor.numpy` would forbid resizing for good. Like it, this raises TypeError or RuntimeError for a tensor
    that is not plain strided memory. `address` is that of the first element.
    """
    carrier = _read_dtype(tensor.dtype, "tensor")[0].carrier
    if tensor.is_neg() or tensor.is_conj():
        raise RuntimeError("the tensor is a lazily negated or conjugated view")
    if type(tensor) is not torch.Tensor:
        tensor = tensor.detach()  # a subclass may only stand for the tensor that has the memory
    address = address or tensor.data_ptr()
    if not address:
        if tensor.numel():
            raise TypeError(f"this {type(tensor).__name__} has no storage; pass a plain tensor")
        return np.empty(tensor.shape, carrier)
    memory = _TensorMemory.from_address(address)
    memory.tensor = tensor
    if tensor.is_contiguous():
        return np.ndarray(tensor.shape, carrier, memory)
    size = carrier.itemsize
    return np.ndarray(tensor.shape, carrier, memory, 0, [stride * size for stride in tensor.stride()])


def new_tensor_values(shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    """A result in torch's own memory, which `tensor_of` hands over as a tensor that can be resized."""
    torch = sys.modules["torch"]
    tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), device="cpu")
    memory = _TensorMemory.from_address(tensor.data_ptr() or 1)  # an empty tensor has no address
    memory.tensor = tensor
    return np.ndarray(shape, dtype.carrier, memory)


def tensor_of(values: NDArray[Any], dtype: DType) -> Any:
    """A result as a tensor that owns its memory: a copy, unless it came from `new_tensor_values`."""
    if type(values.base) is not _TensorMemory:
        source, values = values, new_tensor_values(values.shape, dtype)
        values[...] = source.view(dtype.carrier)
    return values.base.tensor  # type: ignore[union-attr]


def note_written(out: Any) -> None:
    """Tell autograd, which could not otherwise notice that a tensor it has saved has changed."""
    torch = None if type(out) is np.ndarray else sys.modules.get("torch")
    if torch is not None and isinstance(out, torch.Tensor):
        torch.autograd.graph.increment_version(out)


def native_copy(values: NDArray[Any]) -> NDArray[Any]:
    """A dense copy in this machine's byte order."""
    return values.astype(values.dtype.newbyteorder("="), order="C")


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """The byte strides of a C-contiguous array."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size or 1
    return tuple(reversed(strides))


def compact(values: NDArray[Any]) -> NDArray[Any]:
    """Undo broadcasting: a view in which each axis of stride zero has size one."""
    return values[(*(slice(None) if stride else slice(1) for stride in values.strides), ...)]
