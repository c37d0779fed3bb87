"""From a problem and a kernel's parameters to the launches that compute it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from ..core.dtypes import FLOAT32, INT8, INT64, DType
from ..core.epilogue import Epilogue, sign_shift
from ..core.images import Images
from ..core.passes import passes_for
from ..core.problem import Problem
from ..core.rules import Mode
from ..core.sizes import ceil_div
from ..core.terms import ELEMENTWISE
from .config import Config
from .emitter import c_type, wrapping
from .layout import Layout
from .output import Output
from .preparation import NO_LEVELS, Extent, Levels, Steps, dense_lines
from .profile import Profile
from .step import Matrix, Step, by_columns
from .weights import block_levels, byte_type

_FILES = {
    "reshaped_local": ("feed", "staged_step", "pipeline", "staged"),
    "mmul_ptx": ("feed", "mmul_ptx_step", "pipeline", "mmul_ptx"),
    "mmul_arm": ("blocks", "mmul_arm"),
    "gemv": ("blocks", "levels", "gemv"),
    "gemv_ptx": ("levels", "gemv_ptx"),
    "depthwise": ("depthwise",),
}
_MMA_SHAPES = {32: "m16n8k8", 16: "m16n8k16", 8: "m16n8k32"}
_WORDS_IN_FLIGHT = 64  # of `b`, in one work item of a gemv
_LONGEST_TRIP = 2048  # values of K that a gemv_ptx reads at once; the last trip is padded to as many
PART_UNIT = 128  # K is cut at multiples of this, which every kernel's step divides


class Starts(NamedTuple):
    """Whether each operand's first element is aligned to 16 bytes. Only a call can tell."""

    a: bool = True
    b: bool = True


def multiplied_types(problem: Problem, config: Config) -> tuple[DType, DType]:
    """The types of `a` and `b` as the multiply kernel reads them."""
    a, b = problem.a.dtype, problem.b.dtype
    if problem.mode is Mode.EXACT:
        return INT8 if a.is_float else a, b if config.method == "gemv" else byte_type(b)
    if problem.mode is Mode.BLOCKS:
        a = FLOAT32
    if not b.is_float and not config.method.startswith("gemv"):
        b = a
    return (FLOAT32, FLOAT32) if config.staged and a is not b else (a, b)


def reads_b_in_place(problem: Problem, config: Config) -> bool:
    return not problem.packed and config.method in ("native", "gemv") and problem.b.dtype.bits >= 8


def _b_along_k(problem: Problem) -> bool:
    return not problem.b.contiguous or problem.n == 1


def b_layout(problem: Problem, config: Config) -> Layout:
    """The layout in which the kernel reads a `b` that it does not read in place."""
    if config.method == "gemv" and problem.packed:
        return cast(Layout, problem.layout)
    return config.b_layout(multiplied_types(problem, config)[1])


