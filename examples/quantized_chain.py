"""A chain of int8 layers, and a model of it in Python integers that gives the same bits.

This is how to predict what an integer-only target, such as a microcontroller running gemmlowp's
arithmetic, will compute.

    python examples/quantized_chain.py
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import gemmsmith as gs

Array = NDArray[Any]


class Stage(NamedTuple):
    """One layer, as it would be deployed."""

    weights: gs.Quantized
    bias: Array
    """In units of the input's scale times the weights' scale."""
    result_scale: float
    result_zero_point: int
    relu: bool


def quantize_network(layers: list[tuple[Array, Array]], samples: Array) -> tuple[list[Stage], Array]:
    """Choose each result's range by running `samples` in float32; also return that float32 result."""
    stages = []
    x, scale = samples, gs.quantize(samples, "uint8").scale
    for index, (weights, bias) in enumerate(layers):
        relu = index < len(layers) - 1
        x = gs.matmul(x, weights, bias=bias, activation="relu" if relu else None)
        quantized, result = gs.quantize(weights, "int8", per="column"), gs.quantize(x, "uint8")
        integer_bias = np.rint(bias / (scale * quantized.scale.ravel())).astype(np.int32)
        stages.append(Stage(quantized, integer_bias, float(result.scale), int(result.zero_point), relu))
        scale = result.scale
    return stages, x


def build(stage: Stage) -> gs.Gemm:
    narrow = gs.Requantize(stage.result_scale, stage.result_zero_point, "uint8", rounding="gemmlowp")
    return gs.Gemm(
        stage.weights, bias=stage.bias, activation="relu" if stage.relu else None, requantize=narrow
    )


def model_stage(stage: Stage, row: list[int], scale: float, zero_point: int) -> list[int]:
    """One row through one layer, in Python's unbounded integers."""
    lowest = stage.result_zero_point if stage.relu else 0
    columns = zip(stage.weights.data.T.tolist(), stage.weights.scale.flat, stage.bias.tolist(), strict=True)
    results = []
    for column, weight_scale, bias in columns:
        total = bias + sum((value - zero_point) * weight for value, weight in zip(row, column, strict=True))
        fraction, exponent = math.frexp(scale * float(weight_scale) / stage.result_scale)
        multiplier, left, right = math.floor(fraction * 2**31 + 0.5), max(exponent, 0), max(-exponent, 0)
        high = ((total << left) * multiplier + 2**30) >> 31
        magnitude = (abs(high) + (1 << right >> 1)) >> right
        results.append(
            min(max(stage.result_zero_point + (magnitude if high >= 0 else -magnitude), lowest), 255)
        )
    return results


def model_network(stages: list[Stage], x: gs.Quantized) -> list[list[int]]:
    rows, scale, zero_point = x.data.tolist(), float(x.scale), int(x.zero_point)
    for stage in stages:
        rows = [model_stage(stage, row, scale, zero_point) for row in rows]
        scale, zero_point = stage.result_scale, stage.result_zero_point
    return list(rows)


def main() -> None:
    generator = np.random.default_rng(0)
    layers = [
        (generator.standard_normal((k, n), np.float32) / k**0.5, generator.random(n, np.float32) - 0.5)
        for k, n in pairwise([64, 128, 96, 10])
    ]
    samples = generator.standard_normal((32, 64), np.float32)
    stages, float_result = quantize_network(layers, samples)

    x = y = gs.quantize(samples, "uint8")
    for layer in map(build, stages):
        y = layer(y)

    differences = np.count_nonzero(y.data != np.array(model_network(stages, x)))
    print(f"{differences} of {y.data.size} results differ from the integer model")
    print(
        f"largest difference from float32: {np.abs(y.dequantize() - float_result).max() / y.scale:.1f} steps"
    )
    raise SystemExit(1 if differences else 0)


if __name__ == "__main__":
    main()
