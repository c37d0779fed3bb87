"""The shapes and values of a case, drawn from its seed."""

import math
from typing import Any

import numpy as np

from gemmsmith.core.dtypes import BY_NAME
from gemmsmith.core.formats import FORMATS, Field, WeightFormat
from gemmsmith.core.scaling import Scaling
from gemmsmith.reference.expected import Array
from gemmsmith.reference.formula import dtype_named
from gemmsmith.verify.case import COMPLEX, EXTREMES, NARROW, WINDOWS, Case

Shape = tuple[int, ...]

# More batches than planes, so that taking one count for the other goes wrong.
PLANES = 2
CHOSEN, _EXPERTS, _SPARE_ROWS = 2, 5, 3
_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "float8_e4m3fn": (-2, 2)}


def operand_shapes(case: Case) -> tuple[Shape, Shape]:
    m, n, k = case.m, case.n, case.k
    if case.entry == "conv":
        return (2, 5, m + 2, case.groups * k), (*WINDOWS[case.window][0], k, n)
    if case.routing:
        rows = m + _SPARE_ROWS * (case.routing in ("rows", "both"))
        stack = (_EXPERTS,) if case.has_experts or case.batch else ()
        return (rows, CHOSEN, k) if case.routing == "experts_apart" else (rows, k), (*stack, k, n)
    if case.batch == "vector_a":
        return (k,), (k, n)
    if case.batch == "vector_b":
        return (m, k), (k,)
    many = (case.batches,)
    a_batch = (2, 1) if case.batch == "cross" else many if case.batch in ("a", "both") else ()
    b_batch = many if case.batch in ("b", "both", "cross") else ()
    if case.view in ("a", "both"):
        return (*a_batch, PLANES, m, k), (*b_batch, 1, k, n) if b_batch else (k, n)
    return (*a_batch, PLANES * m if case.view else m, k), (*b_batch, k, n)


def out_shape(case: Case, result: Shape) -> Shape:
    if case.view == "a":
        return (*result[:-3], PLANES * case.m, case.n)
    if case.view == "out":
        return (*result[:-2], PLANES, case.m, case.n)
    return result


def bias_shape(case: Case, result: Shape) -> Shape:
    if case.has_experts and case.bias == "column":
        return _EXPERTS, 1, 1
    return spread_shape(str(case.bias), (_EXPERTS, 1, case.n) if case.has_experts else result)


def spread_shape(spread: str, result: Shape) -> Shape:
    column = (result[-2], 1) if len(result) > 1 else ()
    return {"scalar": (), "row": result[-1:], "column": column, "matrix": result[-2:], "full": result}[spread]


