"""What an accelerated module has packed, and whether that still is what the module holds."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

import gemmsmith as gs
from gemmsmith.core import fork
from gemmsmith.torch.bias import Bias, is_usable_bias
from gemmsmith.torch.calls import Call
from gemmsmith.torch.packed_weight import PackedWeight, bookkeeping, weight_objection
from gemmsmith.torch.packing import Axes, pack_weight

Parameters = dict[str, Any]  # a module's `_parameters`

ABSENT: Any = object()


class Slot(NamedTuple):
    """A weight that a module holds."""

    name: str
    bias: str | None
    """The name of the parameter that is added to its products."""
    axes: Axes
    device_types: tuple[str, ...]


class Setup:
    """One state of the parameters and settings, with a call for each kind of input."""

    def __init__(self, packed: Any = None, bias: Any = None, settings: Any = None) -> None:
        self.packed: gs.Packed = packed
        self.bias: Bias = bias
        self.settings = settings
        self.vouched = False  # the module has been found to have no objection to `settings`
        self.calls: dict[Hashable, Call] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Setup, ()


class State:
    weight: PackedWeight
    """The module's `weight` is this or, while others refer to that, its plain parameter."""
    bias: torch.Tensor | None
    assigned: tuple[Any, Any] | None
    """The weight and bias after an assignment, until they are taken. `functional_call` assigns nothing."""
    setup: Setup
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    """These three describe the weight in a form that the compiler can read."""

    def __init__(self, parameters: Parameters, weight: PackedWeight, slot: Slot) -> None:
        """If `weight` does not follow the module's parameter, it replaces it."""
        self.precision, self.slot = weight.precision, slot
        self._take(parameters, weight)

    def note_assignment(self, parameters: Parameters) -> None:
        self.assigned, self.setup = (parameters.get(self.slot.name), self._bias_in(parameters)), Setup()

    def follow_swap(self) -> None:
        """`torch.utils.swap_tensors` turns our weight into a plain parameter in place, class and all."""
        if type(self.weight) is not PackedWeight:
            swapped: Any = self.weight
            self.weight, self.setup = PackedWeight.pending(swapped, self.slot.axes, self.precision), Setup()

    def update(self, parameters: Parameters, settings: Any, now: bool = False) -> str | None:
        """Follow any change to the parameters and settings; or else say why the kernels cannot run."""
        self.follow_swap()
        if self.assigned or not self.owns(parameters):
            with fork.lock:  # another thread may be in the middle of `_let_go`
                if not self.owns(parameters):
                    return (
                        "its parameters are computed or lent, as by pruning, parametrize or functional_call"
                    )
                if self.assigned and (reason := self._take_assigned(parameters)):
                    return reason
        weight, bias, setup = self.weight, self.bias, self.setup
        if weight.plain is not None:
            if weight.trainable and torch.is_grad_enabled() and not now:
                return "its weight requires gradients"
            if not weight.refresh(self.slot.device_types, now=now):
                return f"its weight {weight.problem}"
            if now or weight.is_idle():
                self._let_go(parameters, weight.release)
        if (
            setup.packed is weight.packed
            and setup.settings == settings
            and (bias is None or setup.bias.holds(bias))
        ):
            return None
        with bookkeeping():
            self._describe()
            if bias is not None and not is_usable_bias(
                bias, (*weight.packed.shape[:-2], weight.packed.shape[-1]), weight.device
            ):
                return "its bias is not a plain parameter with a float for each output"
            copied = None if bias is None else Bias(bias, self.precision.rounds)
        self.setup = Setup(weight.packed, copied, _snapshot(settings))
        return None

    def options(self, dtype: torch.dtype) -> dict[str, Any]:
        """For a `gs.Gemm` of the current setup."""
        precision, bias = self.weight.precision, None if self.bias is None else self.setup.bias.values
        return {
            "bias": bias if bias is None or bias.ndim == 1 else bias[:, None],
            "out_dtype": dtype,
            "quantize_input": precision.quantize_input,
            "fast_math": precision.fast_math,
        }

    def owns(self, parameters: Parameters) -> bool:
        """Whether the module's parameters are the ones that it was last given."""
        held, bias = parameters.get(self.slot.name), self._bias_in(parameters)
        if held is None or bias is ABSENT:
            return False
        if self.assigned is not None:
            return held is self.assigned[0] and bias is self.assigned[1]
        return (held is self.weight or held is self.weight.plain) and bias is self.bias

    def _bias_in(self, parameters: Parameters) -> Any:
        return None if self.slot.bias is None else parameters.get(self.slot.bias, ABSENT)

    def _take(self, parameters: Parameters, weight: PackedWeight) -> None:
        self.weight, self.bias, self.assigned, self.setup = weight, self._bias_in(parameters), None, Setup()
        self._let_go(parameters, weight.settle)
        self._describe()

    def _take_assigned(self, parameters: Parameters) -> str | None:
        weight, axes = parameters.get(self.slot.name), self.slot.axes
        if type(weight) is PackedWeight:
            if weight.axes != axes:
                return "its weight was packed for another kind of layer"
            self.weight = weight
        elif type(weight) is not nn.Parameter:
            return "its weight is not a plain parameter"
        elif weight is not self.weight.plain:
            with bookkeeping():
                if problem := weight_objection(weight, len(axes), self.slot.device_types):
                    return f"its weight {problem}"
                try:
                    packed = pack_weight(weight, axes, self.precision)
                except (TypeError, ValueError) as error:
                    return f"its weight cannot be packed ({error})"
                weight = PackedWeight.following(weight, packed, axes, self.precision)
                self._take(parameters, weight)
        self.bias, self.assigned, self.setup = self._bias_in(parameters), None, Setup()
        return None

    def _let_go(self, parameters: Parameters, release: Callable[[], None]) -> None:
        """Drop the module's reference to the plain parameter for `release`; put it back if it lives on."""
        weight = self.weight
        with bookkeeping():
            was_plain = parameters[self.slot.name] is not weight
            parameters[self.slot.name] = weight
            release()
            if was_plain and weight.plain is not None:
                parameters[self.slot.name] = weight.plain

    def _describe(self) -> None:
        with bookkeeping():
            weight = self.weight
            self.shape, self.dtype, self.channels_last = (
                tuple(weight.shape),
                weight.dtype,
                has_channels_last(weight),
            )


def _snapshot(settings: Any) -> Any:
    """Settings may be lists, which change in place."""
    return type(settings)(map(_snapshot, settings)) if type(settings) in (tuple, list) else settings


def has_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()
