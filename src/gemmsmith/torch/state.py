"""What an accelerated module has packed, and whether that still is what the module holds."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn

import gemmsmith as gs
from gemmsmith.torch.bias import Bias, is_usable_bias
from gemmsmith.torch.calls import Call
from gemmsmith.torch.packed_weight import PackedWeight, bookkeeping, weight_objection
from gemmsmith.torch.packing import pack_weight

Parameters = dict[str, Any]  # a module's `_parameters`

ABSENT: Any = object()


class Setup:
    """One state of the parameters and settings, with a call for each kind of input."""

    def __init__(self, packed: Any = None, bias: Any = None, settings: Any = None) -> None:
        self.packed: gs.Packed = packed
        self.bias: Bias = bias
        self.settings = settings
        self.calls: dict[Hashable, Call] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Setup, ()


class State:
    weight: PackedWeight
    """The module's `weight` is this or, while others refer to that, its plain parameter."""
    bias: torch.Tensor | None
    assigned: bool
    """A parameter has been assigned since. Those that `functional_call` lends are not assigned."""
    setup: Setup
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    """These three describe the weight in a form that the compiler can read."""

    def __init__(self, parameters: Parameters, weight: PackedWeight, device_types: Sequence[str]) -> None:
        """If `weight` does not follow the module's parameter, it replaces it."""
        self.precision, self.device_types = weight.precision, device_types
        self._take(parameters, weight)

    def note_assignment(self) -> None:
        self.assigned, self.setup = True, Setup()

    def update(self, parameters: Parameters, settings: Any, now: bool = False) -> str | None:
        """Follow any change to the parameters and settings; or else say why the kernels cannot run."""
        if self.assigned and (reason := self._take_assigned(parameters)):
            return reason
        if not self.owns(parameters):
            return "its weight or bias is computed or lent, as by pruning, parametrize or functional_call"
        weight, bias, setup = self.weight, self.bias, self.setup
        if weight.plain is not None:
            if weight.trainable and torch.is_grad_enabled() and not now:
                return "its weight requires gradients"
            if not weight.refresh(self.device_types, now=now):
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
            if bias is not None and not is_usable_bias(bias, weight.packed.shape[-1], weight.device):
                return "its bias is not a plain parameter with a float for each output"
            copied = None if bias is None else Bias(bias, self.precision.rounds)
        self.setup = Setup(weight.packed, copied, _snapshot(settings))
        return None

    def owns(self, parameters: Parameters) -> bool:
        held = parameters.get("weight")
        known = held is not None and (held is self.weight or held is self.weight.plain)
        return known and parameters.get("bias", ABSENT) is self.bias

    def _take(self, parameters: Parameters, weight: PackedWeight) -> None:
        self.weight, self.bias, self.assigned, self.setup = weight, parameters.get("bias"), False, Setup()
        self._let_go(parameters, weight.settle)
        self._describe()

    def _take_assigned(self, parameters: Parameters) -> str | None:
        weight, axes = parameters.get("weight"), self.weight.axes
        if type(weight) is PackedWeight:
            if weight.axes != axes:
                return "its weight was packed for another kind of layer"
            self.weight = weight
        elif type(weight) is not nn.Parameter:
            return "its weight is not a plain parameter"
        elif weight is not self.weight.plain:
            with bookkeeping():
                if problem := weight_objection(weight, len(axes), self.device_types):
                    return f"its weight {problem}"
                try:
                    packed = pack_weight(weight, axes, self.precision)
                except (TypeError, ValueError) as error:
                    return f"its weight cannot be packed ({error})"
                weight = PackedWeight.following(weight, packed, axes, self.precision)
                self._take(parameters, weight)
        self.bias, self.assigned, self.setup = parameters.get("bias"), False, Setup()
        return None

    def _let_go(self, parameters: Parameters, release: Callable[[], None]) -> None:
        """Drop the module's reference to the plain parameter for `release`; put it back if it lives on."""
        weight = self.weight
        with bookkeeping():
            was_plain = parameters["weight"] is not weight
            parameters["weight"] = weight
            release()
            if was_plain and weight.plain is not None:
                parameters["weight"] = weight.plain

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
