"""Packed weights on the CPU: making them, reading them back, and their saved form."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import host_array
from ..core.dtypes import BFLOAT16, BY_NAME, FLOAT32, INT8
from ..core.epilogue import sign_shift
from ..core.formats import Field
from ..core.geometry import Access, Frame, Walk
from ..core.problem import Placed
from ..core.quantized import Operand
from ..core.rules import Side
from ..core.scaling import Scaling, format_of
from ..core.scope import Scope
from ..core.sizes import ceil_div
from ..core.terms import TERM_NAMES
from .compiler import jit
from .compiler.isa import Isa
from .gemm.layout import SLACK, Format, PanelLayout
from .gemm.nest import Packing
from .gemm.pack_b import PackB
from .gemm.records import Code, Job, Tasks, Weights
from .host.memory import zeroed, zeroed_for_weights
from .planning.route import placement_of_b
from .runtime import walks
from .runtime.executable import Executable
from .runtime.program import Program, Step, Threads

_COLUMNS_PER_TASK = 256
_BYTES_PER_SECOND = 2e9  # of packing into fresh pages
_WORTH_SHARING = 2e-4  # seconds of packing that repay waking the threads


def matrices(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """How many, K and N."""
    return (1, shape[0], 1) if len(shape) == 1 else (math.prod(shape[:-2]), shape[-2], shape[-1])


@dataclass(frozen=True, eq=False)
class Panels:
    shape: tuple[int, ...]
    weights: Format
    block: int | None
    data: NDArray[np.uint8]  # [matrix][panel][k / group][column][unit], then `SLACK`
    column_sums: NDArray[np.int64] | None  # of the stored integers, [matrix][padded column]
    parameters: NDArray[np.uint8] | None  # [matrix][panel][record], then any order of the rows, as int32

    @property
    def layout(self) -> PanelLayout:
        return self.weights.layout

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays().values())

    def unpack(self) -> Operand:
        layout, dtype = self.layout, self.weights.dtype
        count, depth, columns = matrices(self.shape)
        panels, groups = ceil_div(columns, layout.width), layout.padded_depth(depth) // layout.group
        units = self.data[:-SLACK].reshape(count, panels, layout.panel_bytes(depth))
        units = units[..., : groups * layout.width * layout.unit_bytes]
        units = units.reshape(count, panels, groups, layout.width, layout.unit_bytes)
        if layout.element.bits == 4:
            units = np.concatenate([units & 0xF, units >> 4], axis=-1)
        values = units.view(layout.element.carrier).transpose(0, 2, 4, 1, 3)
        values = values.reshape(count, groups * layout.group, panels * layout.width)[
            :, :depth, :columns
        ].copy()
        if layout.element is BFLOAT16 and dtype is FLOAT32:
            values = values.astype(np.uint32) << 16
        elif not dtype.is_float and dtype.bits <= 8 and sign_shift(dtype, layout.element):
            values = values.view(np.uint8) ^ np.uint8(1 << (dtype.bits - 1))
        return Operand(
            host_array(values.view(dtype.carrier).reshape(self.shape), dtype), self._block_scaling()
        )

    def _block_scaling(self) -> Scaling | None:
        row = self.weights.row
        if self.block is None or self.parameters is None or row is None:
            return None
        *batch, depth, columns = self.shape
        records, order = _records_and_order(self.parameters, self.shape, self.weights, self.block)
        fields = {}
        for field in row.fields:
            entries = _entries_in(records, self.weights, field).transpose(0, 2, 3, 1, 4)
            count, down, each, panels, width = entries.shape
            rows = ceil_div(depth, field.span or self.block)
            values = entries.reshape(count, down * each, panels * width)[:, :rows, :columns]
            fields[field.name] = values.reshape(*batch, rows, columns).copy()
        return Scaling.from_fields(row, self.block, fields, order.copy() if row.ordered else None)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {"panels": self.data, "column_sums": self.column_sums, "parameters": self.parameters}
        return {name: array for name, array in arrays.items() if array is not None}

    def state(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        layout = self.layout
        about = {**layout._asdict(), "element": layout.element.name, "shifted": self.weights.shifted}
        return {**about, "panel_bytes": layout.panel_bytes(matrices(self.shape)[1])}, self._arrays()

    @staticmethod
    def restore(
        side: Side,
        about: dict[str, Any],
        arrays: dict[str, NDArray[Any]],
    ) -> Panels:
        """Adopt saved arrays without a copy, once it is sure that no kernel could read past them."""
        layout = PanelLayout(BY_NAME[about["element"]], about["width"], about["group"], about["depth_unit"])
        layout = layout._replace(seven_bits=about.get("seven_bits") is True)
        (shape, _, dtype, *_), element = side.spec, layout.element
        sizes_valid = all(
            type(size) is int and 0 < size <= 1024 and size & (size - 1) == 0 for size in layout[1:4]
        )
        same_size = element.bits == dtype.bits and (
            element is dtype or not (element.is_float or dtype.is_float)
        )
        if (
            not sizes_valid
            or layout.unit_bytes == 0
            or not (same_size or (element, dtype) == (BFLOAT16, FLOAT32))
        ):
            raise ValueError(f"{dtype} weights cannot be stored as {layout}")
        block = side.scaling.block if side.scaling else None
        weights = Format(layout, dtype, format_of(dtype, side.scaling))
        if weights.shifted != about["shifted"]:
            raise ValueError("the weights' zero points do not match their description")
        if about["panel_bytes"] != layout.panel_bytes(matrices(shape)[1]):
            raise ValueError("the panels' description does not match the weights' shape and type")
        found: list[Any] = []
        for name, size in zip(
            ("panels", "column_sums", "parameters"), _sizes(shape, weights, block), strict=True
        ):
            array = None if size is None else np.ascontiguousarray(arrays[name]).reshape(-1)
            wanted = "int64" if name == "column_sums" else "uint8"
            if array is not None and (array.size != size or array.dtype != wanted):
                raise ValueError(
                    f"the weights' {name} hold {array.size} of {array.dtype}, where {size} are needed"
                )
            found.append(array)
        if weights.row and weights.row.ordered:
            _, order = _records_and_order(found[-1], shape, weights, block)
            if len(shape) != 2 or not np.array_equal(np.sort(order), np.arange(shape[0])):
                raise ValueError("the order of the weights' rows does not hold each of them once")
        return Panels(shape, weights, block, *found)


def _sizes(shape: tuple[int, ...], weights: Format, block: int | None) -> tuple[int, int | None, int | None]:
    """How many elements the panels, the column sums and the parameters hold."""
    (count, depth, columns), layout = matrices(shape), weights.layout
    panels = count * ceil_div(columns, layout.width)
    return (
        panels * layout.panel_bytes(depth) + SLACK,
        # The output stage reads whole vectors of them.
        panels * layout.width + 16 if _has_column_sums(layout, block) else None,
        math.prod(_records_shape(shape, weights, block)) + 4 * depth * weights.row.ordered
        if weights.row and weights.record_bytes
        else None,
    )


def _has_column_sums(layout: PanelLayout, block: int | None) -> bool:
    return layout.element.bits <= 8 and not layout.element.is_float and block is None


def _records_shape(shape: tuple[int, ...], weights: Format, block: int | None) -> tuple[int, ...]:
    count, depth, columns = matrices(shape)
    down = ceil_div(depth, weights.record_span(block)) if block else 1
    return count, ceil_div(columns, weights.layout.width), down, weights.record_bytes


def _records_and_order(
    parameters: NDArray[np.uint8], shape: tuple[int, ...], weights: Format, block: int | None
) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    size = math.prod(records := _records_shape(shape, weights, block))
    return parameters[:size].reshape(records), parameters[size:].view(np.int32)


def _entries_in(records: NDArray[np.uint8], weights: Format, field: Field) -> NDArray[Any]:
    """A view of one field, as [matrix][panel][record][entry][column]."""
    start, shape = weights.place_of(field), (weights.entries(field), weights.layout.width)
    entries = records[..., start : start + math.prod(shape) * field.carrier.itemsize].view(field.carrier)
    return entries.reshape(*records.shape[:-1], *shape)


def parameter_records(
    weights: Format,
    scaling: Scaling,
    shape: tuple[int, ...],
    allocate: Callable[[int], NDArray[np.uint8]] = zeroed,
) -> NDArray[np.uint8]:
    """The format's fields, arranged as `Format` describes."""
    (count, depth, columns), width = matrices(shape), weights.layout.width
    parameters = allocate(_sizes(shape, weights, scaling.block)[2] or 0)
    records, order = _records_and_order(parameters, shape, weights, scaling.block)
    order[:] = 0 if scaling.order is None else scaling.order
    whole, rest = divmod(columns, width)
    for field in weights.fields:
        target = _entries_in(records, weights, field).transpose(0, 2, 3, 1, 4)
        _, down, each, _, _ = target.shape
        rows = ceil_div(depth, field.span or scaling.block) if scaling.block else 1
        values: NDArray[Any] = np.broadcast_to(scaling.entries(field), (*shape[:-2], rows, columns)).reshape(
            count, rows, columns
        )
        if rows < down * each:  # K ends in the first of a record's two short blocks
            values = np.pad(values, ((0, 0), (0, down * each - rows), (0, 0)))
        values = values.reshape(count, down, each, columns)
        target[..., :whole, :] = values[..., : whole * width].reshape(count, down, each, whole, width)
        target[..., whole:, :rest] = values[..., None, whole * width :]
    return parameters


