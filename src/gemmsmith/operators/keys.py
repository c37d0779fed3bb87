"""The key of a call: a glance at its operands, since reading them in full takes longer than many products."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from numpy import ndarray

from ..core.arrays import Array, tensor_values
from ..core.quantized import Operand, Quantized
from ..core.threads import this_thread
from .packed import Packed

Classifier = Callable[..., Hashable]


class Unrepeatable(Exception):
    """The call has an operand that needs more than a glance."""


def exact_class(*arrays: ndarray[Any, Any]) -> Hashable:
    """The classifier of a device that plans for each shape."""
    return tuple([(array.shape, array.strides, array.dtype) for array in arrays])


def key_of(operands: Iterable[Any], settings: Hashable, classify: Classifier) -> tuple[Hashable, list[Any]]:
    """The key, and the handles of the operands that are not None.

    Host arrays count by their class, and device arrays by their exact geometry. A call that has
    only ndarrays and no settings has the key `(classify(*arrays), this_thread.requested)`. Settings that
    are a string name such a call's further operands, and follow those two.
    """
    marks: list[Hashable] = []
    handles, on_host = [], []
    for operand in operands:
        if operand is None:
            marks.append(None)
            continue
        mark, handle = (0, operand) if type(operand) is ndarray else _glance(operand)
        marks.append(mark)
        handles.append(handle)
        if type(handle) is ndarray:
            on_host.append(handle)
    if settings is None:
        return (classify(*on_host), this_thread.requested), handles
    if type(settings) is str:
        return (classify(*on_host), this_thread.requested, settings), handles
    return (classify(*on_host), this_thread.requested, settings, *marks), handles


def passing_scales(given: dict[str, Any], settings: Hashable) -> tuple[dict[str, Any], Hashable]:
    """A call with a quantised `a`, whose parameters become operands so that one shortcut serves any values.

    Not for a call that requantises, whose terms are worked out from them, nor where they must travel.
    """
    data, scaling = given["a"]._data, given["a"]._scaling
    if not (scaling.ready and (type(data) is ndarray or getattr(data, "is_cpu", False))):
        return given, settings
    zero_point = scaling.zero_point if scaling.shifted else None
    return {**given, "a": data, "a_scale": scaling.scale, "a_zero": zero_point}, (settings, scaling.form)


def _glance(value: Any) -> tuple[Hashable, Any]:
    """All that a classifier would miss, and the handle that a plan takes."""
    kind = type(value)
    if kind is ndarray:
        return 0, value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _glance_at_tensor(torch, value)
    if kind is Quantized:
        mark, handle = _glance(value._data)
        return (mark, value._scaling.token), handle
    if kind is Packed:
        return (value._form, value._side.scaling and value._side.scaling.token), value._variants
    # These two have been read in full already, and lead to a plan rather than to a shortcut.
    if kind is Array:
        return (value.spec.dtype if value.on_host else value.spec), value.handle
    if kind is Operand:
        mark, handle = _glance(value.array)
        return (mark, value.scaling and value.scaling.form), handle
    if kind.__module__ == "cupy":
        return (value.shape, value.strides, value.dtype, value.device.id), value
    raise Unrepeatable


def _glance_at_tensor(torch: Any, tensor: Any) -> tuple[Hashable, Any]:
    tracked = tensor.requires_grad and torch.is_grad_enabled()
    if tensor.is_cpu:
        try:
            return (tensor.dtype, tracked), tensor_values(
                torch, tensor.detach() if tensor.requires_grad else tensor
            )
        except (TypeError, RuntimeError):  # sparse, nested or lazily negated
            raise Unrepeatable from None
    if not tensor.is_cuda or tensor.layout is not torch.strided or tensor.is_neg():
        raise Unrepeatable
    return (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tracked), tensor