class Values:
    """Random numbers sized so that results are near 1, where activations bend."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self.random = np.random.default_rng(case.seed)
        self._whole = case.values in ("whole", "ties", *EXTREMES)

    def data(self, side: str, shape: Shape) -> Array:
        case = self._case
        name = getattr(case, side)
        if name == "bool":  # about half the results are true, and a true byte need not be 1
            true = self.random.random(shape) < 0.8 / math.sqrt(max(case.k, 1))
            return np.asarray(true * self.random.integers(1, 256, shape), np.uint8).view(bool)
        if name in COMPLEX:
            real = Values(case.but(**{side: "float64", "seed": int(self.random.integers(1 << 30))}))
            return np.asarray(real.data(side, shape) + 1j * real.data(side, shape), name)
        low, high = (-3, 3) if "float" in name else _integer_range(name)
        if case.seven_bits and side == "b":
            low, high = low + 64, high - 63
        if case.values in EXTREMES:
            values = np.full(shape, low if case.values.split("_")[side == "b"] == "min" else high)
        elif "float" in name:
            values = self.reals(shape, 1 if side == "a" or name in NARROW else 2 / math.sqrt(max(case.k, 1)))
            if case.values == "nan" and values.size:
                values.flat[self.random.integers(values.size)] = np.nan
        elif case.values == "ties":
            values = self.random.integers(max(low, -3), 4, shape)
        else:
            values = self.random.integers(
                low, high, shape, np.uint64 if low == 0 else np.int64, endpoint=True
            )
        return values.astype(dtype_named(name))

    def indices(self) -> dict[str, Array]:
        """The call's `rows` and `experts`. Some experts are popular, and the second is never chosen."""
        case, found = self._case, {}
        dtype = ("int64", "int32")[case.seed % 2]
        if case.routing in ("rows", "both"):
            found["rows"] = self.random.integers(0, case.m + _SPARE_ROWS, case.m).astype(dtype)
        if case.has_experts:
            found["experts"] = self.random.choice(
                _EXPERTS, (case.m, CHOSEN), p=(0.1, 0, 0.05, 0.25, 0.6)
            ).astype(dtype)
        return found

    def reals(self, shape: Shape, size: float = 1) -> Array:
        return np.array(
            self.random.integers(-3, 4, shape) if self._whole else self.random.normal(0, size, shape), float
        )

    def addend(self, shape: Shape, dtype: np.dtype[Any], size: float = 1) -> Array:
        """A bias, or what `out` holds before accumulating."""
        if dtype.kind == "c":
            return np.asarray(self.reals(shape, size) + 1j * self.reals(shape, size), dtype)
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.3)
        if dtype.kind not in "iu":
            return self.reals(shape, size).astype(dtype)
        if self._case.values == "max_max" and self._case.rounding:
            return np.full(shape, np.iinfo(dtype).max, dtype)  # so that adding the sums would wrap
        reach = 3 if self._case.values == "ties" else 5000
        return np.array(self.random.integers(-reach, reach, shape)).astype(dtype)

    def scale(self, side: str, shape: Shape) -> Array:
        case = self._case
        shape = self._side_shape(getattr(case, f"{side}_scale"), shape)
        if self._whole:
            return np.array(2 ** self.random.integers(0, 2, shape), np.float32)
        low, high = _integer_range(getattr(case, side))
        size = 4 / (high - low) / (math.sqrt(max(case.k, 1)) if side == "b" else 1)
        scale = np.array(size * self.random.uniform(0.5, 1.5, shape), np.float32)
        if side == "b" and scale.size > 2 and not case.fixed_point:
            scale.flat[self.random.choice(scale.size, 2, replace=False)] *= np.array([-1, 0], np.float32)
        return scale

    def zero_point(self, side: str, shape: Shape) -> Array:
        case = self._case
        kind = getattr(case, f"{side}_zero")
        if kind is None:
            return np.zeros((), np.int32)
        low, high = _integer_range(getattr(case, side))
        if case.values in EXTREMES:
            # As far from the data as can be.
            low = high = high if case.values.split("_")[side == "b"] == "min" else low
        elif case.values == "ties":
            low, high = 1, 3
        return np.array(self.random.integers(low, high + 1, self._side_shape(kind, shape)), np.int32)

    def in_format(self, shape: Shape) -> Scaling:
        """All but the data of a `b` in the case's `b_format`."""
        case = self._case
        if row := FORMATS.get(str(case.b_format)):
            fields = {field.name: self._entries(row, field, shape) for field in row.fields}
            return Scaling.from_fields(row, row.block, fields)
        scale, zero_point = self.scale("b", shape), self.zero_point("b", shape)
        if case.b_format == "fractional_zeros":
            zero_point = (zero_point + self.random.integers(-8, 8, zero_point.shape) / 4).astype(np.float32)
        elif str(case.b_format).endswith("_scales"):
            scale = scale.astype(dtype_named(str(case.b_format).removesuffix("_scales"))).astype(np.float32)
        order = self.random.permutation(shape[-2]).astype(np.int32) if case.b_format == "act_order" else None
        return Scaling.in_blocks(BY_NAME[case.b], scale, zero_point, case.block, order)

    def _entries(self, row: WeightFormat, field: Field, shape: Shape) -> Array:
        case, sizes = self._case, (*shape[:-2], shape[-2] // field.span, shape[-1])
        if field.kind == "bits" and case.values in EXTREMES:
            return np.full(sizes, 0 if case.values.endswith("min") else 0xFFFFFFFF, field.carrier)
        if field.carrier.kind in "iu" and field.kind != "exponent":
            limits = np.iinfo(field.carrier)
            return self.random.integers(limits.min, limits.max, sizes, field.carrier, endpoint=True)
        size = 2 / math.sqrt(max(case.k, 1)) / (max(row.levels) if field in row.scale else 1)
        values = self.reals(sizes, size / (100 if len(row.scale) > 1 else 1))
        return np.asarray(np.frexp(values)[1] + 128 if field.kind == "exponent" else values, field.carrier)

    def _side_shape(self, kind: str, shape: Shape) -> Shape:
        if kind == "row":
            return (*shape[:-1], 1)
        if kind == "block":
            return (*shape[:-2], -(-shape[-2] // self._case.block), shape[-1])
        if kind == "column":
            batched = len(shape) > 2 and self._case.entry != "conv"
            return (*shape[:-2], 1, shape[-1]) if batched else shape[-1:]
        return ()


def _integer_range(name: str) -> tuple[int, int]:
    return _RANGES.get(name) or (int(np.iinfo(name).min), int(np.iinfo(name).max))
