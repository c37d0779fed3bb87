"""The way in from Python: compiled built-in functions, which cost a tenth of a call through ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from ...core import fork
from ..compiler import jit
from ..compiler.isa import Isa
from ..host import system
from ..host.system.base import AFFINITY_BYTES
from .driver import Driver
from .ndarrays import check_layout
from .pool import POOL_BYTES, Pool

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _immortal(size: int) -> int:
    """Zeroed memory that is never freed, because native threads and live functions may outlast Python's."""
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
        ("PyMem_RawCalloc", ctypes.pythonapi)
    )
    address: int | None = allocate(size + 128, 1)
    if address is None:
        raise MemoryError
    return address + -address % 128


class Runtime:
    """The compiled driver and the process's pool."""

    def __init__(self, isa: Isa) -> None:
        check_layout()
        code = jit.load(Driver(isa))
        self._enter = self._define(code["enter"])
        self.classify: Callable[..., int] = _new_function(self._define(code["classify"]), None, None)
        self.pool = _immortal(POOL_BYTES)
        scratch_key = ctypes.c_uint64.from_address(self.pool + Pool.members["scratch_key"].offset)
        scratch_key.value = system.running().thread_key(code["free_scratch"])
        fork.in_child(self._forget_workers)

    def function_of(self, frame: NDArray[Any]) -> Callable[..., Any]:
        """`Driver`'s `enter` for one frame, which it keeps alive."""
        function: Callable[..., Any] = _new_function(self._enter, frame, None)
        return function

    def expect_threads(self, count: int) -> None:
        """Call when planning for `count` threads, so that new workers do not inherit a narrowed affinity."""
        if count > ctypes.c_int64.from_address(self.pool + Pool.members["workers"].offset).value + 1:
            mask = system.running().worker_affinity().ljust(AFFINITY_BYTES, b"\0")
            ctypes.memmove(self.pool + POOL_BYTES - AFFINITY_BYTES, mask, AFFINITY_BYTES)

    def _forget_workers(self) -> None:
        start = Pool.members["busy"].offset
        ctypes.memset(self.pool + start, 0, POOL_BYTES - AFFINITY_BYTES - start)

    @staticmethod
    def _define(code: int) -> int:
        address = _immortal(ctypes.sizeof(_MethodDefinition))
        definition = _MethodDefinition.from_address(address)
        definition.name, definition.code, definition.flags = b"gemmsmith", code, _METH_FASTCALL
        return address


@functools.cache
def runtime(isa: Isa) -> Runtime:
    return Runtime(isa)
