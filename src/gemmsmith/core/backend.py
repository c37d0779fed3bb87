"""What a back end implements; `operators.devices` says how one is found."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeGuard

from numpy.typing import NDArray

from .arrays import Array, Kind, Spec
from .attention import Attention, AttentionExplanation
from .kernel import Kernel
from .problem import Problem
from .quantized import Operand
from .rules import Side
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


# An operand as a plan takes it: an array, packed weights, or plain weights with their parameters.
Value = Array | Storage | Operand


class BindablePlan(Protocol):
    """How operators run any device's plan. Operands are named: "a", "b", "out" if the caller gave one, the
    problem's terms, and "given_bias", the caller's own array, of which the term may be a copy."""

    def run(self, operands: Mapping[str, Value]) -> Array | None:
        """The result; or None, with nothing done, if the plan is not for these arrays."""

    def bind(self, given: Mapping[str, Value], constants: Mapping[str, Value]) -> Callable[..., Any] | None:
        """A function of the handles of operands like those `given`; None if there can be no such function.

        It gives the caller's kind of result, or True after writing to "out". With nothing done, it gives None
        for arrays that it is not for, and for an "out" that is read-only or may overlap an input, other
        than by being the very residual or gate.
        """


class Backend(Table, Protocol):
    """A device. An argument `like` is a device array whose library and queue to use, or None."""

    def threads(self) -> int:
        """What `estimate` and `plan` receive as `threads`."""

    def revision(self) -> Hashable:
        """Changes whenever cached selections go stale: with the thread count, or with tuning results."""

    def pack(self, b: Operand, purpose: Purpose) -> Storage:
        """Snapshot `b`, which may be on the host or on this device, and may be 1-D, batched or empty."""

    def plan(self, problem: Problem, kernel: Kernel, threads: int) -> Any:
        """A `Plan`, or from a `HostBackend` a `BindablePlan`."""

    def empty(self, spec: Spec, like: Array | None) -> Array:
        """A dense array with the shape and type of `spec`."""

    def copy(self, array: Array, like: Array | None) -> Array:
        """A dense, native-order copy on this device of an array that is on the host or here."""

    def overlaps(self, first: Array, second: Array) -> bool:
        """Whether two arrays on this device may share memory."""


State = tuple[dict[str, Any], dict[str, NDArray[Any]]]  # metadata that JSON can hold, and named arrays


class HostBackend(Backend, Protocol):
    """A device that works on the caller's ndarrays in place, and plans for a class of sizes in a `Scope`."""

    @property
    def table(self) -> Table:
        """Its products' kernels, and those that serve convolutions only."""

    def classifier(self) -> Callable[..., Hashable]:
        """A function from ndarrays to the key of their class."""

    def on_openmp_threads(self, count: int) -> HostBackend:
        """The same device, on `count` threads of the OpenMP runtime that torch has loaded."""

    def plan_attention(self, attention: Attention, kind: Kind) -> Callable[..., Any]:
        """A function of the scope's ndarrays, in order, which gives None if it is not for them.

        Without an "out" among them it gives the result, as an ndarray in the memory of the library `kind`.
        """

    def explain_attention(self, attention: Attention) -> AttentionExplanation: ...

    def state_of(self, storage: Storage) -> State:
        """Packed weights as they lie, so that loading need not pack them again."""

    def restore(self, side: Side, state: State) -> Storage:
        """Adopt what `state_of` gave, perhaps on another machine. Damaged input raises ValueError."""

    def prefers(self, storage: Storage, fast_math: bool) -> bool:
        """Whether it would have packed these weights the same way."""


def is_host(backend: Backend) -> TypeGuard[HostBackend]:
    return backend.device == "cpu"


def table_of(backend: Backend) -> Table:
    return backend.table if is_host(backend) else backend
