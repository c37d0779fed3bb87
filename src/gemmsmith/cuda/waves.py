"""How long a wgmma kernel takes: its waves of tiles, against what the caches, memory and power allow.

Every number may be an array, so that all of a problem's cuts are estimated at once.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..core.problem import Problem
from ..core.sizes import ceil_div
from .cards import Card
from .launch import VECTOR_BYTES
from .ptx.block import LINE_BYTES, STRIP
from .table import CudaKernel
from .tiles import Cut, large_terms, resident_clusters, steps_along_k


class Costs(NamedTuple):
    """In one processor's cycles, unless said otherwise. Fitted to an H100 by benchmarks/cuda_tiles.py."""

    start: float = 1090
    crowded_start: float = 1100  # more, where the next kernel finds no idle processors to start on
    cluster_start: float = 714
    # A step along K.
    column: float = 2.86  # of a strip, on the tensor cores
    narrow_strip: float = 112  # the least, whatever its columns
    promotion: float = 1.47  # for each column of a strip that one warpgroup promotes
    promotion_wait: float = 20.8
    line: float = 2.16  # into shared memory
    lone_line: float = 2.27  # the same where the other processor of a pair is idle
    shared_row: float = 0.539  # more for a line of `a` that a cluster shares
    shared_column: float = 0.563
    memory_line: float = 1.51  # more for a line of `b` that no other cluster brings into L2
    pixel: float = 1.38  # more for a line of a convolution's input
    step: float = 160  # the least
    step_sharpness: float = 12.1
    # Finishing a tile. The rest are for each sum of a thread.
    tile: float = 1030
    chunk: float = 164
    plain: float = 10
    activation: float = 29.8
    requantising: float = 0.578
    large_term: float = 16.4
    ragged: float = 250  # where the result's rows are not whole vectors
    exchange: float = 34.1  # among the parts of K
    sharing: float = 1.59  # how much longer all that takes with two warpgroups at it
    split: float = 572
    # The whole card. Power holds back the clock, as if each product and each line from L2 took time.
    cache_line: float = 1.6
    cached_weight: float = 1.52  # how much longer that is for a line of `b`
    memory_share: float = 1.09
    powered_column: float = 2.59
    powered_idle: float = 0.309  # the share of that for rows that are dropped
    powered_line: float = 0.378
    sharpness: float = 2.14  # limits that are close to each other never overlap perfectly


COSTS = Costs()


class Load(NamedTuple):
    """All that the estimate needs of a problem, a kernel and a card."""

    batches: Any
    m: Any
    n: Any
    steps: Any
    streamed: Any  # bytes from and to memory
    result_bytes: Any
    large_terms: Any
    window: Any
    activation: Any
    requantising: Any
    rows: Any
    strips: Any
    teams: Any
    team_size: Any
    promoted: Any
    processors: Any
    clock: Any
    bandwidth: Any

    @staticmethod
    def of(problem: Problem, kernel: CudaKernel, card: Card) -> Load:
        block, epilogue = kernel.block, problem.epilogue
        assert block is not None
        batches, m, n, k, size = problem.batches, problem.m, problem.n, problem.k, problem.out.dtype.itemsize
        a_values = min(m * k, math.prod(problem.image.shape)) if problem.image else m * k
        streamed = (a_values + n * k) * kernel.operand_bytes + m * n * size * (1 + large_terms(problem))
        return Load(
            batches,
            m,
            n,
            steps=steps_along_k(problem, kernel),
            streamed=float(batches * streamed),
            result_bytes=size,
            large_terms=large_terms(problem),
            window=problem.window is not None,
            activation=epilogue.activation not in (None, "clamp"),
            requantising=epilogue.rounding is not None,
            **{name: getattr(block, name) for name in ("rows", "strips", "teams", "team_size", "promoted")},
            **{name: getattr(card, name) for name in ("processors", "clock", "bandwidth")},
        )


def _slowest(sharpness: float, *limits: Any) -> Any:
    return sum(limit**sharpness for limit in limits) ** (1 / sharpness)


def wgmma_seconds(load: Load, cut: Cut, costs: Costs = COSTS) -> Any:
    size, rows = cut.down * cut.across * cut.parts, np.minimum(load.m, cut.height)
    clusters = (
        load.batches * ceil_div(load.m, cut.height * cut.down) * ceil_div(load.n, cut.columns * cut.across)
    )
    waves = ceil_div(clusters, resident_clusters(load.processors, size))
    steps, sparse = ceil_div(load.steps, cut.parts), 2 * clusters * size <= load.processors

    strips = load.rows // STRIP
    multiplying = strips * np.maximum(cut.columns * costs.column, costs.narrow_strip)
    # While one warpgroup promotes, the other has the tensor cores.
    alone = multiplying / strips + cut.columns * costs.promotion + costs.promotion_wait
    multiplying = np.maximum(multiplying, load.promoted * load.strips * alone)
    line = np.where(sparse & (size == 1), costs.lone_line, costs.line)
    feeding = rows * (line + load.window * costs.pixel + (cut.across > 1) * costs.shared_row)
    feeding += cut.columns * (line + (cut.down > 1) * costs.shared_column)
    feeding += cut.columns / cut.down * (load.m <= cut.height * cut.down) * costs.memory_line
    summing = steps * _slowest(costs.step_sharpness, multiplying, feeding, costs.step)
    finishing = _finishing(load, cut, costs)
    busy = np.maximum(waves * summing, ceil_div(waves, load.teams) * (summing + finishing) - finishing)

    each = clusters / load.processors * size * steps
    lines = each * (rows / cut.across + cut.columns / cut.down * costs.cached_weight)
    working = (rows + (load.rows - rows) * costs.powered_idle) / STRIP
    power = each * working * cut.columns * costs.powered_column + lines * costs.powered_line
    memory = load.streamed / (costs.memory_share * load.bandwidth) * load.clock
    start = costs.start + np.where(sparse, 0, costs.crowded_start) + costs.cluster_start * (size - 1) ** 0.5
    running = _slowest(costs.sharpness, np.maximum(busy, power), lines * costs.cache_line, memory)
    return (start + running + finishing) / load.clock


def _finishing(load: Load, cut: Cut, costs: Costs) -> Any:
    filled = np.minimum(load.m, cut.height) / load.rows  # only the warps that have rows take part
    per_sum = (
        costs.plain
        + costs.activation * load.activation
        + costs.requantising * load.requantising
        + costs.large_term * load.large_terms
        + costs.ragged * filled * (load.n * load.result_bytes % VECTOR_BYTES != 0)
    )
    share, split = cut.columns // cut.parts, cut.parts > 1
    chunks = share // np.minimum(share & -share, LINE_BYTES // np.maximum(load.result_bytes, 2))
    cycles = share / 2 * per_sum + chunks * costs.chunk + split * cut.columns / 2 * costs.exchange * filled
    crowding = np.where((load.team_size > 1) & (filled > 0.5), costs.sharing, 1)
    return costs.tile + costs.split * split + load.strips * cycles * crowding
