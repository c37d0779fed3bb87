"""Products whose rows are picked by arrays of indices: `rows=` of the input, and `experts=` of the weights.

With experts, the problem's rows are the M·T choices and its batches are the experts. Each row then belongs
to one batch only, so `a` and the result do not vary by batch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from .arrays import Spec
from .dtypes import BYTES, WIDE_INTEGERS, DType
from .geometry import Access, Frame, Walk
from .quantized import broadcasts_to
from .scope import top
from .sizes import ceil_div

INDICES = ("rows", "experts")


class Index(NamedTuple):
    """An array of `count` indices, each of which must be below `limit`."""

    dtype: DType
    swapped: bool
    walk: Walk
    count: int  # type: ignore[assignment]
    limit: int

    @staticmethod
    def of(spec: Spec, limit: int) -> Index:
        walk = Walk.over(zip(spec.shape, spec.strides, strict=True))
        return Index(spec.dtype, spec.swapped, walk, math.prod(spec.shape), limit)


class Routing(NamedTuple):
    rows: Index | None
    experts: Index | None = None
    choices: int = 1  # T
    # What estimates assume, since only a call's values say how the rows fall: so many experts and rows each.
    busy_experts: int = 0
    expert_rows: int = 0

    def indices(self) -> dict[str, Index]:
        return {name: index for name in INDICES if (index := getattr(self, name))}


def frame_for(
    a: tuple[int, ...], b: tuple[int, ...], extras: Mapping[str, Spec]
) -> tuple[Frame, Routing | None]:
    """The frame of a product of these shapes, and how its rows are routed."""
    rows, experts = given = [extras.get(name) for name in INDICES]
    for name, spec in zip(INDICES, given, strict=True):
        if spec and spec.dtype not in BYTES | WIDE_INTEGERS:
            raise TypeError(f"{name} has type {spec.dtype}; give integers")
    if rows and len(rows.shape) != 1:
        raise ValueError(f"rows has shape {rows.shape}; it must have one axis")
    if rows and len(a) != 2:
        raise ValueError(f"a has shape {a}; with rows it must be (M, K)")
    picked = (rows.shape[0], a[1]) if rows else a
    routing = Routing(rows and Index.of(rows, a[0]))
    if experts is None:
        return (_PickedRows(picked, b, Frame(a, b)), routing) if rows else (Frame(a, b), None)
    if len(b) != 3:
        raise ValueError(f"the weights have shape {b}; experts needs a batch of them, (E, K, N)")
    if len(picked) not in (2, 3) or picked[-1] != b[1]:
        raise ValueError(f"a has shape {a}; with experts it must be (M, K) or (M, T, K), with K = {b[1]}")
    if (
        len(experts.shape) != 2
        or not broadcasts_to(picked[1:-1], experts.shape[1:])
        or experts.shape[0] != picked[0]
    ):
        wanted = f"({picked[0]}, {'T' if len(picked) == 2 else picked[1]})"
        raise ValueError(
            f"experts has shape {experts.shape}; it must be {wanted}, with choices for each row of a"
        )
    tokens, choices = map(top, experts.shape)
    # A row shares its expert with about this many, itself included, if the routing is even.
    expert_rows = 1 + round(max(tokens - 1, 0) * choices / max(b[0], 1))
    routing = Routing(
        routing.rows,
        Index.of(experts, b[0]),
        experts.shape[1],
        min(b[0], ceil_div(tokens * choices, expert_rows)),
        expert_rows,
    )
    return _Experts(a, b, experts.shape, rows is not None), routing


class _PickedRows(Frame):
    """What belongs to `a` keeps the numbers of its own rows."""

    def __init__(self, picked: tuple[int, ...], b: tuple[int, ...], source: Frame) -> None:
        super().__init__(picked, b)
        self._source = source

    def of_a(self, spec: Spec) -> Access:
        return self._source.of_a(spec)


class _Experts(Frame):
    def __init__(
        self, a: tuple[int, ...], b: tuple[int, ...], choices: tuple[int, ...], picked: bool
    ) -> None:
        super().__init__((*choices, b[1]), b[1:])
        self._weights, self._source = Frame((1, b[1]), b), Frame(a, b[1:]) if picked else None
        self._shared, self.batches = len(a) == 2, b[0]

    def of_a(self, spec: Spec) -> Access:
        if self._source:
            return self._source.of_a(spec)
        if self._shared and len(spec.shape) == 2:  # a row serves all of its choices
            (m, k), (down, across) = spec.shape, spec.strides
            spec = spec._replace(shape=(m, 1, k), strides=(down, 0, across))
        return super().of_a(spec)

    def of_b(self, spec: Spec) -> Access:
        return self._weights.of_b(spec)

    def of_bias(self, spec: Spec) -> Access:
        return self._weights.of_result(spec)

    def check_bias(self, shape: tuple[int, ...]) -> None:
        if not broadcasts_to(shape, wanted := self._weights.result_shape):
            raise ValueError(
                f"bias has shape {shape}; with experts it must broadcast to (E, 1, N) = {wanted}"
            )
