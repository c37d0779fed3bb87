"""Activations by name, with their parameters; `epilogue` holds their arithmetic."""

from __future__ import annotations

import difflib
import math
from typing import Any

# Each name's parameters and their defaults; None marks one that must be given.
_PARAMETERS: dict[str, dict[str, float | None]] = {
    "relu": {},
    "relu6": {},
    "clamp": {"lo": None, "hi": None},
    "leaky_relu": {"slope": 0.01},
    "elu": {"alpha": 1.0},
    "gelu": {},
    "gelu_tanh": {},
    "silu": {"a": 1.0},
    "sigmoid": {},
    "tanh": {"a": 1.0, "b": 1.0},
    "hardswish": {},
    "hardsigmoid": {"slope": 1 / 6, "offset": 0.5},
    "linear": {"a": None, "b": None},
    "softplus": {},
    "abs": {},
    "square": {},
    "sqrt": {},
}
NAMES = tuple(_PARAMETERS)
_ALIASES = {"swish": "silu"}
# With their defaults these are the plain functions, which have no parameters to report or to apply.
_PLAIN_BY_DEFAULT = ("silu", "tanh", "hardsigmoid")
_CLAMPS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


class Activation:
    """An activation and its parameters, such as `Activation("clamp", -1, 1)` or `Activation("tanh", b=2)`."""

    __slots__ = ("_name", "_parameters")
    __module__ = "gemmsmith"

    def __init__(self, name: str, *parameters: float, **named: float) -> None:
        if not isinstance(name, str):
            raise TypeError(f"activation is {name!r}; give a name such as 'relu', or a gs.Activation")
        self._name = _ALIASES.get(spelt := name.strip().lower(), spelt)
        if self._name not in _PARAMETERS:
            close = difflib.get_close_matches(self._name, [*NAMES, *_ALIASES], 1)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            raise ValueError(f"activation {name!r} is unknown{hint}; use one of {', '.join(NAMES)}")
        expected = _PARAMETERS[self._name]
        usage = f"write gs.Activation({', '.join([repr(self._name), *expected])})"
        rest = dict(list(expected.items())[len(parameters) :])
        for keyword in named.keys() - rest.keys():
            raise TypeError(f"activation {name!r} got an unknown or repeated {keyword}=; {usage}")
        values = (*parameters, *(rest | named).values())
        if len(values) > len(expected) or any(value is None for value in values[len(parameters) :]):
            raise ValueError(f"activation {name!r} got {len(parameters) + len(named)} parameters; {usage}")
        self._parameters = tuple(_read_parameter(name, value) for value in values)
        if self._name in _PLAIN_BY_DEFAULT and self._parameters == tuple(expected.values()):
            self._parameters = ()
        if self._name == "clamp" and self._parameters[0] > self._parameters[1]:
            raise ValueError(f"activation 'clamp' has bounds {self._parameters}; lo must not exceed hi")

    @property
    def name(self) -> str:
        return self._name

    @property
    def parameters(self) -> tuple[float, ...]:
        return self._parameters

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash((self._name, self._parameters))

    def __reduce__(self) -> tuple[Any, ...]:
        return Activation, (self._name, *self._parameters)

    def __repr__(self) -> str:
        return f"Activation({', '.join(map(repr, (self._name, *self._parameters)))})"


def _read_parameter(name: str, value: Any) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"activation {name!r} got the parameter {value!r}; give a number")
    if math.isnan(value):
        raise ValueError(f"activation {name!r} got a NaN parameter; give a number")
    # Integers stay integers: a bound on an int64 result may not fit a float.
    return int(value) if isinstance(value, int) or "int" in type(value).__name__ else float(value)


def as_activation(value: Any) -> Activation | None:
    return value if value is None or isinstance(value, Activation) else Activation(value)


def clamp_bounds(activation: Activation | None) -> tuple[float, ...] | None:
    """The (lo, hi) of an activation that only clamps; otherwise None."""
    if activation is None:
        return None
    return activation.parameters if activation.name == "clamp" else _CLAMPS.get(activation.name)


def formula_of(activation: Activation | None) -> tuple[str | None, float, float]:
    """Its name in `epilogue.ACTIVATIONS`, and the two numbers that go with it."""
    if activation is None:
        return None, 0.0, 0.0
    name, parameters = activation.name, activation.parameters
    if bounds := clamp_bounds(activation):
        name, parameters = "clamp", bounds
    elif parameters and name in _PLAIN_BY_DEFAULT:
        name = f"scaled_{name}"
    first, second = (*map(float, parameters), 0.0, 0.0)[:2]
    return name, first, second
