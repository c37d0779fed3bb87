"""Planning once for a class of sizes.

A `Scope` describes one call's arrays with variables for sizes and strides. Whatever planning then asks about
them is answered for that call and recorded as a guard, which the plan checks each time that it runs. So a
plan can never run on arrays for which its planning would have gone another way.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from .sizes import Atom, Int, Operation, Size, judge, substitute, variable, variables_of

EXACT_UP_TO = 4  # each size up to this is a class of its own
# A stride that is a multiple of a power of two in this range crowds rows into few cache sets.
LEAST_ROUND_STRIDE, MOST_ROUND_STRIDE = 1 << 10, 1 << 14
CLASSED_STRIDES = 2  # the innermost axes' strides count towards an array's class, since costs depend on them

_SHORT_CONTEXT = 8192
_ANY = -(1 << 63), 1 << 63
_FAR = (1 << 20) - 64  # bytes; stands for an outer stride in estimates

Test = Literal["zero", "nonzero", "nonnegative"]
Range = tuple[int, int]


class Dimension(NamedTuple):
    """A variable that a plan reads from one of its arrays."""

    slot: str
    what: Literal["shape", "strides", "address"]
    axis: int


def size_class(size: int) -> Range:
    """The least and the greatest size that share a plan with `size`."""
    if size <= EXACT_UP_TO:
        return size, size
    top = 1 << (size - 1).bit_length()
    return top // 2 + 1, top


def context_class(size: int) -> Range:
    """As `size_class`, for a decoder's context. It grows with each token, and planning would hold one up."""
    low, high = 2, _SHORT_CONTEXT
    while high < size:
        low, high = high + 1, 8 * high
    return (low, high) if size > 1 else (size, size)


def class_tops(size: int) -> list[int]:
    """The largest size of each class from 1 up to `size`, and `size` itself."""
    tops = [*range(1, EXACT_UP_TO), *(EXACT_UP_TO << shift for shift in range(size.bit_length()))]
    return [*(top for top in tops if top < size), size]


def _typical_stride(stride: int, itemsize: int) -> int:
    """The one stride that estimates use for all of its class."""
    top = max(1 << (abs(stride) - 1).bit_length(), 2 * itemsize)
    roundness = min(stride & -stride, MOST_ROUND_STRIDE)
    if roundness < LEAST_ROUND_STRIDE:
        top -= 64 * (top >= LEAST_ROUND_STRIDE)
    elif roundness < min(top, MOST_ROUND_STRIDE):
        top -= roundness
    return top if stride > 0 else -top


