"""The inner blocks of one row against a B in place, which are too shallow to afford a tile's overheads."""

from __future__ import annotations

import itertools

from ..compiler.ir import I64, PTR, Function, Module, constant, loop, type_of, when
from ..host.memory import CACHE_LINE
from .multipliers import Multiplier, unit_type
from .records import Work, entry_of
from .tile import Reading

SWEPT_DEPTH = 8  # rows of an unpacked B that are read side by side; hardware prefetchers follow no more
_VECTORS = 2  # of each row in turn; they follow longer bites less well


def define_sweep(module: Module, multiplier: Multiplier, reading: Reading) -> Function:
    """`sweep(work, columns)` adds `SWEPT_DEPTH` rows of B into the sums, with the same bits as a tile."""
    weights, lanes = reading.weights, multiplier.lanes
    sums_type, width = type_of(multiplier.sums) * lanes, weights.layout.bytes_per_k
    with module.function("sweep", PTR, I64, attributes="noinline") as function:
        work, columns = Work(function.arguments[0], hoisted=True), function.arguments[1]
        row, distance = entry_of(work.a_rows, 0) + work.a_offset, work.job.prefetch.distance
        factors = [multiplier.broadcast(row + k * multiplier.a.itemsize) for k in range(SWEPT_DEPTH)]
        starts = [work.b + work.job.weights.bytes_per_k * k for k in range(SWEPT_DEPTH)]
        with loop(0, columns, _VECTORS * lanes, lands=True) as column:
            runs = [start + column * weights.layout.element.itemsize for start in starts]
            if reading.prefetch:
                with when(distance != 0):
                    for run, line in itertools.product(runs, range(0, _VECTORS * width, CACHE_LINE)):
                        (run + distance + line).prefetch(2)
            totals = [constant(sums_type, 0)] * _VECTORS
            for run, factor in zip(runs, factors, strict=True):
                for vector, total in enumerate(totals):
                    units = (run + vector * width).load(unit_type(weights.layout))
                    totals[vector] = multiplier.multiply_add(
                        total, factor, multiplier.widen(units, weights, 0, None)
                    )
            for vector, total in enumerate(totals):
                kept = work.sums + (column * multiplier.sums.itemsize + vector * sums_type.size)
                kept.store(total + kept.load(sums_type))
    return function
