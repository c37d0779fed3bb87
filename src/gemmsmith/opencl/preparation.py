"""The steps that come before a multiplication: reshaping, reductions along K, and quantising rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..core.dtypes import FLOAT32, INT8, INT64, DType
from ..core.geometry import Access, Walk
from ..core.quantized import BLOCK_UNIT
from ..core.sizes import ceil_div
from .layout import ROWS, Layout
from .profile import Profile
from .step import Matrix, Step

_SPAN_SLICES = 8  # work items for a block of 32 values


class Extent(NamedTuple):
    batches: int
    lines: int
    k: int

    def nbytes(self, dtype: DType) -> int:
        return self.batches * self.lines * self.k * dtype.bits // 8


class Scratch(NamedTuple):
    nbytes: int
    image: bool = False


class Levels(NamedTuple):
    """The `scales` and `zeros` that turn an operand's levels into reals, as kernels/levels.cl reads them."""

    operands: Mapping[str, Matrix] = {}
    block: int | None = None

    @property
    def defines(self) -> dict[str, int]:
        return {"BLOCK": self.block} if self.block else {}


NO_LEVELS = Levels()


def dense_lines(name: str, dtype: DType, batches: int, lines: int, length: int) -> Matrix:
    """Lines of `length` values, each starting on a multiple of 16 bytes if it has several."""
    pitch = ROWS.panel_bytes(dtype, length) if length > 1 else dtype.itemsize
    return Matrix(
        name, dtype, Access(Walk.over([(batches, lines * pitch)]), Walk(((lines, pitch),)), dtype.itemsize)
    )


class Steps:
    """Steps in the order that they run, and the memory that they write, by name."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.steps: list[Step] = []
        self.scratch: dict[str, Scratch] = {}
        self.items = 1 << (min(profile.pass_items, profile.largest_group).bit_length() - 1)

    def dense(self, name: str, dtype: DType, batches: int, lines: int, length: int) -> Matrix:
        matrix = dense_lines(name, dtype, batches, lines, length)
        self.scratch[name] = Scratch(batches * lines * matrix.access.rows.stride)
        return matrix

    def reshape(
        self,
        name: str,
        source: Matrix,
        extent: Extent,
        dtype: DType,
        layout: Layout,
        levels: Levels = NO_LEVELS,
    ) -> Matrix:
        batches, lines, k = extent
        nbytes = batches * layout.matrix_bytes(dtype, lines, k)
        self.scratch[name] = Scratch(nbytes, layout.image)
        target = Matrix(name, dtype, layout.access(dtype, *extent), layout)
        step = Step(
            entry="reshape",
            parts=("levels", "reshape"),
            defines=levels.defines,
            operands={"source": source, "target": target, **levels.operands},
            numbers={
                "batches": batches,
                "m": lines,
                "k": k,
                "panel_vectors": layout.panel_bytes(dtype, k) // 16,
            },
            groups=ceil_div(nbytes // 16, self.items),
            items=self.items,
            traffic=extent.nbytes(source.dtype) + nbytes,
        )
        self.steps += [step] if nbytes else []
        return target

    def copy(self, source: Matrix, rows: int, length: int, swapped: bool) -> Steps:
        """Into "target", of a `source` whose batches are rows and whose lines are elements."""
        step = Step(
            entry="copy_elements",
            parts=("copy",),
            defines={"SIZE": source.dtype.itemsize, "SWAPPED": int(swapped)},
            operands={"source": source, "target": Matrix("target", source.dtype, Access())},
            numbers={"m": rows, "n": length},
            groups=ceil_div(rows * length, self.items),
            items=self.items,
            traffic=2 * rows * length * source.dtype.itemsize,
        )
        self.steps.append(step)
        return self

    def plain_rows(
        self, name: str, source: Matrix, extent: Extent, dtype: DType, levels: Levels = NO_LEVELS
    ) -> Matrix:
        """A copy whose rows are aligned, and padded with zeros, to 16 bytes."""
        return self.reshape(name, source, extent, dtype, ROWS, levels)._replace(layout=None)

    def sum_lines(self, name: str, source: Matrix, extent: Extent) -> Matrix:
        sums = self.dense(name, INT64, extent.batches, extent.lines, 1)
        self._reduce("sum_lines", source, extent, {"sums": sums}, {}, extent.lines, 32)
        return sums

    def quantize_rows(self, source: Matrix, extent: Extent, blocks: bool, scales: Matrix | None) -> Matrix:
        """Rows rounded to int8: their levels if there is a place for `scales`, else the reals again."""
        target = self.dense("a_rounded", INT8 if scales else FLOAT32, *extent)
        span = BLOCK_UNIT if blocks else max(extent.k, 1)
        spans = max(ceil_div(extent.k, span), 1)
        operands = {"target": target} | ({"scales": scales} if scales else {})
        numbers = {"span": span, "spans": spans}
        slices = _SPAN_SLICES if blocks else self.items
        self._reduce("quantize_rows", source, extent, operands, numbers, extent.lines * spans, slices)
        return target

    def _reduce(
        self,
        entry: str,
        source: Matrix,
        extent: Extent,
        written: dict[str, Matrix],
        numbers: dict[str, int],
        lines: int,
        slices: int,
    ) -> None:
        along_k = (
            abs(source.access.step) <= abs(source.access.rows.stride)
            or extent.lines == 1
            or source.patches is not None
        )
        together = max(self.items // slices, 1) if along_k else min(self.items, 16)
        step = Step(
            entry=entry,
            parts=("reduce",),
            defines={"ALONG_K": int(along_k), "LINES": together},
            operands={"source": source, **written},
            numbers={"batches": extent.batches, "m": extent.lines, "k": extent.k, **numbers},
            groups=ceil_div(extent.batches * lines, together),
            items=self.items,
            traffic=2 * extent.nbytes(source.dtype),
        )
        self.steps += [step] if step.groups else []
