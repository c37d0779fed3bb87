"""The estimate: what a region of the result costs one thread, in cycles of a nominal 3 GHz core.

It need only rank kernels and splits. The constants were fitted on Zen 3, Zen 4 and Emerald Rapids.
"""

from __future__ import annotations

import math

from ...core.problem import Problem
from ...core.sizes import ceil_div, round_up
from ..host.machine import Cpu
from ..host.memory import CACHE_LINE, PAGE
from .blocking import Blocking
from .route import placement_of_a, placement_of_b

CLOCK = 3e9

# Bytes per cycle that one core draws from each level, and that all cores draw from memory together.
_L2_RATE, _MEMORY_RATE, _SHARED_MEMORY_RATE = 28.0, 6.0, 40.0
_NEAR_L3_RATE, _FAR_L3_RATE = 18.0, 7.5
_TASK, _STRIP, _TILE = 150, 50, 25
_UNIT_TASK, _UNIT_STRIP, _UNIT_ROW = 500, 60, 20  # more, for a matrix unit
_SHALLOW_TASK, _SHALLOW_TILE = 1000, 8  # the first leaves small products to code that is already compiled
_FEW_ROWS, _DECODED_ROWS = 64, 8
# Where cores share a row of the result, their prefetchers take each other's lines. A longer K hides that.
_SHARED_ROW, _SHALLOW = 120, 192
_SPLITTING = 0.2  # cycles to cut an element of A into pieces
_PACKING = {"rows": 3.5, "columns": 4.5, "strided": 14.0}  # cycles per 32 bytes of an unpacked B
# Cycles per element of an A whose rows are not contiguous.
_GATHERING = {"columns": 0.5, "strided": 1.2, "ordered": 1.5}


def byte_rate(cpu: Cpu, size: float, threads: int) -> float:
    """Bytes per cycle that each thread draws, when together they pass over `size` bytes at every call."""
    if size <= threads * cpu.caches.l2:
        return _L2_RATE * (2 if size <= cpu.caches.l1 else 1)
    if size <= cpu.caches.l3:
        return _NEAR_L3_RATE if cpu.is_zen or cpu.caches.l2 < 1 << 20 else _FAR_L3_RATE
    return min(_MEMORY_RATE, _SHARED_MEMORY_RATE / threads)


def slices_stay_in_l2(problem: Problem, columns: int, l2: int) -> bool:
    """Whether so many columns of an unpacked B do. Rows a round stride apart share few cache sets."""
    run = columns * problem.b.dtype.itemsize
    spread = math.gcd(problem.b.access.rows.stride, PAGE) if problem.b.contiguous else 0
    return problem.k * max(run if columns == problem.n else 1.5 * run, spread) <= 0.75 * l2


