"""Vouching for a module's class: that its `forward` is a product plus a bias, and nothing more."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

# A `forward` with no other names can read no setting that might change later, and can have no side effect.
_HARMLESS_NAMES = frozenset(
    {"weight", "bias", "T", "t", "torch", "nn", "functional", "F", "linear", "matmul", "super", "forward"}
)
_CALLING = (
    "__call__",
    "_call_impl",
    "_wrapped_call_impl",
    "__getattr__",
    "__getattribute__",
    "_conv_forward",
)


class _Formula:
    """Stands for a tensor, and records what is done to it. Anything unforeseen raises."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError

    __hash__ = object.__hash__

    def t(self) -> "_Formula":
        return _Formula(f"{self.text}.T")

    T = property(t)

    def __matmul__(self, other: "_Formula") -> "_Formula":
        return _Formula(f"({self.text} @ {other.text})")

    def __add__(self, other: "_Formula") -> "_Formula":
        return _Formula(f"({' + '.join(sorted([self.text, other.text]))})")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FUNCTIONS[func](*args, **kwargs or {})


def _linear(input: _Formula, weight: _Formula, bias: _Formula | None = None) -> _Formula:
    return input @ weight.t() if bias is None else input @ weight.t() + bias


_FUNCTIONS: dict[Any, Callable[..., _Formula]] = {
    nn.functional.linear: _linear,
    torch.matmul: _Formula.__matmul__,
}


def computes_like(kind: type[nn.Module], base: type[nn.Module]) -> bool:
    """Whether instances of `kind` compute what those of `base` do."""
    if any(getattr(kind, name, None) is not getattr(base, name, None) for name in _CALLING):
        return False
    if hasattr(kind, "weight") or hasattr(kind, "bias"):  # properties
        return False
    if base is not nn.Linear:
        return kind.forward is base.forward
    ancestors = kind.__mro__[: kind.__mro__.index(base) + 1]
    forwards = [vars(ancestor)["forward"] for ancestor in ancestors if "forward" in vars(ancestor)]
    return all(map(_is_self_contained, forwards)) and all(
        _is_linear(kind, bias) for bias in (None, _Formula("bias"))
    )


def _is_self_contained(forward: object) -> bool:
    if not isinstance(forward, FunctionType):
        return False
    code = forward.__code__
    return (
        code.co_argcount + code.co_kwonlyargcount == 2
        and set(code.co_names) <= _HARMLESS_NAMES
        and set(code.co_freevars) <= {"__class__"}
    )


def _is_linear(kind: type[nn.Module], bias: _Formula | None) -> bool:
    probe, x, weight = object.__new__(kind), _Formula("x"), _Formula("weight")
    vars(probe).update(weight=weight, bias=bias)
    try:
        return bool(probe.forward(x).text == _linear(x, weight, bias).text)
    except (TypeError, AttributeError, LookupError):
        return False
