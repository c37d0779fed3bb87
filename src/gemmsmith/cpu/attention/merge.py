"""The second step where keys are split: each row's parts, weighted by their shares of the softmax."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...core.dtypes import FLOAT32
from ..compiler.ir import F32, Module, Value, Variable, constant, loop, maximum, when
from ..compiler.isa import Isa
from ..compiler.maths import VectorMath
from ..runtime.tasks import task_function
from .records import PARTIAL_HEADER, Form, Job
from .task import NO_MAXIMUM, KvHead, reciprocal
from .vectors import Row, spans


@dataclass(frozen=True)
class Merge:
    """A task is one KV head. One whose keys fitted a single part has been written already."""

    isa: Isa
    out: Form
    exports: ClassVar[tuple[str, ...]] = ("task",)

    def build(self, module: Module) -> None:
        with task_function(module, Job) as (job, scratch, index, _):
            kv = KvHead(job, index)
            first = job.out.matrix(kv.batch, kv.head * job.group)
            with when(kv.parts > 1), loop(0, job.queries) as query, loop(0, job.group) as member:
                start = first + member * job.out.head + query * job.out.row
                out = Row(self.isa, self.out, start, job.out.step)
                self._merge(kv, query * job.group + member, scratch, out)

    def _merge(self, kv: KvHead, row: Value, shares: Value, out: Row) -> None:
        maths, vector = VectorMath(self.isa), F32 * self.isa.lanes(FLOAT32)
        largest, total = Variable(constant(F32, NO_MAXIMUM)), Variable(constant(F32, 0))
        with loop(0, kv.parts) as part:
            largest.set(maximum(largest.value, kv.partial(part, row).load(F32)))
        with loop(0, kv.parts) as part:
            own, weights = ((kv.partial(part, row) + offset).load(F32) for offset in (0, 4))
            share = weights * maths.softmax_weight((own - largest.value) * kv.job.to_exponent.to(F32))
            (shares + part * 4).store(share)
            total.add(share)
        for span in spans(kv.job.value_depth, vector.lanes):
            sums = Variable(constant(vector, 0))
            with loop(0, kv.parts) as part:
                values = (kv.partial(part, row) + PARTIAL_HEADER + span.start * 4).load(vector)
                sums.set(maths.fma(values, (shares + part * 4).load(F32), sums.value))
            out.write(span, sums.value * reciprocal(total.value))
