"""Choosing a small product's tile and blocks, and estimating its cost in cycles."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ...core.dtypes import BOOLEAN, DType
from ...core.geometry import Access, Walk
from ...core.problem import Placed, Problem, transposed
from ...core.scope import EXACT_UP_TO, current_scope, size_class
from ...core.sizes import Int, Size, ceil_div, round_up
from ..compiler.isa import Isa
from ..host.machine import Cpu
from ..host.memory import CACHE_LINE
from ..planning.cost import byte_rate, needed_share
from .cost import Sizes, pipe_cycles
from .tiles import Placement, Tiling

_SUMS = 8  # vectors of sums that keep two pipes full through a latency of four
_NOT_WORTH_COMPILING = 250  # cycles, which the one loop for all shapes may take
_MANY_TILES = 64  # that repay compiling for an exact K
_LONG_K = 1024  # values that are summed in one chain; with more, rounding errors would grow
_LONG_DOT = 16 << 10  # bytes of a row that stay in L1 while the other operand passes
_LONG_RUN = 16 << 10  # bytes of a row, which the hardware follows by itself
_SWEEPING_A = 1.4  # nothing prefetches it, so the other way round is usually quicker
_ROUND = 1024  # rows a multiple of this apart share few cache sets
_CLAIMED = 512  # bytes of the result ahead of a store, at the least
_FAR_ROWS = 256  # bytes apart, beyond which the hardware sees each row as a stream of its own


class Design(NamedTuple):
    problem: Problem  # with evenly spaced rows, and perhaps transposed
    tiling: Tiling
    kc: int
    cycles: float  # in the pipes, for the largest problem of the class


def bounds(size: Int) -> tuple[int, int]:
    """An estimate has only the top of the class."""
    return current_scope().bounds(size) if isinstance(size, Size) else (size_class(size)[0], size)


def design(cpu: Cpu, isa: Isa, problem: Problem, along_k: bool, split: bool = False) -> Design:
    """The cheaper of the two ways round. `split` says that the batches are the parts of a split K."""
    problem = _with_even_rows(problem)
    scalar = _Designer(cpu, isa, problem, False, split).scalar()
    if scalar.cycles <= _NOT_WORTH_COMPILING and not (along_k or split):
        return scalar
    ways = [way for way in (problem, transposed(problem)) if way.a.contiguous or not along_k]
    return min((_Designer(cpu, isa, way, along_k, split).tiled() for way in ways), key=lambda way: way.cycles)


def common_run(walks: list[Walk], total: Int) -> Int:
    """How many neighbouring indices are evenly spaced in all the walks, wherever a run begins."""
    sizes = [walk.axes[-1][0] for walk in walks if len(walk.axes) > 1]
    run = min(sizes, default=total)
    return run if all(size % run == 0 for size in sizes) else 1


def _with_even_rows(problem: Problem) -> Problem:
    """Rows that span several axes keep the innermost, and the others become batches."""
    walks = [problem.a.access.rows, problem.out.access.rows]
    if all(len(walk.axes) <= 1 for walk in walks):
        return problem
    rows = common_run(walks, problem.m)
    planes = problem.m // rows

    def regrouped(side: Placed, inner: Walk, outer: list[tuple[Int, Int]]) -> Placed:
        batch = Walk.over([*side.access.batch.axes, *outer])
        return side._replace(access=Access(batch, inner, side.access.step))

    def by_planes(side: Placed) -> Placed:
        *outer, (size, stride) = side.access.rows.axes
        return regrouped(side, Walk.over([(rows, stride)]), [*outer, (size // rows, stride * rows)])

    return replace(
        problem,
        batches=problem.batches * planes,
        m=rows,
        a=by_planes(problem.a),
        b=regrouped(problem.b, problem.b.access.rows, [(planes, 0)]),
        out=by_planes(problem.out),
    )


def sums_of(problem: Problem) -> DType:
    return BOOLEAN if problem.out.dtype is BOOLEAN else problem.sums


def _power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


class _Designer:
    def __init__(self, cpu: Cpu, isa: Isa, problem: Problem, along_k: bool, split: bool) -> None:
        self._cpu, self._isa, self._problem, self._along_k, self._split = cpu, isa, problem, along_k, split
        sizes = [bounds(size) for size in (problem.batches, problem.m, problem.n, problem.k)]
        (_, self._least_m, self._least_n, self._least_k), tops = zip(*sizes, strict=True)
        self._batches, self._m, self._n, self._k = tops
        self._sums = sums_of(problem)
        self._plain = Tiling(isa, self._sums, problem.a.stored, problem.b.stored, problem.out.stored)

    @property
    def _tops(self) -> Sizes:
        return Sizes(self._batches, self._m, self._n, self._k)

    def scalar(self) -> Design:
        return Design(
            self._problem, self._plain, max(self._k, 1), pipe_cycles(self._plain, self._tops, max(self._k, 1))
        )

    def tiled(self) -> Design:
        tiling = self._dots() if self._along_k else self._outer_products()
        kc = self._dot_depth(tiling) if self._along_k else self._block_depth(tiling)
        blocked = self._split or self._k > kc or (tiling.logical and self._k > 16)
        chains = _SUMS // (tiling.rows * (tiling.vectors >> tiling.joined) * self._sums.parts)
        steps = min(self._least_k, kc) // (tiling.lanes if self._along_k else 1)
        latent = self._sums.part.is_float or self._along_k
        tiling = replace(
            tiling,
            blocked=blocked,
            chains=min(_power_of_two(chains), 4) if steps >= 16 and latent else 1,
            one_down=self._m == tiling.rows,
            claims=self._isa.claims_stores
            and tiling.out_placement == "rows"
            and not self._along_k
            and self._batches * self._m * self._n * self._problem.out.dtype.itemsize
            > 2 * self._cpu.caches.l1,
            one_across=self._n <= tiling.columns,
            prefetches=blocked
            and not self._along_k
            and self._sweeps(self._problem.b)
            and tiling.b_placement == "rows"
            and not tiling.stages_b
            and self._n * self._problem.b.dtype.itemsize <= _LONG_RUN,
            prefetches_a=blocked
            and not self._along_k
            and self._m > tiling.rows
            and self._sweeps(self._problem.a)
            and self._m * self._problem.a.dtype.itemsize <= _LONG_RUN,
        )
        share = needed_share(self._problem, tiling.rows + tiling.columns)
        if self._sweeps(self._problem.a) and self._m > tiling.rows and not self._sweeps(self._problem.b):
            share *= _SWEEPING_A
        if tiling.along_k and tiling.stages_b and tiling.one_down and self._n >= 4 * tiling.columns:
            share *= 2  # it gathers B across its rows, only to read it once
        return Design(self._problem, tiling, kc, share * pipe_cycles(tiling, self._tops, kc))

    def _dots(self) -> Tiling:
        most = (12 if self._isa.registers <= 16 else 16) // self._sums.parts
        columns = min(self._least_n, 4 if self._m == 1 or most > 6 else 2)
        rows = min(self._least_m, 4, most // columns)
        b = self._problem.b
        gathers = b.access.rows.stride != b.dtype.itemsize
        return replace(
            self._plain,
            along_k=True,
            b_placement="strided" if gathers else "rows",
            stages_b=gathers,
            rows=2 if rows == 3 < self._m <= 4 else rows,
            vectors=columns,
            lanes=min(self._isa.lanes(self._sums), _power_of_two(self._least_k)),
            out_placement="rows" if self._problem.out.contiguous else "strided",
        )

    def _outer_products(self) -> Tiling:
        problem, widest, n = self._problem, self._isa.lanes(self._sums), self._n
        rows, registers = min(self._least_m, 4), self._isa.registers // self._sums.parts
        if rows == 4 and registers < 16:
            rows = 2 if self._m == 4 else 3
        elif 4 < self._m <= 8 and problem.m <= 6:
            rows, self._m = 3, 6
        lanes = (
            n if n == self._least_n <= min(widest, EXACT_UP_TO) else min(widest, _power_of_two(self._least_n))
        )
        many = self._batches * ceil_div(self._m, rows) * ceil_div(n, 2 * lanes) >= _MANY_TILES
        depth = self._k if many and self._k == self._least_k <= EXACT_UP_TO and not self._split else 0
        b_placement = self._placement(problem.b, depth if lanes > EXACT_UP_TO or n > lanes else 0)
        out_placement = self._placement(problem.out, rows if self._m == rows and n > lanes else 0)
        if b_placement != "rows" and self._m <= 4 and (depth or lanes > 8):
            vectors = 1  # gathering fills the pipes
        elif depth:
            wide = registers >= 32 and (n <= 4 * lanes or self._least_n > 8 * lanes)
            vectors = min(ceil_div(n, lanes), 4 if wide else 2)
        else:
            # A wide tile wastes more at the edge.
            fitting = _power_of_two(min(registers // 2 // rows, 4, self._least_n // lanes // 2))
            if rows == 3 and registers == 16 and self._least_n > 8 * lanes:
                fitting = 3  # six sums would not hide the latency
            vectors = min(ceil_div(n, lanes), max(fitting, 2) if b_placement == "rows" else 2)
        if (
            2 * lanes < n <= 4 * lanes
            and vectors == 2
            and rows * 3 + 4 <= registers
            and problem.n <= 3 * lanes
        ):
            vectors, self._n = 3, 3 * lanes  # half of the class gets a plan of its own, and wastes far less
            n = self._n
        if vectors <= 2 and registers >= 32 and not depth and self._least_m > 32:
            rows = 8  # four would be bound by the loads
        joined = vectors == 2 and n <= 2 * lanes <= widest and not depth
        if joined and self._least_m > 16 and registers >= 16:
            rows = 8
        held = depth and n <= vectors * lanes
        ready = b_placement == "rows" and (problem.b.stored == (self._sums, False) or self._m <= 4 * rows)
        ready |= b_placement == "interleaved" and self._m <= 2 * rows
        stages_b = self._m > rows and not (ready or held)
        if stages_b and b_placement == "strided" and self._transposes(lanes):
            b_placement = "columns"
        return replace(
            self._plain,
            rows=rows,
            vectors=vectors,
            lanes=lanes,
            joined=joined,
            depth=depth,
            b_placement=b_placement,
            stages_b=stages_b,
            out_placement=out_placement,
        )

    def _transposes(self, lanes: int) -> bool:
        b, side = self._problem.b, self._plain.side
        if self._sums.is_complex or side > 4 or lanes % side or self._least_k < side or self._split:
            return False
        return b.access.rows.stride == b.dtype.itemsize

    def _placement(self, side: Placed, rows: int) -> Placement:
        """`rows` is how many it has, if a tile can take them all at once."""
        if side.contiguous:
            return "rows"
        size, access = side.dtype.itemsize, side.access
        dense = rows > 1 and size >= 4 and access.rows.stride == size and access.step == rows * size
        return "interleaved" if dense else "strided"

    def _k_stride(self, side: Placed) -> int:
        stride = side.access.step if side is self._problem.a else side.access.rows.stride
        return abs(current_scope().typical_stride(stride))

    def _sweeps(self, side: Placed) -> bool:
        """Whether a tile that went far along K would fetch a little from each of many distant places."""
        stride = self._k_stride(side)
        caches, size = self._cpu.caches, self._k * stride
        total = size * (self._batches if side.access.batch.varies else 1)
        # From a large L2 they come as quickly in any order.
        near = stride % _ROUND != 0 and caches.l2 >= max(total, 1 << 20)
        return stride > _FAR_ROWS and size > caches.l1 and not near

    def _block_depth(self, tiling: Tiling) -> int:
        a, b = self._problem.a, self._problem.b
        if (self._sweeps(b) and self._n > tiling.columns) or (self._sweeps(a) and self._m > tiling.rows):
            round_stride = any(self._k_stride(side) % _ROUND == 0 for side in (a, b) if self._sweeps(side))
            return 8 if self._m <= 2 else 16 if round_stride or self._m <= 4 else 32
        if self._m <= tiling.rows and self._n <= tiling.columns:
            return _LONG_K
        # The block of B stays in cache for the next rows.
        row_bytes = min(self._n * self._sums.itemsize, 256) + min(self._k_stride(a), _FAR_ROWS)
        return min(_LONG_K, max(64, _power_of_two(self._cpu.caches.l1 // row_bytes)))

    def _dot_depth(self, tiling: Tiling) -> int:
        return _LONG_DOT // self._sums.itemsize // (1 if min(self._m, self._n) == 1 else 4)


def region_of(cpu: Cpu, chosen: Design) -> tuple[int, int]:
    """The most rows and columns that a task may have, so that what it reads again stays in cache."""
    tiling, (m, n, k) = (
        chosen.tiling,
        (bounds(size)[1] for size in (chosen.problem.m, chosen.problem.n, chosen.problem.k)),
    )
    size, budget = tiling.sums.itemsize, min(cpu.caches.l2 // 4, 1 << 20)
    rereads = tiling.stages_b or not tiling.one_down
    # Vectors as long as a line outrun L2. From further away, long runs matter more.
    hungry = tiling.lanes * size >= CACHE_LINE and k > EXACT_UP_TO and k * n * size <= cpu.caches.l2
    for_b = cpu.caches.l1 // 2 if hungry else budget
    columns = min(n, max(for_b // (size * min(max(k, 1), chosen.kc)), 1)) if rereads else n
    if not tiling.blocked:
        return m, round_up(columns, tiling.columns)
    columns = round_up(min(columns, budget // (size * min(m, 16))), tiling.columns)
    return round_up(max(budget // (size * columns), 1), tiling.rows), columns


def is_distant(cpu: Cpu, problem: Problem, side: Placed, width: Int, threads: int = 1) -> bool:
    """Whether an operand of K by `width` is well beyond the threads' L2."""
    matrices = problem.batches if side.access.batch.varies else 1
    return bool(matrices * problem.k * width * side.dtype.itemsize > (threads + 1) * cpu.caches.l2)


