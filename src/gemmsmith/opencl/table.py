"""The kernel table: the parameters that each kind of device starts with, and what each row declares."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ..core.dtypes import BFLOAT16, BYTES, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, NIBBLES, DType
from ..core.kernel import FORMULA, Capability, Kernel, Requirement, Types
from ..core.passes import WHOLE_K
from ..core.problem import Problem
from ..core.rules import Mode
from .config import Config
from .memory import readable
from .profile import Profile
from .recipe import multiplied_types

_LEVELS = BYTES | NIBBLES
_REAL_SUMS, _INTEGER_SUMS = frozenset({FLOAT32}), frozenset({INT32})


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Row(Kernel):
    config: Config


def _portable() -> Iterator[Config]:
    """Rows for every device. Blocks of 4 × 4 and groups of 64 stay within a mobile GPU's registers."""
    for arithmetic, k0 in (("f32", 4), ("s8", 16)):
        block = Config("native", arithmetic, m0=4, n0=4, k0=k0, group_m=4, group_n=16)  # type: ignore[arg-type]
        reshaped = replace(block, h0=16, interleave_b=True, transpose_b=arithmetic == "s8")
        yield block
        yield replace(reshaped, method="reshaped_rhs")
        yield replace(reshaped, method="reshaped_rhs", image=True)
        yield replace(reshaped, method="reshaped", v0=4, interleave_a=True, transpose_a=arithmetic == "f32")
        yield replace(block, method="reshaped_local", k0=8, group_m=16, stages=2)
        for m0 in (1, 4):
            yield replace(block, method="gemv", m0=m0, group_m=1, group_n=8, slices=8, stages=2)
        yield replace(block, method="depthwise", n0=1, k0=1, group_m=1, group_n=64)
        for emulated in (False, True):
            yield replace(reshaped, method="mmul_arm", k0=k0 // 2, h0=4, emulated=emulated)


def _desktop() -> Iterator[Config]:
    for arithmetic in ("f32", "s8"):
        local = partial(Config, "reshaped_local", arithmetic)
        if arithmetic == "f32":
            yield local(m0=16, n0=8, k0=16, group_m=16, group_n=16, stages=2)
        yield local(m0=8, n0=8, k0=8, group_m=16, group_n=8, stages=4)
        yield local(m0=4, n0=8, k0=16, group_m=8, group_n=16, stages=3)
        gemv = partial(Config, "gemv", arithmetic, n0=4, k0=4, group_m=1, group_n=8, stages=4)
        yield from (gemv(m0=m0, slices=32) for m0 in (1, 4))
        if arithmetic == "f32":
            yield gemv(m0=1, slices=64)


def _tensor_cores() -> Iterator[Config]:
    for arithmetic in ("f16", "tf32", "s8"):
        mma = partial(Config, "mmul_ptx", arithmetic)
        yield mma(m0=8, n0=16, k0=8, group_m=16, group_n=16, stages=4)
        yield mma(m0=8, n0=16, k0=16, group_m=16, group_n=8, stages=3)
        yield mma(m0=8, n0=8, k0=16, group_m=16, group_n=8, stages=4)
        yield mma(m0=4, n0=4, k0=32, group_m=8, group_n=16, stages=4)
        if arithmetic != "tf32":
            yield mma(m0=2, n0=4, k0=16, group_m=16, group_n=8, stages=2, emulated=True)


def _narrow_weights() -> Iterator[Config]:
    gemv = partial(Config, "gemv_ptx", "f16", n0=2, k0=16, group_m=1, group_n=8)
    yield from (gemv(m0=1, slices=slices, stages=128 // slices) for slices in (16, 64))
    yield gemv(m0=8, n0=4, slices=32, stages=2)
    yield gemv(m0=2, slices=8, stages=2, emulated=True)


def default_configs(profile: Profile) -> list[Config]:
    configs = [
        *_portable(),
        *(_desktop() if profile.kind == "desktop" else ()),
        *_tensor_cores(),
        *_narrow_weights(),
    ]
    return [config for config in configs if config.runs_on(profile)]


def make_rows(profile: Profile, tuned: Iterable[Config] = ()) -> list[Row]:
    """The default rows, and one for each tuned configuration that is not among them."""
    rows = {config: make_row(config, profile) for config in default_configs(profile)}
    for config in tuned:
        if config not in rows and config.runs_on(profile):
            digest = zlib.crc32(repr(config).encode())
            rows[config] = make_row(config, profile, f"_tuned{digest:08x}")
    return list(rows.values())


def make_row(config: Config, profile: Profile, suffix: str = "") -> Row:
    depth = config.k0
    if config.staged:
        depth *= {"f16": 2, "s8": 4}.get(config.arithmetic, 1)
    elif config.method.startswith("gemv"):
        depth *= config.slices
    shown = (config.tile_m, config.tile_n, depth) if config.staged else (config.m0, config.n0, config.k0)
    if config.method == "gemv":
        shown = (config.m0, config.group_n, config.slices)
    elif config.method == "gemv_ptx":
        shown = (config.m0, config.tile_n, config.slices)
    method = config.method + "_image" * config.image + "_emulated" * config.emulated
    return Row(
        name=f"opencl_{method}_{config.arithmetic}_{'x'.join(map(str, shown))}{suffix}",
        types=_types(config),
        capabilities=_capabilities(config),
        requirements=_requirements(config, profile),
        automatic=not config.emulated,
        tile=(config.tile_m, config.tile_n, depth),
        config=config,
    )


def _types(config: Config) -> tuple[Types, ...]:
    def real(a: DType, b: frozenset[DType], mode: Mode = Mode.FLOAT) -> Types:
        return Types(mode, frozenset({a}), b, _REAL_SUMS, fast_math=a is FLOAT32)

    native = config.method == "native"
    if config.arithmetic == "s8":
        return (Types(Mode.EXACT, BYTES | FLOATS, BYTES if native else _LEVELS, _INTEGER_SUMS),)
    if config.arithmetic != "f32":
        floats = (FLOAT16, BFLOAT16) if config.arithmetic == "f16" else (FLOAT32,)
        plain = () if config.method == "gemv_ptx" else floats
        return (*(real(a, frozenset({a})) for a in plain), *(real(a, _LEVELS, Mode.WEIGHTS) for a in floats))
    quantised = (
        Types(Mode.WEIGHTS, FLOATS, _LEVELS, _REAL_SUMS),
        Types(Mode.BLOCKS, FLOATS | BYTES, _LEVELS, _REAL_SUMS),
    )
    return (Types(Mode.FLOAT, FLOATS, FLOATS, _REAL_SUMS), *(() if native else quantised))


def _capabilities(config: Config) -> frozenset[Capability]:
    declared = {*FORMULA, Capability.PLAIN_B}
    if config.method != "native":
        declared |= {Capability.PACKED_B}
    # The families that reshape `a` would copy every patch.
    if config.method in ("reshaped_rhs", "gemv", "mmul_arm", "mmul_ptx", "depthwise"):
        declared |= {Capability.INDIRECT}
    if config.arithmetic == "s8":
        declared |= {Capability.ZERO_POINTS, Capability.QUANTIZE_ROWS, Capability.WIDE_SUMS}
    elif config.method != "native":
        declared |= {Capability.ZERO_POINTS, Capability.BLOCK_SCALES}
        if config.arithmetic == "f32":
            declared |= {Capability.QUANTIZE_ROWS, Capability.QUANTIZE_BLOCKS}
    return frozenset(declared)


def _single_precision(problem: Problem) -> bool:
    return all(placed.dtype is not FLOAT64 for placed in (problem.out, *problem.terms.values()))


def _addressable(problem: Problem) -> bool:
    if problem.image and not readable(problem.image):
        return False
    for dtype, (batch, rows, step), swapped in (
        problem.a,
        problem.out,
        *problem.terms.values(),
        *(() if problem.packed else (problem.b,)),
    ):
        if swapped or any(stride % dtype.itemsize for _, stride in (*batch.axes, *rows.axes, (0, step))):
            return False
    return True


def _requirements(config: Config, profile: Profile) -> tuple[Requirement, ...]:
    def fits_image(problem: Problem) -> bool:
        dtype = multiplied_types(problem, config)[1]
        return profile.image_holds(
            problem.batches * config.b_layout(dtype).matrix_bytes(dtype, problem.n, problem.k)
        )

    return (
        Requirement("a result and a bias that are not float64; cast them to float32", _single_precision),
        Requirement("device arrays in native byte order, with strides of whole elements", _addressable),
        *([Requirement("a b that fits the device's largest image", fits_image)] if config.image else []),
        *([WHOLE_K] if config.method == "depthwise" else []),
    )
