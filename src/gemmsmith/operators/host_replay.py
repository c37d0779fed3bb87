"""Repeating a call on host arrays without reading its arguments again, which takes some 15 µs."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

from numpy import may_share_memory, ndarray

from ..core.arrays import Kind, note_written, tensor_of, tensor_values
from ..core.backend import HostPlan
from ..core.problem import Problem
from ..core.quantized import Quantized
from ..core.terms import Terms
from ..cpu.host.threads import this_thread
from .packed import Packed

_ABSENT = (None, None)


def read_host_call(
    a: Any, b: Any, bias: Any, out: Any, options: Hashable, weights: Packed | None
) -> tuple[Hashable, Any]:
    """A key that calls share if they differ only in addresses and values, and the ndarrays underneath.

    Both are None for a call that is not on the host, or whose arguments need more than a glance.
    """
    if type(a) is Quantized and type(a._scaling.token) is not tuple:
        return _ABSENT  # a scale for each row is new at every call
    if (left := _unwrap(a)) is None:
        return _ABSENT
    right = (None, weights) if b is None else _unwrap(b)
    addend = _ABSENT if bias is None else _unwrap(bias)
    target = _ABSENT if out is None else _unwrap(out)
    if right is None or addend is None or target is None:
        return _ABSENT
    key = left[0], right[0], addend[0], target[0], options, this_thread.requested
    return key, (left[1], right[1], addend[1], target[1])


def _unwrap(value: Any) -> tuple[Hashable, Any] | None:
    kind = type(value)
    if kind is ndarray:
        return (value.shape, value.strides, value.dtype), value
    if kind is Quantized:
        data = _unwrap(value._data)
        return data and ((data[0], value._scaling.token), data[1])
    if kind is Packed:
        return (value._form, value._side.scaling and value._side.scaling.token), value
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor) or not value.is_cpu:
        return None
    tracked = value.requires_grad and torch.is_grad_enabled()
    try:
        values = tensor_values(torch, value.detach() if value.requires_grad else value)
    except (TypeError, RuntimeError):  # sparse, nested or lazily negated
        return None
    return (values.shape, values.strides, value.dtype, tracked), values


class HostReplay:
    """What one call resolved to. It holds none of the caller's arrays."""

    def __init__(self, problem: Problem, plan: HostPlan, terms: Terms, kind: Kind) -> None:
        self._run, self._layout = plan.bind_terms(terms.arrays, kind), problem.layout
        self._as_tensor, self._dtype = kind == "torch", problem.result.dtype

    def __call__(self, arrays: tuple[Any, ...], target: Any) -> Any:
        """The result; or None, with nothing done, if the call has to go the long way."""
        a, b, bias, out = arrays
        weights = b if self._layout is None else b._variants.get(self._layout)
        if weights is None:
            return None
        if out is None:
            out = self._run(a, weights, None, bias)
            target = tensor_of(out, self._dtype) if self._as_tensor else out
        elif (
            not out.flags.writeable
            or may_share_memory(a, out)
            or (weights is b and may_share_memory(b, out))
            or (bias is not None and may_share_memory(bias, out))
        ):
            return None
        else:
            self._run(a, weights, out, bias)
            note_written(target)
        return target
