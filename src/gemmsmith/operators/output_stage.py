"""`Requantize.apply`: a product with K = 0, whose epilogue reads the caller's sums."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.arrays import Array, Spec, as_array, dense_strides, host_array
from ..core.backend import is_host
from ..core.dtypes import INT8, INT32
from ..core.options import Bias, Options
from ..core.quantized import Operand, read_integers
from ..core.requantize import Requantize
from .call import Call
from .devices import find_backend
from .product import Site

_SITE = Site(constant=False)


def apply_stage(stage: Requantize, sums: Any, bias: Any) -> Any:
    if stage.multiplier is None:
        raise ValueError(
            "this stage has a scale, which means nothing without the operands' scales; "
            "apply needs Requantize.fixed_point, integer_scale or float_scale"
        )
    if type(sums) in (int, list, tuple):
        sums = read_integers(sums, "sums", INT32.lowest, INT32.highest, "the range of int32")
    array, options = as_array(sums, "sums"), Options(requantize=stage)
    if array.spec.dtype is not INT32:
        raise TypeError(f"sums has type {array.spec.dtype}; give int32, as out_dtype='int32' makes them")
    if bias is not None:
        given = as_array(bias, "bias")
        if given.spec.dtype.kind not in ("signed", "unsigned"):
            raise TypeError(f"bias is {given.spec.dtype}, but it is added to the sums; give integers")
        options = options._replace(bias=Bias.of(given))
    backend = find_backend(None, {"sums": array})

    def empty(shape: tuple[int, ...]) -> Array:
        if is_host(backend):
            return host_array(np.empty(shape, np.int8), kind=array.kind)
        return backend.empty(Spec(shape, dense_strides(shape, 1), INT8), array)

    shape = array.spec.shape
    a, b = Operand(empty((*shape[:-1], 0))), Operand(empty((0, *shape[-1:])))
    return _SITE.run(Call(a, b, None, False, options, extras={"sums": array}), None, {}, None).data


Requantize._applier = apply_stage
