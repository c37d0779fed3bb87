"""Packing weights, on the card."""

from __future__ import annotations

from ..core.arrays import Array, Spec, host_array
from ..core.dtypes import BYTES, FLOAT8, FLOAT32, FLOATS, NIBBLES, UINT8
from ..core.errors import UnsupportedError
from ..core.passes import packs_column_sums
from ..core.quantized import Operand
from .launch import VECTOR_BYTES
from .libraries import address_of
from .memory import Memory
from .plan import require_aligned
from .steps import Steps, lift_of
from .weights import K_CONTIGUOUS, N_CONTIGUOUS, Layout, PackedWeights


def pack(memory: Memory, b: Operand, fast_math: bool) -> PackedWeights:
    dtype = b.spec.dtype
    if dtype not in FLOATS | BYTES | NIBBLES | {FLOAT8}:
        raise UnsupportedError(
            f"b is {dtype}, which no CUDA kernel takes; pass b as float32, or use device='cpu'"
        )
    plain = _resident(memory, b.array)
    address = address_of(plain)
    require_aligned("b", address, dtype)
    order = N_CONTIGUOUS if dtype is FLOAT32 and not fast_math else K_CONTIGUOUS
    layout, source = Layout.of(b._replace(array=plain), order)
    source = source._replace(aligned=address % VECTOR_BYTES == 0)

    steps, sizes, lift = Steps(memory.gpu.card), {"b": layout.data_bytes}, lift_of(dtype)
    if lift is None:
        steps.copy(source, layout.rows())
    else:
        steps.pack_nibbles(source, lift, layout.words())
    if packs_column_sums(dtype, layout.block):
        sums = steps.sum_rows(source, layout.column_sums(), lift)
        sizes[sums.buffer] = sums.nbytes
    buffers = {name: memory.empty(Spec((size,), (1,), UINT8), plain) for name, size in sizes.items()}
    if b.scaling and layout.block:
        buffers |= memory.upload_all(layout.block_parameters(b.scaling, b.spec.shape), plain)
    addresses = {name: address_of(array) for name, array in buffers.items()}
    stream = memory.library(plain.kind).stream()
    memory.gpu.load(steps.launches)({**addresses, source.buffer: address}, stream)
    memory.gpu.wait(stream)  # the weights may next be used on any stream
    return PackedWeights(layout, b.spec.shape, buffers, addresses)


def _resident(memory: Memory, b: Array) -> Array:
    """`b` on the card, with strides of whole elements."""
    spec = b.spec
    if b.on_host and len(spec.shape) == 2 and b.handle.flags.f_contiguous:
        # The card transposes far faster than the host.
        turned = memory.copy(host_array(b.handle.T, spec.dtype), None)
        return turned._replace(spec=turned.spec._replace(shape=spec.shape, strides=turned.spec.strides[::-1]))
    if b.on_host or any(stride % spec.dtype.itemsize for stride in spec.strides):
        return memory.copy(b, None)
    return b
