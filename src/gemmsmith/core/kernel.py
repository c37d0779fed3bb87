"""A row of the kernel table, and the one place where a row is compared with a problem."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .dtypes import INT64, DType
from .fast_math import FastMath
from .problem import Problem
from .rules import Mode


class Capability(enum.Enum):
    """What a problem may need beyond a plain product. A kernel that does not declare it is excluded."""

    PLAIN_B = "a b that is not packed"
    PACKED_B = "a packed b"
    BATCHES = "a batch of b"
    VIEWS = "rows or batches that span several axes"
    INDIRECT = "indirect input"
    ACCUMULATE = "accumulate"
    ELEMENTWISE = "a residual or a gate"
    ROWS = "rows that are picked by index"
    EXPERTS = "experts"
    BIAS = "a bias"
    ACTIVATION = "an activation"
    ZERO_POINTS = "zero points"
    BLOCK_SCALES = "block scales"
    FORMATS = "this format of weights"
    REQUANTIZE = "requantize"
    QUANTIZE_ROWS = "quantize_input='row'"
    QUANTIZE_BLOCKS = "quantize_input='block'"
    WIDE_SUMS = "sums past int32"


_NEEDED: dict[Capability, Callable[[Problem], object]] = {
    Capability.PLAIN_B: lambda problem: not problem.packed,
    Capability.PACKED_B: lambda problem: problem.packed,
    Capability.BATCHES: lambda problem: problem.batches > 1,
    Capability.VIEWS: lambda problem: any(
        len(walk.axes) > 1
        for side in (problem.a, problem.out)
        for walk in (side.access.rows, side.access.batch)
    ),
    Capability.INDIRECT: lambda problem: problem.window,
    Capability.ACCUMULATE: lambda problem: problem.epilogue.accumulate,
    Capability.ELEMENTWISE: lambda problem: problem.epilogue.residual or problem.epilogue.gate,
    Capability.ROWS: lambda problem: problem.routing and problem.routing.rows,
    Capability.EXPERTS: lambda problem: problem.routing and problem.routing.experts,
    Capability.BIAS: lambda problem: problem.epilogue.bias,
    Capability.ACTIVATION: lambda problem: problem.epilogue.activation,
    Capability.ZERO_POINTS: lambda problem: problem.b_shifted or "a_zero" in problem.terms,
    Capability.BLOCK_SCALES: lambda problem: problem.block,
    Capability.FORMATS: lambda problem: problem.format and not problem.format.plain,
    Capability.REQUANTIZE: lambda problem: problem.epilogue.rounding,
    Capability.QUANTIZE_ROWS: lambda problem: problem.quantize_input == "row",
    Capability.QUANTIZE_BLOCKS: lambda problem: problem.quantize_input == "block",
    Capability.WIDE_SUMS: lambda problem: problem.mode is Mode.EXACT and problem.epilogue.total is INT64,
}

# What a kernel gains by using the shared addressing and `epilogue.finish`.
FORMULA = frozenset(
    {
        Capability.BATCHES,
        Capability.VIEWS,
        Capability.ACCUMULATE,
        Capability.ELEMENTWISE,
        Capability.BIAS,
        Capability.ACTIVATION,
        Capability.REQUANTIZE,
    }
)


def needs(problem: Problem) -> list[Capability]:
    return [capability for capability, needed in _NEEDED.items() if needed(problem)]


class Types(NamedTuple):
    """Operand types that a kernel takes, in every pairing."""

    mode: Mode
    a: frozenset[DType]
    b: frozenset[DType]
    sums: frozenset[DType]
    fast_math: FastMath = False  # the kernel rounds or splits them, so the caller must have allowed that

    def cover(self, problem: Problem) -> bool:
        operands = problem.a.dtype in self.a and problem.b.dtype in self.b
        return operands and problem.mode is self.mode and problem.sums in self.sums


class Requirement(NamedTuple):
    """A demand that a kernel makes of the data's placement, such as contiguous rows."""

    description: str
    holds: Callable[[Problem], bool]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Kernel:
    """One way to multiply. Back ends subclass it with their own parameters; only `name` is public."""

    name: str
    types: tuple[Types, ...]
    capabilities: frozenset[Capability]
    requirements: tuple[Requirement, ...] = ()
    arithmetic: str = ""  # kernels that share this give the same bits
    automatic: bool = True  # if not, it runs only when named by `kernel=`
    tile: tuple[int, int, int] = (1, 1, 1)  # M, N and K of its unit of work; tests probe around these

    def takes(self, problem: Problem) -> bool:
        """Whether it has the problem's types, whatever else the problem needs."""
        for types in self.types:  # noqa: SIM110  (this runs for the whole table at each new shape)
            if types.mode is problem.mode and types.cover(problem):
                return True
        return False

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"


def objections(kernel: Kernel, problem: Problem, needed: list[Capability]) -> Iterator[str]:
    """Each reason why `kernel` cannot run `problem`, which has the needs `needed`."""
    covering = [types for types in kernel.types if types.cover(problem)]
    if not covering:
        yield f"does not take {problem.a.dtype} × {problem.b.dtype} as a {problem.mode.value} product"
        return
    if not problem.fast_math and all(types.fast_math is True for types in covering):
        yield "rounds these operands, which needs fast_math=True"
    if not problem.split and all(types.fast_math == "split" for types in covering):
        yield "splits these operands, which needs fast_math='split'"
    for capability in needed:
        if capability not in kernel.capabilities:
            yield f"does not support {capability.value}"
    for requirement in kernel.requirements:
        if not requirement.holds(problem):
            yield f"needs {requirement.description}"
