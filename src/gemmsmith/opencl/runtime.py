"""One device in one context: its programs, its memory, and launching steps on a queue."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from ..core.errors import KernelError, UnsupportedError
from ..core.folders import cache_folder, make_private
from ..core.sizes import ceil_div
from .preparation import Scratch, Steps
from .profile import Profile
from .step import Step

Place = tuple[Any, int]  # a buffer or an image, and an offset in bytes
_QUEUES_KEPT = 16
_LARGEST_NUMBER = 2**31 - 2**20  # leaves room for an index to run a few tiles past the end
_IDLE_SHARE = 16  # freed results are kept for reuse up to this fraction of the device's memory


class Launch(NamedTuple):
    kernel: cl.Kernel
    memories: tuple[str, ...]
    head: Struct
    tail: bytes
    grids: tuple[tuple[int, tuple[int]], ...]  # the first group and the global size of each enqueue
    group: tuple[int]


class Routine(NamedTuple):
    """Compiled `Steps`."""

    launches: tuple[Launch, ...]
    scratch: Mapping[str, Scratch]


class _Lane:
    """What belongs to one queue. Work on it runs in order, so the same memory can serve every call."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.ordered = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.pool = MemoryPool(ImmediateAllocator(queue))
        self.scratch: dict[tuple[str, bool], tuple[int, Any]] = {}
        self.last: list[cl.Event] = []  # stands in for the order that an out-of-order queue lacks


