"""pyopencl arrays: making them, finding their bytes, and their order among queues."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import NDArray
from pyopencl.tools import PooledBuffer

from ..core.arrays import Array, Spec, dense_strides, reach
from ..core.geometry import Access, Walk
from .preparation import Scratch, Steps
from .runtime import Place, Runtime
from .step import Matrix


def queue_of(runtime: Runtime, *arrays: Array | None) -> cl.CommandQueue:
    """The queue of the first array that has one."""
    for array in arrays:
        if array is not None and array.handle.queue is not None:
            queue: cl.CommandQueue = array.handle.queue
            return queue
    return runtime.queue


def place_of(array: Array, name: str) -> Place:
    handle = array.handle
    if handle.offset % array.spec.dtype.itemsize:
        raise ValueError(
            f"{name} starts at byte {handle.offset} of its buffer, "
            f"which is not aligned to {array.spec.dtype}; copy it first"
        )
    return handle.base_data, handle.offset


def readable(spec: Spec) -> bool:
    """Whether kernels can address the elements."""
    return not spec.swapped and all(stride % spec.dtype.itemsize == 0 for stride in spec.strides)


def events_of(arrays: Iterable[Array]) -> list[cl.Event]:
    return [event for array in arrays for event in array.handle.events]


def record(
    events: Sequence[cl.Event], queue: cl.CommandQueue, written: Array | None, read: Iterable[Array]
) -> None:
    """Note that work ending in `events`, which waited for all these arrays' own, has been enqueued."""
    if written is not None:
        written.handle.events[:] = events  # add_event would now and then make the host wait
    for array in read:
        # Pooled memory is reused by its own queue as soon as it is dropped, so that queue must wait for us.
        other = array.handle.queue
        if (
            other is not queue
            and isinstance(array.handle.base_data, PooledBuffer)
            and other not in (None, queue)
        ):
            queue.flush()
            cl.enqueue_barrier(other, wait_for=events)


def _wrap(runtime: Runtime, spec: Spec, queue: cl.CommandQueue, data: Any) -> Array:
    shape, dtype = spec.shape, spec.dtype
    strides = dense_strides(shape, dtype.itemsize)
    # The checks that `_fast` skips take longer than all the rest of a call.
    known: dict[str, Any] = {
        "_fast": True,
        "_size": math.prod(shape),
        "_context": runtime.context,
        "_queue": queue,
    }
    handle = cl.array.Array(None, shape, dtype.numpy, data=data, strides=strides, **known)
    place = (runtime.context, runtime.device)
    return Array(handle, Spec(shape, strides, dtype, False, "opencl", place), "pyopencl")


def empty(runtime: Runtime, spec: Spec, like: Array | None) -> Array:
    nbytes = math.prod(spec.shape) * spec.dtype.itemsize
    runtime.check_size(nbytes, f"an array of shape {spec.shape}")
    queue = queue_of(runtime, like)
    allocator = like and like.handle.allocator
    data = None if not nbytes else allocator(nbytes) if allocator else runtime.allocate_result(queue, nbytes)
    return _wrap(runtime, spec, queue, data)


def upload_bytes(runtime: Runtime, values: NDArray[Any]) -> cl.Buffer:
    """A buffer that is ready at once, for any queue."""
    runtime.check_process()
    if not values.size:
        buffer: cl.Buffer = runtime.allocate(Scratch(0))
        return buffer
    dense = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
    return cl.Buffer(runtime.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=dense)


def upload(runtime: Runtime, array: Array, like: Array | None) -> Array:
    runtime.check_size(array.handle.nbytes, f"an array of shape {array.spec.shape}")
    return _wrap(runtime, array.spec, queue_of(runtime, like), upload_bytes(runtime, array.handle))


def duplicate(runtime: Runtime, array: Array, like: Array | None) -> Array:
    """A dense copy of an array on the device, whatever its strides."""
    spec, queue = array.spec, queue_of(runtime, like, array)
    copy = empty(runtime, spec, like or array)
    if 0 in spec.shape:
        return copy
    axes = list(zip(spec.shape, spec.strides, strict=True))
    rows, length = math.prod(spec.shape[:-1]), math.prod(spec.shape[-1:])
    source = Matrix("source", spec.dtype, Access(Walk.over(axes[:-1]), Walk.over(axes[-1:])))
    routine = runtime.compile(lambda profile: Steps(profile).copy(source, rows, length, spec.swapped))
    places = {"source": (array.handle.base_data, array.handle.offset), "target": place_of(copy, "copy")}
    record(runtime.run(routine, queue, places, events_of([array])), queue, copy, [array])
    return copy


def overlaps(first: Array, second: Array) -> bool:
    if 0 in first.spec.shape or 0 in second.spec.shape:
        return False
    (first_root, first_start), (second_root, second_start) = _root(first), _root(second)
    if first_root != second_root:
        return False
    (first_low, first_high), (second_low, second_high) = (
        reach(spec.shape, spec.strides, spec.dtype.itemsize) for spec in (first.spec, second.spec)
    )
    distance = second_start - first_start
    return first_low < distance + second_high and distance + second_low < first_high


def _root(array: Array) -> tuple[int, int]:
    """The allocation that an array lies in, and where in it the array starts."""
    memory, start = array.handle.base_data, array.handle.offset
    if hasattr(memory, "svm_ptr"):
        return 0, memory.svm_ptr + start
    parent = memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    if parent is None:
        return memory.int_ptr, start
    return parent.int_ptr, memory.get_info(cl.mem_info.OFFSET) + start
