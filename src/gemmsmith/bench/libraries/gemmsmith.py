"""gemmsmith, through its public interface."""

from functools import partial
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.bench.libraries import Attention, Call, Runner
from gemmsmith.bench.operands import BLOCK, UINT8_ZERO_POINT, Array, Weights
from gemmsmith.operators.attention import explain as explain_attention


def bind_attention(q: Array, k: Array, v: Array, causal: bool, threads: int) -> Attention:
    gs.set_num_threads(threads)
    kernel = explain_attention(q, k, v, causal=causal).chosen
    return partial(gs.attention, q.copy(), k.copy(), v.copy(), causal=causal), np.asarray, kernel


class LibraryRunner(Runner):
    def __init__(self, weights: Weights, threads: int, kernel: str | None = None) -> None:
        super().__init__(weights, threads)
        gs.set_num_threads(threads)
        recipe = self.recipe
        options = {
            "bias": weights.bias,
            "activation": "gelu" if recipe.gelu else None,
            "quantize_input": recipe.quantize_input,
            "kernel": kernel,
        }
        self._options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self._b: Any = weights.filters if weights.window else weights.data
        if recipe.b == "int4":
            assert weights.scales is not None
            self._b = gs.Quantized.from_matmulnbits(self._b, weights.scales, k=weights.k, block=BLOCK)
        elif weights.scales is not None:
            self._b = gs.Quantized(self._b, weights.scales)
        elif recipe.requantize:
            self._b = gs.Quantized(self._b, 1.0, weights.zero_point)
            self._options["requantize"] = gs.Requantize(weights.result_scale, UINT8_ZERO_POINT, "uint8")

    def pack(self) -> Any:
        if window := self.weights.window:
            geometry = {"stride": window.stride, "padding": window.padding, "groups": window.groups}
            options: dict[str, Any] = geometry | self._options
            return gs.Conv2d(self._b, winograd=self.recipe.winograd, **options)
        return gs.Gemm(self._b, **self._options) if self.recipe.packed else self._b.copy(order="K")

    def bind(self, packed: Any, a: Array) -> Call:
        if self.recipe.packed:
            return partial(packed, self._operand(a))
        return partial(gs.matmul, a, packed, **self._options)

    def to_numpy(self, result: Any) -> Array:
        return np.asarray(result.data if self.recipe.requantize else result)

    def kernel(self, packed: Any, a: Array) -> str:
        if self.recipe.packed:
            return str(packed.explain(self._operand(a)).chosen)
        return str(gs.explain(a, packed, **self._options).chosen)

    def weight_bytes(self, packed: Any) -> int:
        return int(packed.weights.nbytes if self.recipe.packed else packed.nbytes)

    def _operand(self, a: Array) -> Any:
        return gs.Quantized(a, 1.0, UINT8_ZERO_POINT) if self.recipe.requantize else a
