"""How a reshaped operand lies in memory.

Both operands are seen as lines (rows of `a`, columns of `b`) by 32-bit words along K. A block is `lines` ×
`words`, and `side` blocks lie side by side in a slab. A panel is the slabs of the same lines, for all of K.
Within a block the runs go along K or along the lines; `interleaved` alternates the runs of a slab's blocks.
"""

from __future__ import annotations

from typing import NamedTuple

from ..core.dtypes import DType
from ..core.geometry import Access, Walk
from ..core.sizes import ceil_div


class Layout(NamedTuple):
    lines: int
    words: int
    side: int
    interleaved: bool
    along_k: bool
    image: bool = False

    @property
    def panel_lines(self) -> int:
        return self.lines * self.side

    def depth(self, dtype: DType) -> int:
        """Values of K in a block."""
        return self.words * 32 // dtype.bits

    def panel_bytes(self, dtype: DType, k: int) -> int:
        return ceil_div(k, self.depth(dtype)) * self.words * 4 * self.panel_lines

    def matrix_bytes(self, dtype: DType, lines: int, k: int) -> int:
        return ceil_div(lines, self.panel_lines) * self.panel_bytes(dtype, k)

    def access(self, dtype: DType, batches: int, lines: int, k: int) -> Access:
        """Its `rows` walk over panels."""
        batch = Walk.over([(batches, self.matrix_bytes(dtype, lines, k))])
        return Access(batch, Walk(((lines, self.panel_bytes(dtype, k)),)), dtype.itemsize)


# Plain rows, each padded to whole vectors of 16 bytes.
ROWS = Layout(lines=1, words=4, side=1, interleaved=False, along_k=True)
# Panels of 32 lines for the kernels that work from local memory. A vector is one word of four lines, as an
# outer product reads it, or four words of one line, as ldmatrix does.
WORD_PANELS = Layout(lines=4, words=1, side=8, interleaved=True, along_k=False)
VECTOR_PANELS = Layout(lines=1, words=4, side=32, interleaved=False, along_k=True)
