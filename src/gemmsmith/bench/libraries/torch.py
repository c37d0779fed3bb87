"""PyTorch: `linear`, `matmul`, `_int_mm`, and float or quantised `conv2d` with channels last."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from gemmsmith.bench.experts import routings
from gemmsmith.bench.libraries import Attention, Call, Runner
from gemmsmith.bench.operands import UINT8_ZERO_POINT, Array, Weights

torch.set_grad_enabled(False)
warnings.filterwarnings("ignore", message=".*quantize.*deprecated")


def _tensor(array: Array) -> torch.Tensor:
    """A copy in torch's own aligned memory, where its users' tensors live."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def _channels_last(array: Array, *axes: int) -> torch.Tensor:
    return _tensor(array).permute(axes).contiguous(memory_format=torch.channels_last)


def bind_attention(q: Array, k: Array, v: Array, causal: bool, threads: int) -> Attention:
    torch.set_num_threads(threads)
    options: dict[str, Any] = {"is_causal": causal, "enable_gqa": q.shape[1] != k.shape[1]}
    call = partial(functional.scaled_dot_product_attention, _tensor(q), _tensor(k), _tensor(v), **options)
    return call, lambda result: result.float().numpy(), None


def _loop_over_experts(x: torch.Tensor, weights: torch.Tensor, routing: Array) -> torch.Tensor:
    """Each chosen expert multiplies all its rows at once."""
    choices = torch.from_numpy(routing).flatten()
    result = x.new_empty(len(choices), weights.shape[2])
    for expert, rows in enumerate(choices.argsort().split(choices.bincount().tolist())):  # type: ignore[no-untyped-call]
        if len(rows):
            result[rows] = functional.linear(x[rows // routing.shape[1]], weights[expert].T)
    return result


class LibraryRunner(Runner):
    def __init__(self, weights: Weights, threads: int) -> None:
        super().__init__(weights, threads)
        torch.set_num_threads(threads)
        self._bias = None if weights.bias is None else _tensor(weights.bias)

    def pack(self) -> Any:
        window = self.weights.window
        if window is None:
            return _tensor(self.weights.data)
        filters = _channels_last(self.weights.filters, 3, 2, 0, 1)
        if not self.recipe.requantize:
            return filters
        quantized = torch._make_per_tensor_quantized_tensor(filters, 1.0, 0)
        geometry = [window.stride] * 2, [window.padding] * 2, [1, 1]
        return torch.ops.quantized.conv2d_prepack(quantized, None, *geometry, window.groups)

    def bind(self, packed: Any, a: Array) -> Call:
        if window := self.weights.window:
            image = _channels_last(a, 0, 3, 1, 2)
            if not self.recipe.requantize:
                geometry = window.stride, window.padding, 1, window.groups
                return partial(functional.conv2d, image, packed, self._bias, *geometry)
            image = torch._make_per_tensor_quantized_tensor(image, 1.0, UINT8_ZERO_POINT)
            scale = self.weights.result_scale
            return partial(torch.ops.quantized.conv2d.new, image, packed, scale, UINT8_ZERO_POINT)
        if self.weights.mixture:
            x, turns = _tensor(a), routings(self.weights, len(a))
            return lambda: _loop_over_experts(x, packed, next(turns))
        if self.recipe.a == "int8":
            return partial(torch._int_mm, _tensor(a), packed)
        if not self.recipe.packed:
            return partial(torch.matmul, _tensor(a), packed)
        linear = partial(functional.linear, _tensor(a), packed.T, self._bias)
        return (lambda: functional.gelu(linear())) if self.recipe.gelu else linear

    def to_numpy(self, result: torch.Tensor) -> Array:
        if result.is_quantized:
            result = result.int_repr()
        if self.weights.window:
            result = result.permute(0, 2, 3, 1)
        return (result.float() if result.is_floating_point() else result).numpy()
