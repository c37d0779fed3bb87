"""gemmsmith, through its public interface."""

from functools import partial
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.bench.experts import routings
from gemmsmith.bench.libraries import Attention, Call, Runner
from gemmsmith.bench.operands import BLOCK, UINT8_ZERO_POINT, Array, Weights
from gemmsmith.operators.attention import explain as explain_attention

_ELEMENTWISE = 2.0
"""Every value of a residual or a gate. It is taken out again before the result is checked."""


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
            "fast_math": recipe.fast_math,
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
        if (mixture := self.weights.mixture) and self.recipe.dense:
            return partial(packed, a.repeat(mixture.chosen, 0).reshape(mixture.experts, -1, a.shape[1]))
        if mixture:
            turns = routings(self.weights, len(a))
            return lambda: packed(a, experts=next(turns))
        if self.recipe.elementwise:
            other = np.full((*a.shape[:-1], self.weights.n), _ELEMENTWISE, a.dtype)
            return partial(packed, a, **{self.recipe.elementwise: other})
        if self.recipe.packed:
            return partial(packed, self._operand(a))
        return partial(gs.matmul, a, packed, **self._options)

    def to_numpy(self, result: Any) -> Array:
        if self.recipe.elementwise:
            undo = np.divide if self.recipe.elementwise == "gate" else np.subtract
            return np.asarray(undo(result, _ELEMENTWISE))
        return np.asarray(result.data if self.recipe.requantize else result)

    def kernel(self, packed: Any, a: Array) -> str:
        if self.weights.mixture:
            return str(packed.explain(a, experts=next(routings(self.weights, len(a)))).chosen)
        if self.recipe.packed:
            return str(packed.explain(self._operand(a)).chosen)
        return str(gs.explain(a, packed, **self._options).chosen)

    def weight_bytes(self, packed: Any) -> int:
        return int(packed.weights.nbytes if self.recipe.packed else packed.nbytes)

    def _operand(self, a: Array) -> Any:
        return gs.Quantized(a, 1.0, UINT8_ZERO_POINT) if self.recipe.requantize else a
