"""The launches that compute one problem with one kernel: passes, the product, and the sum of its parts."""

from __future__ import annotations

from collections.abc import Set

from ..core.dtypes import FLOAT16, FLOAT32, INT8, INT32, INT64, DType
from ..core.problem import Placed, Problem
from ..core.quantized import BLOCK_UNIT
from ..core.rules import Mode
from .cards import Card
from .launch import Formula, Integer, Matrix, Real, Target, Weights
from .regions import Region, ceil_div, extent
from .steps import SCRATCH, Steps, grid, lift_of, sums_region
from .table import CudaKernel, Method
from .weights import K_CONTIGUOUS, N_CONTIGUOUS, Layout, columns_as_rows

LONGEST_EXACT_PART = 1 << 15  # this many products of any two bytes fit int32
_SLICE_BYTES = 1 << 15  # of shared memory, for a result on its way out
_FINISHING_TILE = (4, 128)
_READS_WORTH_A_COPY = 4
_ELEMENTS_WORTH_A_COPY = 1 << 16


def _fewest_parts(problem: Problem) -> int:
    wide = problem.mode is Mode.EXACT and problem.epilogue.total is INT64
    return max(ceil_div(problem.k, LONGEST_EXACT_PART), 1) if wide else 1


def cut(problem: Problem, kernel: CudaKernel, parts: int) -> tuple[int, int]:
    """At most `parts` parts of K, unless exact sums need more, and the number of steps in each."""
    total = max(ceil_div(problem.k, kernel.tiling.depth), 1)
    steps = ceil_div(total, max(parts, _fewest_parts(problem)))
    return ceil_div(total, steps), steps


def _operand_type(problem: Problem, kernel: CudaKernel) -> DType:
    """What the tensor cores are given."""
    if problem.mode is Mode.EXACT:
        return INT8
    if problem.mode is Mode.BLOCKS:
        return FLOAT16  # it holds any difference of two bytes, and float32 holds a sum of 32 products
    floats = {side.dtype for side in (problem.a, problem.b) if side.dtype.is_float}
    return floats.pop() if len(floats) == 1 and kernel.operand_bytes == 2 else FLOAT32


def schedule(
    problem: Problem, kernel: CudaKernel, card: Card, parts: int, misaligned: Set[str] = frozenset()
) -> Steps:
    """`misaligned` names the buffers whose addresses are not multiples of 16."""
    return _Scheduler(problem, kernel, card, misaligned).run(parts)


def passes(problem: Problem, kernel: CudaKernel, card: Card) -> Steps:
    """Only the launches that come before the product."""
    scheduler = _Scheduler(problem, kernel, card, frozenset())
    scheduler.operands()
    return scheduler.steps


