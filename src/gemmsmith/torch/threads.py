"""Calling a layer from a torch module."""

from typing import cast

import torch

import gemmsmith as gs


def run_on_torch_threads(layer: gs.Gemm | gs.Conv2d, x: torch.Tensor) -> torch.Tensor:
    """`x` is not recorded by autograd here."""
    with gs.num_threads(torch.get_num_threads()):
        return cast(torch.Tensor, layer(x))
