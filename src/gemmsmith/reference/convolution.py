"""Convolution as a product with explicitly copied patches."""

import math
from typing import Any

import numpy as np

from gemmsmith.reference.expected import Array, Expected
from gemmsmith.reference.formula import matmul
from gemmsmith.reference.operand import Parts

_WINOGRAD_ERROR = 1e-5  # of the largest sum
_WINOGRAD_TILE = 4


def conv2d(
    x: Any,
    w: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    winograd: bool = False,
    **options: Any,
) -> Expected:
    """What `gemmsmith.Conv2d(w, …)(x)` must return; `options` are those of `reference.matmul`."""
    quantized_x, quantized_w = (hasattr(given, "zero_point") for given in (x, w))
    image = np.asarray(x.data if quantized_x else x)
    filters = np.asarray(w.data if quantized_w else w)
    zero = np.asarray(x.zero_point if quantized_x else 0).astype(image.dtype)
    geometry = filters.shape[:2], np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2), padding
    matrix = filters.reshape(math.prod(filters.shape[:3]), filters.shape[3])

    def by_every_filter(channels: Array) -> Expected:
        patches = _patches(channels, zero, *geometry)
        return matmul(
            Parts(patches, x.scale, x.zero_point) if quantized_x else patches,
            Parts(matrix, np.ravel(w.scale), np.ravel(w.zero_point)) if quantized_w else matrix,
            slack=_winograd_slack(patches, matrix) if winograd else 0.0,
            **options,
        )

    results = [by_every_filter(channels) for channels in np.split(image, groups, axis=-1)]

    def own_columns(field: str) -> Array:
        wholes = (np.broadcast_to(getattr(result, field), result.value.shape) for result in results)
        return np.concatenate([np.split(whole, groups, -1)[group] for group, whole in enumerate(wholes)], -1)

    value, low, high, undefined = map(own_columns, ("value", "low", "high", "undefined"))
    return Expected(value, low, high, results[0].dtype, undefined)


@np.errstate(all="ignore")
def _winograd_slack(patches: Array, matrix: Array) -> Array:
    """A share of the largest sum; and no limit at all within a tile's reach of one that is not finite."""
    sums = patches.astype(np.float64) @ matrix.astype(np.float64)
    finite, reach = np.isfinite(sums), _WINOGRAD_TILE - 1
    padded = np.pad(~finite, ((0, 0), (reach, reach), (reach, reach), (0, 0)))
    near = np.zeros_like(finite)
    for down, across in np.ndindex(2 * reach + 1, 2 * reach + 1):
        near |= padded[:, down : down + sums.shape[1], across : across + sums.shape[2]]
    return np.where(near, np.inf, _WINOGRAD_ERROR * np.abs(sums[finite]).max(initial=0))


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
