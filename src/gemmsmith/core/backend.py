"""What a back end implements; `operators.devices` says how one is found."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from .arrays import Array, Kind, Spec
from .kernel import Kernel
from .problem import Problem
from .quantized import Operand
from .selection import Table


class Storage(Protocol):
    """Packed weights: the data, any block parameters, and whatever else kernels need, such as column sums."""

    @property
    def layout(self) -> Hashable:
        """Not None. It reaches kernels' requirements as `Problem.layout`."""

    @property
    def nbytes(self) -> int: ...

    def unpack(self) -> Operand:
        """A host copy in the original shape and type, with `scaling` set only for block parameters."""


class Purpose(NamedTuple):
    """What is known of the weights' use when they are packed."""

    fast_math: bool = False
    kernel: Kernel | None = None  # pack for this kernel
    problem: Problem | None = None  # the usual layout cannot serve this problem, so pack for it


class Plan(Protocol):
    """A compiled way to run one `Problem`, from any thread. It reads addresses at every call."""

    def __call__(self, a: Array, b: Operand | Storage, out: Array, terms: Mapping[str, Array]) -> None:
        """Every array is on the device, `out` is not empty and overlaps no input, and K may be 0."""


class HostPlan(Protocol):
    """The CPU's plan, which can skip every step but the product, for calls too small to afford them."""

    def bind(self, b: Storage | None, terms: Mapping[str, Array], kind: Kind) -> Callable[..., Any]:
        """A function from the ndarray `a`, and `b` unless that is packed, to a new result for `kind`."""

    def bind_terms(self, terms: Mapping[str, Array], kind: Kind) -> Callable[..., Any]:
        """Likewise from `a`, `b`, `out` or None, and a bias if `terms` lacks the one that is needed."""


class Backend(Table, Protocol):
    """A device. An argument `like` is a device array whose library and queue to use, or None."""

    def threads(self) -> int:
        """What `estimate` and `plan` receive as `threads`."""

    def revision(self) -> Hashable:
        """Changes whenever cached selections go stale: with the thread count, or with tuning results."""

    def pack(self, b: Operand, purpose: Purpose) -> Storage:
        """Snapshot `b`, which may be on the host or on this device, and may be 1-D, batched or empty."""

    def plan(self, problem: Problem, kernel: Kernel, threads: int) -> Plan: ...

    def empty(self, spec: Spec, like: Array | None) -> Array:
        """A dense array with the shape and type of `spec`."""

    def copy(self, array: Array, like: Array | None) -> Array:
        """A dense, native-order copy on this device of an array that is on the host or here."""

    def overlaps(self, first: Array, second: Array) -> bool:
        """Whether two arrays on this device may share memory."""
