"""What the CUDA benchmark measures: each workload's operands, its peer, and the right answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import gemmsmith as gs
from gemmsmith.bench.results import Target
from gemmsmith.bench.shapes import SUITES, Shape
from gemmsmith.core.dtypes import INT4

Call = Callable[[], Any]

_BLOCK = 32
_SAMPLED_ROWS = 48
_POOL_LENGTH = 1_000_003
# The largest error, beside results whose typical size is 1.
_TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 8e-2}


class Sample:
    """Random operands for one shape, on the card. Each call that it makes has its own copy of them."""

    peer_name: str
    peer_bytes: int
    nbytes: int  # of gemmsmith's operands
    a: torch.Tensor
    b: Any
    options: dict[str, Any]

    def ours(self, kernel: str | None) -> tuple[gs.Gemm, Any]:
        """A layer and its input."""
        return gs.Gemm(self.b, kernel=kernel, device=str(self.a.device), **self.options), self.a.clone()

    def peer(self) -> Call:
        raise NotImplementedError

    def mismatch(self, result: Any) -> str | None:
        """Compare sampled rows with float64 arithmetic, and describe any difference."""
        rows = torch.linspace(0, len(self.a) - 1, _SAMPLED_ROWS, dtype=torch.float64).long().to(self.a.device)
        expected, tolerance = self._expected(self.a[rows].double(), isinstance(result, gs.Quantized))
        errors = (result.data[rows].double() - expected).abs()
        wrong = int((~(errors <= tolerance)).sum())
        return (
            f"{wrong} of {errors.numel()} sampled values are wrong, by up to {errors.max():.3g}"
            if wrong
            else None
        )

    def _expected(self, rows: torch.Tensor, requantised: bool) -> tuple[torch.Tensor, float]:
        raise NotImplementedError


class _Floats(Sample):
    peer_name = "cuBLASLt"

    def __init__(self, name: str, activation: str, shape: Shape, device: str) -> None:
        dtype = torch.float32 if name == "tf32" else getattr(torch, name)
        normal = partial(torch.randn, dtype=dtype, device=device)
        self.a, self._bias = normal(shape.m, shape.k), normal(shape.n)
        self.b = (normal(shape.n, shape.k) / shape.k**0.5).T
        self.options = {"bias": self._bias, "activation": activation, "fast_math": name == "tf32"}
        self.nbytes = self.peer_bytes = self.a.nbytes + self.b.nbytes
        self._tolerance, self._gelu = _TOLERANCES[name], activation != "relu"

    def peer(self) -> Call:
        torch.backends.cuda.matmul.allow_tf32 = self.options["fast_math"]
        return partial(
            torch._addmm_activation, self._bias, self.a.clone(), self.b.clone(), use_gelu=self._gelu
        )

    def _expected(self, rows: torch.Tensor, requantised: bool) -> tuple[torch.Tensor, float]:
        sums = rows @ self.b.double() + self._bias
        activated = torch.nn.functional.gelu(sums, approximate="tanh") if self._gelu else sums.relu()
        return activated, self._tolerance


class _Bytes(Sample):
    """The peer gives only int32 sums, of int8 operands; gemmsmith also adds a bias and requantises."""

    peer_name = "cuBLAS int8"

    def __init__(self, unsigned: bool, shape: Shape, device: str) -> None:
        draw = partial(torch.randint, -128, 128, dtype=torch.int8, device=device)
        self.a, self._weights = draw((shape.m, shape.k)), draw((shape.n, shape.k)).T
        generator = np.random.default_rng(0)
        # Operands have a standard deviation of 74, and the result gets one of about 40 steps.
        self._scales = (generator.uniform(0.5, 1.5, shape.n) * 40 / 74**2 / shape.k**0.5).astype(np.float32)
        self._bias = generator.integers(-5000, 5000, shape.n, dtype=np.int32)
        self.b = gs.Quantized(self._weights, self._scales)
        self.options = {"bias": self._bias, "requantize": gs.Requantize(1.0)}
        self.nbytes = self.peer_bytes = self.a.nbytes + self._weights.nbytes
        self._unsigned = unsigned

    def ours(self, kernel: str | None) -> tuple[gs.Gemm, Any]:
        layer, a = super().ours(kernel)
        return layer, gs.Quantized(a.view(torch.uint8) ^ 128, 1.0, 128) if self._unsigned else gs.Quantized(
            a, 1.0
        )

    def peer(self) -> Call:
        return partial(torch._int_mm, self.a.clone(), self._weights.clone())

    def _expected(self, rows: torch.Tensor, requantised: bool) -> tuple[torch.Tensor, float]:
        sums = rows @ self._weights.double()
        if requantised:
            bias, scales = (torch.from_numpy(values).to(rows.device) for values in (self._bias, self._scales))
            sums = ((sums + bias).float() * scales).round().clamp(-128, 127).double()
        return sums, 0.0


class _NarrowWeights(Sample):
    """The peer has the same weights in float16."""

    peer_name = "cuBLAS float16"

    def __init__(self, bits: int, shape: Shape, device: str) -> None:
        generator, half = np.random.default_rng(0), 1 << bits - 1
        pool = generator.integers(-half, half, _POOL_LENGTH, dtype=np.int8)
        block = _BLOCK if bits == 4 else None
        scales = generator.uniform(1, 2, (-(-shape.k // (block or shape.k)), shape.n)) / half / shape.k**0.5
        scales = scales.astype(np.float32)
        data = np.resize(pool.astype(INT4.numpy) if bits == 4 else pool, (shape.k, shape.n))
        self.a = torch.randn(shape.m, shape.k, dtype=torch.float16, device=device)
        self.b, self.options = gs.Quantized(data, scales, block=block), {}
        spread = torch.from_numpy(scales).to(device).repeat_interleave(block or shape.k, 0)[: shape.k]
        self._real = torch.from_numpy(np.resize(pool, data.shape)).to(device) * spread
        self.nbytes = self.a.nbytes + data.size * bits // 8 + scales.nbytes
        self.peer_bytes = self.a.nbytes + 2 * data.size

    def peer(self) -> Call:
        return partial(torch.nn.functional.linear, self.a.clone(), self._real.T.half().contiguous())

    def _expected(self, rows: torch.Tensor, requantised: bool) -> tuple[torch.Tensor, float]:
        return rows @ self._real.double(), _TOLERANCES["float16"]


@dataclass(frozen=True)
class Workload:
    title: str
    sample: Callable[[Shape, str], Sample]
    target: Target | None = None
    shapes: tuple[Shape, ...] = SUITES["gpu"]
    """The default ones, which the target is set for."""


_FEW_ROWS = tuple(Shape(m, 11008, 4096) for m in (1, 2, 4, 8, 16))
_SIXTEEN_BIT, _EIGHT_BIT = Target(0.95, 0.8), Target(1.15, 0.9)

WORKLOADS = {
    **{
        name + suffix: Workload(
            f"{name} with bias and {activation}", partial(_Floats, name, activation), _SIXTEEN_BIT
        )
        for suffix, activation in (("", "relu"), ("-gelu", "gelu_tanh"))
        for name in ("float16", "bfloat16")
    },
    "int8": Workload("int8 × int8 with bias, requantised", partial(_Bytes, False), _EIGHT_BIT),
    "uint8": Workload(
        "uint8 with a zero point × int8, with bias, requantised", partial(_Bytes, True), _EIGHT_BIT
    ),
    "int4": Workload(
        "4-bit weights in blocks of 32", partial(_NarrowWeights, 4), Target(2.0, 2.0), _FEW_ROWS
    ),
    "int8-weights": Workload("int8 weights", partial(_NarrowWeights, 8), shapes=_FEW_ROWS),
    "float32": Workload("float32 with bias and relu", partial(_Floats, "float32", "relu")),
    "fast-math": Workload("TF32 with bias and relu", partial(_Floats, "tf32", "relu")),
}
