"""The kernel table."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from ..core.dtypes import BFLOAT16, BYTES, FLOAT8, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, NIBBLES, DType
from ..core.images import Images
from ..core.kernel import FORMULA, Capability, Kernel, Requirement, Types
from ..core.passes import WHOLE_K
from ..core.problem import Problem
from ..core.rules import Mode
from .cards import ADA, HOPPER, Card
from .images import copy_engine_takes
from .launch import LARGEST_NARROW, Tiling
from .ptx.block import LINE_BYTES, Block


class Method(enum.Enum):
    WGMMA = "wgmma"  # PTX for Hopper, in which warpgroups share a tile
    PINGPONG = "pingpong"  # the same, with two that take tiles in turn
    PERSISTENT = "persistent"  # Hopper's copy engine moves the tiles
    MASKED = "masked"  # pointers and masks, for any card and any strides
    DECODING = "decoding"  # quantised weights are widened in registers
    GEMV = "gemv"  # the same in PTX, for a few rows and without tensor cores
    DEPTHWISE = "depthwise"  # a convolution's thin groups, side by side

    @property
    def uses_descriptors(self) -> bool:
        return self in (Method.WGMMA, Method.PINGPONG, Method.PERSISTENT)

    @property
    def decodes(self) -> bool:
        return self in (Method.DECODING, Method.GEMV)

    @property
    def in_triton(self) -> bool:
        return self not in (Method.WGMMA, Method.PINGPONG, Method.GEMV)


class Speed(NamedTuple):
    """One processor's cycles, fitted to measurements on Hopper."""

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
    speed: Speed | None = None  # unless it has a block
    block: Block | None = None  # of a kernel that uses wgmma, at its widest


def _types(mode: Mode, a: frozenset[DType], b: frozenset[DType], fast_math: bool = False) -> Types:
    return Types(mode, a, b, frozenset({INT32 if mode is Mode.EXACT else FLOAT32}), fast_math)


_F16, _BF16 = frozenset({FLOAT16}), frozenset({BFLOAT16})
_E4M3 = frozenset({FLOAT8})
_HALVES, _QUANTISED = _F16 | _BF16, BYTES | NIBBLES
_COMMON = FORMULA | {Capability.PLAIN_B, Capability.PACKED_B, Capability.INDIRECT}
_EXACT = _COMMON | {Capability.ZERO_POINTS, Capability.WIDE_SUMS, Capability.QUANTIZE_ROWS}
_WEIGHTS = _COMMON | {Capability.ZERO_POINTS, Capability.BLOCK_SCALES}
_BLOCKS = _WEIGHTS | {Capability.QUANTIZE_ROWS, Capability.QUANTIZE_BLOCKS}

# For each family: the bytes of an operand as it is multiplied, its capabilities and its types.
# f16 stands for bfloat16 too, s8 for either sign, w for quantised weights, b for sums in blocks,
# and e4m3 for float8.
_FAMILIES: dict[str, tuple[int, frozenset[Capability], tuple[Types, ...]]] = {
    "f16": (2, _COMMON, (_types(Mode.FLOAT, _F16, _F16), _types(Mode.FLOAT, _BF16, _BF16))),
    "tf32": (4, _COMMON, (_types(Mode.FLOAT, FLOATS, FLOATS, fast_math=True),)),
    "f32": (4, _COMMON, (_types(Mode.FLOAT, FLOATS | BYTES, FLOATS),)),
    "s8": (1, _EXACT, (_types(Mode.EXACT, BYTES | FLOATS, BYTES),)),
    "s8w4": (1, _EXACT, (_types(Mode.EXACT, BYTES | FLOATS, NIBBLES),)),
    "f16w": (2, _WEIGHTS, (_types(Mode.WEIGHTS, _HALVES, _QUANTISED),)),
    "f32w": (4, _WEIGHTS, (_types(Mode.WEIGHTS, FLOATS, _QUANTISED),)),
    "e4m3": (1, _COMMON, (_types(Mode.BLOCKS, _E4M3, _E4M3),)),
    "e4m3fast": (1, _COMMON, (_types(Mode.BLOCKS, _E4M3, _E4M3, fast_math=True),)),
    "f16we4m3": (2, _COMMON | {Capability.BLOCK_SCALES}, (_types(Mode.WEIGHTS, _HALVES, _E4M3),)),
    "f32we4m3": (4, _COMMON | {Capability.BLOCK_SCALES}, (_types(Mode.WEIGHTS, FLOATS, _E4M3),)),
    "s8b": (2, _BLOCKS, (_types(Mode.BLOCKS, BYTES | FLOATS, _QUANTISED),)),
    "e4m3b": (2, _BLOCKS, (_types(Mode.BLOCKS, BYTES | FLOATS | _E4M3, _E4M3),)),
    "narrow": (
        4,
        _BLOCKS,
        (
            _types(Mode.WEIGHTS, FLOATS, _QUANTISED | _E4M3),
            _types(Mode.BLOCKS, BYTES | FLOATS, _QUANTISED | _E4M3),
            _types(Mode.BLOCKS, _E4M3, _E4M3),
        ),
    ),
}