class _Scheduler:
    def __init__(self, problem: Problem, kernel: CudaKernel, card: Card, misaligned: Set[str]) -> None:
        self.problem, self.kernel, self.card, self.misaligned = problem, kernel, card, misaligned
        self.steps = Steps(card)
        self.operand = _operand_type(problem, kernel)
        order = N_CONTIGUOUS if problem.layout == N_CONTIGUOUS else K_CONTIGUOUS
        self.layout = Layout(problem.b.dtype, problem.batches, problem.n, problem.k, problem.block, order)
        self.terms = {name: self.region(name, term, problem.n) for name, term in problem.terms.items()}
        self.out = self.region("out", problem.out, problem.n)
        if problem.epilogue.accumulate:
            self.terms["previous"] = self.out

    def region(self, buffer: str, placed: Placed, width: int) -> Region:
        sizes = self.problem.batches, self.problem.m, width
        return Region(buffer, placed.dtype, placed.access, *sizes, aligned=buffer not in self.misaligned)

    def operands(self) -> tuple[str, tuple[object, ...], tuple[DType, DType]]:
        """Add the passes. Gives the product's kernel, its first arguments, and the types on its two sides."""
        problem = self.problem
        a, a_scales = self.input()
        if problem.mode is Mode.EXACT:
            self.add_sums(a)
        if self.kernel.method is Method.DECODING:
            return "decoding.multiply_decoded", (self.readable(a), a_scales, self.weights()), (INT8, a.dtype)
        b = self.expanded_b() if problem.mode is Mode.WEIGHTS else self.stored_b()
        return "tiles.multiply_tiles", (self.readable(a), self.readable(b, is_b=True)), (a.dtype, b.dtype)

    def run(self, parts: int) -> Steps:
        problem, tiling = self.problem, self.kernel.tiling
        kernel, operands, signs = self.operands()
        parts, steps = cut(problem, self.kernel, parts)
        planes = self.out
        if parts > 1:
            planes = Region.pitched(SCRATCH, problem.sums, problem.batches * parts, problem.m, problem.n)
            planes = self.steps.reserve(planes)
        work = grid(planes._replace(width=problem.n), tiling.rows, tiling.columns)
        wide = extent(problem.k).wide
        work = work._replace(
            parts=extent(parts) if parts > 1 else 1,
            steps=Integer(steps, wide),
            all_steps=Integer(ceil_div(problem.k, tiling.depth), wide),
        )
        out, slices = self.writable(planes)
        target = (Target(out) if parts > 1 else self.finishing(out))._replace(slices=slices)
        self.steps.add(
            kernel,
            (*operands, target, work, tiling, self.operand),
            min(work.tiles.value, tiling.resident * self.card.processors or work.tiles.value),
            warps=tiling.warps,
            stages=tiling.stages,
            signs=signs if self.operand is INT8 else None,
        )
        if parts > 1:
            work = grid(self.out, *_FINISHING_TILE)._replace(parts=work.parts)
            arguments = (planes.matrix(), self.finishing(self.out.matrix()), work, *_FINISHING_TILE)
            self.steps.add("output.add_parts", (*arguments, problem.epilogue.total), work.tiles.value)
        return self.steps

    def input(self) -> tuple[Region, Matrix | None]:
        """`a` as the product reads it, and any scales that apply inside the product."""
        problem = self.problem
        a = self.region("a", problem.a, problem.k)
        if problem.quantize_input:
            a, scales = self.steps.quantize(a, self.operand, problem.quantize_input)
            if problem.mode is Mode.BLOCKS:
                return a, scales._replace(width=ceil_div(problem.k, BLOCK_UNIT)).matrix()
            self.terms["a_scale"] = scales._replace(width=problem.n)
        elif problem.mode is Mode.BLOCKS:
            zeros = self.terms.pop("a_zero", None)
            a = self.steps.copy(a, self.steps.pitched(self.operand, a), zeros and zeros._replace(width=1))
        return a, None

    def plain_b(self) -> Region:
        problem = self.problem
        b = columns_as_rows("b", problem.b.dtype, problem.b.access, problem.batches, problem.n, problem.k)
        return b._replace(aligned="b" not in self.misaligned)

    def stored_b(self) -> Region:
        return self.layout.rows() if self.problem.packed else self.plain_b()

    def expanded_b(self) -> Region:
        order = N_CONTIGUOUS if self.operand is FLOAT32 else K_CONTIGUOUS
        copy = self.steps.reserve(self.layout._replace(dtype=self.operand, order=order).rows())
        self.steps.expand(self.weights(), copy)
        return copy

    def weights(self) -> Weights:
        problem, layout = self.problem, self.layout
        lift = lift_of(problem.b.dtype)
        per_word = INT32.bits // problem.b.dtype.bits
        if lift is None:
            levels, per_word = self.bytes_of_b()
        elif problem.packed:
            levels = layout.words()
        else:
            levels = self.steps.reserve(layout.words(), layout.data_bytes)
            self.steps.pack_nibbles(self.plain_b(), lift, levels)
        zeros = None
        if problem.block and problem.b_shifted:
            zeros = layout.block_zeros()
        elif problem.mode is not Mode.EXACT and "b_zero" in self.terms:
            zeros = self.terms.pop("b_zero")._replace(height=ceil_div(problem.k, BLOCK_UNIT)).transposed()
            zeros = zeros._replace(access=zeros.access._replace(step=0))
        return Weights(
            levels.matrix(),
            per_word,
            signed=problem.b.dtype.kind == "signed",
            scales=layout.block_scales().matrix() if problem.block else None,
            zeros=zeros and zeros.matrix(),
            groups_per_block=(problem.block or BLOCK_UNIT) // BLOCK_UNIT,
        )

    def bytes_of_b(self) -> tuple[Region, int]:
        """8-bit weights, as words where they are to become 16-bit floats, and how many each element holds."""
        region = self.stored_b()
        if self.operand.bits != 16 or self.kernel.method is not Method.DECODING:
            return region, 1
        if not region.has_whole_vectors:
            region = self.steps.copy(region, self.steps.pitched(region.dtype, region))
        size = INT32.itemsize
        words = region._replace(
            dtype=INT32, access=region.access._replace(step=size), width=region.width // size
        )
        return words, size

    def readable(self, region: Region, is_b: bool = False) -> Matrix:
        """An operand for the product, copied first if the kernel cannot read it, or not quickly."""
        problem, tiling = self.problem, self.kernel.tiling
        # Plain multiply-adds want b with N contiguous. Tensor cores want K, but can transpose 16-bit values.
        turned = is_b and self.operand is FLOAT32 and tiling.precision == "ieee"
        ways = [region.transposed() if turned else region]
        if self.operand.bits == 16 and len(region.access.rows.axes) <= 1:
            ways.append(region.transposed())
        if self.kernel.method is Method.PERSISTENT:
            usable = any(way.fits_a_descriptor for way in ways)
        else:
            reads = problem.m / tiling.rows if is_b else problem.n / tiling.columns
            small = reads < _READS_WORTH_A_COPY or region.height * region.width < _ELEMENTS_WORTH_A_COPY
            usable = small or any(way.has_whole_vectors for way in ways)
        if not usable:
            region = self.steps.copy(ways[0], self.steps.pitched(region.dtype, ways[0]))
            region = region.transposed() if turned else region
        if self.kernel.method is Method.PERSISTENT:
            return region.boxed(tiling.columns if is_b else tiling.rows, tiling.depth)
        return region.matrix()

    def writable(self, region: Region) -> tuple[Matrix, int]:
        """The argument for a product's result, and the number of slices in which each tile is written."""
        tiling = self.kernel.tiling
        room = _SLICE_BYTES // (2 if tiling.resident > 1 else 1)
        slices = max(tiling.rows * tiling.columns * region.dtype.itemsize // room, 1)
        if self.kernel.method is Method.PERSISTENT and region.fits_a_descriptor and region.has_whole_vectors:
            return region.boxed(tiling.rows, tiling.columns // slices), slices
        return region.matrix(), slices

    def add_sums(self, a: Region) -> None:
        """The sums that zero points multiply, as terms."""
        problem, steps = self.problem, self.steps
        if "b_zero" in self.terms:
            sums = steps.sum_rows(a, steps.reserve(sums_region(SCRATCH, a)))
            self.terms["row_sum"] = sums._replace(width=problem.n)
        if "a_zero" in self.terms:
            sums = self.layout.column_sums()
            if not problem.packed:
                sums = steps.sum_rows(self.plain_b(), steps.reserve(sums), lift_of(problem.b.dtype))
            self.terms["column_sum"] = sums.transposed()._replace(height=problem.m)

    def finishing(self, out: Matrix) -> Target:
        problem = self.problem
        scalars: dict[str, Integer | Real] = {
            name: Integer(value) if name == "out_zero" else Real(value)
            for name, value in problem.scalars._asdict().items()
        }
        scalars["depth"] = extent(problem.k)
        formula = Formula(problem.epilogue, tuple(self.terms), tuple(scalars))
        return Target(
            out, formula, tuple(term.matrix() for term in self.terms.values()), tuple(scalars.values())
        )
