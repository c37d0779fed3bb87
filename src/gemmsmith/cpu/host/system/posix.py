"""What Linux and macOS share."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import time

from ...compiler.ir import I32, I64, PTR, VOID, Function, Value, call, constant, select, stack, when
from .base import Calls, System

HUGE_PAGE = 2 << 20


class PosixCalls(Calls):
    def now(self) -> Value:
        reading = stack(16)
        call("clock_gettime", I32, constant(I32, time.CLOCK_MONOTONIC), reading)
        nanoseconds: Value = reading.load(I64) * 1_000_000_000 + (reading + 8).load(I64)
        return nanoseconds

    def yield_core(self) -> None:
        call("sched_yield", I32)

    def allocate(self, size: int) -> Value:
        place = stack(8)
        error = call("posix_memalign", I32, place, constant(I64, HUGE_PAGE), constant(I64, size))
        return select(error == 0, place.load(PTR), constant(PTR, 0))

    def free(self, memory: Value) -> None:
        call("free", VOID, memory)

    def thread_value(self, key: Value) -> Value:
        return call("pthread_getspecific", PTR, key)

    def set_thread_value(self, key: Value, pointer: Value) -> None:
        call("pthread_setspecific", I32, key, pointer)

    def start_thread(self, function: Function, argument: Value, affinity: Value) -> Value:
        handle = stack(8)
        started: Value = (
            call("pthread_create", I32, handle, constant(PTR, 0), function.address, argument) == 0
        )
        with when(started):
            self._set_affinity(handle.load(PTR), affinity)
            call("pthread_detach", I32, handle.load(PTR))
        return started

    def _set_affinity(self, thread: Value, mask: Value) -> None:
        """Where the system has such a thing."""

    def initialise(self, lock: Value, condition: Value) -> None:
        call("pthread_mutex_init", I32, lock, constant(PTR, 0))
        call("pthread_cond_init", I32, condition, constant(PTR, 0))

    def lock(self, lock: Value) -> None:
        call("pthread_mutex_lock", I32, lock)

    def unlock(self, lock: Value) -> None:
        call("pthread_mutex_unlock", I32, lock)

    def wait(self, condition: Value, lock: Value) -> None:
        call("pthread_cond_wait", I32, condition, lock)

    def signal(self, condition: Value) -> None:
        call("pthread_cond_signal", I32, condition)


class Posix(System):
    calls = PosixCalls()

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)

    def private_pages(self, size: int, alignment: int) -> mmap.mmap:
        return mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def release_pages(self, pages: mmap.mmap, start: int, size: int) -> None:
        with contextlib.suppress(OSError):  # they are locked
            pages.madvise(mmap.MADV_DONTNEED, start, size)

    def forbid_access(self, address: int, size: int) -> None:
        if self._libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), 0):
            raise OSError(ctypes.get_errno(), "cannot protect a guard page")

    def thread_key(self, destructor: int) -> int:
        key = ctypes.c_uint64(0)
        if self._libc.pthread_key_create(ctypes.byref(key), ctypes.c_void_p(destructor)):
            raise MemoryError("the process has no thread-local keys left")
        return key.value

    def set_paused(self, process: int, paused: bool) -> None:
        os.kill(process, signal.SIGSTOP if paused else signal.SIGCONT)