class Scope:
    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}  # by slot; valid only until the plan is compiled
        self.guards: dict[tuple[Test, frozenset[Any]], Size] = {}
        self.watched: set[str] = set()  # the slots whose addresses a guard may read
        self._samples: dict[Atom, int] = {}
        self._ranges: dict[Atom, Range] = {}
        self._equal: dict[Atom, Int] = {}  # variables that a guard ties to a number or to another variable
        self._typical: dict[frozenset[Any], int] = {}

    @contextmanager
    def active(self) -> Iterator[Scope]:
        token = judge.set(self)
        try:
            yield self
        finally:
            judge.reset(token)

    def describe(
        self, slot: str, array: NDArray[Any], contexts: Container[int] = ()
    ) -> tuple[tuple[Int, ...], tuple[Int, ...]]:
        """The shape and strides of every array in the class of `array`. An axis of size one has stride 0.

        The axes in `contexts` have the wider classes of `context_class`.
        """
        self.arrays[slot] = array
        shape = [
            self._size(Dimension(slot, "shape", axis), size, axis in contexts)
            for axis, size in enumerate(array.shape)
        ]
        strides: list[Int] = [0] * array.ndim
        following = None  # the stride that would follow on from the axes within, and its value here
        long_axes = [axis for axis in reversed(range(array.ndim)) if array.shape[axis] != 1]
        for depth, axis in enumerate(long_axes):
            actual, stride = array.strides[axis], variable(Dimension(slot, "strides", axis))
            self._samples[Dimension(slot, "strides", axis)] = actual
            if actual in (0, array.itemsize):
                strides[axis] = actual
            else:
                strides[axis] = following[0] if following and following[1] == actual else stride
                if depth < CLASSED_STRIDES and isinstance(strides[axis], Size):
                    self._typical[_formula(strides[axis])] = _typical_stride(actual, array.itemsize)
            if strides[axis] is not stride:
                self._guard("zero", stride - strides[axis])
            following = strides[axis] * shape[axis], actual * array.shape[axis]
        return tuple(shape), tuple(strides)

    def address(self, slot: str) -> Size:
        """Of an array that has been described."""
        name = Dimension(slot, "address", 0)
        self._samples[name] = self.arrays[slot].ctypes.data
        self.watched.add(slot)
        return variable(name)

    def define(self, name: Atom, size: Int) -> None:
        """Give a variable of the caller's own, such as a model's open dimension, its value."""
        self._equal[name], self._samples[name] = size, self.sample(size)

    def assume(self, name: Atom, sample: int, low: int, high: int) -> Size:
        """A variable that no array backs. Whoever uses the guards must also hold it to these limits."""
        self._samples[name], self._ranges[name] = sample, (low, high)
        return variable(name)

    def _size(self, name: Dimension, actual: int, is_context: bool) -> Int:
        size, (low, high) = variable(name), (context_class if is_context else size_class)(actual)
        self._samples[name], self._ranges[name] = actual, (low, high)
        if low == high:
            self._guard("zero", size - actual)
            return actual
        self._guard("nonnegative", size - low)
        self._guard("nonnegative", high - size)
        return size

    def _guard(self, test: Test, size: Size) -> None:
        self.guards[test, _formula(size)] = size

    def sample(self, size: Int) -> int:
        """Its value in the call at hand."""
        value: int = substitute(size, self._samples.__getitem__)
        return value

    def resolve(self, size: Int) -> Int:
        """The simplest formula that the guards so far allow."""
        if isinstance(size, Size) and not variables_of(size).isdisjoint(self._equal):
            return substitute(
                size, lambda name: self.resolve(self._equal[name]) if name in self._equal else variable(name)
            )
        return size

    def bounds(self, size: Int) -> Range:
        """Limits that hold throughout the class; tight where no variable both raises and lowers the size."""
        return self._bounds(self.resolve(size))

    def typical_stride(self, stride: Int) -> int:
        """What estimates should take a stride to be. It is the same for every call in the class."""
        resolved = self.resolve(stride)
        if not isinstance(resolved, Size):
            return int(resolved)
        typical = self._typical.get(_formula(stride))
        return max(1, min(self._bounds(resolved)[1], _FAR)) if typical is None else typical

    def is_zero(self, size: Size) -> bool:
        size = self.resolve(size)
        low, high = self._bounds(size)
        if low > 0 or high < 0 or low == high:
            return low == high == 0
        if self.sample(size):
            self._guard("nonzero", size)
            return False
        self._guard("zero", size)
        self._solve(size)
        return True

    def is_negative(self, size: Size) -> bool:
        size = self.resolve(size)
        low, high = self._bounds(size)
        if high < 0 or low >= 0:
            return high < 0
        negative = self.sample(size) < 0
        self._guard("nonnegative", -1 - size if negative else size)
        return negative

    def _solve(self, zero: Size) -> None:
        """Learn x = 3 from x − 3 = 0, and x = y from x − y = 0."""
        products = [product for product in zero.terms if product]
        if any(len(product) > 1 or isinstance(product[0], Operation) for product in products):
            return
        name = products[-1][0]
        if len(products) == 1:
            self._equal[name] = self._samples[name]
        elif len(zero.terms) == len(products) == 2 and sum(zero.terms.values()) == 0:
            other = products[0][0]
            name, other = (other, name) if other not in self._ranges else (name, other)
            self._equal[name] = variable(other)

    def _bounds(self, size: Int) -> Range:
        if not isinstance(size, Size):
            return size, size
        least = most = 0
        for product, factor in size.terms.items():
            low = high = factor
            for atom in product:
                ends = (
                    self._of_operation(atom) if isinstance(atom, Operation) else self._ranges.get(atom, _ANY)
                )
                corners = low * ends[0], low * ends[1], high * ends[0], high * ends[1]
                low, high = min(corners), max(corners)
            least, most = least + low, most + high
        return least, most

    def _of_operation(self, operation: Operation) -> Range:
        if operation not in self._ranges:
            self._ranges[operation] = self._work_out(operation)
        return self._ranges[operation]

    def _work_out(self, operation: Operation) -> Range:
        left, right = self._bounds(operation.left), self._bounds(operation.right)
        if operation.name != "//":
            pick = min if operation.name == "min" else max
            return pick(left[0], right[0]), pick(left[1], right[1])
        if right[0] <= 0:
            return _ANY
        corners = [dividend // divisor for dividend in left for divisor in right]
        return min(corners), max(corners)


def _formula(size: Size) -> frozenset[Any]:
    """A key that compares without asking the scope."""
    return frozenset(size.terms.items())


def current_scope() -> Scope:
    """The active scope; outside one there are no variables, so an empty scope serves."""
    scope = judge.get()
    return scope if isinstance(scope, Scope) else Scope()


def top(size: Int) -> int:
    """The most that a size can be in the active scope's class."""
    return current_scope().bounds(size)[1] if isinstance(size, Size) else int(size)