def _whole_elements(problem: Problem) -> bool:
    sides = [problem.a, problem.out, *problem.terms.values(), *([] if problem.packed else [problem.b])]
    if problem.image and any(stride % problem.a.dtype.itemsize for stride in problem.image.strides):
        return False
    return not any(
        stride % dtype.itemsize
        for dtype, (batch, rows, step), _ in sides
        for _, stride in (*batch.axes, *rows.axes, (0, step))
    )


_ALWAYS = (
    Requirement("strides that are whole elements", _whole_elements),
    Requirement(
        "a result of float32 or less, or of integers", lambda problem: problem.out.dtype is not FLOAT64
    ),
)
_NARROW_SIZES = Requirement("sizes below 2³⁰", lambda p: max(p.batches, p.m, p.n, p.k) < LARGEST_NARROW)
_FOR_DESCRIPTORS = (_NARROW_SIZES, Requirement("K > 0", lambda problem: problem.k > 0))


def _groups_follow_on(problem: Problem) -> bool:
    """Whether the result and the terms are each one matrix across the groups. Row sums are not."""
    sides = (side.access for side in (problem.out, *problem.terms.values()))
    follow = problem.n == 1 or (
        not problem.b_shifted and all(batch.stride == problem.n * step for batch, _, step in sides)
    )
    return follow or problem.batches == 1


_REQUIREMENTS = {
    Method.PERSISTENT: _FOR_DESCRIPTORS,
    Method.GEMV: (_NARROW_SIZES,),
    Method.DEPTHWISE: (
        WHOLE_K,
        Requirement(
            "batches that lie side by side in the result, each of one column if b has zero points",
            _groups_follow_on,
        ),
    ),
}
_LACKS = {
    Method.PERSISTENT: {Capability.INDIRECT},
    Method.GEMV: {Capability.INDIRECT},
    Method.DEPTHWISE: {Capability.QUANTIZE_ROWS},
}


def _row(method: Method, family: str, tiling: Tiling, speed: Speed, suffix: str = "") -> CudaKernel:
    operand_bytes, capabilities, types = _FAMILIES[family]
    tiling = tiling._replace(
        precision="tf32" if family == "tf32" else "ieee", per_group=family in ("s8b", "e4m3b")
    )
    tile = tiling.rows, tiling.columns, tiling.depth
    return CudaKernel(
        name=f"cuda_{method.value}_{family}_{'x'.join(map(str, tile))}{suffix}",
        types=types,
        capabilities=capabilities - _LACKS.get(method, set()),
        requirements=_ALWAYS + _REQUIREMENTS.get(method, ()),
        tile=tile,
        method=method,
        family=family,
        tiling=tiling,
        operand_bytes=operand_bytes,
        speed=speed,
    )


def _copy_engine_takes_window(problem: Problem) -> bool:
    images = Images.of(problem)
    return images is None or (
        copy_engine_takes(images) and problem.batches == 1 and not problem.quantize_input
    )


def _ptx_row(family: str, block: Block) -> CudaKernel:
    method = Method.PINGPONG if block.teams > 1 else Method.WGMMA
    operand_bytes, capabilities, types = _FAMILIES[family]
    if family == "tf32":  # wgmma reads its operands as they lie
        types = (_types(Mode.FLOAT, frozenset({FLOAT32}), frozenset({FLOAT32}), fast_math=True),)
    tile = block.rows, block.columns, LINE_BYTES // operand_bytes
    window = Requirement(
        "images of one group, whose channels are whole vectors and whose padding is 0",
        _copy_engine_takes_window,
    )
    return CudaKernel(
        name=f"cuda_{method.value}_{family}_{'x'.join(map(str, tile))}",
        types=types,
        capabilities=capabilities,
        requirements=(*_ALWAYS, *_FOR_DESCRIPTORS, WHOLE_K, window),
        tile=tile,
        method=method,
        family=family,
        tiling=Tiling(*tile, precision="tf32"),
        operand_bytes=operand_bytes,
        block=block,
    )


