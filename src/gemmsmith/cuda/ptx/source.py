"""From a launch's arguments to the text of its kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.dtypes import INT32, INT64, DType
from ..launch import Descriptor, Parameter, Pointer, leaves, map_leaves
from . import gemv, passes, product
from .builder import Ptx, Value

_MODULES = {"multiply": product, "multiply_rows": gemv}
# Values of CUtensorMapDataType by the element's size, and of CUtensorMapSwizzle by the bytes in a box's line.
_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}


class Address(NamedTuple):
    """A `Pointer`, or a `Descriptor`'s tensor map, inside the kernel."""

    address: Value
    dtype: DType
    aligned: bool
    box: tuple[int, ...]


class Source(NamedTuple):
    text: str
    name: str
    threads: int
    shared_bytes: int
    parameters: int
    descriptors: list[dict[str, Any]]


def generate(kernel: str, arguments: tuple[Any, ...], target: str) -> Source:
    """For a `Variant`. Parameters are laid out as Triton lays them out."""
    ptx = Ptx()

    def declare(leaf: Any) -> Any:
        if not isinstance(leaf, Parameter):
            return ptx.constant(leaf) if isinstance(leaf, float) else leaf
        if leaf.kind is Descriptor:
            tensor_map = ptx.tensor_map()
            for dtype in [INT32] * len(leaf.box) + [INT64] * len(leaf.box):
                ptx.parameter(dtype)
            return Address(tensor_map, leaf.dtype, True, leaf.box)
        if leaf.kind is Pointer:
            return Address(ptx.parameter(INT64), leaf.dtype, leaf.multiple > 1, ())
        number = ptx.parameter(leaf.dtype)
        number.multiple = leaf.multiple
        return number

    name = kernel.partition(".")[2]
    getattr(_MODULES.get(name, passes), name)(ptx, *map_leaves(declare, arguments))
    descriptors = [
        {
            "elem_type": _ELEMENT_TYPES[leaf.dtype.itemsize],
            "block_size": list(leaf.box),
            "swizzle": _SWIZZLES[leaf.box[-1] * leaf.dtype.itemsize],
        }
        for _, leaf in leaves(arguments)
        if isinstance(leaf, Parameter) and leaf.kind is Descriptor
    ]
    return Source(
        ptx.text(name, target), name, ptx.threads, ptx.shared_bytes, len(ptx.parameters), descriptors
    )
