"""A list of launches in the making, with its scratch, and the passes that prepare operands."""

from __future__ import annotations

from typing import Any

from ..core.dtypes import FLOAT32, INT32, INT64, NIBBLES, UINT4, UINT8, DType
from ..core.epilogue import sign_shift
from ..core.quantized import BLOCK_UNIT
from ..core.sizes import ceil_div, round_up
from .cards import HOPPER, Card
from .launch import VECTOR_BYTES, Integer, Launch, Tiling, Weights, Work, extent
from .ptx.passes import THREADS
from .regions import Region

SCRATCH = "scratch"
_SCRATCH_ALIGNMENT = 256
_ALONG_ROWS, _ACROSS_ROWS, _WHOLE_ROWS = (8, 256), (64, 64), (2, 1024)  # tiles
_EXPANDING = Tiling(1, 32, 128)


def grid(region: Region, rows: int, columns: int | None) -> Work:
    """Tiles over a region; without `columns` each covers whole rows."""
    down, across = ceil_div(region.height, rows), ceil_div(region.width, columns) if columns else 1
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
        across, vectors = _lies_across(read), written.width * written.dtype.itemsize // VECTOR_BYTES
        threads = written.batches * written.height * round_up(vectors, 2 if across else 1)
        self._read(source)
        arguments = (
            read.matrix(),
            zeros and zeros.matrix(),
            written.matrix(),
            Integer(written.batches, True),
            across,
        )
        self.add("ptx.copy", arguments, ceil_div(threads, THREADS))
        return copy

    def sum_rows(self, source: Region, sums: Region, lift: int | None = None) -> Region:
        lines = 32 if _lies_across(source) else 4
        self._read(source)
        arguments = source.matrix(), lift, sums.matrix(), Integer(sums.batches, True), lines
        self.add("ptx.sum_rows", arguments, ceil_div(sums.batches * source.height, lines))
        return sums

    def pack_nibbles(self, source: Region, lift: int, words: Region) -> None:
        work = grid(words._replace(width=words.width * BLOCK_UNIT), *_ACROSS_ROWS)
        self._pass("pack_nibbles", source, (lift, words.matrix()), work, _ACROSS_ROWS)

    def expand(self, weights: Weights, copy: Region) -> None:
        work = grid(copy, _EXPANDING.columns, _EXPANDING.depth)
        self.add(
            "decoding.expand_weights",
            (weights, copy.matrix(), work, _EXPANDING, copy.dtype),
            work.tiles.value,
        )

    def quantize(self, source: Region, dtype: DType, per: str) -> tuple[Region, Region]:
        """The int8 levels of a float operand, held as `dtype`, and their scales for each "row" or "block"."""
        levels = self.pitched(dtype, source)
        if per == "row":
            tile = _tile_for(source, _WHOLE_ROWS)
            kernel, work = "quantize_rows", grid(levels, tile[0], None)
            scales = Region.column(SCRATCH, FLOAT32, levels.batches, source.height)
        else:
            tile = _tile_for(source, _ALONG_ROWS)
            kernel, work = "quantize_groups", grid(levels, *tile)
            groups = ceil_div(source.width, BLOCK_UNIT)
            scales = Region.pitched(SCRATCH, FLOAT32, levels.batches, groups, source.height)
        scales = self.reserve(scales)
        if per == "block":
            scales = scales.transposed()
        self._pass(kernel, source, (levels.matrix(), scales.matrix()), work, tile)
        return levels, scales

    def _pass(
        self, kernel: str, source: Region, rest: tuple[Any, ...], work: Work, tile: tuple[int, int]
    ) -> None:
        self._read(source)
        self.add(f"passes.{kernel}", (source.matrix(), *rest, work, *tile), work.tiles.value)

    def _read(self, source: Region) -> None:
        self.pass_bytes += source.batches * source.height * source.width * source.dtype.itemsize


def _lies_across(source: Region) -> bool:
    """Whether its columns are contiguous, and not its rows."""
    return source.access.rows.stride == source.dtype.itemsize and source.width > 1


def _tile_for(source: Region, usual: tuple[int, int]) -> tuple[int, int]:
    return _ACROSS_ROWS if _lies_across(source) else usual