# Rows, the most columns, warpgroups and teams. A thread has registers for 192 sums.
_BLOCKS_OF_PTX = (
    Block(64, 256, 1),
    Block(128, 256, 2),
    Block(256, 192, 2),
    Block(64, 256, 2, 2),
    Block(128, 192, 2, 2),
    Block(192, 128, 2, 2),
)
_PERSISTENT, _MASKED, _DECODING = Method.PERSISTENT, Method.MASKED, Method.DECODING
# A tiling starts with rows, columns, depth, warps and stages. Two programs on a processor let one finish a
# tile while the other multiplies, which 8-bit products need most, since Triton waits for each of their steps.
# Where a family of quantised weights is not decoded in registers, a pass decodes them into scratch.
TABLE = (
    *(_ptx_row(family, block) for family in ("f16", "s8", "tf32", "e4m3fast") for block in _BLOCKS_OF_PTX),
    # Tensor cores sum float8 products in about 14 bits, so these keep a second set of sums in true float32.
    *(
        _ptx_row("e4m3", Block(*shape, promoted=True))
        for shape in ((64, 192, 1), (128, 192, 2), (256, 128, 2))
    ),
    *(_ptx_row(family, Block(128, 256, 2)) for family in ("f16w", "f16we4m3")),
    _row(_PERSISTENT, "f16", Tiling(128, 256, 64, 8, 4, resident=1), Speed(1180, 1180, 4270, 1)),
    _row(_PERSISTENT, "f16", Tiling(128, 128, 64, 4, 3, resident=2), Speed(850, 540, 2380, 2)),
    _row(_PERSISTENT, "f16", Tiling(128, 128, 64, 4, 6), Speed(550, 550, 4490, 1), "_deep"),
    _row(_PERSISTENT, "f16", Tiling(128, 64, 64, 4, 4), Speed(510, 370, 3380, 2)),
    _row(_PERSISTENT, "f16", Tiling(64, 128, 64, 4, 4), Speed(520, 360, 990, 2)),
    _row(_PERSISTENT, "f16", Tiling(64, 128, 128, 4, 4), Speed(550, 550, 3160, 1)),
    _row(_PERSISTENT, "f16", Tiling(64, 64, 64, 4, 4, resident=3), Speed(490, 170, 1730, 3)),
    _row(_PERSISTENT, "f16", Tiling(64, 64, 128, 4, 6), Speed(440, 440, 4310, 1)),
    _row(_PERSISTENT, "f16", Tiling(32, 32, 256, 4, 4), Speed(790, 700, 1560, 2)),
    _row(_MASKED, "f16", Tiling(128, 128, 64, 4, 3), Speed(1080, 780, 4430, 2)),
    _row(_MASKED, "f16", Tiling(64, 64, 64, 4, 4), Speed(540, 340, 870, 3)),
    _row(_MASKED, "f16", Tiling(16, 64, 128, 4, 4), Speed(730, 360, 1720, 3)),
    _row(_MASKED, "f16", Tiling(16, 32, 256, 4, 4), Speed(650, 570, 2420, 3)),
    _row(_PERSISTENT, "s8", Tiling(128, 128, 128, 4, 3, resident=2), Speed(950, 540, 3870, 2)),
    _row(_PERSISTENT, "s8", Tiling(128, 64, 128, 4, 4), Speed(550, 340, 3060, 2)),
    _row(_PERSISTENT, "s8", Tiling(64, 128, 256, 4, 4), Speed(770, 770, 2760, 1)),
    _row(_PERSISTENT, "s8", Tiling(64, 64, 256, 4, 6), Speed(470, 470, 2550, 1)),
    _row(_PERSISTENT, "s8", Tiling(64, 64, 128, 4, 4, resident=3), Speed(550, 200, 1940, 3)),
    _row(_PERSISTENT, "s8", Tiling(32, 32, 512, 4, 4), Speed(940, 840, 1310, 2)),
    _row(_MASKED, "s8", Tiling(128, 128, 128, 4, 3), Speed(1080, 640, 4790, 2)),
    _row(_MASKED, "s8", Tiling(64, 64, 128, 4, 4), Speed(550, 360, 1800, 3)),
    _row(_MASKED, "s8", Tiling(16, 64, 256, 4, 4), Speed(720, 430, 950, 3)),
    _row(_MASKED, "s8", Tiling(16, 32, 512, 4, 4), Speed(810, 700, 1700, 3)),
    _row(_PERSISTENT, "tf32", Tiling(128, 256, 32, 8, 4, resident=1), Speed(1180, 1180, 5980, 1)),
    _row(_MASKED, "tf32", Tiling(128, 128, 32, 8, 3), Speed(1040, 840, 3480, 2)),
    _row(_MASKED, "tf32", Tiling(64, 64, 32, 4, 4), Speed(560, 330, 800, 3)),
    _row(_MASKED, "tf32", Tiling(16, 64, 64, 4, 4), Speed(660, 300, 1440, 3)),
    _row(_MASKED, "f32", Tiling(64, 64, 32, 4, 3), Speed(2080, 1540, 3570, 2)),
    _row(_MASKED, "f32", Tiling(16, 64, 32, 4, 4), Speed(860, 600, 3480, 2)),
    _row(_MASKED, "f32", Tiling(4, 128, 32, 4, 4), Speed(650, 300, 800, 2)),
    _row(_DECODING, "f16w", Tiling(16, 64, 128, 4, 4), Speed(540, 380, 800, 4)),
    _row(_DECODING, "f16w", Tiling(32, 64, 128, 4, 4), Speed(650, 460, 800, 3)),
    _row(_DECODING, "f16w", Tiling(64, 128, 64, 4, 4), Speed(690, 520, 2630, 4)),
    _row(_DECODING, "f16w", Tiling(128, 128, 64, 8, 4), Speed(940, 880, 5360, 4)),
    _row(_PERSISTENT, "f16w", Tiling(128, 256, 64, 8, 4, resident=1), Speed(1180, 1180, 4270, 1)),
    _row(_DECODING, "f32w", Tiling(4, 128, 32, 4, 3), Speed(980, 620, 970, 2)),
    _row(_MASKED, "f32w", Tiling(64, 64, 32, 4, 3), Speed(2080, 1540, 3570, 2)),
    _row(_DECODING, "f16we4m3", Tiling(16, 64, 128, 4, 4), Speed(540, 380, 800, 4)),
    _row(_DECODING, "f16we4m3", Tiling(64, 128, 64, 4, 4), Speed(690, 520, 2630, 4)),
    _row(_DECODING, "f32we4m3", Tiling(4, 128, 32, 4, 3), Speed(980, 620, 970, 2)),
    _row(_MASKED, "f32we4m3", Tiling(64, 64, 32, 4, 3), Speed(2080, 1540, 3570, 2)),
    _row(_DECODING, "s8w4", Tiling(16, 64, 128, 4, 4), Speed(1110, 810, 1890, 2)),
    _row(_DECODING, "s8w4", Tiling(128, 128, 128, 8, 3), Speed(2620, 2620, 2780, 1)),
    *(
        _row(Method.DEPTHWISE, family, Tiling(32, 32, 1), Speed(300, 60, 1500, 8))
        for family in ("f32", "f32w", "s8")
    ),
    _row(_DECODING, "s8b", Tiling(16, 128, 32, 4, 6), Speed(430, 290, 6080, 6)),
    _row(_DECODING, "s8b", Tiling(64, 128, 32, 8, 6), Speed(900, 900, 3910, 1)),
    _row(_DECODING, "e4m3b", Tiling(64, 128, 32, 8, 6), Speed(900, 900, 3910, 1)),
    _row(Method.GEMV, "narrow", Tiling(1, 16, 1024, 8, 2), Speed(1200, 1200, 1500, 4)),
    _row(Method.GEMV, "narrow", Tiling(4, 16, 1024, 8, 2), Speed(1900, 1800, 2500, 2)),
)


def kernels_for(card: Card) -> tuple[CudaKernel, ...]:
    return tuple(
        kernel
        for kernel in TABLE
        if (card.capability == HOPPER or not kernel.method.uses_descriptors)
        and (card.capability >= ADA or "e4m3" not in kernel.family)
    )
