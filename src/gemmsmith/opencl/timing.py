"""Timing work on the device with its own clock."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import pyopencl as cl

from ..core.tuning import Timer

_MOST_CALLS = 128  # a driver makes the host wait once its queue holds too many
_BALLAST = 1 << 28  # bytes; far past any cache
_LONGEST_ENQUEUE = 2e-4  # seconds; a call that takes the host longer has been waiting for the device


class Stopwatch:
    """Times calls that run back to back on `queue`, so that the gaps between launches count.

    Profiling slows every launch, so `queue` is an ordinary one. The clock is read on a second queue, before
    the first call may start and after the last has ended; the error is therefore always against the calls.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue, context, device = queue, queue.context, queue.device
        self._clock = cl.CommandQueue(context, device, cl.command_queue_properties.PROFILING_ENABLE)
        self._size = min(_BALLAST, device.max_mem_alloc_size // 4, device.global_mem_size // 64) // 16 * 16
        self._buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, self._size) for _ in range(2)]
        for buffer in self._buffers:
            cl.enqueue_fill_buffer(self._clock, buffer, b"\x5a" * 16, 0, self._size)
        copies = [self._copy(self._size) for _ in range(5)]
        self._clock.finish()
        self._copy_seconds = min(copy.profile.end - copy.profile.start for copy in copies) * 1e-9

    @property
    def bandwidth(self) -> float:
        """Bytes read and written per second by a large copy."""
        return 2 * self._size / self._copy_seconds

    def _copy(self, size: int, after: Sequence[cl.Event] = ()) -> cl.Event:
        event: cl.Event = cl.enqueue_copy(self._clock, *self._buffers, byte_count=size, wait_for=after)
        self._clock.flush()
        return event

    def record(self, calls: Sequence[Callable[[], object]]) -> Timer:
        for call in calls:
            call()
        return functools.partial(self._seconds, itertools.cycle(calls))

    def _seconds(self, turns: Iterator[Callable[[], object]], duration: float) -> float:
        self.queue.finish()
        start = time.perf_counter()
        next(turns)()
        enqueue = min(time.perf_counter() - start, _LONGEST_ENQUEUE)
        self.queue.finish()
        count = min(math.ceil(duration / (time.perf_counter() - start)), _MOST_CALLS)
        # Copies hold the calls back while the host enqueues them, so that the device never waits for Python.
        *_, before = (self._copy(self._size) for _ in range(math.ceil(count * enqueue / self._copy_seconds)))
        cl.enqueue_barrier(self.queue, [before])
        for call in itertools.islice(turns, count):
            call()
        last = cl.enqueue_marker(self.queue)
        self.queue.flush()
        after = self._copy(16, [last])
        after.wait()
        return (after.profile.end - before.profile.end) * 1e-9 / count
