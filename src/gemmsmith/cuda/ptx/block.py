"""What one thread block computes, and how it lays out its shared memory."""

from __future__ import annotations

from typing import NamedTuple

from ...core.sizes import ceil_div, reciprocal, round_up
from ..launch import Integer

LINE_BYTES = 128  # of K in a box of the copy engine, which is the width of its largest swizzle
STRIP = 64  # rows of one wgmma
WARP_ROWS = 16
WARPGROUP = 128  # threads
BARRIER_BYTES = 512
_MOST_STAGES = 16
_MANY_SUMS = 128  # a thread with more has few registers left for terms
_BAND_ROWS = 2048
_LEAST_STAGING = 2 * WARP_ROWS * LINE_BYTES  # for a warp to fill one buffer while another is stored
SWIZZLE_LINES = 8  # the pattern repeats after this many
_SWIZZLE_BYTES = SWIZZLE_LINES * LINE_BYTES


class Grid(NamedTuple):
    """The tiles of whole clusters. They run down a band of rows before they move right, so that those in
    flight share operands in L2."""

    tiles: Integer
    row_tiles: Integer
    column_tiles: Integer
    steps: Integer  # along K, in one part
    all_steps: Integer
    height: Integer  # of a tile, in whole warps; the rest of a block's rows are multiplied and dropped
    last_row: Integer  # at which a tile may start
    last_column: Integer
    a_lines: Integer  # in one block's box of `a`
    # Reciprocals of the tiles in a batch and in a band, and of the last band's height.
    per_batch: Integer
    per_band: Integer
    last_height: Integer


class Block(NamedTuple):
    """One warp feeds a ring of stages, and `warpgroups` multiply from it.

    With one team they share each tile's rows. With two they take tiles in turn ("ping-pong"), so that one's
    epilogue runs under the other's products.
    """

    rows: int
    columns: int
    warpgroups: int
    teams: int = 1
    # A cluster is neighbouring tiles that load their common operands once, each in parts along K.
    down: int = 1
    across: int = 1
    parts: int = 1
    rows_loaded: int = 0  # that a stage has room for: fewer than `rows` if `a` has far fewer
    chunk: int = 0  # columns that a warp finishes at a time
    stages: int = 0
    staging: int = 0  # bytes for each warp's results on their way out
    promoted: bool = False  # each stage's products are added to the sums in true float32

    @property
    def sharers(self) -> int:
        """The blocks that fill this one's stages, with itself."""
        return self.down + self.across - 1

    @property
    def cluster(self) -> int:
        return self.down * self.across * self.parts

    @property
    def team_size(self) -> int:
        return self.warpgroups // self.teams

    @property
    def strips(self) -> int:
        """Of each warpgroup."""
        return self.rows // STRIP // self.team_size

    @property
    def share(self) -> int:
        """The columns that this block finishes."""
        return self.columns // self.parts

    @property
    def sums(self) -> int:
        """The registers that a thread needs for them."""
        return (self.strips + self.promoted) * self.columns // 2

    @property
    def crowded(self) -> bool:
        return self.sums > _MANY_SUMS

    @property
    def threads(self) -> int:
        # Registers can be handed over only by a whole warpgroup.
        return WARPGROUP * self.warpgroups + (WARPGROUP if self.warpgroups > 1 else 32)

    @property
    def stage_bytes(self) -> int:
        return (self.rows_loaded + self.columns) * LINE_BYTES

    @property
    def ring_bytes(self) -> int:
        """The parts of K exchange their sums here too."""
        return max(self.stages * self.stage_bytes, 4 * self.rows * self.columns * (self.parts > 1))

    @property
    def barriers_start(self) -> int:
        return self.ring_bytes + 4 * self.warpgroups * self.staging

    @property
    def shared_bytes(self) -> int:
        return self.barriers_start + BARRIER_BYTES

    @property
    def band(self) -> int:
        return _BAND_ROWS // (self.rows * self.down)

    def grid(self, batches: int, m: int, n: int, steps: int, height: int) -> Grid:
        down, across = ceil_div(m, height * self.down), ceil_div(n, self.columns * self.across)
        counts = batches * down * across, down, across, ceil_div(steps, self.parts), steps, height
        last = max(round_up(m, WARP_ROWS) - height, 0), max(round_up(n, self.chunk) - self.columns, 0)
        lines = min(m, height)
        if self.across > 1:
            lines = round_up(ceil_div(lines, self.across), SWIZZLE_LINES)
        divisors = down * across, self.band * across, down % self.band or self.band
        return Grid(
            *map(Integer, (*counts, *last, lines)),
            *(Integer(reciprocal(divisor), wide=True) for divisor in divisors),
        )

    def fitted(self, shared_bytes: int, result_bytes: int, large_terms: bool) -> Block:
        """With as many stages as fit, what is left for staging, and a power of two for a chunk."""
        line = LINE_BYTES // 2 if large_terms and self.crowded else LINE_BYTES
        chunk = min(self.share & -self.share, line // max(result_bytes, 2))
        room, warps = shared_bytes - BARRIER_BYTES, 4 * self.warpgroups
        staged = self._replace(
            chunk=chunk, stages=min((room - warps * _LEAST_STAGING) // self.stage_bytes, _MOST_STAGES)
        )
        return staged._replace(staging=(room - staged.ring_bytes) // warps // _SWIZZLE_BYTES * _SWIZZLE_BYTES)
