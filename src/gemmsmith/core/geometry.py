"""Shapes and strides, reduced to one form: batches × rows × columns, each array with its own way through."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import Spec
from .quantized import broadcasts_to

Axis = tuple[int, int]  # size, and stride in bytes
_OVERLAP_SEARCH_LIMIT = 1 << 24  # elements; past it, an `out` whose axes interleave is refused unexamined


class Walk(NamedTuple):
    """Maps a flat index to a byte offset, through axes that are listed outermost first."""

    axes: tuple[Axis, ...] = ()

    @staticmethod
    def over(axes: Iterable[Axis]) -> Walk:
        """Drop axes of size one and merge neighbours that follow on, so that dense data has one axis."""
        merged: list[Axis] = []
        for size, stride in axes:
            if size == 1:
                continue
            if merged and merged[-1][1] == size * stride:
                size *= merged.pop()[0]
            merged.append((size, stride))
        return Walk(tuple(merged))

    @property
    def stride(self) -> int:
        """The stride of the innermost axis."""
        return self.axes[-1][1] if self.axes else 0

    @property
    def varies(self) -> bool:
        return any(stride for _, stride in self.axes)

    def offsets(self) -> NDArray[np.int64]:
        """The offset of every index."""
        offsets = np.zeros(1, np.int64)
        for size, stride in self.axes:
            offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
        return offsets


class Access(NamedTuple):
    """Element (batch, row, column) lies `batch(i) + rows(j) + step · k` bytes from the array's address.

    The columns of `a` and the rows of `b` run along K. `step` is 0 where there is only one column.
    """

    batch: Walk = Walk()
    rows: Walk = Walk()
    step: int = 0


class Window(NamedTuple):
    """A convolution's filter placed over an NHWC input; each pair is (vertical, horizontal)."""

    taps: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    before: tuple[int, int]  # padding at the top and on the left
    output: tuple[int, int]
    groups: int = 1
    winograd: bool = False  # the caller allows Winograd's transform


