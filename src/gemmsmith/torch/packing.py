"""From a module's weight to `gs.Packed` and back.

NumPy does the copying. A large torch operator would start OpenMP's threads, after which torch hangs in a
forked child, and servers load a model and then fork.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import gemmsmith as gs
from gemmsmith.core.arrays import as_array, tensor_values
from gemmsmith.core.dtypes import BFLOAT16, as_dtype
from gemmsmith.torch.watching import address_of

BLOCK = 32
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
Axes = tuple[int, ...]
"""The permutation that turns a weight as gemmsmith takes it into the weight as its module holds it."""


class Precision(NamedTuple):
    weights: str | None = None
    quantize_input: str | None = None
    block: int = BLOCK
    fast_math: Any = False
    winograd: bool = False

    @property
    def is_integer(self) -> bool:
        return self.weights not in (None, "bfloat16")

    @property
    def rounds(self) -> bool:
        return bool(self.weights) or self.fast_math is True


class Rows(NamedTuple):
    """A matrix as a GGUF file holds it, where each row's bytes lie together."""

    data: NDArray[np.uint8]
    tensor_type: str


def _host_bits(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    return tensor_values(torch, tensor, address_of(tensor))


def host_values(tensor: torch.Tensor) -> NDArray[Any]:
    """For reading only."""
    return _host_bits(tensor).view(as_dtype(tensor.dtype, "weight").numpy)


def checksum(tensor: torch.Tensor) -> int:
    tensor = tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor
    return zlib.crc32(_host_bits(tensor).ravel("K").view(np.uint8).data)


def host_bytes(tensor: torch.Tensor) -> NDArray[Any]:
    """The memory of a dense tensor, in the order that it lies in."""
    flat = tensor.detach().cpu().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return tensor_values(torch, flat, address_of(flat) if flat.numel() else None)


def packed_shape(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    """A filter becomes a matrix. A stack of matrices, whose first axis keeps its place, stays one."""
    *leading, columns = (shape[axes.index(axis)] for axis in range(len(axes)))
    return (*leading, columns) if axes[0] == 0 else (math.prod(leading), columns)


def as_matrix(values: NDArray[Any], axes: Axes) -> NDArray[Any]:
    return values.transpose(np.argsort(axes)).reshape(packed_shape(values.shape, axes))


def pack_weight(weight: torch.Tensor, axes: Axes, precision: Precision, calibration: Any = None) -> gs.Packed:
    b: Any = as_matrix(host_values(weight), axes)
    if precision.weights == "bfloat16":
        b = b.astype(BFLOAT16.numpy)
    elif precision.weights == "int8":
        b = gs.quantize(b, "int8", per="column", calibration=calibration)
    elif precision.weights in ("int4", "uint4"):
        b = gs.quantize(b, precision.weights, block=precision.block, calibration=calibration)
    elif precision.weights:  # an imported format, after a write: this loses next to nothing more
        b = gs.quantize(b, "int8", block=BLOCK)
    return gs.pack(b, fast_math=precision.fast_math, device=str(weight.device))


def unpack_weight(packed: gs.Packed, axes: Axes, like: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the layout of `like`; of the rounded values, if the weights were quantised."""
    values = packed.unpack()
    if isinstance(values, gs.Quantized):
        values = values.dequantize()
    plain = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    target = as_array(plain, "weight").numpy().transpose(np.argsort(axes))
    target[...] = values.reshape(target.shape)
    del target
    return plain.to(like.device)
