"""The structures that Python, the loop nest and the kernels share."""

from __future__ import annotations

from ...core.terms import TERM_NAMES
from ..compiler.ir import F64, I64, PTR, Field, Nested, Record, Value, Variable, loop

# The arguments of a call, in order: each is an ndarray or None.
OPERANDS = ("a", "b", "out", "task_range", "padding", "column_sums", "parameters", *TERM_NAMES)


class Walk(Record):
    """`core.geometry.Walk`: the outermost stride, and the (size, stride) of other axes, innermost first."""

    fixed = True
    stride = Field()
    inner_count = Field()
    inner = Field(PTR)

    def offset(self, index: Value) -> Value:
        total, rest = Variable(0), Variable(index)
        with loop(0, self.inner_count) as axis:
            size, stride = ((self.inner + (axis * 16 + part)).load(I64) for part in (0, 8))
            total.add(rest.value % size * stride)
            rest.set(rest.value // size)
        offset: Value = total.value + rest.value * self.stride
        return offset


class Access(Record):
    fixed = True
    batch = Nested(Walk)
    rows = Nested(Walk)
    step = Field()


class Extent(Record):
    """One spatial axis of a convolution."""

    fixed = True
    inputs = Field()
    outputs = Field()
    taps = Field()
    stride = Field()
    dilation = Field()
    before = Field()
    step = Field()  # bytes between pixels


class Job(Record):
    """All that a plan fixes. Sizes count elements, and strides and places in scratch count bytes."""

    fixed = True
    threads = Field()
    tasks = Field()
    releases_gil = Field()
    pool = Field(PTR)
    none = Field(PTR)  # the Python object
    openmp_parallel = Field(PTR)  # null to use our own pool
    openmp_thread = Field(PTR)
    openmp_team = Field()

    multiply = Field(PTR)  # null for a job that only packs B, into `out`
    finish = Field(PTR)  # null if `multiply` stores the result itself
    stage_a = Field(PTR)  # each of these is null if not needed
    pack_b = Field(PTR)
    expand_b = Field(PTR)
    enter = Field(PTR)
    leave = Field(PTR)

    batches = Field()
    m = Field()
    n = Field()
    k = Field()
    shortfall = Field()  # of the last batch's K; see `slabs`
    a = Nested(Access)
    b = Nested(Access)
    out = Nested(Access)
    terms = Nested(Access, len(TERM_NAMES))

    task_batches = Field()
    row_tasks = Field()
    column_tasks = Field()
    rows_first = Field()  # consecutive tasks share their columns, rather than their rows
    tile_rows = Field()
    row_unit = Field()
    tile_columns = Field()
    depth_block = Field()
    chunk = Field()  # columns of B that stay in cache while the rows pass
    span = Field()  # columns that are finished together, while their sums are in L1
    stage_rows = Field()
    tiny_batches = Field()  # each is a few calls of `multiply` and nothing else, a fixed stride from the last
    wide = Field()  # `finish` adds up the blocks of K, in int64

    panel_shift = Field()  # log₂ of the columns in a panel
    panel_stride = Field()  # of B as the caller holds it
    b_bytes_per_k = Field()
    packed_stride = Field()  # between panels in scratch
    expanded_stride = Field()
    block = Field()  # values of k that share a parameter record
    parameter_stride = Field()  # between panels
    parameter_batch_stride = Field()
    sums_batch_stride = Field()

    prefetch_streams = Field()  # panels per tile, each of which some row tiles fetch ahead; 0 for none
    prefetch_stream_stride = Field()
    prefetch_parts = Field()  # the most row tiles that may share one stream
    prefetch_step = Field()  # bytes of a panel that one pass of the inner loop consumes
    prefetch_a_distance = Field()  # from a tile's first row of A to the next tile's; 0 not to fetch those
    prefetch_a_step = Field()  # for each pass of the inner loop
    prefetch_a_stride = Field()  # for each panel
    prefetch_out = Field()  # a tile asks for its lines of the result before it multiplies
    prefetch_out_rows = Field()  # of the result in each pass, for a kernel that fetches them
    prefetch_distance = Field()  # for a kernel that streams B
    prefetch_every_line = Field()  # and into L1 too; otherwise the hardware fills the gaps
    parameter_distance = Field()

    a_itemsize = Field()
    staged_stride = Field()
    staged_block_stride = Field()  # between blocks of K; 0 if each overwrites the last
    sums_stride = Field()
    sums_advance = Field()  # from one span's sums to the next; 0 if K is a single block

    segments = Field()  # runs of K that are contiguous in A: one, or one per filter tap or row of taps
    run = Field()
    table_stride = Field()  # between the row pointers of consecutive segments
    image_stride = Field()  # the rest is for convolutions only
    vertical = Nested(Extent)
    horizontal = Nested(Extent)
    merged_taps = Field()  # horizontal taps in a segment; 0 if there is no window

    source_table_at = Field()
    staged_table_at = Field()
    out_table_at = Field()
    patches_at = Field()
    row_sums_at = Field()
    row_scales_at = Field()
    column_sums_at = Field()
    staged_at = Field()
    packed_at = Field()
    expanded_at = Field()
    sums_at = Field()
    wide_at = Field()

    alpha = Field(F64)
    beta = Field(F64)
    first = Field(F64)
    second = Field(F64)
    out_zero = Field()
    fused_scale = Field()  # the steps of an epilogue that `multiply` performs
    fused_bias = Field()
    fused_clamp = Field()

    def term(self, name: str) -> Access:
        return Access(self.terms.read(TERM_NAMES.index(name) * Access.size, None), self.hoisted)


class Work(Record):
    """A thread's place in the loop nest, and so the arguments of all that it calls. Scratch follows it."""

    job_address = Field(PTR)
    operands = Field(PTR)
    batch = Field()
    row = Field()  # the strip: up to a tile of rows, by up to a span of columns, by one block of K
    rows = Field()
    column = Field()
    columns = Field()
    k = Field()
    depth = Field()
    resume = Field()  # `sums` holds the sums of earlier blocks
    last = Field()
    fuse = Field()  # store the result, rather than the sums

    a_rows = Field(PTR)  # a pointer for each row, to which `a_offset` is added
    a_offset = Field()
    source_rows = Field(PTR)  # the same before staging
    out_rows = Field(PTR)
    b = Field(PTR)
    b_stride = Field()
    b_source = Field(PTR)  # what `pack_b` or `expand_b` reads
    b_source_stride = Field()
    sums = Field(PTR)
    row_sums = Field(PTR)  # int64
    row_scales = Field(PTR)
    column_sums = Field(PTR)  # int64
    ahead = Field(PTR)  # what to prefetch
    ahead_step = Field()
    ahead_stride = Field()

    tabled = Field()  # which rows the tables and staged A hold, and which columns staged B holds
    staged_b = Field()

    @property
    def job(self) -> Job:
        return Job(self.job_address, self.hoisted)

    def operand(self, name: str) -> Value:
        return Record(self.operands, self.hoisted).read(8 * OPERANDS.index(name), PTR)

    def term_matrix(self, name: str) -> Value:
        """Where a term starts in this batch."""
        start: Value = self.operand(name) + self.job.term(name).batch.offset(self.batch)
        return start


def entry_of(table: Value, index: Value | int) -> Value:
    pointer: Value = (table + index * 8).load(PTR)
    return pointer
