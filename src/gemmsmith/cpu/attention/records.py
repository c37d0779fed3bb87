"""What an attention step tells its tasks: the record at run time, and the forms that code is compiled for."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core import attention
from ...core.dtypes import DType
from ..compiler.ir import F64, PTR, Contents, Field, Nested, Record, Value
from ..runtime.walks import Walk


class Heads(Record):
    """`core.attention.Heads`, with the address of the first element."""

    fixed = True
    start = Field(PTR)
    batch = Nested(Walk)
    head = Field()
    row = Field()
    step = Field()

    @staticmethod
    def encode(heads: attention.Heads, start: Any) -> Contents:
        return Heads.of(
            start=start, batch=Walk.encode(heads.batch), head=heads.head, row=heads.row, step=heads.step
        )

    def matrix(self, batch: Value, head: Value) -> Value:
        address: Value = self.start + self.batch.offset(batch) + head * self.head
        return address


class Job(Record):
    """A KV head's rows are its queries in order, each with all the query heads of the group."""

    fixed = True
    q = Nested(Heads)
    k = Nested(Heads)
    v = Nested(Heads)
    out = Nested(Heads)
    mask = Nested(Heads)
    lengths = Field(PTR)  # or null
    length_walk = Nested(Walk)
    length_offset = Field()
    kv_heads = Field()
    group = Field()
    queries = Field()
    keys = Field()
    depth = Field()
    value_depth = Field()
    lead = Field()  # how far past its diagonal a query sees: 0 if causal, and otherwise past every key
    window = Field()
    # A key's weight is 2^(to_exponent · (scale · q·k + mask)). Without a mask the second factor holds both.
    scale = Field(F64)
    to_exponent = Field(F64)
    task_rows = Field()
    row_blocks = Field()
    parts = Field()  # the most into which the keys are split
    least_part = Field()  # in keys, and a multiple of every kernel's block
    partials = Field(PTR)  # by batch, KV head, part and row; see `PARTIAL_HEADER`
    partial_bytes = Field()


PARTIAL_HEADER = 64  # bytes: the softmax's maximum and sum over a part's keys. The part's own result follows.


class Form(NamedTuple):
    dtype: DType
    contiguous: bool = True  # along its last axis
    transposed: bool = False  # contiguous along the one before, instead


class Forms(NamedTuple):
    q: Form
    k: Form
    v: Form
    out: Form
    mask: Form | None
