"""Fetching what the tiled method will stage next while it multiplies; staging alone would wait for it."""

from __future__ import annotations

from ..compiler.ir import PTR, Field, Operand, Record, Value, loop, maximum, minimum, when
from ..host.memory import CACHE_LINE
from .records import Heads
from .task import Task

_FEWEST_TILES = 4  # in a block; a smaller task is over before a prefetch could help


class Stream(Record):
    """Rows of one array, of which each tile of a product asks for a few."""

    next = Field(PTR)
    stride = Field()
    row_bytes = Field()
    left = Field()
    per_tile = Field()

    def advance(self) -> None:
        rows, start, stride, row_bytes = (
            minimum(self.left, self.per_tile),
            self.next,
            self.stride,
            self.row_bytes,
        )
        with when(rows > 0):
            with loop(0, rows) as row, loop(0, row_bytes, CACHE_LINE) as offset:
                (start + row * stride + offset).prefetch(2)
            self.next, self.left = start + rows * stride, self.left - rows


def streams_at(address: Value) -> tuple[Stream, Stream]:
    """The two that a product advances."""
    return Stream(address), Stream(address + Stream.size)


class Prefetcher:
    """The product for the scores fetches k and q, and that with the values fetches v and the result."""

    def __init__(self, task: Task, followed: Value) -> None:
        self._task, self._followed = task, followed
        self.for_scores, self.for_values = (task.room(2 * Stream.size) for _ in range(2))

    def aim(self, next_block: Value, block_keys: int, score_tiles: Value, value_tiles: Value) -> None:
        """At the next block of keys, or after the last at the next KV head, if that is the next task."""
        task, job = self._task, self._task.job
        (k, q), (v, out) = streams_at(self.for_scores), streams_at(self.for_values)
        streams = {"k": k, "q": q, "v": v, "out": out}

        def aim(name: str, start: Value, rows: Operand) -> None:
            array: Heads = getattr(job, name)
            columns, tiles = (job.depth, score_tiles) if name in "kq" else (job.value_depth, value_tiles)
            form, stream = getattr(task.forms, name), streams[name]
            stream.next, stream.stride, stream.left = start, array.row, rows if form.contiguous else 0
            stream.row_bytes = columns * form.dtype.itemsize
            stream.per_tile = (rows + tiles - 1) // maximum(tiles, 1)

        for stream in streams.values():
            stream.left = stream.per_tile = 0
        with when(next_block < task.stop):
            keys = minimum(task.stop - next_block, block_keys)
            aim("k", task.key(next_block).start, keys)
            aim("v", task.value(next_block).start, keys)
        whole_heads = (job.row_blocks == 1) & (job.parts == 1)
        with when(
            (next_block >= task.stop) & (self._followed != 0) & whole_heads & (score_tiles > _FEWEST_TILES)
        ):
            following = task.kv.index + 1
            batch, head = following // job.kv_heads, following % job.kv_heads
            for name in "kv":
                aim(name, getattr(job, name).matrix(batch, head), minimum(job.keys, block_keys))
            for name in ("q", "out"):
                aim(name, getattr(job, name).matrix(batch, head * job.group), job.queries)
