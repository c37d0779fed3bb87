"""How long a PTX kernel takes: its waves of tiles, against what the caches, memory and power allow."""

from __future__ import annotations

from typing import NamedTuple

from ..core.problem import Problem
from ..core.sizes import ceil_div
from .cards import Card
from .launch import VECTOR_BYTES
from .ptx.block import LINE_BYTES, STRIP, Block
from .table import CudaKernel
from .tiles import Cut, large_terms, resident_clusters, steps_along_k


class Costs(NamedTuple):
    """In one processor's cycles, unless said otherwise. Fitted to an H100 by benchmarks/cuda_tiles.py."""

    start: float = 1730
    cluster_start: float = 326
    # A step along K.
    column: float = 2.41  # of a strip, on the tensor cores
    narrow_strip: float = 100  # the least, whatever its columns
    promotion: float = 1  # for each column of a strip that one warpgroup promotes
    promotion_wait: float = 100
    line: float = 2.09  # into shared memory
    memory_line: float = 2.31  # the same for weights that no other tile brings into L2
    pixel: float = 2.83  # the same for a convolution's input
    step: float = 190  # the least
    paired_step: float = 12.8  # more, for waiting on the other block
    # Finishing a tile. The rest are for each sum of a thread.
    tile: float = 742
    chunk: float = 71.8
    plain: float = 7.22
    activation: float = 30.5
    requantising: float = 7.96
    large_term: float = 8
    ragged: float = 30  # where the result's rows are not whole vectors
    exchange: float = 32.8  # among the parts of K
    sharing: float = 1.7  # how much longer all that takes with two warpgroups at it
    split: float = 1180
    # The whole card. Power holds back the clock, as if each product and each line from L2 took time.
    cache_line: float = 3.44
    memory_share: float = 0.868
    powered_column: float = 2.38
    powered_line: float = 0.331
    sharpness: float = 3.41  # limits that are close to each other never overlap perfectly


COSTS = Costs()


def ptx_seconds(problem: Problem, kernel: CudaKernel, card: Card, cut: Cut, costs: Costs = COSTS) -> float:
    assert kernel.block is not None
    block = kernel.block._replace(parts=cut.parts, columns=cut.columns, down=cut.down, across=cut.across)
    m, n, rows = problem.m, problem.n, min(problem.m, block.rows)
    clusters = problem.batches * ceil_div(m, block.rows * cut.down) * ceil_div(n, cut.columns * cut.across)
    waves = ceil_div(clusters, resident_clusters(card, block.cluster))
    steps = ceil_div(steps_along_k(problem, kernel), cut.parts)

    def slowest(*limits: float) -> float:
        return float(sum(limit**costs.sharpness for limit in limits) ** (1 / costs.sharpness))

    strips = block.rows // STRIP
    multiplying = strips * max(cut.columns * costs.column, costs.narrow_strip)
    if block.promoted:  # while one warpgroup promotes, the other has the tensor cores
        alone = multiplying / strips + cut.columns * costs.promotion + costs.promotion_wait
        multiplying = max(multiplying, block.strips * alone)
    feeding = rows * (costs.pixel if problem.window else costs.line)
    feeding += cut.columns * (costs.memory_line if m <= block.rows else costs.line)
    step = max(multiplying, feeding, costs.step) + costs.paired_step * (cut.down * cut.across - 1)
    summing, finishing = steps * step, _finishing(problem, block, costs)
    if block.teams == 1:
        busy = waves * (summing + finishing) - finishing
    else:
        busy = max(waves * summing, ceil_div(waves, 2) * (summing + finishing) - finishing)

    each = clusters * block.cluster * steps / card.processors
    lines = each * (rows / cut.across + cut.columns / cut.down)
    power = each * strips * cut.columns * costs.powered_column + lines * costs.powered_line
    a_values = m * problem.k if problem.image is None else min(m * problem.k, _count(problem.image.shape))
    results = m * n * problem.out.dtype.itemsize * (1 + large_terms(problem))
    streamed = problem.batches * ((a_values + n * problem.k) * kernel.operand_bytes + results)
    memory = streamed / (costs.memory_share * card.bandwidth) * card.clock
    start = costs.start + costs.cluster_start * (block.cluster - 1) ** 0.5
    cycles: float = start + slowest(max(busy, power), lines * costs.cache_line, memory) + finishing
    return cycles / card.clock


def _count(shape: tuple[int, ...]) -> int:
    images, height, width, channels = shape
    return images * height * width * channels


def _finishing(problem: Problem, block: Block, costs: Costs) -> float:
    epilogue, size = problem.epilogue, problem.out.dtype.itemsize
    per_sum = (
        costs.plain
        + costs.activation * (epilogue.activation not in (None, "clamp"))
        + costs.requantising * (epilogue.rounding is not None)
        + costs.large_term * large_terms(problem)
        + costs.ragged * (problem.n * size % VECTOR_BYTES != 0)
    )
    chunks = block.share // min(block.share & -block.share, LINE_BYTES // max(size, 2))
    cycles = block.share / 2 * per_sum + chunks * costs.chunk
    if block.parts > 1:  # only the warps that have rows take part
        cycles += block.columns / 2 * costs.exchange * min(problem.m / block.rows, 1)
    crowding = costs.sharing if block.team_size > 1 else 1
    return costs.tile + costs.split * (block.parts > 1) + block.strips * cycles * crowding
