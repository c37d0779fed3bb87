"""Which tiles a block takes, and which steps along K."""

from __future__ import annotations

from typing import Any

from ...core.dtypes import INT64
from ...core.sizes import reciprocal
from .block import Block
from .builder import Ptx, Value
from .output import Corner


class Tiles:
    """A cluster takes every `stride`th tile from `first` on."""

    def __init__(self, ptx: Ptx, grid: Any, block: Block, batched: bool) -> None:
        self._ptx, self.grid, self._block, self._batched = ptx, grid, block, batched
        self.rank = ptx.special("%cluster_ctarank") if block.cluster > 1 else ptx.variable(0)
        self.first, self.stride = (ptx.special(name) // block.cluster for name in ("%ctaid.x", "%nctaid.x"))
        self.first_step = self.rank * grid.steps if block.parts > 1 else ptx.variable(0)
        self.steps = ptx.minimum(grid.all_steps - self.first_step, grid.steps)

    def locate(self, index: Value) -> Corner:
        ptx, grid, block = self._ptx, self.grid, self._block
        batch, within = ptx.variable(0), index
        if self._batched:
            batch = index.times_reciprocal(grid.per_batch)
            within = index - batch * grid.row_tiles * grid.column_tiles
        top = within.times_reciprocal(grid.per_band) * block.band
        height = ptx.minimum(grid.row_tiles - top, block.band)
        within = within - top * grid.column_tiles
        per_column = ptx.compute(
            "selp.b64", INT64, reciprocal(block.band), grid.last_height, height == block.band
        )
        column = within.times_reciprocal(per_column)
        row = top + within - column * height
        if block.down > 1:
            row = row * block.down + self.rank
        if block.across > 1:
            column = column * block.across + self.rank
        row, column = row * block.rows, column * block.columns
        return Corner(
            batch, ptx.minimum(row, grid.last_row), ptx.minimum(column, grid.last_column), row, column
        )
