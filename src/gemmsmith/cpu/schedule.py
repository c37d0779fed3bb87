"""Blocking for the caches, the split into tasks, and the estimate of what they cost.

Costs are in cycles of a nominal 3 GHz core. They need only rank kernels and splits, not predict time.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from ..core.problem import Problem
from .codegen.blocks import BLOCK_BYTES
from .codegen.stage_a import STAGING_SLACK
from .kernel import CpuKernel
from .layout import CACHE_LINE, round_up
from .machine import Cpu
from .route import placement_of_a, placement_of_b, route

CLOCK = 3e9
_DEPTH_UNIT = 64  # every kernel's step divides it, so all that share an arithmetic cut K alike
_EXACT_DEPTH = 32768  # the most 8-bit products whose sum always fits int32
_WIDEST_CHUNK = 4096
_STREAMED_DEPTH = 8  # rows of an unpacked B that are read side by side

# Bytes per cycle that one core draws from each level, and that all draw from memory together.
_L2_RATE, _L3_RATE, _MEMORY_RATE, _SHARED_MEMORY_RATE = 28.0, 12.0, 6.0, 40.0
_CALL, _TASK, _STRIP, _TILE = 1500, 150, 50, 20
_CYCLES_PER_THREAD = 5000  # the least work that repays another thread
_SYNCHRONISATION = 3000
_BALANCED_TASK = 60_000  # tasks of this size let a thread that is late or slow give work away
_LONGEST_TASK = 500_000_000  # so that Ctrl-C is noticed between slices

STAGED_BUDGET, SUMS_BUDGET, TABLES_BUDGET = 6 << 20, 1 << 20, 1 << 20


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Split(NamedTuple):
    threads: int
    task_batches: int
    row_tasks: int
    column_tasks: int
    rows_first: bool
    cycles: float  # in all, on the slowest thread


class Schedule:
    def __init__(self, cpu: Cpu, problem: Problem, kernel: CpuKernel) -> None:
        self.problem, self.kernel, self.route = problem, kernel, route(problem, kernel)
        self._l2 = cpu.caches.l2 // cpu.threads_per_core
        self.l1, self._l3 = cpu.caches.l1, cpu.caches.l3
        multiplier, multiplied = self.route.multiplier, self.route.multiplied.layout
        self.tile_rows, self.tile_columns = kernel.tile[:2]
        self.depth_block = self._cut_depth()
        self.blocks = max(1, ceil_div(problem.k, self.depth_block))
        depth = max(1, min(self.depth_block, problem.k))

        padded = round_up(depth, multiplier.depth_unit(self.route.weights))
        self.staged_block_bytes = (
            padded // 32 * BLOCK_BYTES
            if multiplier.a_in_blocks
            else padded * multiplier.a.itemsize + 4 * multiplier.trailers
        )
        self.a_stays_staged = self.staged_stride(self.blocks) * 2 * self.tile_rows <= STAGED_BUDGET
        self._a_row_bytes = self.blocks * self.staged_block_bytes

        # A quarter of L2, since the next block is fetched into it while A and the result pass through.
        budget = min(self._l2, 1 << 20) // 4 * 8 // (depth * multiplied.element.bits)
        widest = _WIDEST_CHUNK if problem.m <= 8 or kernel.method == "gemv_direct" else _WIDEST_CHUNK // 4
        if kernel.method in ("gemv", "dot") and not self.route.pack_b and self.blocks > 1:
            budget = 0  # finish each column before starting the next, so that B is read in long runs
        self.chunk = max(1, min(budget, widest) // self.tile_columns) * self.tile_columns
        # Half of L1 holds the sums that the output stage reads.
        span = cpu.caches.l1 // 3 // (self.tile_rows * problem.sums.itemsize)
        if not multiplier.in_registers:
            span = 0  # a tile unit works on while the vector pipes finish its last tile
        whole = self.route.fused or kernel.method == "gemv_direct"
        self.span = (
            self.chunk if whole else min(self.chunk, max(1, span // self.tile_columns) * self.tile_columns)
        )

    def staged_stride(self, blocks: int) -> int:
        """An odd number of lines, so that a tile's rows fall in different cache sets."""
        return (
            round_up(blocks * round_up(self.staged_block_bytes, CACHE_LINE) + STAGING_SLACK, CACHE_LINE)
            | CACHE_LINE
        )

    def _cut_depth(self) -> int:
        """Where float sums are cut depends on the arithmetic, the CPU and K alone, since it shapes the bits."""
        kernel, multiplier = self.kernel, self.route.multiplier
        if kernel.method == "gemv_direct":
            return _STREAMED_DEPTH
        longest = min(max(self._l2 // 256, 1024), 4096) // multiplier.b.itemsize
        if kernel.method == "dot" or kernel.arithmetic.endswith("blocks"):
            longest = 8192 if kernel.method == "dot" else 4096
        elif kernel.arithmetic == "exact" and kernel.method == "gemv" and self.problem.packed:
            longest = _EXACT_DEPTH // 2
        k = max(self.problem.k, 1)
        return round_up(ceil_div(k, ceil_div(k, longest)), _DEPTH_UNIT)

    def most_rows(self, columns: int) -> int:
        """The tallest task: scratch bounds it, and A should stay in cache while chunks of B pass."""
        chosen, problem = self.route, self.problem
        table_bytes = chosen.segments * (
            8 + (chosen.run * problem.a.dtype.itemsize if chosen.merged_taps > 1 else 0)
        )
        limits = [TABLES_BUDGET // (table_bytes + 32), 4096]
        if chosen.stage_a:
            limits.append(STAGED_BUDGET // self.staged_stride(self.blocks if self.a_stays_staged else 1))
        if self.blocks > 1:
            limits.append(SUMS_BUDGET // (min(self.chunk, columns) * problem.sums.itemsize))
        reuses_b = not (chosen.pack_b or chosen.expand_b) or (columns <= self.chunk and self.blocks == 1)
        a_rate = (
            self.staged_block_bytes / self._compute(self.tile_rows, self.chunk) * self.blocks * self.tile_rows
        )
        if reuses_b and (columns <= self.chunk or a_rate > 1.0):
            limits.append(
                max(
                    self._l2 // (4 if columns <= self.chunk else 2) // self._a_row_bytes,
                    4 * self.tile_rows,
                    96,
                )
            )
        return max(1, min(limits) // self.tile_rows) * self.tile_rows

    @cached_property
    def _alone(self) -> float:
        return self._region(self.problem.m, self.problem.n, 1) * self.problem.batches

    def grid(self, threads: int) -> Split:
        """The quickest way to give each thread one region."""
        problem = self.problem
        alone = self._alone
        best = Split(1, problem.batches, 1, 1, False, alone + _CALL)
        threads = min(threads, int(alone / _CYCLES_PER_THREAD))
        if threads < 2:
            return best
        parts = 1 if problem.batches >= 4 * threads else threads // math.gcd(threads, problem.batches)
        row_units, column_units = ceil_div(problem.m, self.tile_rows), ceil_div(problem.n, self.tile_columns)
        for across in (divisor for divisor in range(parts, 0, -1) if parts % divisor == 0):
            down, across = min(parts // across, row_units), min(across, column_units)
            rows = min(problem.m, ceil_div(row_units, down) * self.tile_rows)
            columns = min(problem.n, ceil_div(column_units, across) * self.tile_columns)
            used = min(threads, down * across * problem.batches)
            turns = ceil_div(down * across * problem.batches, used)
            cycles = self._region(rows, columns, used) * turns + _SYNCHRONISATION + _CALL
            if cycles < best.cycles:
                best = Split(used, 1, down, across, False, cycles)
        return best

    def split(self, threads: int) -> Split:
        """The grid's regions, cut into tasks that fit scratch and that balance."""
        problem, grid = self.problem, self.grid(threads)
        row_units, column_units = ceil_div(problem.m, self.tile_rows), ceil_div(problem.n, self.tile_columns)
        rows, columns = ceil_div(problem.m, grid.row_tasks), ceil_div(problem.n, grid.column_tasks)
        pieces = max(1, min(8, int(grid.cycles / _BALANCED_TASK))) if grid.threads > 1 else 1
        pieces = max(pieces, math.ceil(grid.cycles / _LONGEST_TASK))
        task_batches = (
            max(1, problem.batches // (grid.threads * pieces))
            if grid.row_tasks * grid.column_tasks == 1
            else 1
        )
        pieces = ceil_div(
            pieces * grid.threads,
            ceil_div(problem.batches, task_batches) * grid.row_tasks * grid.column_tasks,
        )
        down = ceil_div(ceil_div(row_units, grid.row_tasks) * self.tile_rows, self.most_rows(columns))
        across = 1
        if pieces > down:
            # Cut where it costs nothing: between chunks, which share staged A, or else between rows.
            staging_b = self.route.pack_b or self.route.expand_b
            if columns <= self.chunk and rows >= 8 * self.tile_rows and not (staging_b and self.blocks > 1):
                down = min(pieces, rows // (4 * self.tile_rows))
            else:
                free = self.chunk if rows > 4 * self.tile_rows or not problem.packed else self.tile_columns
                across = max(1, min(ceil_div(pieces, down), columns // free))
        overlong = math.ceil(
            self._region(ceil_div(rows, down), ceil_div(columns, across), grid.threads) / _LONGEST_TASK
        )
        column_tasks = min(grid.column_tasks * across * overlong, column_units)
        if column_tasks == column_units:
            down *= overlong
        return grid._replace(
            task_batches=task_batches,
            row_tasks=min(grid.row_tasks * down, row_units),
            column_tasks=column_tasks,
            rows_first=across == 1 and down > 1,
        )

    def _step(self, rows: int, vectors: int) -> float:
        """One multiplication deep, for a whole tile: bound by the pipes, the loads or the latency."""
        multiplier = self.route.multiplier
        if (own := multiplier.step_cycles(rows, vectors)) is not None:
            return own
        if multiplier.row_unit > 1:
            return (
                round_up(rows, multiplier.row_unit)
                * vectors
                * multiplier.cycles
                * (1.3 if rows <= multiplier.row_unit else 1)
            )
        widening = vectors * multiplier.widening_cycles(self.route.multiplied)
        # Each load takes a little from the multiply pipes even when it is not the limit.
        return (
            max(rows * vectors * multiplier.cycles + widening, 0.55 * (rows + vectors), 4.0)
            + 0.03 * rows
            + 0.12 * vectors
        )

    def _compute(self, rows: int, columns: int) -> float:
        kernel, multiplier, k = self.kernel, self.route.multiplier, self.problem.k
        tall, short = divmod(rows, self.tile_rows)
        wide, narrow = divmod(columns, self.tile_columns)
        strips = tall + bool(short)
        if kernel.method == "dot":
            steps, wide, narrow = ceil_div(k, multiplier.lanes), wide + bool(narrow), 0
            ending = _TILE + 2.5 * min(rows, self.tile_rows) * kernel.vectors
        else:
            steps, narrow = ceil_div(k, multiplier.depth), ceil_div(narrow, multiplier.lanes)
            ending = _TILE + min(rows, self.tile_rows) * kernel.vectors * (1 if self.blocks == 1 else 1.5)
        if not self.route.stage_a:
            ending += _TILE * (self.route.segments - 1) / self.blocks
        column = tall * self._step(self.tile_rows, kernel.vectors) + (
            self._step(short, kernel.vectors) if short else 0
        )
        edge = strips * self._step(self.tile_rows, narrow) if narrow else 0
        return steps * (wide * column + edge) + self.blocks * strips * (wide + bool(narrow)) * ending

    def _region(self, rows: int, columns: int, threads: int) -> float:
        problem, chosen, kernel = self.problem, self.route, self.kernel
        multiplier, isa = chosen.multiplier, chosen.multiplier.isa
        chunks, strips = ceil_div(columns, self.chunk), ceil_div(rows, self.tile_rows)
        busy = (
            self._compute(rows, columns)
            + _TASK
            + _STRIP * strips * self.blocks * ceil_div(columns, self.span)
        )
        if not chosen.fused:
            transcendental = problem.epilogue.activation not in (None, "clamp")
            busy += rows * (10 + ceil_div(columns * 4, isa.vector_bytes) * (12 if transcendental else 3))
        if chosen.stage_a:
            per_element = {"strided": 1.2, "columns": 0.5}.get(
                placement_of_a(problem), 1.5 * multiplier.a.itemsize / isa.vector_bytes
            )
            busy += rows * (
                20 * chosen.segments + problem.k * (per_element + (0.6 if problem.quantize_input else 0))
            )
        weights = problem.k * round_up(columns, kernel.layout.width)
        b_bytes = weights * (
            problem.b.dtype.itemsize if not problem.packed else kernel.layout.element.bits / 8
        )
        everything = b_bytes * problem.batches * problem.n / columns
        if everything <= self._l2 * threads:
            fetching = b_bytes / _L2_RATE
        elif everything <= self._l3:
            fetching = b_bytes / _L3_RATE
        else:
            fetching = b_bytes / min(_MEMORY_RATE, _SHARED_MEMORY_RATE / threads)
        if chosen.pack_b:
            per_byte = {"rows": 2.0, "columns": 3.5, "strided": 12.0}[
                placement_of_b(problem.b, problem.n)
            ] / min(isa.vector_bytes, 40)
            busy += 100 * chunks * self.blocks + b_bytes * per_byte + 0.8 * fetching
        if chosen.expand_b:
            busy += (
                weights
                / multiplier.depth
                / multiplier.lanes
                * (1.0 + multiplier.widening_cycles(chosen.weights))
            )
        if kernel.method == "direct":
            # Unpacked rows defeat the prefetcher, and beyond L1 the cache holds few of them.
            block_bytes = min(problem.k, self.depth_block) * max(
                abs(problem.b.access.rows.stride), CACHE_LINE
            )
            busy += (
                0
                if block_bytes <= 24 << 10
                else 0.15 * busy + (3 * fetching if block_bytes > self._l2 // 2 else 0)
            )
        elif kernel.method in ("gemv", "dot") and strips > 1:
            busy += (strips - 1) * b_bytes / _L2_RATE * 0.3
        elif kernel.method in ("hybrid", "interleaved") and strips < kernel.vectors:
            fetching *= 1.15  # too few tiles of rows to prefetch every panel
        if multiplier.row_unit > 1 and strips == 1:
            fetching *= 1.2  # a tile load waits for all its lines, where vector loads run ahead
        a_bytes = rows * problem.k * problem.a.dtype.itemsize
        fetching += a_bytes / _L3_RATE * (chunks if a_bytes > self._l2 // 2 else 1 if threads > 1 else 0.3)
        return max(busy, fetching) + 0.25 * min(busy, fetching)
