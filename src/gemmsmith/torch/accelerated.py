"""A layer with one weight and a bias: each call runs on gemmsmith's kernels, or goes to the original."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._C import _dispatch_keys, _get_tracing_state
from torch.compiler import is_compiling

import gemmsmith as gs
from gemmsmith.torch import custom_op
from gemmsmith.torch.calls import Call, product_call
from gemmsmith.torch.modes import any_mode, is_exporting, is_ordinary, observer
from gemmsmith.torch.packed_module import PackedModule
from gemmsmith.torch.packed_weight import PackedWeight
from gemmsmith.torch.packing import FLOATS, Axes, pack_weight
from gemmsmith.torch.state import ABSENT, Setup, Slot, State
from gemmsmith.torch.subclasses import computes_like

Activation = tuple[Any, ...] | None  # the arguments of a `gs.Activation`

_CALLS_KEPT = 16
_ATTRIBUTES_OF_0_1 = ("_precision", "_tied", "_prepared", "_result_dtype", "_channels_last")


class Accelerated(PackedModule):
    axes: ClassVar[Axes]
    device_types: ClassVar[tuple[str, ...]] = ("cpu", "cuda")

    _gemmsmith: State
    """The one entry of `_states`."""

    @classmethod
    def slots(cls, module: nn.Module) -> list[Slot]:
        return [Slot("weight", "bias", cls.axes, cls.device_types)]

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        if "forward" in vars(module) or not computes_like(type(module), cls.original):
            return f"this {type(module).__name__} may not be computed as a plain {cls.original.__name__}"
        if type(module._parameters.get("weight")) is not nn.Parameter or "bias" not in module._parameters:
            return "its weight or bias is not a plain parameter"
        return None

    def _take_weights(self, weights: Mapping[str, PackedWeight]) -> None:
        super()._take_weights(weights)
        self._gemmsmith = self._states["weight"]

    def forward(self, input: Tensor) -> Any:
        if self.training:
            self._refuse_training()
        if is_compiling():
            return self._record(input)
        result = self.run(input)
        return self.original.forward(self, input) if result is None else result

    def run(self, x: Tensor, activation: Activation = None) -> Any:
        """The result; or None if the original `forward` has to compute it."""
        state, dtype = self._gemmsmith, None
        if type(x) is not Tensor or any_mode() or _get_tracing_state():
            if reason := self._call_objection(x):
                return self._decline(reason)
            if dtype := _autocast_dtype(x):
                x = x.to(dtype)

        if reason := self._follow():
            return self._decline(reason)
        setup = state.setup
        key = _dispatch_keys(x).raw_repr(), x.dtype, activation, dtype
        call = setup.calls.get(key)
        if call is None:
            if reason := self._settings_objection() or self._input_objection(x):
                return self._decline(reason)
            if len(setup.calls) >= _CALLS_KEPT:
                setup.calls.clear()
            options = state.options(dtype or state.dtype)
            options["activation"] = gs.Activation(*activation) if activation else None
            call = setup.calls[key] = self._bind(setup.packed, options, x)
        if x.requires_grad and torch.is_grad_enabled():
            result = call(x.detach())
            return None if result is None else custom_op.without_gradient(x, lambda _: result)
        return call(x)

    def _follow(self) -> str | None:
        """As `State.update`, but quick if nothing has changed."""
        state, parameters = self._gemmsmith, self._parameters
        setup, weight, bias = state.setup, state.weight, parameters.get("bias", ABSENT)
        if (
            type(weight) is PackedWeight
            and weight.plain is None
            and parameters.get("weight", ABSENT) is weight
            and setup.packed is weight.packed
            and bias is state.bias
            and (bias is None or setup.bias.holds(bias))
            and setup.settings == self._settings()
        ):
            return None
        return state.update(parameters, self._settings())

    def current_setup(self) -> Setup | None:
        """For a compiled graph, which multiplies by the weights itself; None if the kernels cannot run."""
        if self._follow():
            return None
        setup = self._gemmsmith.setup
        setup.vouched = setup.vouched or not self._settings_objection()
        return setup if setup.vouched else None

    def _call_objection(self, x: Any) -> str | None:
        state = self._gemmsmith
        state.follow_swap()
        if _get_tracing_state():
            raise RuntimeError(custom_op.cannot_record("torch.jit.trace"))
        if type(x) not in (Tensor, nn.Parameter):
            if isinstance(x, Tensor) and self._parameters.get("weight", ABSENT) is state.weight:
                self._parameters["weight"] = state.weight.open()  # its class may not know ours
            return f"the input is a {type(x).__name__}"
        if reason := observer():
            return f"the call is under {reason}"
        if _autocast_dtype(x) not in (None, state.weight.dtype) and not state.precision.weights:
            return "autocast rounds the weight to another type"
        return None

    def _input_objection(self, x: Tensor) -> str | None:
        if x.dtype in FLOATS and x.device.type == self._gemmsmith.weight.device.type and is_ordinary(x):
            return None
        return "the input is not a dense float tensor on the weight's device"

    def _record(self, x: Tensor) -> Any:
        """The layer as one operator in the compiler's graph."""
        if is_exporting():
            raise RuntimeError(custom_op.cannot_record("torch.export"))
        state, parameters = self._gemmsmith, self._parameters
        layout = self._result_layout(x)
        if layout is None or not state.owns(parameters):
            return self.original.forward(self, x)
        shape, channels_last = layout
        return custom_op.run_layer(x, self._handle, shape, _autocast_dtype(x) or state.dtype, channels_last)

    def _result_layout(self, x: Tensor) -> tuple[list[int], bool] | None:
        """The result's shape, and whether it has its channels last; None if the layer does not take `x`."""
        shape = self._gemmsmith.shape
        depth, columns = shape[self.axes.index(0)], shape[self.axes.index(1)]
        return ([*x.shape[:-1], columns], False) if x.ndim and x.shape[-1] == depth else None

    def _bind(self, packed: gs.Packed, options: dict[str, Any], like: Tensor) -> Call:
        """A function for inputs of the type and device of `like`. `options` are those of `gs.Gemm`."""
        return product_call(gs.Gemm(packed, **options), like, options["out_dtype"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_gemmsmith" not in state:
            precision, *_ = [vars(self).pop(name) for name in _ATTRIBUTES_OF_0_1]
            weight: Any = self._parameters["weight"]
            if not isinstance(weight, PackedWeight):
                weight = PackedWeight.following(
                    weight, pack_weight(weight, self.axes, precision), self.axes, precision
                )
            weight.precision = precision
            self._take_weights({"weight": weight})


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    enabled = x.dtype in FLOATS and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None
