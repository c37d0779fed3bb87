"""The arguments of a call, as the operators read them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, as_array, host_array
from ..core.dtypes import COMPLEX128, FLOAT64, FLOATS
from ..core.errors import UnsupportedError
from ..core.options import Options
from ..core.quantized import Operand, Quantized, as_operand
from ..core.routing import INDICES
from ..core.rules import Side
from ..core.terms import ELEMENTWISE
from .packed import Packed
from .window import Convolution


class Call(NamedTuple):
    """The arguments of one call, read but not yet checked against each other."""

    a: Operand
    b: Operand | Packed
    out: Array | None
    accumulate: bool
    options: Options
    device: Any = None  # a name, or a back end that replaces the packed weights' own
    convolution: Convolution | None = None
    copied: bool = False  # an input has been replaced by a copy, which a shortcut would not make
    extras: Mapping[str, Array] = {}  # the further operands that were given, by name; see `with_extras`

    def arrays(self) -> dict[str, Array]:
        """The caller's own matrices, by argument."""
        given = {
            "a": self.a.array,
            "out": self.out,
            "b": None if isinstance(self.b, Packed) else self.b.array,
            **self.extras,
        }
        return {name: array for name, array in given.items() if array is not None}


def side_of(b: Operand | Packed) -> Side:
    return b._side if isinstance(b, Packed) else Side(b.spec, b.scaling)


def read_input(a: Any, argument: str, b: Side) -> Operand:
    """A list has no type of its own, so it takes float32 against weights that are multiplied in that."""
    operand = as_operand(a, argument)
    if isinstance(a, list | tuple):
        dtype = b.spec.dtype
        if dtype in FLOATS or b.scaling or (dtype.bits <= 8 and operand.spec.dtype is FLOAT64):
            return Operand(host_array(operand.array.numpy().astype(np.float32)))
    return operand


def with_extras(call: Call, given: Mapping[str, Any]) -> Call:
    """The call with those of its arguments that plans read in place, under the same names."""
    extras = {}
    for name in ELEMENTWISE:
        if (value := given.get(name)) is not None:
            extras[name] = array = _read_extra(value, name)
            if type(value) in (int, float, complex, list, tuple):  # these have no type of their own
                types = call.a.spec.dtype, side_of(call.b).spec.dtype, call.options.out_dtype
                double = FLOAT64 in types or COMPLEX128 in types
                kind = "c8" if array.spec.dtype.is_complex else "f4"
                extras[name] = host_array(array.handle.astype(np.result_type(kind, "f8" if double else "f4")))
    for name in INDICES:
        if (value := given.get(name)) is not None:
            extras[name] = array = _read_extra(value, name)
            if isinstance(value, list | tuple | range) and not array.handle.size:
                extras[name] = host_array(array.handle.astype(np.int64))
            if isinstance(call.b, Packed) and call.b.device != "cpu":
                raise UnsupportedError(
                    f"{name} works on the CPU only, but the weights are on {call.b.device}"
                )
    return call._replace(extras=extras)


def _read_extra(value: Any, name: str) -> Array:
    if isinstance(value, Quantized | slice | str) or "bool" in str(getattr(value, "dtype", "")):
        found = (
            f"has type {value.dtype}"
            if hasattr(value, "dtype") and type(value) is not Quantized
            else f"is a {type(value).__name__}"
        )
        raise TypeError(f"{name} {found}; give an array of {'integers' if name in INDICES else 'floats'}")
    return as_array(value, name)


def read_out(out: Any) -> Array | None:
    if out is None:
        return None
    array = as_array(out, "out")
    if array.kind == "numpy" and not isinstance(out, np.ndarray | Array) and array.handle.flags.owndata:
        raise TypeError(f"out is a {type(out).__name__}; pass an array that can be written in place")
    return array
