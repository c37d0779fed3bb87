"""One attention as a program, for every call of its class."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...core.arrays import Kind
from ...core.attention import Attention, AttentionExplanation
from ...core.scope import current_scope, top
from ..host.memory import result_maker
from ..planning.table import CpuTable
from ..runtime.executable import Executable
from ..runtime.program import RESULT, Address, Program, Threads
from .kernel import select_kernel
from .steps import add_attention, split_of


def plan_attention(table: CpuTable, attention: Attention, threads: Threads, kind: Kind) -> Callable[..., Any]:
    """See `core.backend.HostBackend`."""
    scope, program = current_scope(), Program(threads)
    add_attention(
        program, table, attention, {"out": Address(RESULT)} | {name: Address(name) for name in scope.arrays}
    )
    executable = Executable(program, scope, attention.result_shape)
    maker = result_maker(kind, attention.out.dtype, top(math.prod(attention.result_shape)))
    arguments = {name: index for index, name in enumerate(scope.arrays)}
    return executable.bind(arguments, {}, None if "out" in arguments else maker)


def explain_attention(table: CpuTable, attention: Attention, threads: int) -> AttentionExplanation:
    kernel, sample = select_kernel(table, attention), current_scope().sample
    if attention.empty:
        return AttentionExplanation(str(attention), kernel.name, 0, 1, 1, 0.0)
    split = split_of(table, attention, kernel, threads)
    tasks = sample(split.tasks)
    used = min(sample(split.threads), tasks)
    return AttentionExplanation(str(attention), kernel.name, tasks, split.parts, used, split.seconds)
