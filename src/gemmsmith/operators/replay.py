"""Repeating a call on device arrays without reading its arguments again, which outlasts many kernels."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

from ..core.arrays import Array, note_written
from ..core.backend import Backend, Plan
from ..core.problem import Problem
from ..core.quantized import Operand, Quantized
from ..core.terms import Terms
from .packed import Packed


class _Unrepeatable(Exception):
    pass


def replay_key(a: Any, b: Any, bias: Any, out: Any, options: Hashable) -> Hashable:
    """Equal keys mean calls that differ only in addresses and values. None if that is unknown."""
    try:
        if type(a) is Quantized and not isinstance(a._scaling.token, tuple):
            return None  # a scale for each row is new at every call
        return (
            _mark(a),
            b is None or _mark(b),
            bias is None or _mark(bias),
            out is None or _mark(out),
            options,
        )
    except _Unrepeatable:
        return None


def _mark(value: Any) -> Hashable:
    kind = type(value)
    if getattr(value, "is_cuda", False):
        torch = sys.modules["torch"]
        if value.layout is torch.strided and not value.is_neg():
            tracked = value.requires_grad and torch.is_grad_enabled()
            return value.shape, value.stride(), value.dtype, value.get_device(), tracked
    elif kind is Quantized:
        return _mark(value._data), value._scaling.token
    elif kind is Packed:
        return value._form, value._side.scaling and value._side.scaling.token
    elif kind.__module__ == "cupy":
        return value.shape, value.strides, value.dtype, value.device.id
    raise _Unrepeatable


class Replay:
    """What one call resolved to. It holds none of the caller's arrays."""

    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        plan: Plan,
        terms: Terms,
        a: Array,
        b: Operand | Packed,
        bias: Array | None,
        out: Array,
    ) -> None:
        self._backend, self._revision, self._problem, self._plan = backend, backend.revision(), problem, plan
        self._a, self._out = a[1:], out[1:]
        self._b = None if isinstance(b, Packed) else b.array[1:]
        self._bias = bias[1:] if bias and not bias.on_host and "bias" in terms.arrays else None
        self._terms = {name: term for name, term in terms.arrays.items() if name != "bias" or not self._bias}

    def __call__(self, a: Any, b: Any, bias: Any, out: Any) -> Any:
        """The result; or None, with nothing done, if the call has to go the long way."""
        backend, terms = self._backend, self._terms
        if backend.revision() != self._revision:
            return None
        inputs = [Array(a._data if type(a) is Quantized else a, *self._a)]
        if self._b is None:
            weights = b._variants.get(self._problem.layout)
            if weights is None:
                return None
        else:
            data, scaling = (b._data, b._scaling) if type(b) is Quantized else (b, None)
            inputs.append(Array(data, *self._b))
            weights = Operand(inputs[1], scaling)
        if self._bias:
            inputs.append(Array(bias, *self._bias))
            terms = {**terms, "bias": inputs[-1]}
        if out is None:
            result = backend.empty(self._problem.result, inputs[0])
        else:
            result = Array(out, *self._out)
            for array in inputs:
                if backend.overlaps(array, result):
                    return None
        self._plan(inputs[0], weights, result, terms)
        if out is not None:
            note_written(out)
        return result.handle
