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
        rank = ptx.special("%cluster_ctarank") if block.cluster > 1 else ptx.variable(0)
        # This block's place in its cluster.
        self.down, self.across = rank % block.down, rank // block.down % block.across
        self.part = rank // (block.down * block.across)
        self.first, self.stride = (ptx.special(name) // block.cluster for name in ("%ctaid.x", "%nctaid.x"))
        self.first_step = self.part * grid.steps
        self.steps = ptx.minimum(grid.all_steps - self.first_step, grid.steps)

    def rank(self, down: Any = None, across: Any = None, part: Any = None) -> Value:
        """Of the block whose place in the cluster differs from this one's as given."""
        down, across, part = (
            own if given is None else given
            for own, given in ((self.down, down), (self.across, across), (self.part, part))
        )
        rank: Value = (part * self._block.across + across) * self._block.down + down
        return rank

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
        first_row = (row * block.down + self.down) * grid.height
        first_column = (column * block.across + self.across) * block.columns
        row, column = ptx.minimum(first_row, grid.last_row), ptx.minimum(first_column, grid.last_column)
        return Corner(batch, row, column, first_row, first_column, row + grid.height)
