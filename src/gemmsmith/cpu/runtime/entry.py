"""The way in from Python: a compiled built-in function, which costs a tenth of a call through ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from ...core import fork
from ..compiler import jit
from ..compiler.ir import I64, PTR, VOID, Module, Value, Variable, call, constant, give, loop, stack, when
from ..compiler.isa import Isa
from ..gemm.nest import define_task
from ..gemm.records import OPERANDS, Job
from ..host import memory, system
from .pool import AFFINITY_BYTES, POOL_BYTES, Pool, define_run

_METH_O, _METH_FASTCALL = 0x08, 0x80


@dataclass(frozen=True)
class Driver:
    isa: Isa
    data_at: int
    exports: ClassVar[tuple[str, ...]] = ("enter", "address")

    def build(self, module: Module) -> None:
        run = define_run(module, self.isa, define_task(module))
        with module.function("address", PTR, PTR, result=PTR, exported=True) as function:
            give(call("PyLong_FromVoidPtr", PTR, self._data(function.arguments[1])))
        with module.function("enter", PTR, PTR, I64, result=PTR, exported=True) as function:
            holder, arguments, count = function.arguments
            job, operands = Job(self._data(holder)), stack(8 * len(OPERANDS))
            operands.store(constant(I64 * len(OPERANDS), 0))
            with loop(0, count) as index:
                argument = (arguments + index * 8).load(PTR)
                with when(argument != job.none):
                    (operands + index * 8).store(self._data(argument))
            first, stop = Variable(0), Variable(job.tasks)
            limits = (operands + 8 * OPERANDS.index("task_range")).load(PTR)
            with when(limits != 0):
                first.set(limits.load(I64))
                stop.set((limits + 8).load(I64))
            interpreter = Variable(constant(PTR, 0))
            with when(job.releases_gil != 0):
                interpreter.set(call("PyEval_SaveThread", PTR))
            succeeded = run(job.address, operands, first.value, stop.value)
            with when(job.releases_gil != 0):
                call("PyEval_RestoreThread", VOID, interpreter.value)
            with when(succeeded == 0):
                give(call("PyErr_NoMemory", PTR))
            call("Py_IncRef", VOID, job.none)
            give(job.none)

    def _data(self, array: Value) -> Value:
        data: Value = (array + self.data_at).load(PTR)
        return data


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
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", system.libc()))
    address: int | None = allocate(size + 128, 1)
    if address is None:
        raise MemoryError
    return address + -address % 128


class Runtime:
    """The compiled driver and the process's pool."""

    def __init__(self, isa: Isa) -> None:
        code = jit.load(Driver(isa, memory.data_offset()))
        self._enter = self._define(code["enter"], _METH_FASTCALL)
        self.address_of: Callable[[NDArray[Any]], int] = _new_function(
            self._define(code["address"], _METH_O), None, None
        )
        self.pool = _immortal(POOL_BYTES)
        libc = system.libc()
        if libc.pthread_key_create(
            ctypes.c_void_p(self.pool + Pool.members["scratch_key"].offset), libc.free
        ):
            raise MemoryError("the process has no thread-local keys left")
        fork.in_child(self._forget_workers)

    def bind(self, job: NDArray[Any]) -> Callable[..., None]:
        """A function that runs `job` on `OPERANDS`, trusting each to be the ndarray that was planned for."""
        function: Callable[..., None] = _new_function(self._enter, job, None)
        return function

    def expect_threads(self, count: int) -> None:
        """Call when planning for `count` threads, so that new workers do not inherit a narrowed affinity."""
        if count > ctypes.c_int64.from_address(self.pool + Pool.members["workers"].offset).value + 1:
            mask = system.worker_affinity()[:AFFINITY_BYTES].ljust(AFFINITY_BYTES, b"\0")
            ctypes.memmove(self.pool + POOL_BYTES - AFFINITY_BYTES, mask, AFFINITY_BYTES)

    def _forget_workers(self) -> None:
        start = Pool.members["busy"].offset
        ctypes.memset(self.pool + start, 0, POOL_BYTES - AFFINITY_BYTES - start)

    @staticmethod
    def _define(code: int, flags: int) -> int:
        address = _immortal(ctypes.sizeof(_MethodDefinition))
        definition = _MethodDefinition.from_address(address)
        definition.name, definition.code, definition.flags = b"gemmsmith", code, flags
        return address


@functools.cache
def runtime(isa: Isa) -> Runtime:
    return Runtime(isa)