class Runtime:
    def __init__(self, context: cl.Context, device: cl.Device, profile: Profile) -> None:
        self.context, self.device, self.profile = context, device, profile
        self.queue = cl.CommandQueue(context, device)
        self._idle_limit = device.global_mem_size // _IDLE_SHARE
        self._kernels: dict[str, cl.Kernel] = {}
        self._lanes: dict[cl.CommandQueue, _Lane] = {}
        # A kernel's arguments and a queue's scratch are shared state, from the first step to the last.
        self._lock = threading.Lock()
        self._process = os.getpid()

    def compile(self, make: Callable[[Profile], Steps]) -> Routine:
        """Only a built kernel knows its largest work-group. Passes are made again with smaller ones."""
        self.check_process()
        while True:
            steps = make(self.profile)
            for name, (nbytes, _) in steps.scratch.items():
                self.check_size(nbytes, f"the working copy {name!r}")
            kernels = [self._kernel(step) for step in steps.steps]
            for step, kernel in zip(steps.steps, kernels, strict=True):
                most = self.largest_group(kernel)
                if step.items > most:
                    if "M0" in step.defines or not most:
                        raise KernelError(
                            f"{self.device.name.strip()} runs this {step.entry} kernel in groups of {most} "
                            f"work items, not {step.items}; `gemmsmith tune` finds kernels that fit it"
                        )
                    self.profile = replace(self.profile, pass_items=most)
                    break
            else:
                return Routine(tuple(map(self._launch, steps.steps, kernels)), steps.scratch)

    def largest_group(self, kernel: cl.Kernel) -> int:
        if self.profile.compute_capability > (0, 0):
            return self.profile.largest_group  # NVIDIA's driver answers 256 of kernels that run with more
        return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device))

    def _launch(self, step: Step, kernel: cl.Kernel) -> Launch:
        if max(step.numbers.values()) > _LARGEST_NUMBER or step.groups >= 2**32:
            raise UnsupportedError(
                f"OpenCL kernels take sizes up to {_LARGEST_NUMBER:,} and up to 2³² tiles; split the product"
            )
        most = max(self.profile.largest_grid // step.items, 1)
        grids = (
            (first, (min(most, step.groups - first) * step.items,)) for first in range(0, step.groups, most)
        )
        memories = tuple(matrix.memory for matrix in step.operands.values())
        return Launch(kernel, memories, *step.arguments(), tuple(grids), (step.items,))

    def _kernel(self, step: Step) -> cl.Kernel:
        source = step.source(self.profile)
        if source not in self._kernels:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA logs a note on every kernel
                kernel = cl.Kernel(self._build(source), step.entry)
            # Left to find out that the last argument is bytes, pyopencl takes 10 µs at every call.
            kernel.set_scalar_arg_dtypes([*[None] * len(step.operands), np.dtype("V8")])
            self._kernels[source] = kernel
        return self._kernels[source]

    def _build(self, source: str) -> Any:
        folder = cache_folder("opencl")
        cache: Any = str(folder) if folder and make_private(folder) else False
        try:
            return cl.Program(self.context, source).build(
                f"-w -cl-std={self.profile.language}", [self.device], cache
            )
        except cl.Error as error:
            raise KernelError(f"{self.device.name.strip()} could not build a kernel: {error}") from error

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise UnsupportedError("OpenCL does not survive fork; start worker processes with 'spawn'")

    def check_size(self, nbytes: int, what: str) -> None:
        if nbytes > self.profile.largest_buffer:
            raise UnsupportedError(
                f"{what} needs {nbytes:,} bytes, but {self.device.name.strip()} allows "
                f"{self.profile.largest_buffer:,} in one buffer; split the product, or use device='cpu'"
            )

    def allocate(self, need: Scratch) -> Any:
        """A buffer or an image of its own."""
        if not need.image:
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(need.nbytes, 16))
        assert self.profile.image_size is not None
        texels, width = max(need.nbytes // 16, 1), self.profile.image_size[0]
        texel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT32)
        shape = (min(texels, width), ceil_div(texels, width))
        return cl.create_image(self.context, cl.mem_flags.READ_WRITE, texel, shape)

    def allocate_result(self, queue: cl.CommandQueue, nbytes: int) -> Any:
        """A buffer that returns to the queue's pool when dropped, since drivers allocate and free slowly."""
        self.check_process()
        lane = self._lane(queue)
        if not lane.ordered:
            return self.allocate(Scratch(nbytes))
        if lane.pool.managed_bytes - lane.pool.active_bytes > self._idle_limit + nbytes:
            lane.pool.free_held()
        # The pool rounds sizes up, which must not take them past the device's limit.
        fits = 2 * nbytes <= self.profile.largest_buffer
        return lane.pool.allocate(nbytes) if fits else self.allocate(Scratch(nbytes))

    def _lane(self, queue: cl.CommandQueue) -> _Lane:
        lane = self._lanes.get(queue)
        if lane is None:
            if len(self._lanes) >= _QUEUES_KEPT:
                self._lanes.clear()
            lane = self._lanes[queue] = _Lane(queue)
        return lane

    def run(
        self, routine: Routine, queue: cl.CommandQueue, places: dict[str, Place], after: Sequence[cl.Event]
    ) -> Sequence[cl.Event]:
        """Enqueue a routine, with the queue's scratch for what `places` lacks. Gives its last events."""
        self.check_process()
        with self._lock:
            lane = self._lane(queue)
            for name, need in routine.scratch.items():
                if name not in places:
                    places[name] = (self._scratch(lane, name, need), 0)
            waits = [*after, *lane.last]
            for launch in routine.launches:
                memories, offsets = zip(*[places[name] for name in launch.memories], strict=True)
                for first, size in launch.grids:
                    launch.kernel.set_args(*memories, launch.head.pack(first, *offsets) + launch.tail)
                    done = self._enqueue(queue, launch, size, waits)
                    waits = [] if lane.ordered else [done]
                    after = [done]
            lane.last = [] if lane.ordered else list(after)
        return after

    def _enqueue(
        self, queue: cl.CommandQueue, launch: Launch, size: tuple[int], waits: list[cl.Event]
    ) -> cl.Event:
        try:
            return cl.enqueue_nd_range_kernel(queue, launch.kernel, size, launch.group, None, waits)
        except cl.Error as error:
            out_of_memory = error.code == cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
            raise (UnsupportedError if out_of_memory else KernelError)(
                f"{self.device.name.strip()} could not start the {launch.kernel.function_name} kernel "
                f"({error}); free some of its memory, or run `gemmsmith tune` to find kernels that fit it"
            ) from error

    def _scratch(self, lane: _Lane, name: str, need: Scratch) -> Any:
        held, memory = lane.scratch.get((name, need.image), (-1, None))
        if held < need.nbytes:
            memory = self.allocate(need)
            lane.scratch[name, need.image] = need.nbytes, memory
        return memory
