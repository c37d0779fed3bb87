"""Quantised weights as float32, a vector of one column at a time. `weights.py` has their layout."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.dtypes import FLOAT8, FLOAT32, INT32
from ...core.quantized import BLOCK_UNIT
from ..launch import VECTOR_BYTES
from .addressing import Cursor
from .builder import Ptx, Value

_MASK_THEN_FLIP = 0x6A  # lop3's table for (x & y) ^ z


def vector_depth(weights: Any) -> int:
    """The values of K in a vector."""
    return BLOCK_UNIT if weights.per_word == 8 else VECTOR_BYTES


class Vectors:
    """Of some columns, each of which holds the place `k` along K."""

    def __init__(self, ptx: Ptx, weights: Any, batch: Value, columns: list[Value], k: Value) -> None:
        self._ptx, self._weights, self._k, self._count = ptx, weights, k, len(columns)
        self._nibbles = weights.per_word == 8
        start = k // BLOCK_UNIT if self._nibbles else k & -VECTOR_BYTES
        self._levels = Cursor(ptx, weights.levels, batch, columns, start)
        self._scales, self._zeros = (
            matrix and Cursor(ptx, matrix, batch, columns, k // (BLOCK_UNIT * weights.groups_per_block))
            for matrix in (weights.scales, weights.zeros)
        )

    def prefetch(self) -> None:
        for cursor in filter(None, (self._levels, self._scales, self._zeros)):
            for column in range(self._count):
                cursor.prefetch(column, 0, "L2")

    def scale(self, column: int) -> Any:
        return self._scales.read(column, 0) if self._scales else 1

    def levels(self, column: int) -> Iterator[Value]:
        """Less their zero point, in the order of K."""
        return self._decode(column, self._levels.read_vector(column, 0))

    def levels_from_k(self, column: int) -> Iterator[Value]:
        """Only the first 8 hold, and `k` must be a multiple of 8."""
        words, eighth = self._levels.read_vector(column, 0), self._k.to(INT32) >> 3
        if self._nibbles:
            return self._decode(column, [word >> (eighth & 3) * 4 for word in words])
        halves = zip(words[:2], words[2:], strict=True)
        return self._decode(column, [self._ptx.select(eighth & 1 == 0, *pair) for pair in halves])

    def _decode(self, column: int, words: list[Value]) -> Iterator[Value]:
        """Conversions are slow, so a level's bits go where they count as units in a float's significand, and
        the leading one is subtracted along with the zero point."""
        ptx, kind = self._ptx, self._weights.kind
        places = [(word, low) for word in words for low in (0, 8, 16, 24)]
        if kind == "float":
            return ((word >> low).retyped(FLOAT8).to(FLOAT32) for word, low in places)
        if self._nibbles:
            places = [(word, low + half) for low in (0, 4, 8, 12) for word in words for half in (0, 16)]
        mask = 15 if self._nibbles else 255
        lift = (mask + 1) // 2 * (kind == "signed")
        flip = 0 if self._nibbles else lift  # signed nibbles are stored lifted
        zero = self._zeros.read(column, 0).to(FLOAT32) if self._zeros else ptx.constant(0.0)

        def level(word: Value, low: int) -> Value:
            shift = low % 16
            origin = 127 + 23 - shift << 23 | flip << shift
            bits = ptx.compute(
                "lop3.b32", FLOAT32, word >> low - shift, mask << shift, origin, _MASK_THEN_FLIP
            )
            exact: Value = bits - (zero + (2 ** (23 - shift) + lift))
            return exact

        return (level(*place) for place in places)
