"""Each activation by its textbook definition, and what it does to an error in its argument."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.reference.expected import Array

ACCURACY = 2e-6  # times max(1, |exact|)

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "clamp": lambda x, low, high: np.clip(x, low, high),
    "leaky_relu": lambda x, slope=0.01: np.where(x < 0, slope * x, x),
    "elu": lambda x, alpha=1.0: np.where(x < 0, alpha * np.expm1(x), x),
    "gelu": lambda x: x / 2 * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x, a=1.0: x * _sigmoid(a * x),
    "sigmoid": _sigmoid,
    "tanh": lambda x, a=1.0, b=1.0: a * np.tanh(b * x),
    "hardsigmoid": lambda x, slope=1 / 6, offset=0.5: np.clip(slope * x + offset, 0, 1),
    "linear": lambda x, a, b: a * x + b,
    "hardswish": lambda x: x * (np.clip(x + 3, 0, 6) / 6),
    "softplus": lambda x: np.logaddexp(0, x),
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
}
# Where a function turns from falling to rising; the rest do so at zero, if at all.
_LOWEST_AT = {"gelu": -0.751792, "gelu_tanh": -0.752461, "silu": -1.278465, "hardswish": -1.5}


def _parts(activation: Any) -> tuple[str, tuple[float, ...]]:
    if isinstance(activation, str):
        return "silu" if activation == "swish" else activation, ()
    return activation.name, tuple(activation.parameters)


def limits(activation: Any) -> tuple[float, float] | None:
    """The range that `activation` clamps to, or None if it does something else."""
    if activation is None:
        return -math.inf, math.inf
    name, parameters = _parts(activation)
    if name == "clamp":
        return parameters[0], parameters[1]
    return {"relu": (0, math.inf), "relu6": (0, 6)}.get(name)


def activate(activation: Any, x: Array, error: Array) -> tuple[Array, Array]:
    """The activation of `x`, and the error allowed in it when `x` is known to within `error`."""
    if activation is None:
        return x, error
    name, parameters = _parts(activation)
    function = FUNCTIONS[name]
    value = function(x, *parameters)
    turn = _LOWEST_AT.get(name, 0) / ((parameters[0] or 1) if name == "silu" and parameters else 1)
    if name in ("linear", "hardsigmoid"):
        error = error + 2.0**-22 * np.where(np.isfinite(x), np.abs(x), 0)  # its two terms may cancel
    extremes = (x - error, x + error, np.clip(turn, x - error, x + error))
    spread = np.maximum.reduce([np.abs(function(point, *parameters) - value) for point in extremes])
    undefined = np.isinf(error)
    if limits(activation) is None:
        spread = spread + ACCURACY * np.maximum(1, np.abs(value))
        undefined = undefined | np.isinf(x)
    else:
        spread = spread + 2.0**-24 * np.abs(value)  # a limit may be rounded to float32
    if name == "sqrt":
        undefined = undefined | (np.abs(x) < error)  # NaN or not, by the sign of a rounding error
    return value, np.where(undefined, np.inf, np.where(np.isfinite(spread), spread, 0))
