"""Timing work on the device with its own clock."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence

import pyopencl as cl

Call = Callable[[], cl.Event]  # enqueues some work, and gives the event that ends it
_BALLAST = 1 << 28  # bytes; far past any cache


class Stopwatch:
    """Times calls that run back to back on `queue`, so that the gaps between launches count."""

    MOST_CALLS = 64  # a driver makes the host wait once its queue holds too many

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._clock = cl.CommandQueue(context, device, cl.command_queue_properties.PROFILING_ENABLE)
        import os

        self.queue = self._clock if os.environ.get("X_PROFILED") else cl.CommandQueue(context, device)
        self._size = min(_BALLAST, device.max_mem_alloc_size // 4, device.global_mem_size // 64) // 16 * 16
        self._buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, self._size) for _ in range(2)]
        for buffer in self._buffers:
            cl.enqueue_fill_buffer(self.queue, buffer, b"\x5a" * 16, 0, self._size)
        self._copy_seconds = min(self._time_copy() for _ in range(3))

    @property
    def bandwidth(self) -> float:
        """Bytes read and written per second by a large copy."""
        return 2 * self._size / self._copy_seconds

    def _copy(self) -> cl.Event:
        event: cl.Event = cl.enqueue_copy(self.queue, *self._buffers)
        return event

    def _time_copy(self) -> float:
        self.queue.finish()
        event = cl.enqueue_copy(self._clock, *self._buffers)
        event.wait()
        return (event.profile.end - event.profile.start) * 1e-9

    def _stamp(self, after: cl.Event) -> cl.Event:
        if self.queue is self._clock:
            return after
        self.queue.flush()
        event: cl.Event = cl.enqueue_copy(self._clock, *self._buffers, byte_count=16, wait_for=[after])
        self._clock.flush()
        return event

    def seconds(self, calls: Sequence[Call], duration: float) -> float:
        """The mean time of one call, over about `duration`, taking `calls` in turn. They must be warm."""
        turns = itertools.cycle(calls)
        self.queue.finish()
        start = time.perf_counter()
        next(turns)()
        host = time.perf_counter() - start
        self.queue.finish()
        count = min(math.ceil(duration / (time.perf_counter() - start)), self.MOST_CALLS)
        # Copies hold the queue back while the host fills it, so that the device never waits for Python.
        for _ in range(min(math.ceil(count * min(host, 2e-4) / self._copy_seconds), self.MOST_CALLS)):
            self._copy()
        first = self._stamp(next(turns)())
        for call in itertools.islice(turns, count):
            done = call()
        last = self._stamp(done)
        last.wait()
        return max(last.profile.end - first.profile.end, 1) * 1e-9 / count