def without_idle_prefetches(cpu: Cpu, chosen: Design, threads: int) -> Tiling:
    """It asks of the call and not its class, since idle ones cost a quarter of the speed."""
    problem, tiling = chosen.problem, chosen.tiling
    return replace(
        tiling,
        prefetches=tiling.prefetches and is_distant(cpu, problem, problem.b, problem.n, threads),
        prefetches_a=tiling.prefetches_a and is_distant(cpu, problem, problem.a, problem.m, threads),
    )


def out_ahead(cpu: Cpu, chosen: Design) -> Int:
    """The same place in the next rows if they are short, or else a few tiles along the row."""
    problem, tiling, size = chosen.problem, chosen.tiling, chosen.problem.out.dtype.itemsize
    if not tiling.claims:
        return 0
    row = region_of(cpu, chosen)[1] * size
    if tiling.rows * row > cpu.caches.l1 // 4:
        return _CLAIMED
    return problem.out.access.rows.stride * tiling.rows * ceil_div(_CLAIMED, tiling.rows * row)


def fetching_cycles(cpu: Cpu, chosen: Design, threads: int) -> float:
    """For the bytes of the three arrays, shared among the threads."""
    problem = chosen.problem
    batches, m, n, k = (bounds(size)[1] for size in (problem.batches, problem.m, problem.n, problem.k))
    shapes = (problem.a, m * k), (problem.b, k * n), (problem.out, m * n)
    sizes = [
        side.dtype.itemsize * count * (batches if side.access.batch.varies else 1) for side, count in shapes
    ]
    # The largest alone decides the level, since the top of a class is already more than most calls hold.
    return float(sum(sizes) / threads / byte_rate(cpu, max(sizes), threads))
