"""Widening weights in blocks for many rows, which then share the cost of unpacking each format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...core.formats import BLOCK_UNIT
from ..compiler.ir import I8, PTR, Module, Value, loop
from ..compiler.isa import Isa
from ..host.memory import CACHE_LINE
from .blocks import BlockProducts
from .layout import Format
from .multipliers import level_bytes, unit_type
from .parameters import Parameters
from .records import Work

_AHEAD = 2048  # bytes


@dataclass(frozen=True)
class ExpandBlocks:
    """Turns panels at `work.b_source`, and their records, into the multiplier's `expansion` at `work.b`."""

    multiplier: BlockProducts
    weights: Format
    exports: ClassVar[tuple[str, ...]] = ("expand_b",)

    @property
    def isa(self) -> Isa:
        return self.multiplier.isa

    def build(self, module: Module) -> None:
        weights, expanded = self.weights, self.multiplier.expansion(self.weights)
        assert expanded is not None
        layout, lift = weights.layout, self.multiplier.lift(expanded)
        with module.function("expand_b", PTR, exported=True) as function:
            work = Work(function.arguments[0], hoisted=True)
            with loop(0, work.columns, layout.width) as column:
                panel = column // layout.width
                source, target = work.b_source + panel * work.b_source_stride, work.b + panel * work.b_stride
                stored = Parameters.of_columns(self.isa, work, weights, work.column + column)
                written = Parameters.after(self.isa, work, expanded, target)
                readers = {"scale": stored.scales, "offset": stored.offsets, "zero": stored.zeros}
                with loop(0, work.depth, BLOCK_UNIT) as k:
                    for line in range(0, BLOCK_UNIT * layout.bytes_per_k, CACHE_LINE):
                        (source + (k * layout.bytes_per_k + (_AHEAD + line))).prefetch(1)
                    for offset in range(0, BLOCK_UNIT, expanded.layout.group):
                        units = source + (k + (offset - offset % layout.group)) * layout.bytes_per_k
                        levels = self._levels(units.load(unit_type(layout)), stored, offset, lift)
                        (target + (k + offset) * expanded.layout.bytes_per_k).store(levels)
                    for field in expanded.fields:
                        for offset in range(0, BLOCK_UNIT, field.span):
                            written.address(field, 0, offset).store(readers[field.name](0, offset))
                    stored.advance()
                    written.advance()

    def _levels(self, units: Value, parameters: Parameters, offset: int, lift: int) -> Value:
        """Four of each column's levels, less any whole zero point, and plus `lift`."""
        row, layout = self.weights.row, self.weights.layout
        assert row is not None
        own = lift if row.looks_up else -row.levels[0]
        levels = level_bytes(self.isa, units, self.weights, offset % layout.group // 4, own)
        if row.high:
            levels |= parameters.high_bits(0, offset)
        signed: Value = levels.view(I8) + (lift - own)
        if row.zero and not row.fractional:
            zeros = parameters.zeros(0, offset) & 0xFF
            pairs = zeros | (zeros << 8)
            signed -= (pairs | (pairs << 16)).view(I8)
        return signed
