"""Split-K: sharing K among threads, for one-off products whose rows and columns do not share well.

Parts of K are multiplied as a batch, and a second product, with a row of ones, adds them up in order and
applies the epilogue. The number of parts depends on the machine and the problem, and never on the threads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...core.epilogue import Epilogue, Scalars
from ...core.geometry import Access, Walk
from ...core.problem import Placed, Problem
from ...core.rules import Mode
from ...core.scope import top
from ...core.sizes import Int, ceil_div, largest, round_up, smallest
from ..gemm.kernel import CpuKernel
from ..host.machine import Cpu
from ..runtime.program import Program
from .cost import slices_stay_in_l2
from .encoding import Places

_FEWEST_CORES, MOST_PARTS = 8, 16
_FEW_ROWS = 8
_DEEP = 8  # times the longer side of the result
_LEAST_DEPTH = 32  # of a part, for each row; otherwise adding the parts up costs more than they save
_LONGEST_STEP = 8  # along K, of a float kernel that reads A in place
_MOST_PARTIAL_BYTES = 4 << 20
_LONG_RUN = 8192  # bytes of a row of B that a thread reads as quickly as a whole row
_SMALL_RESULT = 4096  # elements, which are too few tiles for many threads


def count_parts(cpu: Cpu, problem: Problem, kernel: CpuKernel) -> int:
    """It may depend on the kernel's arithmetic but not on its tile, which varies with the threads."""
    cores, m, n, k = cpu.cores, problem.m, problem.n, problem.k
    if cores == 1 or problem.packed or problem.batches > 1 or problem.mode not in (Mode.FLOAT, Mode.COMPLEX):
        return 1
    most = max(1, min(cores, MOST_PARTS, _MOST_PARTIAL_BYTES // (m * n * problem.sums.itemsize)))
    if k >= _DEEP * max(m, n, 256) and m * n * k >= 1 << 24:
        # Threads that shared the rows or columns would each read all of one operand.
        return min(most, k // 512)
    if cores < _FEWEST_CORES or problem.mode is not Mode.FLOAT:
        return 1
    row_bytes = n * problem.b.dtype.itemsize
    streamed = kernel.method.sweeps or (m <= _FEW_ROWS and problem.b.contiguous and n > 1)
    evicted = not slices_stay_in_l2(problem, ceil_div(n, cores), cpu.caches.l2)
    short_runs = streamed and evicted and row_bytes < cores * _LONG_RUN and k * row_bytes >= 2 << 20
    few_tiles = max(m, 4) * n <= _SMALL_RESULT and k >= 4096 and (m + 8) * (n + 8) * k >= 1 << 24
    return max(1, min(most, k // (_LEAST_DEPTH * min(m, 4)))) if short_runs or few_tiles else 1


class SplitK(NamedTuple):
    multiplying: Problem  # into a dense (parts, M, N) array
    adding: Problem
    shortfall: Int  # of the last part's K


def add_parts(
    program: Program,
    split: SplitK,
    places: Places,
    add_multiplying: Callable[[Problem, Places, Int], object],
    add_adding: Callable[[Problem, Places], object],
) -> None:
    """Give each of the two products its places, to be appended to `program`."""
    product = split.multiplying
    parts = top(product.batches)
    partial = program.reserve(parts * product.m * product.n * product.sums.itemsize)
    add_multiplying(product, {**places, "out": partial}, split.shortfall)
    ones = program.constant(np.ones(parts, product.sums.part.numpy))
    add_adding(split.adding, {**places, "a": ones, "b": partial})
    program.release(partial)


def split_k(problem: Problem, most_parts: int) -> SplitK:
    # If the last part may end within a kernel's step, an odd depth makes the route expect a ragged end.
    ragged = largest(smallest(problem.k % _LONGEST_STEP, 1), 0)  # `largest` only tells the scope a bound
    depth = round_up(ceil_div(problem.k, most_parts), _LONGEST_STEP) + ragged
    count = smallest(ceil_div(problem.k, depth), most_parts)
    sums, m, n = problem.sums, problem.m, problem.n
    size = sums.itemsize
    parts, rows = Walk.over([(count, m * n * size)]), Walk.over([(m, n * size)])

    def by_part(side: Placed, step: int) -> Placed:
        return side._replace(access=side.access._replace(batch=Walk.over([(count, depth * step)])))

    def by_row(side: Placed) -> Placed:
        return side._replace(access=Access(side.access.rows, Walk(), side.access.step))

    multiplying = replace(
        problem,
        batches=count,
        k=depth,
        a=by_part(problem.a, problem.a.access.step),
        b=by_part(problem.b, problem.b.access.rows.stride),
        out=Placed(sums, Access(parts, rows, size)),
        terms={},
        epilogue=Epilogue(sums, sums),
        scalars=Scalars(),
    )
    adding = replace(
        problem,
        batches=m,
        m=1,
        k=count,
        a=Placed(sums.part, Access(step=sums.part.itemsize)),
        b=Placed(sums, Access(rows, parts, size)),
        out=by_row(problem.out),
        terms={name: by_row(term) for name, term in problem.terms.items()},
        fast_math=False,
        split=False,
        mirrored=False,
        symmetric=False,
    )
    return SplitK(multiplying, adding, count * depth - problem.k)
