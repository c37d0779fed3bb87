"""From a module's weight to `gs.Packed` and back.

NumPy does the copying. A large torch operator would start OpenMP's threads, after which torch hangs in a
forked child, and servers load a model and then fork.
"""

import zlib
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

    @property
    def rounds(self) -> bool:
        return bool(self.weights or self.fast_math)


def host_values(tensor: torch.Tensor) -> NDArray[Any]:
    """For reading only."""
    tensor = tensor.detach().cpu()
    return tensor_values(torch, tensor, address_of(tensor)).view(as_dtype(tensor.dtype, "weight").numpy)


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(host_values(tensor).ravel("K").view(np.uint8).data)


def as_matrix(weight: torch.Tensor, axes: Axes) -> NDArray[Any]:
    values = host_values(weight).transpose(np.argsort(axes))
    return values.reshape(-1, values.shape[-1])


def pack_weight(weight: torch.Tensor, axes: Axes, precision: Precision) -> gs.Packed:
    b: Any = as_matrix(weight, axes)
    if precision.weights == "bfloat16":
        b = b.astype(BFLOAT16.numpy)
    elif precision.weights == "int8":
        b = gs.quantize(b, "int8", per="column")
    elif precision.weights:
        b = gs.quantize(b, precision.weights, block=precision.block)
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
