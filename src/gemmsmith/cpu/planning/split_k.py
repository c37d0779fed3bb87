"""Sharing K among threads, for one-off products whose rows and columns do not share well.

Slabs of K are multiplied as a batch, and a second product, with a row of ones, adds them up in order and
applies the epilogue. The number of slabs depends on the machine and the problem, and never on the threads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.epilogue import Epilogue, Scalars
from ...core.geometry import Access, Walk
from ...core.problem import Placed, Problem
from ...core.rules import Mode
from ...core.sizes import ceil_div, round_up
from ..gemm.kernel import CpuKernel
from ..host.machine import Cpu
from ..host.memory import result_maker
from .cost import slices_stay_in_l2
from .launch import Launch

_FEWEST_CORES, _MOST_SLABS = 8, 16
_FEW_ROWS = 8
_LEAST_DEPTH = 32  # of a slab, for each row; otherwise adding the slabs up costs more than they save
_LONGEST_STEP = 8  # along K, of a float kernel that reads A in place
_MOST_PARTIAL_BYTES = 4 << 20
_LONG_RUN = 8192  # bytes of a row of B that a thread reads as quickly as a whole row
_SMALL_RESULT = 4096  # elements, which are too few tiles for many threads


def count_slabs(cpu: Cpu, problem: Problem, kernel: CpuKernel) -> int:
    """It may depend on the kernel's arithmetic but not on its tile, which varies with the threads."""
    cores = cpu.cores
    if cores < _FEWEST_CORES or problem.packed or problem.batches > 1 or problem.mode is not Mode.FLOAT:
        return 1
    m, n, k = problem.m, problem.n, problem.k
    row_bytes = n * problem.b.dtype.itemsize
    streamed = kernel.method == "gemv_direct" or (m <= _FEW_ROWS and problem.b.contiguous and n > 1)
    evicted = not slices_stay_in_l2(problem, ceil_div(n, cores), cpu.caches.l2)
    short_runs = streamed and evicted and row_bytes < cores * _LONG_RUN and k * row_bytes >= 2 << 20
    few_tiles = max(m, 4) * n <= _SMALL_RESULT and k >= 4096 and (m + 8) * (n + 8) * k >= 1 << 24
    fitting = min(k // (_LEAST_DEPTH * min(m, 4)), _MOST_PARTIAL_BYTES // (m * n * problem.sums.itemsize))
    return max(1, min(cores, _MOST_SLABS, fitting)) if short_runs or few_tiles else 1


class Slabs(NamedTuple):
    multiplying: Problem  # into a dense (slabs, M, N) array
    adding: Problem
    shortfall: int  # of the last slab's K


def cut_into_slabs(cpu: Cpu, problem: Problem, kernel: CpuKernel) -> Slabs | None:
    """None if the problem is better left whole."""
    count = count_slabs(cpu, problem, kernel)
    if count < 2:
        return None
    # If the last slab may end within a kernel's step, an odd depth makes the route expect a ragged end.
    depth = round_up(ceil_div(problem.k, count), _LONGEST_STEP) + bool(problem.k % _LONGEST_STEP)
    count, sums, (m, n) = ceil_div(problem.k, depth), problem.sums, (problem.m, problem.n)
    size = sums.itemsize
    slabs, rows = Walk.over([(count, m * n * size)]), Walk.over([(m, n * size)])

    def by_slab(side: Placed, step: int) -> Placed:
        return side._replace(access=side.access._replace(batch=Walk.over([(count, depth * step)])))

    def by_row(side: Placed) -> Placed:
        return side._replace(access=Access(side.access.rows, Walk(), side.access.step))

    multiplying = replace(
        problem,
        batches=count,
        k=depth,
        a=by_slab(problem.a, problem.a.access.step),
        b=by_slab(problem.b, problem.b.access.rows.stride),
        out=Placed(sums, Access(slabs, rows, size)),
        terms={},
        epilogue=Epilogue(sums, sums),
        scalars=Scalars(),
    )
    adding = replace(
        problem,
        batches=m,
        m=1,
        k=count,
        a=Placed(sums, Access(step=size)),
        b=Placed(sums, Access(rows, slabs, size)),
        out=by_row(problem.out),
        terms={name: by_row(term) for name, term in problem.terms.items()},
        fast_math=False,
    )
    return Slabs(multiplying, adding, count * depth - problem.k)


def joined(slabs: Slabs, multiply: Launch, add: Launch) -> Launch:
    """The two jobs as one."""
    problem = slabs.multiplying
    ones = np.ones(problem.batches, problem.sums.numpy)
    new_partial = result_maker((problem.batches, problem.m, problem.n), problem.sums.numpy)

    def launch(a: NDArray[Any], b: NDArray[Any], out: NDArray[Any], *rest: NDArray[Any] | None) -> None:
        partial = new_partial()
        multiply(a, b, partial)
        add(ones, partial, out, *rest)

    return launch
