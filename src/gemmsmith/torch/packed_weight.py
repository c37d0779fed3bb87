"""A weight and its packed form, kept in step.

While nothing else refers to a weight it exists only packed, and a `PackedWeight` stands for it. Any use of
its values unpacks a plain parameter, on which torch then does what it always does. That parameter is watched,
packed again when it changes, and freed once nothing refers to it.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import gemmsmith as gs
from gemmsmith.core import fork
from gemmsmith.torch.packing import FLOATS, Axes, Precision, Rows, checksum, pack_weight, unpack_weight
from gemmsmith.torch.watching import Watch, is_aliased, layout_of, obstacle

# Attributes and methods that involve neither the values nor the memory.
_METADATA = frozenset(
    {
        *("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "names", "_base", "_version"),
        *("requires_grad", "grad", "_grad", "grad_fn", "retains_grad", "output_nr", "_backward_hooks"),
        *("__len__", "size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset"),
        *("element_size", "get_device", "has_names", "_is_view", "_has_compatible_shallow_copy_type"),
    }
)
_MEMORY_QUERIES = frozenset({"is_set_to", "is_shared", "is_pinned", "is_nonzero"})  # unlike the other `is_…`
_PASSING_READS = 2  # such as for statistics; after more, the plain parameter is worth keeping between reads
CHANGES_FOLLOWED = 4  # in consecutive calls; after more, packing costs more than it saves
_LONGEST_WAIT = 256  # calls


@contextmanager
def bookkeeping() -> Iterator[None]:
    """One thread at a time, and unseen by any mode or transform that the caller is under."""
    with (
        fork.lock,
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        yield


def weight_objection(weight: torch.Tensor, ndim: int, device_types: Sequence[str]) -> str | None:
    """Why `weight` cannot be packed."""
    if (
        weight.dtype not in FLOATS
        or weight.layout is not torch.strided
        or weight.is_nested
        or weight.is_neg()
    ):
        return f"is not a dense float32, float16 or bfloat16 tensor ({weight.dtype})"
    if weight.device.type not in device_types:
        return f"is on the device {weight.device}"
    if weight.ndim != ndim or not weight.numel() or not weight.untyped_storage().nbytes():
        return f"is empty, or does not have {ndim} axes"
    return None


class PackedWeight(torch.Tensor):
    """Has the shape, type and device of a weight but no storage, and hands every use on to `plain`."""

    packed: gs.Packed
    axes: Axes
    precision = Precision()
    plain: nn.Parameter | None = None
    """While there is one, it is the truth, and `packed` may be stale until `refresh`."""
    problem: str | None = None
    """Why `packed` cannot be used at present."""

    rows: Rows | None = None
    """The same values as `packed`, for an embedding to look up."""
    trainable = False
    """The caller has asked for this weight's gradient."""

    _is_param = True
    _watch: Watch | None = None
    _contents: tuple[object, ...] | None = None  # of `plain`, when it last agreed with `packed`
    _unpackings = 0
    _idle = 0  # calls since `plain` was last used
    _changes = 0  # calls in a row that found `plain` changed, or could not watch it
    _wait = 0  # calls to go before the next try

    def __new__(
        cls,
        packed: gs.Packed,
        axes: Axes,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        with bookkeeping():
            weight: Self = cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        weight.packed, weight.axes = packed, axes
        return weight

    @classmethod
    def like(cls, model: torch.Tensor, packed: gs.Packed, axes: Axes, precision: Precision) -> Self:
        strides = torch.empty_like(model, device="meta").stride()
        weight = cls(packed, axes, model.shape, strides, model.dtype, torch.device(packed.device))
        weight.precision = precision
        return weight

    @classmethod
    def following(cls, plain: nn.Parameter, packed: gs.Packed, axes: Axes, precision: Precision) -> Self:
        """Stand for `plain`, which `packed` was just made from; then `settle`."""
        with bookkeeping():
            weight = cls.like(plain, packed, axes, precision)
            weight.plain = plain
            weight.problem = obstacle(plain, allow_views=True, allow_copy=precision.rounds)
        return weight

    @classmethod
    def pending(cls, plain: nn.Parameter, axes: Axes, precision: Precision) -> Self:
        """Stand for `plain`, which `refresh` has yet to pack."""
        nothing: Any = None
        weight = cls(nothing, axes, plain.shape, plain.stride(), plain.dtype, plain.device)
        weight.plain, weight.precision = plain, precision
        return weight

    def settle(self) -> None:
        """Once the module has let go: free the plain parameter, or else start to watch it."""
        with bookkeeping():
            if self.plain is not None and self.problem is None:
                self._release()
            if self.plain is not None:
                self._contents = _contents_of(self.plain)
                self._watch = None if self.problem else Watch(self.plain)

    def unpack(self) -> torch.Tensor:
        """A plain copy; of the rounded values, if the weights were quantised."""
        with bookkeeping():
            if self.plain is not None:
                return self.plain.detach().clone()
            return unpack_weight(self.packed, self.axes, self)

    def open(self) -> nn.Parameter:
        """The plain parameter, which is unpacked if there is none."""
        with fork.lock:
            self._idle = 0
            if self.plain is None:
                with bookkeeping():
                    plain = nn.Parameter(self.unpack(), requires_grad=False)
                    self._contents, self._watch = _contents_of(plain), Watch(plain)
                    self.plain, self.problem = plain, None
                    self._unpackings += 1
            return self.plain

    def refresh(self, device_types: Sequence[str], *, now: bool = False) -> bool:
        """Before a product: bring `packed` up to date with `plain`, or else say why not in `problem`."""
        plain, watch = self.plain, self._watch
        if plain is None or (watch is not None and watch.holds(plain)):
            self._changes = 0
            return True
        if self._wait and not now:
            self._wait -= 1
            return False
        with bookkeeping():
            self._watch, self._changes = None, 0 if now else self._changes + 1
            if self._changes > CHANGES_FOLLOWED and watch is not None:
                self.problem = "changes, or has its address taken, at every call"
            else:
                self.problem = self._repack(plain, device_types, first=watch is None and self.problem is None)
            if self.problem:
                self._wait = min(1 << min(self._changes, 16) >> 1, _LONGEST_WAIT)
        return self.problem is None

    def _repack(self, plain: nn.Parameter, device_types: Sequence[str], first: bool) -> str | None:
        rounds = self.precision.rounds
        problem = weight_objection(plain, len(self.axes), device_types)
        if problem := problem or obstacle(plain, allow_views=first or rounds, allow_copy=rounds):
            return problem
        contents, watch = _contents_of(plain), Watch(plain)
        # Taking an address ends a watch too, and rounded weights should not be rounded again for that.
        if contents != self._contents:
            try:
                packed = pack_weight(plain, self.axes, self.precision)
            except (TypeError, ValueError) as error:
                return f"cannot be packed ({error})"
            self.packed, self.rows, self._contents = packed, None, contents
            self.data = PackedWeight.like(plain, packed, self.axes, self.precision)
        self._watch, self._wait = watch, 0
        return None

    def convert_unopened(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        """Apply `fn` without unpacking, if it changes nothing, or only a quantised weight's type."""
        if self.plain is not None:
            return False
        order = sorted(range(self.ndim), key=self.stride, reverse=True)
        probe = torch.empty_permuted([2] * self.ndim, order, dtype=self.dtype, device=self.device).fill_(1)
        result = fn(probe)
        shared = probe.is_cpu and probe.untyped_storage().is_shared()
        if shared or (result.device, result.stride()) != (probe.device, probe.stride()):
            return False
        if result.dtype != probe.dtype and result.dtype in FLOATS and self.precision.is_integer:
            with bookkeeping():
                self.data = PackedWeight(
                    self.packed, self.axes, self.shape, self.stride(), result.dtype, self.device
                )
            return True
        return result is probe

    def is_idle(self) -> bool:
        """Count a call; whether to try `release`. A weight that keeps being read is kept for longer."""
        self._idle = idle = self._idle + 1
        return idle & (idle - 1) == 0 and idle >> max(self._unpackings - _PASSING_READS, 0) > 0

    def release(self) -> None:
        """Free the plain parameter, if it is unchanged and nothing else can reach it."""
        with bookkeeping():
            if self.plain is not None and self._watch is not None and self._watch.holds(self.plain):
                self._release()

    def _release(self) -> None:
        assert self.plain is not None
        if not (
            self.trainable or is_aliased(self.plain) or (self._unpackings and self.plain.grad is not None)
        ):
            survivor = weakref.ref(self.plain)
            self.plain = None
            self.plain = survivor()

    def _alias(self) -> "PackedWeight":
        plain = nn.Parameter(self.open().detach(), requires_grad=False)
        alias = PackedWeight.like(plain, self.packed, self.axes, self.precision)
        alias.plain, alias._contents = plain, self._contents
        return alias

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        with bookkeeping():
            arguments = self.packed, self.axes, tuple(self.shape), self.stride(), self.dtype, self.device
        state = {
            "precision": self.precision,
            "plain": self.plain,
            "rows": self.rows,
            "_contents": self._contents,
        }
        return PackedWeight, arguments, state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        _, arguments, state = self.__reduce_ex__(None)
        twin = PackedWeight(*arguments)
        twin.__setstate__(state | {"plain": copy.deepcopy(self.plain, memo)})
        return twin

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        subject = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]
        first = args[0] if args else None
        if name == "__hash__" or (name == "__set__" and first is args[1]):
            return id(first) if name == "__hash__" else None
        if isinstance(first, cls):
            is_metadata = subject in _METADATA or (subject[:3] == "is_" and subject not in _MEMORY_QUERIES)
            if subject.startswith("requires_grad") and name != "__get__":
                with torch._C.DisableTorchFunctionSubclass():
                    func(*args, **kwargs)
                    first.trainable = first.requires_grad
                is_metadata = not first.trainable
            elif name == "__set__" and args[1] is not None:
                is_metadata = False
            if is_metadata:
                plain = first.plain
                with torch._C.DisableTorchFunctionSubclass():
                    result = func(first if plain is None else plain, *args[1:], **kwargs)
                return first if plain is not None and result is plain else result
            if name == "detach" and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
                return first._alias()  # `nn.Parameter(weight)` insists on the same class
        return _on_plain(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _on_plain(func, args, kwargs or {})


def _contents_of(plain: torch.Tensor) -> tuple[object, ...]:
    return *layout_of(plain), plain.device, checksum(plain)


def _opened(value: Any, weights: list[PackedWeight]) -> Any:
    if type(value) is PackedWeight:
        weights.append(value)
        return value.open()
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        parts = [_opened(part, weights) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if type(value) is dict:
        return {name: _opened(part, weights) for name, part in value.items()}
    return value


def _on_plain(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():  # it cannot trace the unpacking, so the graph breaks here
        return _untraced(func, args, kwargs)
    return _call_on_plain(func, args, kwargs)


def _call_on_plain(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    weights: list[PackedWeight] = []
    result = func(*_opened(tuple(args), weights), **_opened(kwargs, weights))
    for weight in weights:
        if result is weight.plain:
            result = weight
        if weight._unpackings <= _PASSING_READS:
            weight.release()
    return result


# The public form would import Dynamo at once.
_untraced: Any = torch._disable_dynamo(_call_on_plain)  # type: ignore[attr-defined]
