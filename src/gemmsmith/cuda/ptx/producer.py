"""The thread that has the copy engine fill the ring of stages."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .block import LINE_BYTES, Block
from .builder import Ptx, Value, at, vector
from .output import Corner
from .pipeline import Pipeline
from .tiles import Tiles

_LOAD = "cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"


class Producer:
    def __init__(self, ptx: Ptx, a: Any, b: Any, block: Block, tiles: Tiles, pipeline: Pipeline) -> None:
        self.ptx, self.a, self.b, self.block, self.tiles, self.pipeline = ptx, a, b, block, tiles, pipeline
        self.depth: int = LINE_BYTES // a.descriptor.dtype.itemsize

    def emit(self) -> None:
        ptx, block, pipeline = self.ptx, self.block, self.pipeline
        nbytes = (self.tiles.grid.a_lines * block.across + block.columns) * LINE_BYTES
        self.prefetch_weights()
        ptx.emit("griddepcontrol.wait")
        ptx.emit("griddepcontrol.launch_dependents")
        with ptx.loop(self.tiles.first, self.tiles.grid.tiles, self.tiles.stride) as index:
            tile = self.tiles.locate(index)
            with self.each_step(tile) as (a_place, b_plane, k):
                full = pipeline.acquire(nbytes)
                stage = pipeline.shared + pipeline.stage * block.stage_bytes
                if self.a.patches:
                    instruction = _LOAD.format(rank=4, mode=".im2col")
                    source = f"[{self.a.descriptor.address}, {vector([k, *a_place[:3]])}]"
                    ptx.emit(instruction, at(stage), source, at(full), vector(a_place[3:]))
                else:
                    self.load(self.a, block.across, stage, full, tile.batch, tile.row, k)
                b_stage = stage + block.rows_loaded * LINE_BYTES
                self.load(self.b, block.down, b_stage, full, b_plane, tile.column, k)
                pipeline.advance()

    def prefetch_weights(self) -> None:
        """Into L2, while the kernel before this one runs. L2 is coherent, so that may even write them."""
        ptx, block = self.ptx, self.block
        tile = self.tiles.locate(self.tiles.first)
        with self.each_step(tile, ptx.minimum(self.tiles.steps, block.stages)) as (_, plane, k):
            for _, coordinates in self.boxes(self.b, block.down, plane, tile.column, k):
                source = f"[{self.b.descriptor.address}, {vector(coordinates)}]"
                ptx.emit(f"cp.async.bulk.prefetch.tensor.{len(coordinates)}d.L2.global", source)

    @contextmanager
    def each_step(self, tile: Corner, count: Value | None = None) -> Iterator[tuple[list[Any], Value, Value]]:
        """Gives a convolution's first pixel and its tap's offsets, the plane of `b`, and the place along K.

        A convolution's `b` has a plane for each tap, so that a step past the last channel reads zeros.
        """
        ptx, patches = self.ptx, self.a.patches
        count = self.tiles.steps if count is None else count
        if not patches:
            with ptx.loop(0, count) as step:
                yield [], tile.batch, (self.tiles.first_step + step) * self.depth
            return
        line, x = tile.row // patches.output_width, tile.row % patches.output_width
        image, y = line // patches.output_height, line % patches.output_height
        pixel = [x * patches.stride_across - patches.left, y * patches.stride_down - patches.top, image]
        tap_steps = (patches.channels + (self.depth - 1)) // self.depth
        tap, k = (
            ptx.variable(self.tiles.first_step // tap_steps),
            ptx.variable(self.tiles.first_step % tap_steps * self.depth),
        )
        down, across = ptx.variable(tap // patches.taps_across), ptx.variable(tap % patches.taps_across)
        with ptx.loop(0, count):
            offsets = across * patches.dilation_across, down * patches.dilation_down
            yield [*pixel, *map(ptx.short, offsets)], tap, k
            k.set(k + self.depth)
            next_tap = k >= patches.channels
            for counter, value in ((k, 0), (tap, tap + 1), (across, across + 1)):
                counter.set(value, when=next_tap)
            next_line = across == patches.taps_across
            across.set(0, when=next_line)
            down.set(down + 1, when=next_line)

    def boxes(
        self, matrix: Any, sharers: int, plane: Value, line: Value, k: Value
    ) -> Iterator[tuple[Any, list[Value]]]:
        """This block's share of an operand's stage: each box's offset and coordinates, innermost first."""
        outer, inner = matrix.descriptor.box[-2:]
        tiles = self.tiles
        share: Any = 0
        if sharers > 1:
            share = tiles.across * tiles.grid.a_lines if matrix is self.a else tiles.down * outer
        planes = [plane] if matrix.batched else []
        if not matrix.transposed:
            yield share * LINE_BYTES, [k, line + share, *planes]
            return
        for box in range(self.block.columns // inner):
            yield (share + box * self.depth) * LINE_BYTES, [line + box * inner, k + share, *planes]

    def receivers(self, matrix: Any) -> str:
        """A bit for each block that shares the operand."""
        block, tiles = self.block, self.tiles
        if matrix is self.a:
            return self.ptx.short(
                sum(1 << i * block.down for i in range(block.across)) << tiles.rank(across=0)
            )
        return self.ptx.short((1 << block.down) - 1 << tiles.rank(down=0))

    def load(self, matrix: Any, sharers: int, stage: Value, full: Value, *place: Value) -> None:
        for offset, coordinates in self.boxes(matrix, sharers, *place):
            instruction = _LOAD.format(rank=len(coordinates), mode="")
            operands = [at(stage + offset), f"[{matrix.descriptor.address}, {vector(coordinates)}]", at(full)]
            if sharers > 1:
                self.ptx.emit(f"{instruction}.multicast::cluster", *operands, self.receivers(matrix))
            else:
                self.ptx.emit(instruction, *operands)
