"""A list of launches in the making, with its scratch, and the passes that prepare operands."""

from __future__ import annotations

import math
from typing import Any

from ..core.dtypes import FLOAT32, INT32, INT64, NIBBLES, UINT4, UINT8, DType
from ..core.epilogue import sign_shift
from ..core.quantized import BLOCK_UNIT
from ..core.sizes import ceil_div, reciprocal, round_up
from .cards import HOPPER, Card
from .launch import LARGEST_NARROW, VECTOR_BYTES, Integer, Launch, Matrix, Weights, Work, extent
from .ptx.passes import EXPANDED_RUN, THREADS
from .regions import Region

SCRATCH = "scratch"
_SCRATCH_ALIGNMENT = 256


def grid(region: Region, rows: int, columns: int) -> Work:
    down, across = ceil_div(region.height, rows), ceil_div(region.width, columns)
    wide = extent(max(region.height, region.width)).wide  # rows and columns are computed in these types
    return Work(extent(region.batches * down * across), Integer(down, wide), Integer(across, wide))


def lift_of(dtype: DType) -> int | None:
    """What is added to a 4-bit value to store it unsigned; None for any other type."""
    return sign_shift(dtype, UINT4) if dtype in NIBBLES else None


def sums_region(buffer: str, of: Region) -> Region:
    """One sum for each row of `of`."""
    dtype = INT32 if of.width * UINT8.highest <= INT32.highest else INT64
    return Region.column(buffer, dtype, of.batches, of.height)


class Steps:
    def __init__(self, card: Card) -> None:
        self.launches: list[Launch] = []
        self.scratch_bytes = 0
        self.pass_bytes = 0  # read by passes over operands
        self._overlapped = card.capability >= HOPPER

    def reserve(self, region: Region, nbytes: int = 0) -> Region:
        """Move a region to a place of its own in scratch."""
        offset = self.scratch_bytes
        # Even an empty region is passed to kernels, and so needs an address.
        self.scratch_bytes += round_up(max(region.nbytes, nbytes, 1), _SCRATCH_ALIGNMENT)
        return region._replace(buffer=SCRATCH, offset=offset)

    def pitched(self, dtype: DType, like: Region) -> Region:
        """Scratch for a copy of `like`; if that is the same in every batch, it is kept once."""
        batches = like.batches if like.access.batch.varies else 1
        return self.reserve(Region.pitched(SCRATCH, dtype, batches, like.height, like.width))

    def add(self, kernel: str, arguments: tuple[Any, ...], programs: int, **settings: Any) -> None:
        if programs:
            self.launches.append(Launch(kernel, (*arguments, self._overlapped), programs, **settings))

    def copy(self, source: Region, copy: Region, zeros: Region | None = None) -> Region:
        """`copy`, or its transpose, has whole vectors."""
        read, written = (source, copy) if copy.has_whole_vectors else (source.transposed(), copy.transposed())
        inputs = self._read(read), zeros and zeros.matrix()
        self._add_runs("copy", inputs, written, VECTOR_BYTES // written.dtype.itemsize, _lies_across(read))
        return copy

    def sum_rows(self, source: Region, sums: Region, lift: int | None = None) -> Region:
        lines = 32 if _lies_across(source) else 4
        arguments = self._read(source), lift, sums.matrix(), Integer(sums.batches, True), lines
        self.add("ptx.sum_rows", arguments, ceil_div(sums.batches * source.height, lines))
        return sums

    def pack_nibbles(self, source: Region, lift: int, words: Region) -> None:
        self._add_runs("pack_nibbles", (self._read(source), lift), words, 1, across=True)

    def expand(self, weights: Weights, copy: Region) -> None:
        self._add_runs("expand_weights", (weights,), copy, EXPANDED_RUN, _lies_across(copy))

    def quantize(self, source: Region, dtype: DType, per: str) -> tuple[Region, Region]:
        """The int8 levels of a float operand, held as `dtype`, and their scales for each "row" or "block"."""
        levels = self.pitched(dtype, source)
        if per == "block":
            groups = ceil_div(source.width, BLOCK_UNIT)
            scales = self.reserve(Region.pitched(SCRATCH, FLOAT32, levels.batches, groups, source.height))
            inputs = self._read(source), scales.transposed().matrix()
            self._add_runs("quantize_groups", inputs, levels, BLOCK_UNIT, _lies_across(source))
            return levels, scales.transposed()
        if _lies_across(source):
            source = self.copy(source, self.pitched(source.dtype, source))
        scales = self.reserve(Region.column(SCRATCH, FLOAT32, levels.batches, source.height))
        arguments = self._read(source), scales.matrix(), levels.matrix()
        self.add("ptx.quantize_rows", arguments, levels.batches * levels.height)
        return levels, scales

    def _add_runs(self, kernel: str, inputs: tuple[Any, ...], target: Region, run: int, across: bool) -> None:
        counts = target.height, ceil_div(target.width, run * (1 + across))
        threads = target.batches * math.prod(counts) * (1 + across)
        narrow = threads < LARGEST_NARROW
        reciprocals = (Integer(reciprocal(count), True) if narrow else None for count in counts)
        arguments = *inputs, target.matrix(), Integer(target.batches, True), *reciprocals, run, across
        self.add(f"ptx.{kernel}", arguments, ceil_div(threads, THREADS))

    def _read(self, source: Region) -> Matrix:
        self.pass_bytes += source.batches * source.height * source.width * source.dtype.itemsize
        return source.matrix()


def _lies_across(source: Region) -> bool:
    """Whether its columns are contiguous, and not its rows."""
    return source.access.rows.stride == source.dtype.itemsize and source.width > 1
