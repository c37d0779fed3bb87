"""How the wgmma kernels can cut a problem, from the card's processors and the problem's waves."""

from __future__ import annotations

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..core.images import Images
from ..core.problem import Problem
from ..core.rules import Mode
from ..core.sizes import ceil_div, round_up
from .cards import Card
from .ptx.block import STRIP, SWIZZLE_LINES, WARP_ROWS, Block
from .table import CudaKernel

_WIDTH_UNIT = 16  # half a tile's columns must be whole groups of the swizzle
# The parts of K, and the tiles down and across. A cluster has at most eight blocks.
_CLUSTERS = [each for each in product((1, 2, 3, 4, 6, 8), (1, 2, 4), (1, 2, 4)) if math.prod(each) <= 8]
_FEWEST_STEPS = 4  # in a part
# The processors that clusters of each size can fill, since each lies within one group of 18 or fewer.
_FILLED_PERCENT = np.array([0, 100, 100, 89, 91, 0, 73, 0, 91])


class Cut(NamedTuple):
    """What is left to choose once the kernel is. Triton's kernels take only `parts`."""

    parts: int = 1  # of K
    columns: int = 0  # of a tile, up to the kernel's
    down: int = 1  # tiles in a cluster that share their columns of `b`
    across: int = 1  # and their rows of `a`
    height: int = 0  # of a tile, up to the kernel's


def steps_along_k(problem: Problem, kernel: CudaKernel) -> int:
    depth = kernel.tiling.depth
    if kernel.block and (images := Images.of(problem)):
        return problem.k // images.channels * ceil_div(images.channels, depth)
    return max(ceil_div(problem.k, depth), 1)


def resident_clusters(processors: int, size: int) -> Any:
    return np.maximum(processors * _FILLED_PERCENT[size] // 100 // size, 1)


def rows_loaded(problem: Problem, rows: int) -> int:
    """A power of two, which keeps the variants few."""
    return rows if rows > STRIP else min(max(1 << (problem.m - 1).bit_length(), 8), rows)


def large_terms(problem: Problem) -> int:
    """How many the epilogue reads that are as large as the result."""
    accesses = (term.access for term in problem.terms.values())
    return sum(rows.varies and step != 0 for _, rows, step in accesses) + problem.epilogue.accumulate


def block_for(problem: Problem, kernel: CudaKernel, cut: Cut, card: Card) -> Block:
    assert kernel.block is not None
    loaded = max(rows_loaded(problem, kernel.block.rows), SWIZZLE_LINES * cut.across)
    block = kernel.block._replace(
        parts=cut.parts,
        columns=cut.columns,
        down=cut.down,
        across=cut.across,
        rows_loaded=loaded,
    )
    return block.fitted(card.shared_bytes, problem.out.dtype.itemsize, large_terms(problem) > 0)


def _width_unit(problem: Problem, kernel: CudaKernel) -> int:
    """With N contiguous, a box of 16-bit values is a whole line of columns."""
    as_stored = problem.mode is Mode.FLOAT and kernel.operand_bytes == 2 and not problem.packed
    return kernel.tiling.depth if as_stored and problem.b.contiguous else _WIDTH_UNIT


def _snug(size: int, unit: int, least: int, most: int) -> set[int]:
    """For each number of tiles that can cover `size`, the smallest tile that does."""
    tiles = range(round_up(least, unit), most + 1, unit)
    return {max(round_up(ceil_div(size, ceil_div(size, tile)), unit), tiles[0]) for tile in tiles}


def cuts(problem: Problem, kernel: CudaKernel, card: Card) -> Cut:
    """All that are worth an estimate, with an array in each field."""
    rows, columns, _ = kernel.tile
    # Whole cache lines of the result leave faster, so a width of those is worth a little waste.
    units = {max(_width_unit(problem, kernel), unit) for unit in (32, 64, 0)}
    widths = sorted(set().union(*(_snug(problem.n, unit, 1, columns) for unit in units)))
    heights = sorted(_snug(problem.m, WARP_ROWS, rows - STRIP + 1, rows))
    cluster, width, height = (axis.ravel() for axis in np.meshgrid(range(len(_CLUSTERS)), widths, heights))
    parts, down, across = np.array(_CLUSTERS)[cluster].T
    every = Cut._make((parts, width, down, across, height))
    wanted = suits(problem, kernel, card, every)
    return Cut._make(np.array(every)[:, wanted])


def suits(problem: Problem, kernel: CudaKernel, card: Card, cut: Cut) -> Any:
    """Whether the kernel can run it, with no more than half of a cluster idle."""
    assert kernel.block is not None
    steps, size = steps_along_k(problem, kernel), cut.parts * cut.down * cut.across
    down, across = ceil_div(problem.m, cut.height), ceil_div(problem.n, cut.columns)
    clusters = problem.batches * ceil_div(down, cut.down) * ceil_div(across, cut.across)
    each = ceil_div(steps, cut.parts)
    splits = (
        (kernel.block.teams == 1)
        & (clusters <= resident_clusters(card.processors, size))
        & (cut.columns % (SWIZZLE_LINES * cut.parts) == 0)
        & (each >= _FEWEST_STEPS)
        & (each * (cut.parts - 1) < steps)
    )
    shares_rows = (problem.window is None) & (problem.m > SWIZZLE_LINES * cut.across)
    return (
        (cut.columns % _width_unit(problem, kernel) == 0)
        & (cut.columns % (SWIZZLE_LINES * cut.down) == 0)
        & (2 * down > cut.down)
        & (2 * across > cut.across)
        & ((cut.across == 1) | shares_rows)
        & ((cut.parts == 1) | splits)
    )


def is_sound(kernel: CudaKernel, cut: Cut) -> bool:
    """Whether some problem could be cut so. A tuning file may hold anything."""
    rows, columns, _ = kernel.tile
    return (
        (cut.parts, cut.down, cut.across) in _CLUSTERS
        and cut.height in range(WARP_ROWS, rows + 1, WARP_ROWS)
        and cut.columns in range(1, columns + 1)
    )
