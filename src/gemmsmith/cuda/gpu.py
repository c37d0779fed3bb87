"""One card at work: loading kernels, launching them, and moving bytes."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..core.errors import KernelError, UnsupportedError
from . import driver
from .cards import HOPPER, Card
from .compiler import Binary, Variant, build, variant_of
from .launch import Launch
from .parameters import Parameters

Runner = Callable[[Mapping[str, int], int], None]
"""Enqueues kernels, given the address of each buffer and a stream."""

_MOST_PROGRAMS = 2**31 - 1
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


_OVERLAP = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))


class _Function(NamedTuple):
    handle: c_void_p
    binary: Binary


class Gpu:
    """It works in the card's primary context, which torch and CuPy share."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.driver_version = str(driver.ask("cuDriverGetVersion", c_int).value)
        handle = driver.ask("cuDeviceGet", c_int, card.ordinal)
        self._context = driver.ask("cuDevicePrimaryCtxRetain", c_void_p, handle)
        self._functions: dict[Variant, _Function] = {}

    def load(self, launches: Sequence[Launch]) -> Runner:
        """Compile all of `launches`, so that none runs unless all can."""
        steps = [self._prepare(launch) for launch in launches]
        library, lock, current = driver.library(), threading.Lock(), c_void_p()
        get_context, enqueue = library.cuCtxGetCurrent, library.cuLaunchKernelEx
        ours, answer = self._context.value, byref(current)

        def enqueue_all(addresses: Mapping[str, int], stream: int) -> None:
            for function, configuration, reference, parameters in steps:
                configuration.stream = stream
                if status := enqueue(reference, function, parameters.bind(addresses), None):
                    raise driver.failure("cuLaunchKernelEx", status)

        def run(addresses: Mapping[str, int], stream: int) -> None:
            with lock:
                get_context(answer)
                if current.value == ours:
                    enqueue_all(addresses, stream)
                else:
                    with self._as_current():
                        enqueue_all(addresses, stream)

        return run

    def upload(self, address: int, values: NDArray[Any], stream: int) -> None:
        """Copy a dense array, and wait, after which any stream may read it."""
        with self._as_current():
            source, size = c_void_p(values.ctypes.data), ctypes.c_size_t(values.nbytes)
            driver.call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, size, c_void_p(stream))
        self.wait(stream)

    def wait(self, stream: int) -> None:
        with self._as_current():
            driver.call("cuStreamSynchronize", c_void_p(stream))

    def is_capturing(self, stream: int) -> bool:
        """Whether work on `stream` is being recorded into a graph. The default stream's never is."""
        status = c_int()
        return bool(
            stream and not driver.library().cuStreamIsCapturing(c_void_p(stream), byref(status)) and status
        )

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            driver.ask("cuCtxPopCurrent_v2", c_void_p)

    def _prepare(self, launch: Launch) -> tuple[c_void_p, _Configuration, Any, Parameters]:
        if launch.programs > _MOST_PROGRAMS:
            raise UnsupportedError(
                f"this product has {launch.programs:,} tiles, more than one launch holds; split it"
            )
        variant = variant_of(launch, self.card.capability)
        if variant not in self._functions:
            self._functions[variant] = self._load_function(build_to_fit(variant, self.card))
        handle, binary = self._functions[variant]
        configuration = _Configuration(
            grid=(launch.programs, 1, 1),
            block=(binary.threads, 1, 1),
            shared_bytes=binary.shared_bytes,
            attributes=ctypes.pointer(_OVERLAP),
            attribute_count=int(self.card.capability >= HOPPER),
        )
        return handle, configuration, byref(configuration), Parameters(launch.arguments, binary)

    def _load_function(self, binary: Binary) -> _Function:
        with self._as_current():
            module = driver.ask("cuModuleLoadData", c_void_p, binary.code)
            handle = driver.ask("cuModuleGetFunction", c_void_p, module, binary.name.encode())
            driver.call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes)
        return _Function(handle, binary)


def build_to_fit(variant: Variant, card: Card) -> Binary:
    """Casts and wide results take shared memory too, so a variant may have to give up pipeline stages."""
    for stages in range(variant.stages, 0, -1):
        binary = build(variant._replace(stages=stages))
        if binary.shared_bytes <= card.shared_bytes:
            return binary
    raise KernelError(f"this kernel needs more shared memory than {card.name} has; name a smaller tile")