class Frame:
    """The logical axes of a product.

    A batch axis along which `b` does not change counts as more rows, so with a 2-D `b` there is one batch.
    """

    def __init__(self, a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> None:
        for name, shape in (("a", a_shape), ("b", b_shape)):
            if not shape:
                raise ValueError(f"{name} is a scalar; a product needs at least one axis on each side")
        self._a_is_vector, self._b_is_vector = len(a_shape) == 1, len(b_shape) == 1
        *a_batch, m, self.k = (1, *a_shape) if self._a_is_vector else a_shape
        *b_batch, b_depth, self.n = (*b_shape, 1) if self._b_is_vector else b_shape
        if b_depth != self.k:
            hint = "; b is K×N, so pass a PyTorch weight as w.T" if self.n == self.k else ""
            raise ValueError(
                f"a has shape {a_shape} and b has shape {b_shape}: "
                f"K is {self.k} in a but {b_depth} in b, and they must be equal{hint}"
            )
        self.k = b_depth  # a number if b is packed, even where a's sizes are variables
        rank = max(len(a_batch), len(b_batch))
        a_batch, b_batch = ([1] * (rank - len(sizes)) + sizes for sizes in (a_batch, b_batch))
        if any(x != y and 1 not in (x, y) for x, y in zip(a_batch, b_batch, strict=True)):
            raise ValueError(
                f"a has shape {a_shape} and b has shape {b_shape}: their batch axes do not broadcast"
            )
        self._leading = (*(y if x == 1 else x for x, y in zip(a_batch, b_batch, strict=True)), m)
        self._is_batch = (*(size != 1 for size in b_batch), False)
        self.batches = math.prod(b_batch)
        self.m = math.prod(
            size for size, batch in zip(self._leading, self._is_batch, strict=True) if not batch
        )
        self.result_shape = (
            *(self._leading[:-1] if self._a_is_vector else self._leading),
            *(() if self._b_is_vector else (self.n,)),
        )

    def of_a(self, spec: Spec) -> Access:
        """The access of `a`, or of anything that broadcasts to it."""
        axes = _axes(spec) or [(1, 0)]
        return self._access(axes[:-1], axes[-1])

    def of_b(self, spec: Spec) -> Access:
        """The access of `b`, or of anything that broadcasts to it."""
        axes = [(1, 0), (1, 0), *_axes(spec), *([(1, 0)] if self._b_is_vector else [])]
        batch = self._access([*axes[2:-2], (1, 0)], (1, 0)).batch
        return Access(batch, Walk.over([axes[-2]]), axes[-1][1])

    def of_result(self, spec: Spec) -> Access:
        """The access of anything that broadcasts to the result."""
        axes = _axes(spec)
        column = axes.pop() if axes and not self._b_is_vector else (1, 0)
        return self._access([*axes, (1, 0)] if self._a_is_vector else axes, column)

    def of_bias(self, spec: Spec) -> Access:
        return self.of_result(spec)

    def check_bias(self, shape: tuple[int, ...]) -> None:
        if not broadcasts_to(shape, self.result_shape):
            raise ValueError(
                f"bias has shape {shape}, which does not broadcast to the result's {self.result_shape}"
            )

    def of_out(self, spec: Spec) -> Access:
        """The access of `out`, which may have the result's rows split or merged."""
        check_no_self_overlap(spec)
        if spec.shape == self.result_shape:
            return self.of_result(spec)
        return self.of_regrouped(spec)

    def of_regrouped(self, spec: Spec) -> Access:
        """The access of an array that has the result's rows split or merged."""
        axes = _axes(spec)
        if len(axes) >= 2 and not (self._a_is_vector or self._b_is_vector) and spec.shape[-1] == self.n:
            *axes, (_, step) = axes
            kept = min(len(axes), len(self._leading)) - 1
            given, wanted = spec.shape[kept:-1], self._leading[kept:]
            if spec.shape[:kept] == self._leading[:kept] and math.prod(given) == math.prod(wanted):
                parts = [[axis] for axis in axes[:kept]]
                if len(wanted) == 1:
                    parts.append(axes[kept:])
                else:
                    parts += [
                        [(size, axes[-1][1] * math.prod(wanted[i + 1 :]))] for i, size in enumerate(wanted)
                    ]
                return self._split_by_role(parts, step)
        raise ValueError(
            f"out has shape {spec.shape}; it must be the result's {self.result_shape}, "
            "or that with its row axis split or merged"
        )

    def _access(self, leading: Sequence[Axis], column: Axis) -> Access:
        strides = [0] * (len(self._leading) - len(leading)) + [stride for _, stride in leading]
        return self._split_by_role([[axis] for axis in zip(self._leading, strides, strict=True)], column[1])

    def _split_by_role(self, parts: Sequence[Sequence[Axis]], step: int) -> Access:
        batch: list[Axis] = []
        rows: list[Axis] = []
        for part, is_batch in zip(parts, self._is_batch, strict=True):
            (batch if is_batch else rows).extend(part)
        return Access(Walk.over(batch), Walk.over(rows), step)


def _axes(spec: Spec) -> list[Axis]:
    return [(size, 0 if size == 1 else stride) for size, stride in zip(spec.shape, spec.strides, strict=True)]


def check_no_self_overlap(out: Spec) -> None:
    if overlaps_itself(out):
        raise ValueError(f"out has strides {out.strides}, so its elements overlap; each needs its own place")


def overlaps_itself(spec: Spec) -> bool:
    if 0 in spec.shape:
        return False
    axes = sorted((abs(stride), size) for size, stride in _axes(spec) if size > 1)
    reach = spec.dtype.itemsize
    for stride, size in axes:
        if stride < reach:
            break
        reach += stride * (size - 1)
    else:
        return False
    if axes[0][0] < spec.dtype.itemsize or math.prod(spec.shape) > _OVERLAP_SEARCH_LIMIT:
        return True
    offsets = np.sort(Walk.over(_axes(spec)).offsets())
    return bool((np.diff(offsets) < spec.dtype.itemsize).any())
