"""Finding the OpenMP runtime whose threads torch uses."""

from __future__ import annotations

import ctypes
import functools
import os
import sys


@functools.cache
def torch_entries() -> tuple[int, int] | None:
    """The addresses of GOMP_parallel and omp_get_thread_num as torch's operators call them.

    Several wheels each bundle a runtime, so a file's name does not tell which is torch's. The symbols do, and
    the GNU, LLVM and Intel runtimes all have these two. None if torch is not loaded or has no OpenMP.
    """
    if sys.platform != "linux":
        return None
    try:
        torch = ctypes.CDLL("libtorch_cpu.so", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    if not hasattr(torch, "GOMP_parallel"):
        return None
    # The loader prefers a global symbol, such as one from LD_PRELOAD, to that of a library's own dependency.
    process = ctypes.CDLL(None)
    scope = process if hasattr(process, "GOMP_parallel") else torch
    parallel, thread = (
        ctypes.cast(function, ctypes.c_void_p).value or 0
        for function in (scope.GOMP_parallel, scope.omp_get_thread_num)
    )
    return parallel, thread
