"""Telling whether a layer's bias is still the one that its operators copied."""

import torch
from torch import nn

from gemmsmith.torch.packing import FLOATS, host_values
from gemmsmith.torch.watching import Watch, layout_of, obstacle


class Bias:
    """A bias that cannot be watched is compared instead, which for one row costs little."""

    def __init__(self, tensor: torch.Tensor, allow_copy: bool) -> None:
        self.values = host_values(tensor).copy()
        self._watch = None if obstacle(tensor, allow_views=False, allow_copy=allow_copy) else Watch(tensor)
        self._layout = *layout_of(tensor), tensor.device
        self._copy = None if self._watch else tensor.detach().clone()

    def holds(self, tensor: torch.Tensor) -> bool:
        if self._copy is None:
            return self._watch.holds(tensor)  # type: ignore[union-attr]
        return (*layout_of(tensor), tensor.device) == self._layout and self._copy.equal(tensor)


def is_usable_bias(bias: torch.Tensor, shape: tuple[int, ...], device: torch.device) -> bool:
    return (
        type(bias) is nn.Parameter
        and bias.layout is torch.strided
        and not bias.is_neg()
        and bias.dtype in FLOATS
        and (bias.shape, bias.device) == (shape, device)
    )
