"""What GGUF files and GPTQ and AWQ checkpoints share: tensors that take the model's own type."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import gemmsmith as gs
from gemmsmith.core.arrays import as_array
from gemmsmith.torch.checkpoint import Contents, Place, Stored, axes_of
from gemmsmith.torch.packing import Precision, Rows, as_matrix


def _like(place: Place) -> torch.Tensor:
    return torch.empty(place.tensor.shape, dtype=place.tensor.dtype, device="meta")


def quantized_contents(
    place: Place, weights: gs.Quantized, quantize_input: str | None, rows: Rows | None = None
) -> Contents:
    return Contents(
        _like(place), gs.pack(weights, device="cpu"), Precision(weights.format, quantize_input), rows
    )


def float_contents(place: Place, values: NDArray[Any]) -> Contents:
    """A layer's weight is packed in the type that it is stored in."""
    axes = axes_of(place)
    is_table = isinstance(place.module, torch.nn.Embedding)
    is_packed = axes is not None and not is_table and values.dtype.itemsize <= 4
    if is_packed and axes:
        return Contents(_like(place), gs.pack(as_matrix(values, axes), device="cpu"))
    tensor = torch.empty_like(_like(place), device="cpu")
    np.copyto(as_array(tensor, "tensor").numpy(), values, casting="unsafe")
    return Contents(tensor)


def tie(stored: dict[str, Stored], name: str, source: str) -> None:
    """Make `name`, a language model's head, share the table `source`."""
    shape, read = stored[source]
    seen: list[Contents] = []

    def read_shared(place: Place) -> Contents:
        if not seen:
            seen.append(read(place))
            return seen[0]
        first = seen[0]
        if first.like.is_meta:
            return first
        axes = axes_of(place)
        is_layer = axes and not isinstance(place.module, torch.nn.Embedding)
        values = as_array(first.like, "weight").numpy()
        return Contents(
            first.like, gs.pack(as_matrix(values, axes), device="cpu") if is_layer and axes else None
        )

    stored[name] = stored[source] = Stored(shape, read_shared)
