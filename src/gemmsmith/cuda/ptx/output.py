"""From a warp's sums to memory, a chunk of 16 rows by some columns at a time.

With g = lane / 4 and t = lane % 4, a lane holds of each 8 columns of a strip the two at 2t, in row g and then
in row g + 8.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.dtypes import UINT32, DType
from ..formula import apply_formula, divides_exactly
from ..launch import VECTOR_BYTES
from .addressing import Cursor, Pair, has_runs, is_contiguous
from .block import STRIP, WARP_ROWS, Block
from .builder import Predicate, Ptx, Value, at, memory_suffix, vector
from .maths import PtxMath

Sums = list[list[Value]]  # for each strip, in the order that wgmma gives them
Place = tuple[int, int]  # of a pair: one of the lane's rows, and a column
_SECTOR = 32  # bytes that the cache fetches at a time
_SPARE_REGISTERS = 200  # for the sums and the terms that are read ahead


class Corner(NamedTuple):
    """Where a tile, or a warp's share of one, starts.

    The copy engine takes twice as long over a line past the edge as over one inside. So the last tiles are
    moved back, and store only from `first_row` and `first_column` on.
    """

    batch: Value
    row: Value
    column: Value
    first_row: Value
    first_column: Value
    end_row: Value


class Chunk(NamedTuple):
    strip: int
    first: int
    width: int

    @property
    def places(self) -> list[Place]:
        columns = range(self.first, self.first + self.width, 8)
        return [(2 * self.strip + half, column) for column in columns for half in (0, 1)]


class Buffer:
    """A chunk in shared memory, swizzled as the copy engine has it."""

    def __init__(self, ptx: Ptx, start: Value, dtype: DType, width: int, lane: Value) -> None:
        self._ptx, self.start, self._size, self._width = ptx, start, dtype.itemsize, width
        self._line = width * dtype.itemsize
        self._pairs = self._swizzled((lane >> 2) * self._line + (lane & 3) * (2 * self._size))
        self._lane = lane

    def _swizzled(self, offset: Value) -> Value:
        """The number of each 16 bytes in a line is flipped by the number of its 128 bytes in memory."""
        return offset ^ (offset >> 7 & (self._line // VECTOR_BYTES - 1)) << 4

    def pair(self, row: int, column: int) -> str:
        return at(self.start + (self._pairs ^ column % self._width * self._size), row % 2 * 8 * self._line)

    def vector(self, index: int) -> str:
        """The lane's `index`th, where the warp's vectors follow one another."""
        return at(self.start + self._swizzled((self._lane + 32 * index) * VECTOR_BYTES))


class _Term:
    """Read pair by pair. A column's are read again for each strip, which is cheaper than keeping them."""

    def __init__(self, ptx: Ptx, matrix: Any, batch: Value, rows: list[Value], column: Value) -> None:
        self._cursor, self._by_row, self._by_column = (
            Cursor(ptx, matrix, batch, rows, column),
            bool(matrix.rows),
            matrix.step is not None,
        )
        self._read: dict[Place, Pair] = {}

    def _key(self, row: int, column: int) -> Place:
        return row if self._by_row else row // 2 * self._by_column, column * self._by_column

    def fetch(self, chunk: Chunk) -> None:
        for place in chunk.places:
            if self._key(*place) not in self._read:
                self._read[self._key(*place)] = self._cursor.read_pair(*place)

    def pairs(self, chunk: Chunk, buffer: Any) -> dict[Place, Pair]:
        return {place: self._read[self._key(*place)] for place in chunk.places}


