"""Calling a layer on torch's own OpenMP threads, which would otherwise spin while ours work."""

from typing import cast

import torch

import gemmsmith as gs
from gemmsmith.core.dtypes import BFLOAT16
from gemmsmith.cpu import on_openmp_threads


def run_on_torch_threads(layer: gs.Gemm | gs.Conv2d, x: torch.Tensor) -> torch.Tensor:
    if not x.is_cpu or layer._weights._backend.device != "cpu":
        return cast(torch.Tensor, layer(x))
    threads = torch.get_num_threads()
    if x.dtype is torch.bfloat16 or layer._options.out_dtype is BFLOAT16:
        return cast(torch.Tensor, layer._run(x, backend=on_openmp_threads(threads)))
    values = x.numpy(force=True)
    key = (values.shape, values.strides, values.dtype, "openmp", threads)
    shortcut = layer._shortcuts.get(key)
    if shortcut is None:
        return torch.from_numpy(layer._run(values, backend=on_openmp_threads(threads), key=key))
    return torch.from_numpy(shortcut(values))