class Cost:
    def __init__(self, blocking: Blocking) -> None:
        self._blocking, self._problem, self._kernel = blocking, blocking.problem, blocking.kernel
        self._route, self._multiplier = blocking.route, blocking.route.multiplier
        self._l2 = blocking.caches.l2
        self._l3_rate = _NEAR_L3_RATE if blocking.near_l3 else _FAR_L3_RATE

    def of_region(self, rows: int, columns: int, threads: int) -> float:
        """The pipes and the memory work at once, though not perfectly."""
        blocking, problem, kernel = self._blocking, self._problem, self._kernel
        strips = ceil_div(rows, blocking.strip_rows)
        weights = problem.k * round_up(columns, kernel.layout.width)
        b_bytes = weights * (kernel.layout.element.bits / 8 if problem.packed else problem.b.dtype.itemsize)
        fetching = b_bytes / self._rate_of_b(b_bytes, columns, threads)
        busy = self.multiplying(rows, columns) + self._around_the_kernel(rows, columns)
        calls = strips * blocking.blocks * ceil_div(columns, blocking.span)
        on_unit = not self._multiplier.in_registers
        busy += _TASK + _STRIP * calls + on_unit * (_UNIT_TASK + _UNIT_STRIP * calls + _UNIT_ROW * rows)
        if threads > 1 and columns < problem.n and problem.k <= _SHALLOW:
            busy += _SHARED_ROW * rows
        if self._route.pack_b or self._route.expand_b:
            # Rows that do not fit scratch together each prepare B again.
            again = rows > _FEW_ROWS and not blocking.keeps_b(columns)
            times = ceil_div(rows, max(1, blocking.rows_in_scratch(columns))) if again else 1
            busy += times * self._preparing_b(weights, columns, fetching)
        if kernel.method.b_in_place and not kernel.method.streams_b:
            busy += self._reading_in_place(strips, columns, fetching)
        elif kernel.method.streams_b:
            # Only the first pass over B overlaps with fetching it.
            busy += (strips - 1) * (b_bytes / _L2_RATE * (0 if on_unit else 0.3) + 0.5 * fetching / strips)
            if strips > 1 and b_bytes > blocking.caches.l1:
                busy = max(busy, (strips - 0.5) * b_bytes / _L2_RATE)
            if kernel.method.sweeps and strips > 2:
                busy += 2 * blocking.blocks * rows * columns * problem.sums.itemsize / _L2_RATE  # its sums
        elif kernel.method.shallow:
            busy += _SHALLOW_TASK + 0.5 * fetching  # nothing fetches B ahead
        elif strips < kernel.vectors and (blocking.near_l3 or problem.block):
            fetching *= 1.15  # too few tiles of rows to prefetch every panel
        a_bytes = rows * problem.k * problem.a.dtype.itemsize
        passes = ceil_div(columns, blocking.nc) if a_bytes > self._l2 // 2 else 1 if threads > 1 else 0.3
        if not self._route.stage_a:
            busy = self._with_a_in_place(busy, rows, columns)
        fetching += a_bytes * passes / self._l3_rate
        return max(busy, fetching) + 0.25 * min(busy, fetching)

    def multiplying(self, rows: int, columns: int) -> float:
        blocking, multiplier, vectors = self._blocking, self._multiplier, self._kernel.vectors
        height = blocking.mr
        (tall, short), (wide, narrow) = divmod(rows, height), divmod(columns, blocking.nr)
        strips, sums = tall + bool(short), min(rows, height) * vectors
        if self._kernel.method.shallow:  # every tile is of full height, and the edge goes a vector at a time
            steps = ceil_div(self._problem.k, multiplier.depth)
            finishing = self._finishing_cycles() - 2 * (self._problem.sums is self._problem.epilogue.result)
            tiles = [
                steps * self._step(height, width) + _SHALLOW_TILE + height * width * finishing
                for width in (vectors, 1)
            ]
            return strips * (wide * tiles[0] + ceil_div(narrow, multiplier.lanes) * tiles[1])
        if self._kernel.method.along_k:
            steps, wide, narrow = ceil_div(self._problem.k, multiplier.lanes), wide + bool(narrow), 0
            ending = _TILE + 2.5 * sums
        else:
            steps, narrow = ceil_div(self._problem.k, multiplier.depth), ceil_div(narrow, multiplier.lanes)
            ending = _TILE + sums * ((1 if blocking.blocks == 1 else 1.5) + 2.5 * multiplier.trailers)
        endings = blocking.blocks * ending + (
            0 if self._route.stage_a else _TILE * (self._route.segments - 1)
        )
        column = tall * self._step(height, vectors) + (self._step(short, vectors) if short else 0)
        edge = strips * self._step(height, narrow) if narrow else 0
        return steps * (wide * column + edge) + strips * (wide + bool(narrow)) * endings

    def _step(self, rows: int, vectors: int) -> float:
        """One multiplication deep, for a whole tile: bound by the pipes, the loads or the latency."""
        multiplier = self._multiplier
        if (own := multiplier.step_cycles(rows, vectors)) is not None:
            return own
        if multiplier.row_unit > 1:
            return round_up(rows, multiplier.row_unit) * vectors * multiplier.cycles
        pipes = vectors * (rows * multiplier.cycles + multiplier.widening_cycles(self._route.multiplied))
        if self._kernel.method.along_k:  # whole vectors of both, which often straddle two cache lines
            size = multiplier.isa.vector_bytes
            loaded_per_cycle = 32 if size >= CACHE_LINE and rows > 1 else 42
            return max(pipes, (rows + vectors) * size / loaded_per_cycle, 4.0) * 1.05
        # Each load takes a little even when loads are not the limit, and B's come from further away.
        spilled = max(0, rows + vectors - multiplier.isa.pointers)
        latency = 0.0 if multiplier.a_in_blocks else 4.0  # each block has sums of its own
        return max(pipes, 0.55 * (rows + vectors), latency) + 0.03 * rows + 0.12 * vectors + 0.5 * spilled

    def _preparing_b(self, weights: int, columns: int, fetching: float) -> float:
        """Packing and widening."""
        blocking, problem, multiplier, cycles = self._blocking, self._problem, self._multiplier, 0.0
        if self._route.pack_b:
            placement = "strided" if self._kernel.method.along_k else placement_of_b(problem.b, problem.n)
            cycles += weights * problem.b.dtype.itemsize / 32 * _PACKING[placement]
            cycles += 0.7 * fetching + 100 * blocking.blocks * ceil_div(columns, blocking.nc)
        if self._route.expand_b:
            vectors = weights / multiplier.depth / multiplier.lanes
            cycles += vectors * (2.2 + multiplier.widening_cycles(self._route.weights))
            cycles += _TILE * blocking.blocks * ceil_div(columns, self._kernel.layout.width)
        return cycles

    def _around_the_kernel(self, rows: int, columns: int) -> float:
        """Staging A, and the output stage."""
        problem, multiplier, per_row = self._problem, self._multiplier, 0.0
        vector_bytes = multiplier.isa.vector_bytes
        if not self._route.fused:
            per_row += 4 + ceil_div(columns * 4, vector_bytes) * self._finishing_cycles()
        if self._route.stage_a:
            per_element = _GATHERING.get(placement_of_a(problem), 2.0 * multiplier.a.itemsize / vector_bytes)
            per_element += _SPLITTING * multiplier.splits
            per_row += 20 * self._route.segments + problem.k * (
                per_element + 0.6 * bool(problem.quantize_input)
            )
        return rows * per_row

    def _finishing_cycles(self) -> int:
        """Of the output stage, for a vector."""
        return 3 if self._problem.epilogue.activation in (None, "clamp") else 12

    def _with_a_in_place(self, busy: float, rows: int, columns: int) -> float:
        blocking, problem = self._blocking, self._problem
        if (
            problem.a.access.rows.stride % PAGE == 0
            and min(rows, blocking.mr) > 4
            and blocking.nc > blocking.nr
        ):
            busy *= 1.03  # the tile's rows crowd into the same sets of L1, and are gone for the next tile
        row_bytes = problem.k * problem.a.dtype.itemsize
        if blocking.near_l3 and min(rows, blocking.rows_in_scratch(columns)) * row_bytes > blocking.caches.l3:
            # A small L2 makes narrow chunks, and each waits for A to come from memory again.
            busy += rows * row_bytes * (ceil_div(columns, blocking.nc) - 1) / _MEMORY_RATE
        return busy

    def _rate_of_b(self, b_bytes: float, columns: int, threads: int) -> float:
        """A thread that meets the same B at every call keeps it in L2 if it fits."""
        problem = self._problem
        everything = b_bytes * problem.batches * problem.n / columns
        if problem.block and problem.m <= _DECODED_ROWS:
            # Weights in blocks are a language model's, whose other layers push them out of the caches.
            return min(_MEMORY_RATE, _SHARED_MEMORY_RATE / threads)
        kept = problem.packed or threads == 1 or slices_stay_in_l2(problem, columns, self._l2)
        if kept and max(b_bytes, everything / threads) <= self._l2:
            # The fuller L2 is, the more of B is lost to the other thread of a core.
            return _L2_RATE / (1 + (threads > 1) * b_bytes / self._l2)
        if everything <= self._blocking.caches.l3:
            return self._l3_rate
        return min(_MEMORY_RATE, _SHARED_MEMORY_RATE / threads)

    def _reading_in_place(self, strips: int, columns: int, fetching: float) -> float:
        """Each row of an unpacked B has a line and perhaps a page of its own, in few cache sets."""
        blocking = self._blocking
        stride = abs(self._problem.b.access.rows.stride)
        if blocking.depth * stride <= blocking.caches.l1 * 3 // 4:
            return 0.0
        near = slices_stay_in_l2(self._problem, columns, self._l2 // self._problem.batches)
        if strips == 1 and (near or stride <= blocking.nr * self._problem.b.dtype.itemsize):
            return 0.0  # B is read once, and either from L2 or straight through
        steps = strips * ceil_div(columns, blocking.nr) * self._problem.k
        conflicting = blocking.depth * (stride & -stride) > self._l2 // 2
        # The first pass waits for each row that no prefetcher can foresee.
        reach = 2 * self._l2 if blocking.near_l3 or strips == 1 else self._l2
        waiting = 60 / strips if stride >= 2048 and self._problem.k * stride > reach and not near else 0
        crowded = stride % 1024 == 0 and strips > 2 and not blocking.near_l3  # in L1
        loading = 4.0 if conflicting else max(1.4, crowded * self._kernel.vectors)
        return steps * (waiting + loading) + fetching * (2 if conflicting else 0.7)
