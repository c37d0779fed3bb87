"""The split of a problem into tasks for the threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.fork import cached_property
from ...core.problem import Problem
from ...core.sizes import ceil_div
from ..gemm.kernel import CpuKernel
from ..host.machine import Cpu
from .blocking import Blocking
from .cost import Cost

# All in cycles.
_CALL, _SYNCHRONISATION = 1500, 6000
_LEAST_PER_THREAD = 5000  # of work that repays another thread
_BALANCED_TASK = 60_000  # tasks of this size let a thread that is late or slow give work away
_LONGEST_TASK = 500_000_000  # so that Ctrl-C is noticed between slices


class Split(NamedTuple):
    threads: int
    task_batches: int
    row_tasks: int
    column_tasks: int
    rows_first: bool  # see `Job.rows_first`
    cycles: float  # in all, on the slowest thread


class Schedule:
    def __init__(self, cpu: Cpu, problem: Problem, kernel: CpuKernel) -> None:
        self.blocking = Blocking(cpu, problem, kernel)
        self._problem, self._cost = problem, Cost(self.blocking)
        self._row_units = ceil_div(problem.m, self.blocking.tile_rows)
        self._column_units = ceil_div(problem.n, self.blocking.tile_columns)
        self._grids: dict[int, Split] = {}

    @cached_property
    def _alone(self) -> float:
        return self._cost.of_region(self._problem.m, self._problem.n, 1) * self._problem.batches

    def grid(self, threads: int) -> Split:
        """The quickest way to give each thread one region."""
        if threads not in self._grids:
            self._grids[threads] = self._quickest_grid(threads)
        return self._grids[threads]

    def _quickest_grid(self, threads: int) -> Split:
        batches = self._problem.batches
        best = Split(1, batches, 1, 1, False, self._alone + _CALL)
        threads = min(threads, int(self._alone / _LEAST_PER_THREAD))
        if threads < 2:
            return best
        parts = 1 if batches >= 4 * threads else threads // math.gcd(threads, batches)
        for divisor in (divisor for divisor in range(parts, 0, -1) if parts % divisor == 0):
            down, across = min(parts // divisor, self._row_units), min(divisor, self._column_units)
            regions = down * across * batches
            used = min(threads, regions)
            cycles = self._cost.of_region(*self._largest(down, across), used) * ceil_div(regions, used)
            if cycles + _SYNCHRONISATION + _CALL < best.cycles:
                best = Split(used, 1, down, across, False, cycles + _SYNCHRONISATION + _CALL)
        return best

    def split(self, threads: int) -> Split:
        """The grid's regions, cut into tasks that fit scratch, balance, and end soon enough."""
        grid, batches = self.grid(threads), self._problem.batches
        rows, columns = self._largest(grid.row_tasks, grid.column_tasks)
        regions = grid.row_tasks * grid.column_tasks
        balancing = min(8, int(grid.cycles / _BALANCED_TASK)) if grid.threads > 1 else 1
        wanted = grid.threads * max(1, balancing, math.ceil(grid.cycles / _LONGEST_TASK))
        task_batches = max(1, batches // wanted) if regions == 1 else 1
        down, across = self._cut(rows, columns, ceil_div(wanted, ceil_div(batches, task_batches) * regions))
        task = self._cost.of_region(ceil_div(rows, down), ceil_div(columns, across), grid.threads)
        overlong = math.ceil(task / _LONGEST_TASK)
        column_tasks = min(grid.column_tasks * across * overlong, self._column_units)
        row_tasks = grid.row_tasks * down * (overlong if column_tasks == self._column_units else 1)
        rows_first = across == 1 and down > 1
        return Split(
            grid.threads, task_batches, min(row_tasks, self._row_units), column_tasks, rows_first, grid.cycles
        )

    def _largest(self, down: int, across: int) -> tuple[int, int]:
        """The rows and columns of the largest part, when the result is cut into so many."""
        rows = ceil_div(self._row_units, down) * self.blocking.tile_rows
        columns = ceil_div(self._column_units, across) * self.blocking.tile_columns
        return min(rows, self._problem.m), min(columns, self._problem.n)

    def _cut(self, rows: int, columns: int, pieces: int) -> tuple[int, int]:
        """Cut a region where it costs nothing: between chunks, which share staged A, or else between rows."""
        blocking, height = self.blocking, self.blocking.tile_rows
        down = ceil_div(ceil_div(rows, height), max(1, self._tallest(columns) // height))
        if pieces <= down:
            return down, 1
        if columns <= blocking.chunk and rows >= 8 * height and blocking.keeps_b(columns):
            return max(down, min(pieces, rows // (4 * height))), 1
        free = blocking.chunk if rows > 4 * height or not self._problem.packed else blocking.tile_columns
        return down, max(1, min(ceil_div(pieces, down), columns // free))

    def _tallest(self, columns: int) -> int:
        """Scratch bounds a task's rows; and where shorter tasks are free, A should stay in cache."""
        blocking, height = self.blocking, self.blocking.tile_rows
        most = blocking.rows_in_scratch(columns)
        if not blocking.keeps_b(columns):
            return most
        if columns <= blocking.chunk:
            in_cache = (
                blocking.caches.l1
                if blocking.route.stage_a and blocking.blocks == 1
                else blocking.caches.l2 // 4
            )
            return min(most, max(in_cache // blocking.a_row_bytes, 64 if blocking.blocks == 1 else 128))
        hungry = blocking.a_row_bytes * height > self._cost.multiplying(
            height, blocking.chunk
        )  # a byte a cycle
        return min(most, max(blocking.caches.l2 // 2 // blocking.a_row_bytes, 128)) if hungry else most
