"""The table's rows for small products, and their steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...core import dtypes
from ...core.dtypes import BYTES, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT32, NIBBLES, WIDE_INTEGERS
from ...core.kernel import Capability, Kernel, Requirement, Types
from ...core.problem import Problem
from ...core.rules import Mode
from ...core.sizes import Int, ceil_div, largest, round_up, smallest
from ..compiler import jit
from ..compiler.isa import Isa
from ..host.machine import Cpu
from ..host.memory import CACHE_LINE
from ..planning.cost import CLOCK
from ..planning.encoding import Places
from ..planning.schedule import CALL, SYNCHRONISATION
from ..planning.split_k import MOST_PARTS, add_parts, split_k
from ..planning.steps import reflection_step
from ..runtime.program import Program, Step
from ..runtime.walks import Access
from .planning import (
    Design,
    bounds,
    common_run,
    design,
    fetching_cycles,
    is_distant,
    out_ahead,
    region_of,
    without_idle_prefetches,
)
from .step import SmallJob, SmallProduct

# All in cycles.
_LEAST_PER_THREAD, _BALANCED_TASK, _LONGEST_TASK = 8000, 60_000, 100_000_000
_LEAST_PART = 20_000  # of a split K
_LEAST_VECTORS = 32  # along a part of a split K
_SAVED_CALL = 300  # beside a product in the loop nest
_SMALL_RESULT = 32 << 10  # bytes
_SHORTEST_DOT = 4
_MANY_TILES_SIDE = 32


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SmallKernel(Kernel):
    cpu: Cpu
    isa: Isa
    along_k: bool

    def estimate(self, problem: Problem, threads: int) -> float:
        """Seconds."""
        chosen = self._design(problem)
        threads = max(1, min(threads, int(self._cycles(chosen, 1) / _LEAST_PER_THREAD)))
        if threads > 1 and (parts := self._count_parts(problem, chosen)) > 1:
            threads = min(threads, parts)
        elif threads > 1:
            tiles = ceil_div(chosen.problem.m, chosen.tiling.rows) * ceil_div(
                chosen.problem.n, chosen.tiling.columns
            )
            threads = min(threads, chosen.problem.batches * tiles)
        return (self._cycles(chosen, threads) + CALL - _SAVED_CALL + SYNCHRONISATION * (threads > 1)) / CLOCK

    def advantage(self, problem: Problem) -> float:
        """Over the loop nest, beyond what the estimates say; fitted to `bench random` on AVX2 and AVX-512."""
        m, n, k, wide = problem.m, problem.n, problem.k, self.isa.vector_bytes >= CACHE_LINE
        least, middle, _ = sorted((m, n, k))
        if least > _MANY_TILES_SIDE or (least == _MANY_TILES_SIDE and middle >= 128 and problem.a.contiguous):
            factor = 0.8  # packing repays itself
        elif self.along_k:
            factor = 1 + 16 / max(k, 64)  # the nest finishes its dot products in a second pass
        elif (
            wide
            and m > 8
            and n > 256
            and k > 32
            and problem.b.contiguous
            and is_distant(self.cpu, problem, problem.b, n)
        ):
            factor = 0.6  # only the first tile of rows overlaps with fetching B
        elif m == 1 and n > 256 and k > 16:
            factor = 0.85  # both wait for B, which the nest sweeps better
        else:  # the nest's edges are dear without masks for every type
            factor = 1.0 if 8 in self.isa.masked_bits else 1 + 4 / max(k, 4)
        staged = m > 1 and n <= 64 and not problem.a.contiguous  # by the nest, for few columns to repay
        if not self.along_k:
            # The top of a class hides the nest's ragged edges, which weigh most where the tiles are short.
            short = m > 1 and (k <= 16 or (problem.batches == 1 and k <= 64 and m * n <= 1 << 18))
            return factor * (1.33 if staged or short else 1)
        if wide and self._design(problem).tiling.stages_b:  # every load of A straddles two lines
            factor *= 0.75
        return factor * (1.33 if staged else 1) * (1.15 if m > 1 and n <= 32 and not wide else 1)

    def add(self, program: Program, problem: Problem, places: Places) -> None:
        """Append the steps of a product that is not empty."""
        if problem.mirrored:
            places = {**places, "a": places["b"], "b": places["a"]}

        def add_design(product: Problem, chosen: Design, at: Places, shortfall: Int = 0) -> None:
            program.add(self._step(product, chosen, at, program.threads.count, shortfall))
            if product.symmetric:
                program.add(reflection_step(program, self.isa, chosen.problem, at))

        def add_multiplying(product: Problem, at: Places, shortfall: Int) -> None:
            add_design(product, design(self.cpu, self.isa, product, self.along_k, split=True), at, shortfall)

        def add_adding(product: Problem, at: Places) -> None:
            add_design(product, design(self.cpu, self.isa, product, along_k=False), at)

        whole = self._design(problem)
        if (parts := self._count_parts(problem, whole)) == 1:
            add_design(problem, whole, places)
        else:
            add_parts(program, split_k(problem, parts), places, add_multiplying, add_adding)

    def _design(self, problem: Problem) -> Design:
        return design(self.cpu, self.isa, problem, self.along_k)

    def _cycles(self, chosen: Design, threads: int) -> float:
        busy, fetching = chosen.cycles / threads, fetching_cycles(self.cpu, chosen, threads)
        return max(busy, fetching) + 0.25 * min(busy, fetching)

    def _count_parts(self, problem: Problem, chosen: Design) -> int:
        """It shapes the bits, so it depends on the machine and never on the threads."""
        if chosen.cycles < _LEAST_PART / 4 or bounds(chosen.problem.batches)[1] > 1 or chosen.tiling.logical:
            return 1
        m, n, k = (bounds(size)[1] for size in (problem.m, problem.n, problem.k))
        if m * n * problem.sums.itemsize > _SMALL_RESULT * (1 if self.along_k else 4):
            return 1
        wanted = min(self._cycles(chosen, 1) / _LEAST_PART, k / (16 * max(min(m, n), 4)))
        if self.along_k:  # each part adds up its lanes, and a matrix by a vector shares well by rows
            tiles = ceil_div(m, chosen.tiling.rows) * ceil_div(n, chosen.tiling.columns)
            shares = min(m, n) <= 4 and tiles >= 2 * self.cpu.cores
            wanted = 1 if shares else min(wanted, k / (_LEAST_VECTORS * chosen.tiling.lanes))
        return max(1, min(self.cpu.cores, MOST_PARTS, int(wanted)))

    def _step(self, given: Problem, chosen: Design, places: Places, threads: int, shortfall: Int) -> Step:
        problem, tiling, cycles = chosen.problem, chosen.tiling, self._cycles(chosen, 1)
        a, b = ("a", "b") if problem.mirrored == given.mirrored else ("b", "a")
        batches, m, n, k = (bounds(size)[1] for size in (problem.batches, problem.m, problem.n, problem.k))
        threads = max(1, min(threads, int(cycles / _LEAST_PER_THREAD)))
        tiling = without_idle_prefetches(self.cpu, chosen, threads)
        balancing = min(8, int(cycles / threads / _BALANCED_TASK)) if threads > 1 else 0
        wanted = max(threads * max(balancing, 1), int(cycles / _LONGEST_TASK))
        # Batches share best, then rows. Columns are cut only for the threads, since long runs are quicker.
        most_rows, most_columns = region_of(self.cpu, chosen)
        groups = min(wanted, batches)
        down = max(min(ceil_div(wanted, groups), ceil_div(m, 4 * tiling.rows)), ceil_div(m, most_rows))
        across = ceil_div(n, most_columns)
        if groups * down * across < wanted:
            needed = max(threads, int(cycles / _LONGEST_TASK))
            across = min(round_up(across, ceil_div(needed, groups * down)), ceil_div(n, tiling.columns))
        task_batches = ceil_div(problem.batches, groups)
        task_rows = round_up(ceil_div(problem.m, down), tiling.rows) if down > 1 else problem.m
        task_columns = round_up(ceil_div(problem.n, across), tiling.columns) if across > 1 else problem.n
        row_tasks = ceil_div(problem.m, task_rows) if down > 1 else 1
        column_tasks = ceil_div(problem.n, task_columns) if across > 1 else 1
        sides = problem.a, problem.b, problem.out
        staged = min(k, chosen.kc) if tiling.along_k else min(n, most_columns)
        record = SmallJob.of(
            batches=problem.batches,
            m=problem.m,
            n=problem.n,
            k=problem.k,
            shortfall=shortfall,
            kc=chosen.kc,
            reach=tiling.rows if problem.symmetric else problem.n,
            task_batches=task_batches,
            task_rows=task_rows,
            task_columns=task_columns,
            row_tasks=row_tasks,
            column_tasks=column_tasks,
            run=common_run([side.access.batch for side in sides], problem.batches),
            **{
                f"{name}_next": side.access.batch.stride
                for name, side in zip(("a", "b", "out"), sides, strict=True)
            },
            staged_stride=round_up((staged + tiling.lanes) * tiling.sums.itemsize, CACHE_LINE // 2),
            out_ahead=out_ahead(self.cpu, chosen),
            a=Access.encode(problem.a.access, places[a]),
            b=Access.encode(problem.b.access, places[b]),
            out=Access.encode(problem.out.access, places["out"]),
        )
        used: Int = threads
        if threads > 1:  # a class spans a factor of two in each size
            work = problem.batches * problem.m * problem.n * largest(problem.k, 1)
            used = largest(
                smallest(
                    work // max(1, int(batches * m * n * max(k, 1) * _LEAST_PER_THREAD / cycles)), threads
                ),
                1,
            )
        tasks = (ceil_div(problem.batches, task_batches) if groups > 1 else 1) * row_tasks * column_tasks
        return Step(jit.load(SmallProduct(tiling)), record, tasks, used, cycles / threads / CLOCK)


def _is_bare(problem: Problem) -> bool:
    result, sums = problem.out.dtype, problem.sums
    if sums.is_complex and not (problem.a.dtype.is_complex or problem.b.dtype.is_complex):
        return False
    return not problem.terms and problem.scalars.alpha == 1 and result.part.is_float == sums.part.is_float


def _runs_along_k(problem: Problem) -> bool:
    a, b = problem.a, problem.b
    return problem.k >= _SHORTEST_DOT and (a.contiguous or b.access.rows.stride == b.dtype.itemsize)


def small_kernels(cpu: Cpu, isa: Isa) -> Iterator[SmallKernel]:
    reals = (dtypes.ALL - NIBBLES) | {dtypes.BOOLEAN}
    numbers, integers = reals | dtypes.ONE_OFF_ONLY, WIDE_INTEGERS | BYTES | {dtypes.BOOLEAN}
    types = (
        Types(Mode.FLOAT, reals, reals, frozenset({FLOAT32, FLOAT64})),
        Types(Mode.INTEGER, integers, integers, WIDE_INTEGERS),
        Types(Mode.COMPLEX, numbers, numbers, frozenset({COMPLEX64, COMPLEX128})),
        Types(Mode.EXACT, BYTES, BYTES, frozenset({INT32})),
        Types(Mode.WEIGHTS, dtypes.FLOATS, BYTES, frozenset({FLOAT32})),
    )
    bare = Requirement("a bare product, without factors or scales", _is_bare)
    contiguous = Requirement(
        f"an operand that is contiguous along a K of {_SHORTEST_DOT} or more", _runs_along_k
    )
    for name, along_k in (("small", False), ("small_dot", True)):
        tile = (4, 4, isa.lanes(FLOAT32)) if along_k else (4, 2 * isa.lanes(FLOAT32), 1)
        yield SmallKernel(
            name=f"{isa.name}_{name}_any_{tile[0]}x{tile[1]}",
            types=types,
            capabilities=frozenset({Capability.PLAIN_B, Capability.BATCHES, Capability.VIEWS}),
            requirements=(bare, contiguous) if along_k else (bare,),
            arithmetic=f"{isa.name} {name}",
            tile=tile,
            cpu=cpu,
            isa=isa,
            along_k=along_k,
        )