def _has_seven_bits(data: NDArray[np.uint8]) -> bool:
    """The first page settles it for most weights."""
    return all(part.min() >= -64 and part.max() <= 64 for part in (data[:4096].view("i1"), data.view("i1")))


def pack_panels(b: Operand, layout: PanelLayout, isa: Isa, driver_isa: Isa, threads: Threads) -> Panels:
    spec, scaling = b.spec, b.scaling
    block = scaling.block if scaling else None
    weights = Format(layout, spec.dtype, format_of(spec.dtype, scaling))
    count, depth, columns = matrices(spec.shape)
    size, sums_size, _ = _sizes(spec.shape, weights, block)
    data = zeroed_for_weights(size)
    column_sums = None if sums_size is None else np.zeros(sums_size, np.int64)
    parameters = (
        parameter_records(weights, scaling, spec.shape, zeroed_for_weights)
        if scaling and weights.record_bytes
        else None
    )
    if count and depth and columns:
        access = Frame((depth,), spec.shape).of_b(spec)
        source = Placed(spec.dtype, access._replace(step=spec.dtype.itemsize) if columns == 1 else access)
        packer = PackB(
            isa, spec.dtype, spec.swapped, placement_of_b(source, columns), layout, column_sums is not None
        )
        program = Program(threads)
        panels, column_tasks = ceil_div(columns, layout.width), ceil_div(columns, _COLUMNS_PER_TASK)
        target = Access(Walk.over([(count, panels * layout.panel_bytes(depth))]))
        job = Job.of(
            **dict.fromkeys(("blocks", "prefetch", "scratch", "scalars", "fused", "a", "window")),
            **dict.fromkeys(("m", "shortfall", "a_itemsize", "segments", "run"), 0),
            terms=[None] * len(TERM_NAMES),
            code=Code.of(**dict.fromkeys(Code.members, 0) | jit.load(packer)),
            batches=count,
            n=columns,
            k=depth,
            split=Tasks.of(**dict.fromkeys(Tasks.members, 0) | {"column_tasks": column_tasks}),
            weights=Weights.of(
                **dict.fromkeys(Weights.members, 0)
                | {
                    "panel_shift": layout.width.bit_length() - 1,
                    "panel_stride": layout.panel_bytes(depth),
                    "column_sums": 0 if column_sums is None else program.constant(column_sums),
                    "sums_batch_stride": panels * layout.width * 8,
                }
            ),
            b=walks.Access.encode(source.access, program.constant(b.array.handle)),
            out=walks.Access.encode(target, program.constant(data)),
        )
        seconds = size / _BYTES_PER_SECOND
        used = threads.count if seconds > _WORTH_SHARING else 1
        program.add(Step(jit.load(Packing(driver_isa)), job, count * column_tasks, used, seconds))
        Executable(program, Scope()).bind({}, {})()
    if layout.element is INT8 and block is None:
        weights = weights._replace(layout=layout._replace(seven_bits=_has_seven_bits(data)))
    return Panels(spec.shape, weights, block, data, column_sums, parameters)