def fitted(problem: Problem, config: Config, profile: Profile) -> Config:
    """A gemv's parameters with the block that suits the way `b` lies; any other kernel's as they are."""
    dtype = problem.b.dtype
    if config.method == "gemv_ptx":
        stage = config.slices * 128 // dtype.bits
        most = 1 if problem.k <= stage else max(_LONGEST_TRIP // stage, 1)
        return replace(config, stages=min(config.stages, most))
    if config.method != "gemv":
        return config
    if not reads_b_in_place(problem, config):
        layout = b_layout(problem, config)
        n0, k0 = layout.lines, layout.depth(dtype)
    elif _b_along_k(problem):
        n0, k0 = 1, 128 // dtype.bits
    else:
        n0, k0 = min(128 // dtype.bits, 8), 32 // dtype.bits
    stages = min(config.stages, max(_WORDS_IN_FLIGHT * 32 // (n0 * k0 * dtype.bits), 1))
    if problem.k <= (stages - 1) * max(config.slices, n0) * k0:
        stages = 1  # the unrolled loop would never run, and it takes most of the time to build
    # With as many slices as columns in a block, each work item finishes results of one column only.
    config = replace(config, n0=n0, k0=k0, stages=stages, slices=max(config.slices, n0))
    while config.local_bytes > profile.local_bytes and config.slices > n0:
        config = replace(config, slices=config.slices // 2)
    return config


def part_depth(k: int, parts: int) -> int:
    return max(ceil_div(ceil_div(k, parts), PART_UNIT), 1) * PART_UNIT


def tile_count(problem: Problem, tile_m: int, tile_n: int) -> int:
    return problem.batches * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)


def group_count(problem: Problem, config: Config) -> int:
    """The work-groups for one part of K."""
    if config.method == "depthwise":
        return ceil_div(problem.batches * problem.n * ceil_div(problem.m, config.m0), config.items)
    return tile_count(problem, config.tile_m, config.tile_n)


class Recipe(Steps):
    """The steps of one product, with K cut into `parts` or fewer. `config` must be `fitted`."""

    def __init__(
        self, problem: Problem, config: Config, profile: Profile, parts: int, starts: Starts
    ) -> None:
        super().__init__(profile)
        self._problem, self._config, self._starts = problem, config, starts
        self._needed = passes_for(problem)
        self._depth = part_depth(problem.k, parts)
        self._parts = max(ceil_div(problem.k, self._depth), 1)
        self._a_type, self._b_type = multiplied_types(problem, config)
        same_sign = config.method == "mmul_arm" or (profile.dot == "arm" and config.method != "depthwise")
        exact = problem.mode is Mode.EXACT
        self._a_shift = sign_shift(self._a_type, byte_type(self._b_type)) if exact and same_sign else 0
        self._terms = dict(map(self._term, problem.terms))
        self._defines: dict[str, int | str] = {"FLIP_A": int(self._a_shift != 0)}

        operands = {"a": self._prepare_a(), **self._prepare_b()}
        out = Matrix("out", problem.out.dtype, problem.out.access)
        output = Output(out, problem.epilogue, self._terms, problem.scalars, self._a_shift)
        if self._parts == 1:
            self.multiplication = self._multiply(operands, output)
            self.steps.append(self.multiplication)
        else:
            partials = self.dense(
                "partials", problem.sums, self._parts * problem.batches, problem.m, problem.n
            )
            self.multiplication = self._multiply(
                operands, Output(partials, Epilogue(problem.sums, problem.sums), {})
            )
            self.steps += [self.multiplication, self._join(partials, output)]

    def _term(self, name: str) -> tuple[str, Matrix]:
        dtype, access, _ = self._problem.terms[name]
        if name in ("bias", *ELEMENTWISE) and access.rows.varies:
            return f"{name}_matrix", Matrix(name, dtype, access)
        return name, Matrix(
            name, dtype, access if name.startswith("a_") else by_columns(access, self._problem.n)
        )

    def _prepare_a(self) -> Matrix:
        problem, config = self._problem, self._config
        a = Matrix("a", problem.a.dtype, problem.a.access, patches=Images.of(problem))
        zeros = self._terms.pop("a_zero") if self._needed.subtract_a_zero else None
        shared = not any(matrix.access.batch.varies for matrix in (a, zeros) if matrix)
        extent = Extent(1 if shared else problem.batches, problem.m, problem.k)
        if self._needed.quantize_a:
            if self._needed.a_scale:
                self._terms["a_scale"] = self.dense("a_scale", FLOAT32, extent.batches, problem.m, 1)
            a = self.quantize_rows(a, extent, self._needed.quantize_a == "block", self._terms.get("a_scale"))
        if self._needed.row_sums:
            self._terms["row_sums"] = self.sum_lines("row_sums", a, extent)

        levels = Levels({"zeros": zeros} if zeros else {})
        layout = config.a_layout(self._a_type)
        if layout is not None:
            return self.reshape("a_reshaped", a, extent, self._a_type, layout, levels)
        on_tensor_cores = config.method.endswith("ptx")
        run = 16 if on_tensor_cores else config.k0 * self._a_type.itemsize
        aligned = (self._starts.a or a.memory != "a") and _aligned(a, problem.k, run)
        if a.dtype is not self._a_type or (on_tensor_cores and not aligned and not a.patches):
            a = self.plain_rows("a_reshaped", a, extent, self._a_type, levels)
            aligned = _aligned(a, problem.k, run)
        self._defines["A_ALIGNED"] = int(aligned and (config.method == "gemv" or a.patches is not None))
        return a

    def _prepare_b(self) -> dict[str, Matrix]:
        """`b`, and its levels if the multiply kernel applies them."""
        problem, config = self._problem, self._config
        extent, dtype = Extent(problem.batches, problem.n, problem.k), problem.b.dtype
        stored = cast(Layout | None, problem.layout)
        access = stored.access(dtype, *extent) if stored else by_columns(problem.b.access, problem.n)
        b = Matrix("b", dtype, access, stored)
        levels = NO_LEVELS
        if problem.block:
            levels = block_levels(extent, dtype, problem.block, problem.b_shifted)
        elif self._needed.subtract_b_zero:
            levels = Levels({"zeros": self._terms.pop("b_zero")})
        if self._needed.column_sums or self._a_shift:
            made = dense_lines("column_sums", INT64, problem.batches, problem.n, 1)  # by packing
            self._terms["column_sums"] = made if stored else self.sum_lines("column_sums", b, extent)

        if reads_b_in_place(problem, config):
            along_k = _b_along_k(problem)
            aligned = self._starts.b and config.method == "gemv" and self._b_aligned(b, along_k)
            self._defines |= {"B_ALONG_K": int(along_k), "B_ALIGNED": int(aligned)}
        elif (dtype, stored) != (self._b_type, layout := b_layout(problem, config)):
            applied, levels = (levels, NO_LEVELS) if self._b_type.is_float else (NO_LEVELS, levels)
            b = self.reshape("b_reshaped", b, extent, self._b_type, layout, applied)
        self._defines |= levels.defines
        return {"b": b, **levels.operands}

    def _b_aligned(self, b: Matrix, along_k: bool) -> bool:
        problem, config, size = self._problem, self._config, b.dtype.itemsize
        if along_k:
            return _aligned(b, problem.k, config.k0 * size)
        return problem.k % config.k0 == 0 and _aligned(
            b._replace(access=problem.b.access), problem.n, config.n0 * size
        )

    def _multiply(self, operands: dict[str, Matrix], output: Output) -> Step:
        problem, config = self._problem, self._config
        names = ("m0", "n0", "group_m", "group_n", "tile_m", "tile_n", "slices", "stages", "emulated")
        defines = self._defines | {name.upper(): int(getattr(config, name)) for name in names}
        defines["STAGE_WORDS" if config.staged else "K0"] = config.k0
        defines["LOCAL_VECTORS"] = config.local_bytes // 16
        if config.method.endswith("ptx"):
            right = self._a_type if config.method == "gemv_ptx" else self._b_type
            a, b = ("tf32" if dtype is FLOAT32 else dtype.tag for dtype in (self._a_type, right))
            defines["A_NAME"] = f'"{a}"'
            sums = problem.sums.tag
            defines["MMA"] = f'"mma.sync.aligned.{_MMA_SHAPES[right.bits]}.row.col.{sums}.{a}.{b}.{sums}"'
        files = _FILES.get(config.method, ("blocks", "direct"))
        read = (
            problem.batches * problem.k * (problem.m * self._a_type.bits + problem.n * self._b_type.bits) // 8
        )
        return Step(
            entry=files[-1],
            parts=(*_output_parts(output, problem.sums), "multiply", *files),
            defines=defines,
            operands=operands | output.operands,
            numbers=self._numbers(),
            reals=output.reals,
            groups=self._parts * group_count(problem, config),
            items=config.items,
            traffic=read + self._parts * self._result_bytes(output.out.dtype),
        )

    def _join(self, partials: Matrix, output: Output) -> Step:
        problem, total = self._problem, self._problem.epilogue.total
        across = min(self.items, 32)
        tile_m, tile_n = self.items // across, 4 * across
        added = wrapping(total, "(x)", "+", f"({c_type(total)})(y)")
        return Step(
            entry="join",
            parts=(*_output_parts(output, total), "join"),
            defines={"TILE_M": tile_m, "TILE_N": tile_n, "PARTIAL": c_type(problem.sums), "ADD(x, y)": added},
            operands={"partials": partials, **output.operands},
            numbers=self._numbers(),
            reals=output.reals,
            groups=tile_count(problem, tile_m, tile_n),
            items=self.items,
            traffic=self._parts * self._result_bytes(problem.sums) + self._result_bytes(output.out.dtype),
        )

    def _numbers(self) -> dict[str, int]:
        sizes = {name: getattr(self._problem, name) for name in ("batches", "m", "n", "k")}
        return sizes | {"parts": self._parts, "part_depth": self._depth}

    def _result_bytes(self, dtype: DType) -> int:
        return Extent(self._problem.batches, self._problem.m, self._problem.n).nbytes(dtype)


def _output_parts(output: Output, sums: DType) -> tuple[str | Callable[[], str], ...]:
    return "grid", partial(output.source, sums), "store"


def _aligned(matrix: Matrix, length: int, run: int) -> bool:
    """Whether lines of `length` values are whole runs of `run` bytes that can each be read as vectors."""
    batch, rows, step = matrix.access
    strides = [stride for _, stride in (*batch.axes, *rows.axes)]
    if matrix.patches:
        return run % 4 == 0 and matrix.patches.has_runs(run)
    whole = step == matrix.dtype.itemsize and run % 4 == 0 and length * step % run == 0
    return whole and all(stride % min(run, 16) == 0 for stride in strides)
