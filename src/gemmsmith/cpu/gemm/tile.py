"""What a multiplier sees of one tile: where its operands are, and the loop over K."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..compiler.ir import (
    I64,
    Type,
    Value,
    Variable,
    branch,
    constant,
    forever,
    loop,
    minimum,
    when,
)
from ..compiler.isa import Isa
from ..compiler.vectors import load_lanes, round_down
from ..host.memory import CACHE_LINE
from .layout import Format
from .parameters import Parameters
from .records import Work, entry_of

Sums = list[list[Variable]]  # by row, then by vector of columns
Step = Callable[[Value], None]  # emits the multiplications that start at a value of k

_MOST_IDLE_LINES = 8  # that a pass may ask for in vain; more are counted out in a loop
_L1_DISTANCE = 256  # bytes
_SPACING = 4  # lines from one prefetch to the next, where the hardware fills the gaps


class Reading(NamedTuple):
    """How a microkernel reaches its operands."""

    weights: Format
    direct: bool = False  # B is the caller's own array, whose rows are a run-time stride apart
    indirect: bool = False  # A is a table of segments
    # "shared": the row tiles that reuse a block of B share out fetching the next.
    # "streams": B is read once, a fixed distance behind its prefetches.
    prefetch: Literal["shared", "streams"] | None = None
    only_a: bool = False  # they fetch no B, so one line a pass is enough; more cost Intel's servers 4%
    run: int = 0  # of each segment, if that is compiled in; then K is a single block
    prefetched_bits: int = 0  # per value of B where it is fetched from, if fewer than where it is read

    @property
    def spreads(self) -> bool:
        """Whether a tile takes a panel from each part of its span, rather than neighbours.

        The next tile then continues each stream where the last one stopped. Narrow panels are too short for
        prefetchers to get going on one alone.
        """
        return self.prefetch == "streams" and not self.direct and self.weights.layout.element.bits <= 8

    @property
    def least_pass_depth(self) -> int:
        """A stream of floats is fastest with few prefetches, and every pass of the inner loop has one."""
        layout = self.weights.layout
        sparse = self.prefetch == "streams" and not self.direct and layout.element.is_float
        return _SPACING * CACHE_LINE // layout.bytes_per_k if sparse else 0


@dataclass
class Tile:
    """`rows` × `vectors` of the result. Rows and columns past the matrix are padding."""

    isa: Isa
    work: Work
    reading: Reading
    rows: int
    vectors: int
    column: Value  # of its first column, in the whole result
    panels: Sequence[Value]
    sums: Value  # where its sums are kept between blocks of K
    ahead: Value
    spread: Value | int = 1  # panels from each of its vectors to the next
    clamp_rows: bool = False
    last_lanes: Value | None = None  # in the last vector of a direct B, if that may be partial

    def __post_init__(self) -> None:
        weights = self.reading.weights
        self.parameters = self.parameters_from(self.panels[0], self.column)
        self._bytes_per_k = (
            self.work.job.weights.bytes_per_k if self.reading.direct else weights.layout.bytes_per_k
        )
        self._sums_stride = self.work.job.scratch.sums_stride
        self._ahead = Variable(self.ahead)
        self._a: list[Value] = []
        self._b = list(self.panels)
        self.first_row: Value | int = 0
        self.depth = self.work.depth  # of this block of K, or of as much as `along_k` should cover
        self.staged_stride = self.work.job.scratch.staged_stride  # read here, outside the loop over K

    def parameters_from(self, panel: Value, column: Value) -> Parameters | None:
        """The records of the weights, if they have any, from one of its panels and that panel's column."""
        weights = self.reading.weights
        if not weights.record_bytes:
            return None
        if weights.expanded:
            return Parameters.after(self.isa, self.work, weights, panel)
        return Parameters.of_columns(self.isa, self.work, weights, column, self.spread)

    def single_row(self, row: Value) -> Tile:
        """One row, known only at run time, for storing its sums."""
        part = copy.copy(self)
        part.rows, part.clamp_rows, part.first_row = 1, False, row
        part.sums = self.sums + row * self._sums_stride
        return part

    def kept(self, row: Value | int, vector: Value | int, type: Type) -> Value:
        """Where a vector of sums stays between blocks of K."""
        address: Value = self.sums + self._sums_stride * row + self.spread * (vector * type.size)
        return address

    def row_number(self, row: int) -> Value | int:
        """Within the strip. A padding row stands for the last true one."""
        return minimum(row, self.work.rows - 1) if self.clamp_rows else self.first_row + row

    def row_entry(self, table: Value, row: int) -> Value:
        return entry_of(table, self.row_number(row))

    def a(self, row: int) -> Value:
        """The start of a row, for the current run of K."""
        return self._a[row]

    def b(self, vector: int, k: Value) -> Value:
        address: Value = self._b[vector] + k * self._bytes_per_k
        return address

    def load_b(self, vector: int, k: Value, type: Type, again: bool = False) -> Value:
        if self.last_lanes is not None and vector == self.vectors - 1:
            return load_lanes(self.isa, self.b(vector, k), type, self.last_lanes)
        return self.b(vector, k).load(type, again=again)

    def along_k(
        self, step: int, unroll: int, body: Step, a_itemsize: int = 0, whole_pass: Step | None = None
    ) -> None:
        """Emit `body(k)` for every `step` values of this block of K, whose end is padded to a whole step.

        `whole_pass`, if given, stands for `unroll` steps together.
        """
        work = self.work
        if not self.reading.indirect:
            self._a = [self.row_entry(work.a_rows, row) + work.a_offset for row in range(self.rows)]
            self._run(self.depth, step, unroll, body, whole_pass)
            return
        job = work.job
        if run := self.reading.run:
            with loop(0, job.segments) as segment:
                entries = work.a_rows + segment * job.scratch.table_stride
                self._a = [self.row_entry(entries, row) for row in range(self.rows)]
                self._b = [panel + segment * (run * self._bytes_per_k) for panel in self.panels]
                for k in range(0, run, step):
                    body(constant(I64, k))
            return
        table, skipped, done = Variable(work.a_rows), Variable(work.a_offset), Variable(0)
        with forever() as leave_if:
            length = minimum(work.depth - done.value, job.run - skipped.value // a_itemsize)
            self._a = [self.row_entry(table.value, row) + skipped.value for row in range(self.rows)]
            self._b = [panel + done.value * self._bytes_per_k for panel in self.panels]
            self._run(length, step, unroll, body, whole_pass)
            done.add(length)
            leave_if(done.value >= work.depth)
            table.add(job.scratch.table_stride)
            skipped.set(0)

    def _run(self, depth: Value, step: int, unroll: int, body: Step, whole_pass: Step | None) -> None:
        whole = round_down(depth, step * unroll) if unroll > 1 else round_down(depth + (step - 1), step)
        with loop(0, whole, step * unroll, lands=True) as k:
            self.prefetch(k, step * unroll)
            if whole_pass:
                whole_pass(k)
            else:
                for index in range(unroll):
                    body(k + index * step)
        if unroll > 1:
            with loop(whole, depth, step) as k:
                body(k)

    def prefetch(self, k: Value, depth: int) -> None:
        if self.reading.prefetch == "shared":
            self._prefetch_share(depth)
        elif self.reading.prefetch == "streams" and (self.reading.direct or self.isa.switches_prefetches):
            with when(self.work.job.prefetch.distance != 0):  # idle prefetches would take the loads' turns
                (self._prefetch_rows if self.reading.direct else self._prefetch_panels)(k, depth)
        elif self.reading.prefetch == "streams":
            self._prefetch_panels(k, depth)

    def _prefetch_share(self, depth: int) -> None:
        layout, ahead, step = self.reading.weights.layout, self._ahead.value, self.work.ahead_step
        consumed = depth * layout.width * (self.reading.prefetched_bits or layout.element.bits) // 8
        if self.reading.only_a:
            ahead.prefetch(2)
        elif consumed <= _MOST_IDLE_LINES * CACHE_LINE:
            for line in range(0, consumed, CACHE_LINE):
                (ahead + line).prefetch(2)
        else:
            # In an unpacked B, the step skips whole rows.
            with loop(0, minimum(step, consumed), CACHE_LINE) as offset:
                (ahead + offset).prefetch(2)
        self._ahead.add(step)

    def _prefetch_rows(self, k: Value, depth: int) -> None:
        for row in range(depth):
            for line in range(0, self.vectors * self.reading.weights.layout.bytes_per_k, CACHE_LINE):
                (self.b(0, k + row) + self.work.job.prefetch.distance + line).prefetch(2)

    def _prefetch_panels(self, k: Value, depth: int) -> None:
        job, weights = self.work.job, self.reading.weights

        def fetch(distance: Value | int, level: int, spacing: int = 1) -> None:
            for vector in range(self.vectors):
                for line in range(0, depth * weights.layout.bytes_per_k, spacing * CACHE_LINE):
                    (self.b(vector, k) + distance + line).prefetch(level)

        if self.isa.switches_prefetches:
            with branch(job.prefetch.every_line != 0) as (densely, sparsely):
                with densely:
                    fetch(job.prefetch.distance, 2)
                    fetch(_L1_DISTANCE, 1)
                with sparsely:  # and not into L1, which costs Zen a third of its memory bandwidth
                    fetch(job.prefetch.distance, 2, _SPACING)
        else:
            fetch(job.prefetch.distance, 2, _SPACING)
        for vector in range(self.vectors if weights.scaled else 0):
            assert self.parameters is not None
            self.parameters.prefetch(vector)
