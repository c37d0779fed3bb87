"""A launch's arguments in the form that the driver takes. Only addresses change from call to call."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

from ..core.images import window_corners
from . import driver
from .compiler import Binary
from .launch import Descriptor, Integer, Pointer, Real, leaves

_MAP_BYTES = 128  # the size of a CUtensorMap, and an alignment that suits it
# Triton reports the element types of the device's instruction, three of which the driver numbers otherwise.
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


class _TensorMap:
    def __init__(self, descriptor: Descriptor, encoding: Mapping[str, Any]) -> None:
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.place = -(-ctypes.addressof(self._memory) // _MAP_BYTES) * _MAP_BYTES
        self._address = c_void_p()
        rank = len(descriptor.shape)
        strides = [stride * descriptor.dtype.itemsize for stride in descriptor.strides[:-1]]
        *planes, lines, line = encoding["block_size"]
        box = [*planes, descriptor.lines or lines, line]
        self._encode = driver.library().cuTensorMapEncodeTiled
        extent: tuple[Any, ...] = (c_uint32 * rank)(*reversed(box)), (c_uint32 * rank)(*[1] * rank)
        if window := descriptor.window:
            self._encode = driver.library().cuTensorMapEncodeIm2col
            corners = (
                (c_int32 * 2)(*reversed(corner)) for corner in window_corners(window, descriptor.shape)
            )
            extent = (*corners, box[3], box[2], (c_uint32 * rank)(1, *reversed(window.stride), 1))
        self._arguments = (
            c_void_p(self.place),
            _DRIVER_TYPES.get(encoding["elem_type"], encoding["elem_type"]),
            rank,
            self._address,
            (c_uint64 * rank)(*reversed(descriptor.shape)),
            (c_uint64 * rank)(*reversed(strides)),
            *extent,
            _NO_INTERLEAVE,
            encoding["swizzle"],
            _PROMOTE_128_BYTES,
            _FILL_WITH_ZEROS,
        )

    def _point_at(self, address: int) -> None:
        if address != self._address.value:
            self._address.value = address
            if status := self._encode(*self._arguments):
                self._address.value = None
                raise driver.failure(self._encode.__name__, status)

    value = property(fset=_point_at)  # so that it is set just as a pointer is


class Parameters:
    """Not for several threads at once."""

    def __init__(self, arguments: tuple[Any, ...], binary: Binary) -> None:
        self._values: list[Any] = []
        self._moving: list[tuple[Any, str, int]] = []
        encodings = iter(binary.descriptors)
        for _, leaf in leaves(arguments):
            match leaf:
                case Pointer(buffer, offset):
                    self._values.append(c_uint64())
                    self._moving.append((self._values[-1], buffer, offset))
                case Descriptor(buffer, offset, _, shape, strides):
                    tensor_map = _TensorMap(leaf, next(encodings))
                    self._values += [tensor_map, *map(c_int32, shape), *map(c_int64, strides)]
                    self._moving.append((tensor_map, buffer, offset))
                case Integer(value, wide):
                    self._values.append(c_int64(value) if wide else c_int32(value))
                case Real(real):
                    self._values.append(c_float(real))
        self._values += [c_uint64() for _ in range(binary.parameters - len(self._values))]
        places = [
            value.place if isinstance(value, _TensorMap) else ctypes.addressof(value)
            for value in self._values
        ]
        self._table = (c_void_p * binary.parameters)(*places)

    def bind(self, addresses: Mapping[str, int]) -> Any:
        for cell, buffer, offset in self._moving:
            cell.value = addresses[buffer] + offset
        return self._table
