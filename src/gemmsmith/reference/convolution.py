"""Convolution as a product with explicitly copied patches."""

from typing import Any

import numpy as np

from gemmsmith.reference.expected import Array, Expected
from gemmsmith.reference.formula import matmul
from gemmsmith.reference.operand import Parts


def conv2d(
    x: Any, w: Any, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1, **options: Any
) -> Expected:
    """What `gemmsmith.Conv2d(w, …)(x)` must return; `options` are those of `reference.matmul`."""
    quantized_x, quantized_w = (hasattr(given, "zero_point") for given in (x, w))
    image = np.asarray(x.data if quantized_x else x)
    filters = np.asarray(w.data if quantized_w else w)
    zero = np.asarray(x.zero_point if quantized_x else 0).astype(image.dtype)
    patches = _patches(
        image, zero, filters.shape[:2], np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2), padding
    )
    matrix = filters.reshape(patches.shape[-1], filters.shape[-1])
    return matmul(
        Parts(patches, x.scale, x.zero_point) if quantized_x else patches,
        Parts(matrix, np.ravel(w.scale), np.ravel(w.zero_point)) if quantized_w else matrix,
        **options,
    )


def _patches(
    image: Array, zero: Array, taps: tuple[int, ...], stride: Array, dilation: Array, padding: Any
) -> Array:
    """(…, output rows, output columns, KH·KW·C): everything under the filter at each position."""
    *batch, height, width, channels = image.shape
    size = np.array([height, width])
    reach = (np.array(taps) - 1) * dilation + 1
    if isinstance(padding, str):
        total = np.maximum((-(-size // stride) - 1) * stride + reach - size, 0)
        before, after = total // 2, total - total // 2
    else:
        before, after = np.broadcast_to(np.transpose(padding), (2, 2))
    padded = np.full((*batch, *(before + size + after), channels), zero, image.dtype)
    padded[..., before[0] : before[0] + height, before[1] : before[1] + width, :] = image
    rows, columns = (before + size + after - reach) // stride + 1
    shifted = (
        padded[..., i * dilation[0] :: stride[0], j * dilation[1] :: stride[1], :]
        for i, j in np.ndindex(*taps)
    )
    return np.concatenate([view[..., :rows, :columns, :] for view in shifted], axis=-1)
