"""The split of a problem into tasks for the threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.problem import Problem
from ...core.scope import current_scope
from ...core.sizes import Int, Size, ceil_div, largest, round_up, smallest
from ..gemm.kernel import CpuKernel
from ..host.machine import Cpu
from .blocking import Blocking
from .cost import Cost
from .route import Route

# All in cycles.
_CALL, _SYNCHRONISATION = 1500, 6000
_LEAST_PER_THREAD = 5000  # of work that repays another thread
_BALANCED_TASK = 60_000  # tasks of this size let a thread that is late or slow give work away
_LONGEST_TASK = 500_000_000  # so that Ctrl-C is noticed between tasks


class Split(NamedTuple):
    threads: int
    task_batches: int
    row_tasks: int
    column_tasks: int
    rows_first: bool  # see `records.Tasks`
    cycles: float  # in all, on the slowest thread


class Schedule:
    def __init__(self, cpu: Cpu, problem: Problem, kernel: CpuKernel, chosen: Route | None = None) -> None:
        self.blocking = Blocking(cpu, problem, kernel, chosen)
        self._problem, self._cost = problem, Cost(self.blocking)
        self._row_units = ceil_div(problem.m, self.blocking.mr)
        self._column_units = ceil_div(problem.n, self.blocking.nr)
        self._alone = self._cost.of_region(problem.m, problem.n, 1) * problem.batches
        self._grids: dict[int, Split] = {}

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

    def fitted(self, split: Split, problem: Problem, threads: int) -> Split:
        """The split for any problem of the class: a smaller one has fewer tasks, and none of them larger."""
        grid, top = self.grid(threads), self._problem

        def scaled(tasks: int, regions: int, size: Int, tile: int, most_tiles: int) -> Int:
            if tasks == 1 or type(size) is int:
                return tasks
            tiles = ceil_div(size, tile)
            return smallest(round_up(ceil_div(tasks * tiles, most_tiles), regions), tiles)

        used, task_batches = split.threads, split.task_batches
        work, most_work = (each.batches * each.m * each.n * largest(each.k, 1) for each in (problem, top))
        least_work = math.ceil(most_work * _LEAST_PER_THREAD / self._alone)
        if used > 1 and isinstance(work, Size) and current_scope().bounds(work)[0] < used * least_work:
            used = smallest(work // least_work, used)  # the smaller problems do not repay every thread
        if 1 < task_batches < top.batches:
            task_batches = largest(task_batches * problem.batches // top.batches, 1)
        return split._replace(
            threads=used,
            task_batches=task_batches,
            row_tasks=scaled(split.row_tasks, grid.row_tasks, problem.m, self.blocking.mr, self._row_units),
            column_tasks=scaled(
                split.column_tasks, grid.column_tasks, problem.n, self.blocking.nr, self._column_units
            ),
        )

    def _largest(self, down: int, across: int) -> tuple[int, int]:
        """The rows and columns of the largest part, when the result is cut into so many."""
        rows = ceil_div(self._row_units, down) * self.blocking.mr
        columns = ceil_div(self._column_units, across) * self.blocking.nr
        return min(rows, self._problem.m), min(columns, self._problem.n)

    def _cut(self, rows: int, columns: int, pieces: int) -> tuple[int, int]:
        """Cut a region where it costs nothing: every NC columns, which share staged A, or else by rows."""
        blocking, height = self.blocking, self.blocking.mr
        down = ceil_div(ceil_div(rows, height), max(1, self._tallest(columns) // height))
        if pieces <= down:
            return down, 1
        if columns <= blocking.nc and rows >= 8 * height and blocking.keeps_b(columns):
            return max(down, min(pieces, rows // (4 * height))), 1
        free = blocking.nc if rows > 4 * height or not self._problem.packed else blocking.nr
        return down, max(1, min(ceil_div(pieces, down), columns // free))

    def _tallest(self, columns: int) -> int:
        """Scratch bounds a task's rows; and where shorter tasks are free, A should stay in cache."""
        blocking, height = self.blocking, self.blocking.mr
        most = blocking.rows_in_scratch(columns)
        if not blocking.keeps_b(columns):
            return most
        if columns <= blocking.nc:
            in_cache = (
                blocking.caches.l1
                if blocking.route.stage_a and blocking.blocks == 1
                else blocking.caches.l2 // 4
            )
            return min(most, max(in_cache // blocking.a_row_bytes, 64 if blocking.blocks == 1 else 128))
        # A is needed at over a byte a cycle, which is more than L3 gives for free.
        hungry = blocking.a_row_bytes * height > self._cost.multiplying(height, blocking.nc)
        return min(most, max(blocking.caches.l2 // 2 // blocking.a_row_bytes, 128)) if hungry else most
