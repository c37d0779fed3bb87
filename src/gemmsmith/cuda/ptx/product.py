"""The kernel: one warp has the copy engine fill a ring of stages, and warpgroups multiply from it."""

from __future__ import annotations

from typing import Any

from ...core.dtypes import FLOAT32, INT32, INT64, DType
from .block import LINE_BYTES, STRIP, WARP_ROWS, WARPGROUP, Block
from .builder import Ptx, Value, at, vector
from .output import Output, Sums
from .pipeline import Pipeline, in_block, meet_cluster
from .producer import Producer
from .tiles import Tiles

_STEP_BYTES = 32  # of K in one wgmma
_OPERANDS = {"float32": "tf32", "float8_e4m3fn": "e4m3"}
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS, _ENTRY_REGISTERS = 24, 240, 168


def multiply(ptx: Ptx, a: Any, b: Any, target: Any, grid: Any, block: Block, overlapped: bool) -> None:
    """`a` is M×K and `b` is N×K. Each `Matrix`, the `Target` and the `Grid` are in registers."""
    ptx.threads, ptx.shared_bytes = block.threads, block.shared_bytes
    if block.warpgroups > 1:
        ptx.directives.append(f".maxnreg {_ENTRY_REGISTERS}")
    if block.cluster > 1:
        ptx.directives += [".explicitcluster", f".reqnctapercluster {block.cluster}"]
    warp, first_producer = ptx.uniform(ptx.special("%tid.x") >> 5), 4 * block.warpgroups
    tiles = Tiles(ptx, grid, block, bool(target.out.batched or target.out.batch))
    pipeline = Pipeline(ptx, block, tiles)
    with ptx.when(warp == first_producer), ptx.when(ptx.elect()):
        for matrix in (a, b, target.out):
            if matrix.descriptor:
                ptx.emit("prefetch.tensormap", f"[{matrix.descriptor.address}]")
    pipeline.start(warp)
    with ptx.when(warp >= first_producer):
        if block.warpgroups > 1:
            ptx.emit("setmaxnreg.dec.sync.aligned.u32", _PRODUCER_REGISTERS)
        with ptx.when(warp == first_producer), ptx.when(ptx.elect()):
            Producer(ptx, a, b, block, tiles, pipeline).emit()
        ptx.emit("exit")
    if block.warpgroups > 1:
        ptx.emit("setmaxnreg.inc.sync.aligned.u32", _CONSUMER_REGISTERS)
    _Consumer(ptx, a, b, block, tiles, pipeline, warp).emit(target)
    if block.cluster > 1:  # the other blocks may still signal this one, or read its sums
        meet_cluster(ptx, ordered=False)


