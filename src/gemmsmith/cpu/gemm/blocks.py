"""Products of an A quantised in blocks: integer sums over each 32 values of k, then scaled in float32."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...core.dtypes import DType
from ...core.epilogue import sign_shift
from ...core.quantized import BLOCK_UNIT
from ..compiler.ir import F32, I8, I32, Type, Value, Variable, constant, intrinsic, shuffle, stack
from .layout import Format
from .multipliers import Multiplier, nibble_plane, outer_product, unit_type
from .tile import Sums, Tile

# A staged block: 32 int8 from −127 to 127, their float32 scale, and their sum times `sum_factor` as int32.
SCALE_AT, SUM_AT, BLOCK_BYTES = BLOCK_UNIT, BLOCK_UNIT + 4, BLOCK_UNIT + 8


@dataclass(frozen=True)
class BlockProducts(Multiplier):
    """The portable form. An instruction set overrides the steps that it has instructions for."""

    a_in_place: ClassVar[bool] = False
    a_in_blocks: ClassVar[bool] = True

    def depth_unit(self, weights: Format) -> int:
        return BLOCK_UNIT

    def unroll(self, weights: Format) -> int:
        return 1

    def widening_cycles(self, weights: Format) -> float:
        return 0.75 * self.cycles if weights.layout.element.bits == 4 else 0.0

    def operand_type(self, weights: Format) -> DType:
        """What `widen` yields; only its sign and width matter."""
        return weights.layout.element

    def widen(self, units: Value, weights: Format, part: int, zeros: Value | None) -> Value:
        if weights.layout.element.bits == 4:
            return nibble_plane(units, part)
        return units if self.operand_type(weights) is weights.layout.element else units ^ 0x80808080

    def sum_factor(self, weights: Format) -> int:
        """Where every zero point is the same, staging multiplies it in, once for all the columns."""
        return -1 if weights.shifted else -sign_shift(weights.dtype, self.operand_type(weights))

    def partial_type(self) -> Type:
        """The element in which `multiply_add` sums one block."""
        return I32

    def multiply_add(self, total: Value, a: Value, b: Value) -> Value:
        products = a.view(I8).to(I32) * b.view(I8).to(I32)
        for first in range(4):
            total = total + shuffle(products, None, range(first, 4 * self.lanes, 4))
        return total

    def block_sums(self, partial: Value) -> Value:
        return partial

    def zero_point_term(self, negated_sum: Value, zeros: Value) -> Value:
        """The product of two vectors of int32 whose values fit int16."""
        product: Value = negated_sum * zeros
        return product

    def multiply_tile(self, tile: Tile) -> Sums:
        weights, parameters = tile.reading.weights, tile.parameters
        group, vector_type = weights.layout.group, F32 * self.lanes
        shift = sign_shift(weights.dtype, self.operand_type(weights))
        # The float sums change once a block, so a large tile leaves the registers to the integer ones.
        crowded = 2 * tile.rows * tile.vectors + min(tile.rows, tile.vectors) + 4 > self.isa.registers
        memory = stack(tile.rows * tile.vectors * vector_type.size)
        places = [
            [memory + (row * tile.vectors + v) * vector_type.size for v in range(tile.vectors)]
            for row in range(tile.rows)
        ]
        for place in (place for row in places for place in row):
            place.store(constant(vector_type, 0))
        block_start = Variable(0)

        def multiply_block(k: Value) -> None:
            blocks = [tile.a(row) + block_start.value for row in range(tile.rows)]

            def correction(row: int, vector: int) -> Value:
                if not (weights.shifted or shift):
                    return constant(I32 * self.lanes, 0)
                term: Value = (blocks[row] + SUM_AT).load(I32).splat(self.lanes)
                if parameters and weights.shifted:
                    return self.zero_point_term(term, parameters.zeros(vector) + shift)
                return term

            # Sums of int32 can start from the zero points' correction, which saves adding it.
            early = self.partial_type() is I32
            zero = constant(I32 * self.lanes, 0).view(self.partial_type())
            partial = [
                [Variable(correction(row, vector) if early else zero) for vector in range(tile.vectors)]
                for row in range(tile.rows)
            ]
            readers = [self.read_row(block, BLOCK_UNIT) for block in blocks]
            for offset in range(0, BLOCK_UNIT, self.depth):

                def b(vector: int, offset: int = offset) -> Value:
                    units = tile.load_b(
                        vector, k + (offset - offset % group), unit_type(weights.layout), crowded
                    )
                    return self.widen(units, weights, offset % group // self.depth, None)

                def a(row: int, offset: int = offset) -> Value:
                    return readers[row](offset)

                outer_product(partial, a, b, self.multiply_add, self.a_by_lane)
            for vector in range(tile.vectors):
                for row, block in enumerate(blocks):
                    exact = self.block_sums(partial[row][vector].value)
                    real = (exact if early else exact + correction(row, vector)).to(F32)
                    if parameters and weights.scaled:
                        real = real * parameters.scales(vector)
                    total = places[row][vector].load(vector_type, again=crowded)
                    places[row][vector].store(intrinsic("fmuladd", real, (block + SCALE_AT).load(F32), total))
            block_start.add(BLOCK_BYTES)
            if parameters:
                parameters.advance()

        tile.along_k(BLOCK_UNIT, 1, multiply_block)
        return [[Variable(place.load(vector_type)) for place in row] for row in places]
