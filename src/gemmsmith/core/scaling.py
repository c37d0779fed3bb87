"""All of a quantised array but its data, and the readers of what callers give for it."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import as_array
from .dtypes import FLOAT8, DType
from .formats import BLOCK_UNIT, FORMATS, SHORT_BLOCK, Field, Fields, WeightFormat, narrowest_kind

_ORDINARY_EXPONENT = 50
_NO_FIELDS: Fields = MappingProxyType({})


class Scaling(NamedTuple):
    """The parameters of a quantised array. The arrays are read-only, and on the host."""

    scale: NDArray[np.float32]
    zero_point: NDArray[Any]  # int32; or float32, in a format that has fractional ones
    block: int | None
    form: tuple[Hashable, ...]  # what a plan may depend on
    token: Hashable  # equal tokens mean equal values
    ready: bool  # the arrays could be an input's terms as they are: positive scales, in C order
    format: WeightFormat | None = None  # see `format_of`
    fields: Fields = _NO_FIELDS  # those of the format that are not simply the scale or the zero point
    order: NDArray[np.int32] | None = (
        None  # in an ordered format, which row of the weights each of the data is
    )

    @staticmethod
    def of(
        scale: NDArray[np.float32],
        zero_point: NDArray[Any],
        block: int | None = None,
        format: WeightFormat | None = None,
    ) -> Scaling:
        scale.flags.writeable = zero_point.flags.writeable = False
        shifted, single = bool(np.count_nonzero(zero_point)), scale.size == zero_point.size == 1
        if scale.size == 1:
            exponent = abs(math.frexp(scale.item())[1])
        else:
            exponent = 0 if block else abs(np.frexp(scale)[1]).max(initial=0)
        # The data's shape says how long each axis is that is not 1.
        varying = [tuple([size != 1 for size in values.shape]) for values in (scale, zero_point)]
        form = (shifted, *varying, block, bool(exponent > _ORDINARY_EXPONENT), format)
        token = (
            (form, scale.item(), zero_point.item()) if single and (not format or format.plain) else object()
        )
        ready = not block and scale.flags.c_contiguous and zero_point.flags.c_contiguous
        return Scaling(
            scale, zero_point, block, form, token, ready and not np.count_nonzero(scale <= 0), format
        )

    @staticmethod
    def in_blocks(
        dtype: DType,
        scale: NDArray[np.float32],
        zero_point: NDArray[Any],
        block: int,
        order: NDArray[np.int32] | None = None,
    ) -> Scaling:
        """In the narrowest format that holds these values."""
        row = FORMATS[dtype.name]
        zero = narrowest_kind(zero_point) if zero_point.dtype == np.float32 else row.whole_zero
        format = row.holding(
            block, narrowest_kind(scale), zero if zero_point.any() else None, order is not None
        )
        return Scaling.of(scale, zero_point, block, format)._replace(order=order)

    @staticmethod
    def from_fields(
        format: WeightFormat, block: int, fields: Fields, order: NDArray[np.int32] | None = None
    ) -> Scaling:
        zero_point: NDArray[Any] = np.zeros((), np.int32)
        if format.zero:
            zeros = fields[format.zero.name]
            zero_point = format.zero.decode(zeros) if format.fractional else zeros.astype(np.int32)
        with np.errstate(invalid="ignore"):
            scale = format.product(format.scale, fields)
        return Scaling.of(scale, zero_point, block, format)._replace(fields=fields, order=order)

    def entries(self, field: Field) -> NDArray[Any]:
        if field.name in self.fields:
            return self.fields[field.name]
        return field.encode(self.scale if field.name == "scale" else self.zero_point)

    @property
    def shifted(self) -> bool:
        """Whether any zero point is not zero."""
        return bool(self.form[0])

    @property
    def extreme(self) -> bool:
        """Whether a scale is so far from 1 that the order of multiplying by it matters."""
        return bool(self.form[4])


def format_of(dtype: DType, scaling: Scaling | None) -> WeightFormat | None:
    """The row of the table for weights of 8 bits or fewer."""
    row = FORMATS.get(dtype.name)
    if row is None or scaling is None:
        return row
    return scaling.format or row.holding(
        scaling.block, "float32", row.whole_zero if scaling.shifted else None
    )


def read_block(block: Any, *, may_be_short: bool = False) -> int:
    try:
        size = operator.index(block)
    except TypeError:
        raise TypeError(f"block is {block!r}; give an integer multiple of {BLOCK_UNIT}") from None
    if not (may_be_short and size == SHORT_BLOCK) and (not 0 < size <= 1 << 30 or size % BLOCK_UNIT):
        raise ValueError(
            f"block is {size}; it must be {f'{SHORT_BLOCK} or ' * may_be_short}a positive multiple of "
            f"{BLOCK_UNIT}, up to 2³⁰"
        )
    return size


def read_scale(scale: Any, argument: str) -> NDArray[np.float32]:
    """A private float32 copy of finite scales."""
    with np.errstate(over="ignore"):
        values = as_array(scale, argument).numpy().astype(np.float32, order="C")
    check_finite(values, argument)
    return values


def check_finite(values: NDArray[Any], argument: str) -> None:
    finite = np.isfinite(values)
    if np.count_nonzero(finite) != values.size:
        raise ValueError(f"{argument} holds {values[~finite][0]}; it must be a finite float32")


def read_integers(values: Any, argument: str, lowest: int, highest: int, limit: str) -> NDArray[np.int32]:
    """A private int32 copy of whole numbers from `lowest` to `highest`, which `limit` describes."""
    if type(values) is int:
        if lowest <= values <= highest:
            return np.array(values, np.int32)
        bad = values
    else:
        exact = as_array(values, argument).numpy().astype(np.float64)
        valid = (exact >= lowest) & (exact <= highest) & (exact == np.floor(exact))
        if valid.all():
            return exact.astype(np.int32, order="C")
        bad = exact[~valid][0]
    raise ValueError(f"{argument} holds {bad:.12g}; use integers in {limit}, {lowest} to {highest}")


def read_zero_point(zero_point: Any, dtype: DType) -> NDArray[np.int32]:
    if dtype is FLOAT8:
        return read_integers(zero_point, "zero_point", 0, 0, f"the range that {dtype} allows")
    return read_integers(zero_point, "zero_point", dtype.lowest, dtype.highest, f"the range of {dtype}")