class _Consumer:
    def __init__(
        self, ptx: Ptx, a: Any, b: Any, block: Block, tiles: Tiles, pipeline: Pipeline, warp: Value
    ) -> None:
        self.ptx, self.a, self.b, self.block, self.tiles, self.pipeline = ptx, a, b, block, tiles, pipeline
        self.dtype: DType = a.descriptor.dtype
        self.total = FLOAT32 if self.dtype.is_float else INT32
        self.depth = LINE_BYTES // self.dtype.itemsize
        self.thread = ptx.special("%tid.x")
        self.warp, self.lane = warp, self.thread & 31

    def emit(self, target: Any) -> None:
        ptx, block, tiles, pipeline = self.ptx, self.block, self.tiles, self.pipeline
        warpgroup = self.warp >> 2
        team, top = warpgroup // block.team_size, warpgroup % block.team_size * (block.strips * STRIP)
        staging = pipeline.shared + block.ring_bytes + self.warp * block.staging
        first = tiles.first + team * tiles.stride
        ptx.emit("griddepcontrol.wait")
        with ptx.when(first < tiles.grid.tiles):
            if block.teams > 1:
                pipeline.skip(team * tiles.steps)
            with ptx.loop(first, tiles.grid.tiles, tiles.stride * block.teams) as index:
                corner = tiles.locate(index)
                corner = corner._replace(row=corner.row + top + (self.warp & 3) * WARP_ROWS)
                if block.parts > 1:
                    corner = corner._replace(column=corner.column + tiles.part * block.share)
                output = Output(ptx, target, block, corner, self.lane, staging)
                sums = self.sum_tile(team, top, output)
                last_row = corner.row + (block.strips - 1) * STRIP
                has_rows = (corner.row < ptx.minimum(corner.end_row, target.out.height)) & (
                    last_row >= corner.first_row
                )
                if block.parts > 1:
                    self.share_sums(sums, has_rows)
                with ptx.when(has_rows):
                    output.finish(self.add_parts() if block.parts > 1 else sums)
                if block.teams > 1:
                    pipeline.skip(tiles.steps)
            ptx.emit("cp.async.bulk.wait_group.read", 0)  # shared memory must outlast the copies from it

    def sum_tile(self, team: Value, top: Value, output: Output) -> Sums:
        ptx, block, pipeline = self.ptx, self.block, self.pipeline
        count = block.columns // 2
        sums = [[ptx.variable(0, self.total) for _ in range(count)] for _ in range(block.strips)]
        products = [ptx.variable(0, self.total) for _ in range(count * block.promoted)]
        previous = ptx.variable(0)
        fillers = pipeline.fillers(self.lane)
        if block.teams > 1:
            pipeline.await_turn(team)
        with ptx.loop(0, self.tiles.steps) as step:
            # A descriptor holds an address in units of 16 bytes, without the block's rank in its high bits.
            stage = (pipeline.shared + pipeline.stage * block.stage_bytes & 0x3FFFF) >> 4
            a, b = stage + top * (LINE_BYTES >> 4), stage + (block.rows_loaded * LINE_BYTES >> 4)
            strips = [a + (strip * STRIP * LINE_BYTES >> 4) for strip in range(block.strips)]
            pipeline.await_data()
            if block.promoted:
                for strip, totals in zip(strips, sums, strict=True):
                    self.multiply_stage([products], [strip], b, fresh=True)
                    ptx.emit("wgmma.wait_group.sync.aligned", 0)
                    if totals is sums[-1]:
                        pipeline.release(pipeline.stage, fillers)
                    for total, product in zip(totals, products, strict=True):
                        ptx.emit("add.rn.f32", total, total, product)
            else:
                self.multiply_stage(sums, strips, b)
                # This stage's products stay in flight, so the tensor cores never wait for a barrier.
                ptx.emit("wgmma.wait_group.sync.aligned", 1)
                pipeline.release(previous, fillers, when=step > 0)
                previous.set(pipeline.stage)
            pipeline.advance()
            # Warps take turns, or their reads would crowd out the operands'.
            output.prefetch_large_terms(step == (self.warp * self.tiles.steps >> 4))
        if block.teams > 1:
            pipeline.pass_turn(team, self.lane)
        output.read_large_terms()
        if not block.promoted:
            ptx.emit("wgmma.wait_group.sync.aligned", 0)
            pipeline.release(previous, fillers)
        return sums

    def multiply_stage(self, sums: Sums, strips: list[Value], b: Value, fresh: bool = False) -> None:
        ptx, size, turned = self.ptx, self.dtype.itemsize, self.b.transposed
        types = ".".join(
            _OPERANDS.get(side.descriptor.dtype.name, side.descriptor.dtype.tag) for side in (self.a, self.b)
        )
        shape = f"m{STRIP}n{self.block.columns}k{_STEP_BYTES // size}"
        # Floats are followed by the signs of both operands, and 16-bit ones by whether each is transposed.
        rest = [1, 1] * self.dtype.is_float + [0, int(turned)] * (size == 2)
        b_step = _STEP_BYTES // size * LINE_BYTES if turned else _STEP_BYTES
        ptx.emit("wgmma.fence.sync.aligned")
        for step in range(LINE_BYTES // _STEP_BYTES):
            right = self.descriptor(b + (step * b_step >> 4), self.depth * LINE_BYTES if turned else 0)
            for strip, totals in zip(strips, sums, strict=True):
                left = self.descriptor(strip + (step * _STEP_BYTES >> 4))
                adds = int(step > 0 or not fresh)
                instruction = f"wgmma.mma_async.sync.aligned.{shape}.{self.total.tag}.{types}"
                ptx.emit(instruction, vector(totals), left, right, adds, *rest)
        ptx.emit("wgmma.commit_group.sync.aligned")

    def descriptor(self, start: Value, box_bytes: int = 0) -> Value:
        """Of swizzled lines in groups of 8. `box_bytes` leads to a transposed operand's next box."""
        swizzled_by_128, group_bytes = 1 << 30, 8 * LINE_BYTES
        words = [start + (box_bytes >> 4 << 16), swizzled_by_128 | group_bytes >> 4]
        return self.ptx.compute("mov.b64", INT64, vector(words))

    def exchange(self) -> tuple[Value, int]:
        """Where this thread's first four sums go, and how far apart each next four lie."""
        return self.pipeline.shared + self.thread * 16, WARPGROUP * self.block.warpgroups * 16

    def share_sums(self, sums: Sums, has_rows: Any) -> None:
        ptx = self.ptx
        start, pitch = self.exchange()
        ptx.emit("bar.sync", 1, WARPGROUP * self.block.warpgroups)  # no warp still reads the stages
        with ptx.when(has_rows):
            flat = [value for strip in sums for value in strip]
            for index in range(len(flat) // 4):
                ptx.emit(
                    "st.shared.v4.b32", at(start, index * pitch), vector(flat[4 * index : 4 * index + 4])
                )
        meet_cluster(ptx, ordered=True)

    def add_parts(self) -> Sums:
        """This block's share of the columns. Parts are added in order, so every run gives the same bits."""
        ptx, block = self.ptx, self.block
        start, pitch = self.exchange()
        fours = block.columns // 8 // block.parts
        own = start + self.tiles.part * (fours * pitch)
        sources = [in_block(ptx, own, self.tiles.rank(part=part)) for part in range(block.parts)]
        sums: Sums = [[] for _ in range(block.strips)]
        for strip, totals in enumerate(sums):
            for index in range(fours):
                parts = [[ptx.variable(0, self.total) for _ in range(4)] for _ in sources]
                for part, (source, four) in enumerate(zip(sources, parts, strict=True)):
                    offset = (strip * block.columns // 8 + index) * pitch
                    ptx.emit("ld.shared.v4.b32", vector(four), at(own, offset), when=self.tiles.part == part)
                    ptx.emit(
                        "ld.shared::cluster.v4.b32",
                        vector(four),
                        at(source, offset),
                        when=self.tiles.part != part,
                    )
                totals += [sum(others, first) for first, *others in zip(*parts, strict=True)]
        return sums
