"""The kernel table."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from ..core.dtypes import BFLOAT16, BYTES, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, NIBBLES, DType
from ..core.kernel import FORMULA, Capability, Kernel, Requirement, Types
from ..core.problem import Problem
from ..core.rules import Mode
from .cards import HOPPER, Card
from .launch import Tiling


class Method(enum.Enum):
    PERSISTENT = "persistent"  # Hopper's copy engine moves the tiles
    MASKED = "masked"  # pointers and masks, for any card and any strides
    DECODING = "decoding"  # quantised weights are widened in registers


class Speed(NamedTuple):
    """One processor's cycles, fitted to measurements on an H200."""

    alone: int  # a step along K, for a program that has the processor to itself
    shared: int  # the same for each program, when there are enough to keep it busy
    tile: int  # starting and finishing a tile
    programs: int  # how many fit at once


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CudaKernel(Kernel):
    method: Method
    family: str
    tiling: Tiling
    operand_bytes: int
    speed: Speed


def _types(mode: Mode, a: frozenset[DType], b: frozenset[DType], fast_math: bool = False) -> Types:
    return Types(mode, a, b, frozenset({INT32 if mode is Mode.EXACT else FLOAT32}), fast_math)


_F16, _BF16, _F32 = (frozenset({dtype}) for dtype in (FLOAT16, BFLOAT16, FLOAT32))
_HALVES, _QUANTISED = _F16 | _BF16, BYTES | NIBBLES
_COMMON = FORMULA | {Capability.PLAIN_B, Capability.PACKED_B}
_EXACT = _COMMON | {Capability.ZERO_POINTS, Capability.WIDE_SUMS, Capability.QUANTIZE_ROWS}
_WEIGHTS = _COMMON | {Capability.ZERO_POINTS, Capability.BLOCK_SCALES}
_BLOCKS = _WEIGHTS | {Capability.QUANTIZE_ROWS, Capability.QUANTIZE_BLOCKS}

# For each family: the bytes of an operand as it is multiplied, its capabilities and its types.
_FAMILIES: dict[str, tuple[int, frozenset[Capability], tuple[Types, ...]]] = {
    "f16": (2, _COMMON, (_types(Mode.FLOAT, _F16, _F16), _types(Mode.FLOAT, _BF16, _BF16))),
    "tf32": (4, _COMMON, (_types(Mode.FLOAT, FLOATS, FLOATS, fast_math=True),)),
    "f32": (4, _COMMON, (_types(Mode.FLOAT, FLOATS | BYTES, FLOATS),)),
    "s8": (1, _EXACT, (_types(Mode.EXACT, BYTES | FLOATS, BYTES),)),
    "s8w4": (1, _EXACT, (_types(Mode.EXACT, BYTES | FLOATS, NIBBLES),)),
    "f16w": (2, _WEIGHTS, (_types(Mode.WEIGHTS, _HALVES, _QUANTISED),)),
    "f32w": (4, _WEIGHTS, (_types(Mode.WEIGHTS, FLOATS, _QUANTISED),)),
    "s8b": (2, _BLOCKS, (_types(Mode.BLOCKS, BYTES | FLOATS, _QUANTISED),)),
}


def _whole_elements(problem: Problem) -> bool:
    sides = [problem.a, problem.out, *problem.terms.values(), *([] if problem.packed else [problem.b])]
    return not any(
        stride % dtype.itemsize
        for dtype, (batch, rows, step), _ in sides
        for _, stride in (*batch.axes, *rows.axes, (0, step))
    )


_ALWAYS = (
    Requirement("strides that are whole elements", _whole_elements),
    Requirement("a result of float32 or less, or of integers", lambda problem: problem.out.dtype is not FLOAT64),
)
_FOR_DESCRIPTORS = (
    Requirement("K > 0, and sizes below 2³⁰", lambda p: p.k > 0 and max(p.batches, p.m, p.n, p.k) < 1 << 30),
)


def row(method: Method, family: str, tiling: Tiling, speed: Speed = Speed(600, 500, 2000, 2), suffix: str = "") -> CudaKernel:
    operand_bytes, capabilities, types = _FAMILIES[family]
    tile = tiling.rows, tiling.columns, tiling.depth
    return CudaKernel(
        name=f"cuda_{method.value}_{family}_{'x'.join(map(str, tile))}{suffix}",
        types=types,
        capabilities=capabilities,
        requirements=_ALWAYS + (_FOR_DESCRIPTORS if method is Method.PERSISTENT else ()),
        tile=tile,
        method=method,
        family=family,
        tiling=tiling,
        operand_bytes=operand_bytes,
        speed=speed,
    )


_PERSISTENT, _MASKED, _DECODING = Method
# Tilings are rows, columns, depth, warps, stages and resident programs.
TABLE = (
    row(_PERSISTENT, "f16", Tiling(128, 256, 64, 8, 4, 1)),
    row(_PERSISTENT, "f16", Tiling(128, 128, 64, 4, 3, 2, slice_bytes=16384)),
    row(_PERSISTENT, "f16", Tiling(128, 64, 64, 4, 4)),
    row(_PERSISTENT, "f16", Tiling(64, 128, 128, 4, 4)),
    row(_PERSISTENT, "f16", Tiling(64, 64, 64, 4, 4, 3)),
    row(_PERSISTENT, "f16", Tiling(32, 32, 256, 4, 4)),
    row(_MASKED, "f16", Tiling(128, 128, 64, 8, 3)),
    row(_MASKED, "f16", Tiling(64, 64, 64, 4, 4)),
    row(_MASKED, "f16", Tiling(16, 64, 128, 4, 4)),
    row(_PERSISTENT, "s8", Tiling(128, 256, 128, 8, 4, 1)),
    row(_PERSISTENT, "s8", Tiling(128, 128, 128, 4, 3, 2, slice_bytes=16384)),
    row(_PERSISTENT, "s8", Tiling(128, 64, 128, 4, 4)),
    row(_PERSISTENT, "s8", Tiling(64, 128, 256, 4, 4)),
    row(_PERSISTENT, "s8", Tiling(64, 64, 128, 4, 4, 3)),
    row(_PERSISTENT, "s8", Tiling(32, 32, 512, 4, 4)),
    row(_MASKED, "s8", Tiling(128, 128, 128, 8, 3)),
    row(_MASKED, "s8", Tiling(64, 64, 128, 4, 4)),
    row(_MASKED, "s8", Tiling(16, 64, 256, 4, 4)),
    row(_PERSISTENT, "tf32", Tiling(128, 256, 32, 8, 4, 1, "tf32")),
    row(_MASKED, "tf32", Tiling(64, 64, 32, 4, 4, precision="tf32")),
    row(_MASKED, "f32", Tiling(64, 64, 32, 4, 3)),
    row(_MASKED, "f32", Tiling(16, 64, 32, 4, 4)),
    row(_DECODING, "s8w4", Tiling(16, 64, 128, 4, 4)),
    row(_DECODING, "f16w", Tiling(16, 64, 128, 4, 4, ahead=16)),
    row(_DECODING, "f16w", Tiling(128, 128, 64, 8, 4)),
    row(_DECODING, "f32w", Tiling(4, 64, 64, 4, 3)),
    row(_DECODING, "s8b", Tiling(16, 64, 32, 4, 6, per_group=True)),
)


def kernels_for(card: Card) -> tuple[CudaKernel, ...]:
    return tuple(kernel for kernel in TABLE if kernel.method is not Method.PERSISTENT or card.capability == HOPPER)