class _Plane:
    """A term as large as the result. A warp reads whole lines, several times faster, and deals them out."""

    def __init__(self, ptx: Ptx, matrix: Any, corner: Corner, lane: Value, chunks: list[Chunk]) -> None:
        self._ptx, lanes = ptx, VECTOR_BYTES // matrix.pointer.dtype.itemsize
        across = chunks[0].width // lanes
        self._count = across * WARP_ROWS // 32
        tops = (
            strip * STRIP + index * 32 // across
            for strip in range(chunks[-1].strip + 1)
            for index in range(self._count)
        )
        rows = [corner.row + lane // across + top for top in tops]
        self._cursor = Cursor(ptx, matrix, corner.batch, rows, corner.column + lane % across * lanes)
        self._read: dict[Chunk, list[list[Value]]] = {}

    def fetch(self, chunk: Chunk) -> None:
        rows = range(chunk.strip * self._count, (chunk.strip + 1) * self._count)
        self._read[chunk] = [self._cursor.read_vector(row, chunk.first) for row in rows]

    def pairs(self, chunk: Chunk, buffer: Buffer) -> dict[Place, Pair]:
        ptx = self._ptx
        for index, words in enumerate(self._read[chunk]):
            ptx.emit("st.shared.v4.b32", buffer.vector(index), vector(words))
        _meet_warp(ptx)
        pairs = {place: self._read_pair(buffer.pair(*place)) for place in chunk.places}
        _meet_warp(ptx)
        return pairs

    def _read_pair(self, place: str) -> Pair:
        ptx, dtype = self._ptx, self._cursor.dtype
        if dtype.is_float and dtype.bits == 16:
            word = ptx.compute("ld.shared.b32", UINT32, place)
            return lambda: ptx.halves(word, dtype)
        first, second = ptx.register(dtype), ptx.register(dtype)
        ptx.emit(f"ld.shared.v2.{memory_suffix(dtype)}", vector([first, second]), place)
        return lambda: (first, second)


def _meet_warp(ptx: Ptx) -> None:
    ptx.emit("bar.warp.sync", UINT32.highest)


class Output:
    """One tile's. If `out` has a descriptor, results leave through a warp's buffers and the copy engine.

    It is made before the products, so that the small terms arrive under them.
    """

    def __init__(
        self, ptx: Ptx, target: Any, block: Block, corner: Corner, lane: Value, staging: Value
    ) -> None:
        self._ptx, self._target, self._block, self._corner = ptx, target, block, corner
        self._lane, self._staging, self._out = lane, staging, target.out
        self._dtype: DType = target.formula.epilogue.result
        ptx.exact_division = divides_exactly(target.formula)
        self._chunks = [
            Chunk(strip, first, block.chunk)
            for strip in range(block.strips)
            for first in range(0, block.share, block.chunk)
        ]
        tops = (strip * STRIP + half for strip in range(block.strips) for half in (0, 8))
        self._rows = [corner.row + (lane >> 2) + top for top in tops]
        self._large = [
            index for index, term in enumerate(target.terms) if term.rows and term.step is not None
        ]
        self._terms: dict[int, _Term | _Plane] = {}
        self._fetched = dict.fromkeys(range(len(target.terms)), 0)
        for index, term in enumerate(target.terms):
            if index not in self._large:
                self._terms[index] = _Term(ptx, term, *self._lanes_place())
                self._prefetch(term, "L1")
        self._small_lead = max((16 if block.crowded else 64) // block.chunk, 1)
        # A pair of 16-bit values takes a register, and a lane has a pair for each four columns.
        cost = sum(
            block.chunk * max(target.terms[index].pointer.dtype.itemsize, 2) // 8 for index in self._large
        )
        self._large_lead = max((_SPARE_REGISTERS - block.sums) // max(cost, 1), 1)
        self._fetch(self._small_lead, 0)

    def _lanes_place(self) -> tuple[Value, list[Value], Value]:
        return self._corner.batch, self._rows, self._corner.column + (self._lane & 3) * 2

    def prefetch_large_terms(self, when: Predicate) -> None:
        if self._large:
            with self._ptx.when(when):
                for index in self._large:
                    self._prefetch(self._target.terms[index], "L2")

    def _prefetch(self, term: Any, cache: str) -> None:
        """The warp's share of a term, with the lanes of a row on neighbouring sectors."""
        if not is_contiguous(term):
            return
        corner, block, span = self._corner, self._block, _SECTOR // term.pointer.dtype.itemsize
        across = 2 if term.rows else 32
        rows = [
            corner.row + self._lane // across + strip * STRIP
            for strip in range(block.strips if term.rows else 1)
        ]
        offset = self._lane % across * span
        cursor = Cursor(self._ptx, term, corner.batch, rows, corner.column + offset)
        for row in range(len(rows)):
            for column in range(0, block.share, across * span):
                cursor.prefetch(row, column, cache, offset < block.share - column)

    def read_large_terms(self) -> None:
        """The first chunks of them, under the last products."""
        size = self._dtype.itemsize
        dealt = self._out.descriptor and self._block.chunk * size >= _SECTOR
        for index in self._large:
            term = self._target.terms[index]
            if dealt and term.pointer.dtype.itemsize == size and has_runs(term, VECTOR_BYTES // size):
                self._terms[index] = _Plane(self._ptx, term, self._corner, self._lane, self._chunks)
            else:
                self._terms[index] = _Term(self._ptx, term, *self._lanes_place())
        self._fetch(0, self._large_lead)

    def _fetch(self, small: int, large: int) -> None:
        """Read terms up to these numbers of chunks."""
        for index, term in self._terms.items():
            wanted = large if index in self._large else small
            for chunk in self._chunks[self._fetched[index] : wanted]:
                term.fetch(chunk)
            self._fetched[index] = max(self._fetched[index], wanted)

    def finish(self, sums: Sums) -> None:
        ptx, target, corner, math = self._ptx, self._target, self._corner, PtxMath(self._ptx)
        cursor = None if self._out.descriptor else Cursor(ptx, self._out, *self._lanes_place())
        for number, chunk in enumerate(self._chunks):
            buffer = None if cursor else self._free_buffer(number)
            pairs = [self._terms[index].pairs(chunk, buffer) for index in range(len(target.terms))]  # type: ignore[arg-type]
            # Each finished chunk frees registers, so the large terms' lead can grow.
            self._fetch(number + 1 + self._small_lead, self._large_lead + min(max(2 * number, 1), number + 3))
            top, left = corner.row + chunk.strip * STRIP, corner.column + chunk.first
            owned = (top >= corner.first_row) & (top < corner.end_row) & (left >= corner.first_column)
            for row, column in chunk.places:
                terms = [term[row, column]() for term in pairs]
                results = [
                    apply_formula(
                        math, target.formula, total, [*(term[index] for term in terms), *target.scalars]
                    )
                    for index, total in enumerate(sums[chunk.strip][column // 2 + row % 2 * 2 :][:2])
                ]
                if buffer:
                    ptx.emit(
                        f"st.shared.v2.{memory_suffix(self._dtype)}",
                        buffer.pair(row, column),
                        vector(results),
                    )
                elif cursor:
                    cursor.write_pair(row, column, results, owned & (self._rows[row] < self._out.height))
            if buffer:
                self._store(buffer, [left, top], owned & (top < self._out.height))

    def _free_buffer(self, number: int) -> Buffer:
        ptx, width = self._ptx, self._block.chunk
        nbytes = WARP_ROWS * width * self._dtype.itemsize
        buffers = self._block.staging // nbytes
        if number == 0 or number >= buffers:
            ptx.emit("cp.async.bulk.wait_group.read", buffers - 1 if number else 0)
            _meet_warp(ptx)
        return Buffer(ptx, self._staging + number % buffers * nbytes, self._dtype, width, self._lane)

    def _store(self, buffer: Buffer, coordinates: list[Value], wanted: Predicate) -> None:
        ptx = self._ptx
        coordinates += [self._corner.batch] if self._out.batched else []
        ptx.emit("fence.proxy.async.shared::cta")
        _meet_warp(ptx)
        with ptx.when(ptx.elect()):
            instruction = f"cp.async.bulk.tensor.{len(coordinates)}d.global.shared::cta.bulk_group"
            ptx.emit(
                instruction,
                f"[{self._out.descriptor.address}, {vector(coordinates)}]",
                at(buffer.start),
                when=wanted,
            )
            ptx.emit("cp.async.bulk.commit_group")
