"""The ways in which the PTX kernels can cut a problem, from the card's processors and the problem's waves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..core.images import Images
from ..core.problem import Problem
from ..core.rules import Mode
from ..core.sizes import ceil_div, round_up
from .cards import Card
from .ptx.block import STRIP, Block
from .table import CudaKernel

_WIDTH_UNIT = 16  # half a tile's columns must be whole groups of the swizzle
_PARTS = (2, 3, 4, 6, 8)  # a cluster has at most eight blocks
_FEWEST_STEPS = 4  # in a part
# A cluster lies within one group of 16 or 18 processors, so large ones leave some idle.
_CLUSTERED_SHARE = 0.91


class Cut(NamedTuple):
    """What is left to choose once the kernel is. Triton's kernels take only `parts`."""

    parts: int = 1  # of K
    columns: int = 0  # of a tile, up to the kernel's
    down: int = 1  # tiles in a cluster that share their columns of `b`
    across: int = 1  # or their rows of `a`


def steps_along_k(problem: Problem, kernel: CudaKernel) -> int:
    depth = kernel.tiling.depth
    if kernel.block and (images := Images.of(problem)):
        return problem.k // images.channels * ceil_div(images.channels, depth)
    return max(ceil_div(problem.k, depth), 1)


def resident_clusters(card: Card, size: int) -> int:
    return max(int(card.processors * (1 if size <= 2 else _CLUSTERED_SHARE)) // size, 1)


def rows_loaded(problem: Problem, rows: int) -> int:
    """A power of two, which keeps the variants few."""
    return rows if rows > STRIP else min(max(1 << (problem.m - 1).bit_length(), 8), rows)


def large_terms(problem: Problem) -> int:
    """How many the epilogue reads that are as large as the result."""
    accesses = (term.access for term in problem.terms.values())
    return sum(rows.varies and step != 0 for _, rows, step in accesses) + problem.epilogue.accumulate


def block_for(problem: Problem, kernel: CudaKernel, cut: Cut, card: Card) -> Block:
    assert kernel.block is not None
    block = kernel.block._replace(**cut._asdict(), rows_loaded=rows_loaded(problem, kernel.block.rows))
    return block.fitted(card.shared_bytes, problem.out.dtype.itemsize, large_terms(problem) > 0)


def cuts(problem: Problem, kernel: CudaKernel, card: Card) -> Iterator[Cut]:
    """For each number of tiles across, the narrowest that gives it; alone, in pairs, and split along K."""
    block = kernel.block
    assert block is not None
    # With N contiguous, a box of 16-bit values is a whole line of columns.
    turned = (
        not problem.packed
        and problem.b.contiguous
        and problem.mode is Mode.FLOAT
        and kernel.operand_bytes == 2
    )
    unit = kernel.tiling.depth if turned else _WIDTH_UNIT
    down, steps = ceil_div(problem.m, block.rows), steps_along_k(problem, kernel)

    def widths(unit: int) -> set[int]:
        # Whole cache lines of the result leave faster, so a width of those is worth a little waste.
        every = range(unit, min(block.columns, round_up(problem.n, unit)) + 1, unit)
        return {round_up(ceil_div(problem.n, ceil_div(problem.n, width)), unit) for width in every}

    for columns in sorted(widths(unit) | widths(max(unit, 64)) | widths(max(unit, 32))):
        across = ceil_div(problem.n, columns)
        yield Cut(1, columns)
        if down > 1:
            yield Cut(1, columns, down=2)
        if across > 1 and not problem.window and problem.m > _WIDTH_UNIT:
            yield Cut(1, columns, across=2)
        for parts in _PARTS if block.teams == 1 else ():
            fits = problem.batches * down * across <= resident_clusters(card, parts)
            each = ceil_div(steps, parts)
            if fits and columns % (8 * parts) == 0 and each >= _FEWEST_STEPS and each * (parts - 1) < steps:
                yield Cut(parts, columns)
