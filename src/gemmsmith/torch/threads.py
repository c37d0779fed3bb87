"""Calling a layer on torch's own OpenMP threads, which would otherwise spin while ours work."""

import os
from typing import cast

import torch

import gemmsmith as gs
from gemmsmith.core.arrays import tensor_values
from gemmsmith.cpu import on_openmp_threads


def run_on_torch_threads(layer: gs.Gemm | gs.Conv2d, x: torch.Tensor) -> torch.Tensor:
    """`x` is not recorded by autograd here. For a convolution it is contiguous."""
    if not x.is_cpu:
        return cast(torch.Tensor, layer(x))
    dtype, threads = x.dtype, torch.get_num_threads()
    values = tensor_values(torch, x)
    # A forked child has no OpenMP threads, and must not reuse its parent's call.
    key = (values.shape, values.strides, dtype, threads, os.getpid())
    shortcut = layer._shortcuts.get(key)
    if shortcut is None:
        if layer.weights.device != "cpu":
            raise ValueError(f"x is on the CPU but the layer is on {layer.weights.device}; move x there")
        return cast(torch.Tensor, layer._run(x, backend=on_openmp_threads(threads), key=key, bare=True))
    return cast(torch.Tensor, shortcut(values).base.tensor)
