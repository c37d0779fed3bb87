"""The layout of packed weights.

Each column of `b` becomes a row that starts on a cache line and is padded with zeros, so that K is
contiguous, as tensor cores need it. True float32 runs on plain multiply-adds, which are twice as fast with N
contiguous. 4-bit values and block parameters are kept in panels of 16 columns, in which a step along K is one
contiguous read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Array, host_array
from ..core.dtypes import FLOAT32, INT8, INT32, NIBBLES, UINT8, DType
from ..core.geometry import Access, Frame, Walk
from ..core.quantized import BLOCK_UNIT, Operand, Scaling
from ..core.sizes import ceil_div, round_up
from .regions import Region
from .steps import lift_of, sums_region

PANEL = 16
_PADDED_N, _PADDED_K = 128, 256  # panels cover whole tiles of any decoding kernel
_WORDS_PER_GROUP = 4
K_CONTIGUOUS, N_CONTIGUOUS = "K contiguous", "N contiguous"
_BYTES_OF = {"signed": INT8, "unsigned": UINT8}


def columns_as_rows(buffer: str, dtype: DType, access: Access, batches: int, n: int, k: int) -> Region:
    """A plain `b` as N×K. A 4-bit value has a byte to itself there."""
    return Region(buffer, UINT8 if dtype in NIBBLES else dtype, access, batches, k, n).transposed()


class Layout(NamedTuple):
    dtype: DType
    batches: int
    n: int
    k: int
    block: int | None
    order: str = K_CONTIGUOUS

    @staticmethod
    def of(b: Operand, order: str = K_CONTIGUOUS) -> tuple[Layout, Region]:
        """The layout for `b`, and where `b` itself lies in the buffer "plain"."""
        shape = b.spec.shape
        frame = Frame((shape[-min(len(shape), 2)],), shape)
        sizes = frame.batches, frame.n, frame.k
        layout = Layout(b.spec.dtype, *sizes, b.scaling.block if b.scaling else None, order)
        return layout, columns_as_rows("plain", b.spec.dtype, frame.of_b(b.spec), *sizes)

    def rows(self) -> Region:
        """The data, unless it has 4 bits."""
        if self.order == N_CONTIGUOUS:
            return Region.pitched("b", self.dtype, self.batches, self.k, self.n).transposed()
        return Region.pitched("b", self.dtype, self.batches, self.n, self.k)

    def words(self) -> Region:
        """4-bit data: an element here is the first of the four words that hold 32 values."""
        return self._panels("b", INT32, BLOCK_UNIT, _WORDS_PER_GROUP)

    @property
    def data_bytes(self) -> int:
        if self.dtype in NIBBLES:
            return self.batches * round_up(self.n, _PADDED_N) * round_up(self.k, _PADDED_K) // 2
        return self.rows().nbytes

    def column_sums(self) -> Region:
        return sums_region("column_sum", Region("b", self.dtype, Access(), self.batches, self.n, self.k))

    def block_scales(self) -> Region:
        return self._panels("block_scale", FLOAT32, self.block or BLOCK_UNIT)

    def block_zeros(self) -> Region:
        return self._panels("block_zero", _BYTES_OF[self.dtype.kind], self.block or BLOCK_UNIT)

    @property
    def blocks(self) -> int:
        return ceil_div(self.k, self.block or BLOCK_UNIT)

    def _panels(self, buffer: str, dtype: DType, span: int, run: int = 1) -> Region:
        """`run` elements for each column and each `span` values along K."""
        size, panels = run * dtype.itemsize, round_up(self.n, _PADDED_N) // PANEL
        width = ceil_div(round_up(self.k, _PADDED_K), span)
        panel_bytes = width * PANEL * size
        batch = Walk.over([(self.batches, panels * panel_bytes)])
        access = Access(batch, Walk(((panels, panel_bytes), (PANEL, size))), PANEL * size)
        return Region(buffer, dtype, access, self.batches, panels * PANEL, width, fixed=True)

    def block_parameters(self, scaling: Scaling, shape: tuple[int, ...]) -> dict[str, NDArray[Any]]:
        """The host's copy of each buffer of block parameters, for a `b` of this shape."""
        given: dict[Region, NDArray[Any]] = {self.block_scales(): scaling.scale}
        if scaling.shifted:
            given[self.block_zeros()] = scaling.zero_point
        buffers = {}
        for region, values in given.items():
            padded = np.zeros((*shape[:-2], region.width, region.height), region.dtype.numpy)
            padded[..., : self.blocks, : self.n] = values
            panels = padded.reshape(self.batches, region.width, region.height // PANEL, PANEL)
            buffers[region.buffer] = np.ascontiguousarray(panels.swapaxes(1, 2))
        return buffers


@dataclass(frozen=True, eq=False)
class PackedWeights:
    form: Layout
    shape: tuple[int, ...]
    buffers: Mapping[str, Array]
    addresses: Mapping[str, int]

    @property
    def layout(self) -> str:
        return self.form.order

    @property
    def nbytes(self) -> int:
        return sum(array.handle.nbytes for array in self.buffers.values())

    def unpack(self) -> Operand:
        form = self.form
        if (lift := lift_of(form.dtype)) is not None:
            words = self._download(form.words(), _WORDS_PER_GROUP).view(np.uint32)
            shifts = 4 * np.arange(4, dtype=np.uint32)[:, None, None] + np.array([0, 16], np.uint32)
            nibbles = (words[..., None, :, None] >> shifts & 15).astype(np.int8) - lift
            rows = nibbles.reshape(form.batches, form.n, round_up(form.k, _PADDED_K)).astype(form.dtype.numpy)
        else:
            rows = self._download(form.rows())[..., 0]
        data = np.ascontiguousarray(rows[..., : form.k].swapaxes(1, 2)).reshape(self.shape)
        return Operand(host_array(data), self._block_scaling() if form.block else None)

    def _block_scaling(self) -> Scaling:
        def fetch(region: Region, dtype: type) -> NDArray[Any]:
            values: NDArray[Any] = (
                self._download(region)[..., : self.form.blocks, 0].swapaxes(1, 2).astype(dtype, "C")
            )
            return values.reshape(*self.shape[:-2], self.form.blocks, self.form.n)

        shifted = "block_zero" in self.buffers
        zero_point = fetch(self.form.block_zeros(), np.int32) if shifted else np.zeros((), np.int32)
        return Scaling.of(fetch(self.form.block_scales(), np.float32), zero_point, self.form.block)

    def _download(self, region: Region, run: int = 1) -> NDArray[Any]:
        """The region as (batch, column of b, element, run)."""
        batch, rows, step = region.access
        axes = [
            (region.batches, batch.stride),
            *(rows.axes or [(1, 0)]),
            (region.width, step),
            (run, region.dtype.itemsize),
        ]
        shape, strides = zip(*axes, strict=True)
        stored = self.buffers[region.buffer].numpy().reshape(-1).view(region.dtype.numpy)
        values = np.lib.stride_tricks.as_strided(stored, shape, strides)
        return values.reshape(region.batches, region.height, region.width, run)[:, : self.form.n]
