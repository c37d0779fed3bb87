"""What every accelerated module does.

A module is converted by changing its class to a subclass, so its hooks and every reference to it stay. One
rule keeps it right: gemmsmith's kernels run only while everything that the original `forward` would read is
known to be as it was when they were set up. Any other call goes to the original `forward`, and is logged.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch._C import _dispatch_keys, _get_tracing_state
from torch.compiler import is_compiling

import gemmsmith as gs
from gemmsmith.torch import custom_op
from gemmsmith.torch.calls import Call, product_call
from gemmsmith.torch.modes import any_mode, is_ordinary, observer
from gemmsmith.torch.packed_weight import PackedWeight, weight_objection
from gemmsmith.torch.packing import FLOATS, Axes, Precision, pack_weight
from gemmsmith.torch.state import ABSENT, Setup, State
from gemmsmith.torch.subclasses import computes_like

Activation = tuple[Any, ...] | None  # the arguments of a `gs.Activation`

log = logging.getLogger("gemmsmith.torch")
_CALLS_KEPT = 16
_ATTRIBUTES_OF_0_1 = ("_precision", "_tied", "_prepared", "_result_dtype", "_channels_last")


class Accelerated(nn.Module):
    original: ClassVar[Any]
    axes: ClassVar[Axes]
    device_types: ClassVar[tuple[str, ...]] = ("cpu", "cuda")
    _vouched: ClassVar[list[Any]]
    """The original's `forward`, as it was when it was vouched for."""

    _gemmsmith: State
    _handle: Tensor

    def __init_subclass__(cls) -> None:
        if "original" in vars(cls):
            cls._vouched = [cls.original.forward]

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        """Why `module` has to stay as it is, whatever its weight's type and device."""
        if "forward" in vars(module) or not computes_like(type(module), cls.original):
            return f"this {type(module).__name__} may not be computed as a plain {cls.original.__name__}"
        if type(module._parameters.get("weight")) is not nn.Parameter or "bias" not in module._parameters:
            return "its weight or bias is not a plain parameter"
        return None

    @classmethod
    def weight_objection(cls, weight: Tensor) -> str | None:
        problem = weight_objection(weight, len(cls.axes), cls.device_types)
        return problem and f"its weight {problem}"

    @classmethod
    def adopt(cls, module: nn.Module, weight: PackedWeight) -> None:
        if not isinstance(module, Accelerated):
            module.__class__ = _class_for(cls, module.__class__)
        assert isinstance(module, Accelerated)
        module._gemmsmith = State(module._parameters, weight, cls.device_types)
        module._handle = custom_op.register(module)

    def forward(self, input: Tensor) -> Any:
        if self.training and torch.is_grad_enabled():
            raise RuntimeError("a model that gemmsmith has accelerated cannot be trained; call model.eval()")
        if is_compiling():
            return self._record(input)
        result = self.run(input)
        return self.original.forward(self, input) if result is None else result

    def run(self, x: Tensor, activation: Activation = None) -> Any:
        """The result; or None if the original `forward` has to compute it."""
        state, parameters, dtype = self._gemmsmith, self._parameters, None
        if type(x) is not Tensor or any_mode() or _get_tracing_state():
            if reason := self._call_objection(x):
                return self._decline(reason)
            if dtype := _autocast_dtype(x):
                x = x.to(dtype)

        setup, weight, bias = state.setup, state.weight, parameters.get("bias", ABSENT)
        if not (
            weight.plain is None
            and parameters.get("weight", ABSENT) is weight
            and setup.packed is weight.packed
            and bias is state.bias
            and (bias is None or setup.bias.holds(bias))
            and setup.settings == self._settings()
        ):
            if reason := state.update(parameters, self._settings()):
                return self._decline(reason)
            setup = state.setup

        key = _dispatch_keys(x).raw_repr(), x.dtype, activation, dtype
        call = setup.calls.get(key)
        if call is None:
            if reason := self._settings_objection() or self._input_objection(x):
                return self._decline(reason)
            if len(setup.calls) >= _CALLS_KEPT:
                setup.calls.clear()
            call = setup.calls[key] = self._new_call(setup, x, activation, dtype or state.dtype)
        if x.requires_grad and torch.is_grad_enabled():
            result = call(x.detach())
            return None if result is None else custom_op.without_gradient(x, lambda _: result)
        return call(x)

    def _call_objection(self, x: Any) -> str | None:
        state = self._gemmsmith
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

    def _new_call(self, setup: Setup, x: Tensor, activation: Activation, dtype: torch.dtype) -> Call:
        precision = self._gemmsmith.weight.precision
        options = {
            "bias": setup.bias and setup.bias.values,
            "activation": gs.Activation(*activation) if activation else None,
            "out_dtype": dtype,
            "quantize_input": precision.quantize_input,
            "fast_math": precision.fast_math,
        }
        return self._bind(setup.packed, options, x)

    def _decline(self, reason: str) -> Any:
        _warn_once(self.original.__name__, reason)

    def _record(self, x: Tensor) -> Any:
        """The layer as one operator in the compiler's graph."""
        if torch.compiler.is_exporting():
            raise RuntimeError(custom_op.cannot_record("torch.export"))
        state, parameters = self._gemmsmith, self._parameters
        layout = self._result_layout(x)
        if layout is None or "weight" not in parameters or not (state.assigned or state.owns(parameters)):
            return self.original.forward(self, x)
        shape, channels_last = layout
        return custom_op.run_layer(x, self._handle, shape, _autocast_dtype(x) or state.dtype, channels_last)

    def _settings(self) -> Any:
        """All that the original `forward` reads, other than the parameters."""
        return self.original.forward

    def _settings_objection(self) -> str | None:
        return None if [self.original.forward] == self._vouched else "its class's forward is replaced"

    def _result_layout(self, x: Tensor) -> tuple[list[int], bool] | None:
        """The result's shape, and whether it has its channels last; None if the layer does not take `x`."""
        shape = self._gemmsmith.shape
        depth, columns = shape[self.axes.index(0)], shape[self.axes.index(1)]
        return ([*x.shape[:-1], columns], False) if x.ndim and x.shape[-1] == depth else None

    def _bind(self, packed: gs.Packed, options: dict[str, Any], like: Tensor) -> Call:
        """A function for inputs of the type and device of `like`. `options` are those of `gs.Gemm`."""
        return product_call(gs.Gemm(packed, **options), like, options["out_dtype"])

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name in ("weight", "bias"):
            self._gemmsmith.note_assignment()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `.to()`, `.half()` and their kin."""
        state, weight = self._gemmsmith, self._gemmsmith.weight
        stays = self._parameters.get("weight", ABSENT) is weight and weight.convert_unopened(fn)
        try:
            super()._apply(lambda tensor: tensor if stays and tensor is weight else fn(tensor), recurse)  # type: ignore[no-untyped-call]
        finally:
            state.note_assignment()
            if not self._revert_if_unsupported():
                state.update(self._parameters, self._settings(), now=True)
        return self

    def _revert_if_unsupported(self) -> bool:
        held = self._parameters.get("weight", ABSENT)
        plain = held.plain if isinstance(held, PackedWeight) else held
        is_ours = "original" in vars(type(self))  # `parametrize` puts a class of its own on top
        if not (is_ours and isinstance(plain, nn.Parameter) and self.weight_objection(plain)):
            return False
        self._parameters["weight"] = plain
        del self._gemmsmith, self._handle
        self.__class__ = self.original
        return True

    def _load_from_state_dict(self, *arguments: Any, **named: Any) -> None:
        super()._load_from_state_dict(*arguments, **named)
        self._gemmsmith.update(self._parameters, self._settings(), now=True)

    def extra_repr(self) -> str:
        chosen, defaults = self._gemmsmith.precision._asdict(), Precision._field_defaults
        settings = [f"{name}={value}" for name, value in chosen.items() if value != defaults[name]]
        return ", ".join(filter(None, [super().extra_repr(), "gemmsmith", *settings]))

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(custom_op.cannot_record("torch.jit.script"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced, base = super().__reduce_ex__(protocol), vars(type(self)).get("_base")
        return (_new_instance, (base, self.original), *reduced[2:]) if base else reduced

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_handle": None}  # type: ignore[no-untyped-call,no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._handle = custom_op.register(self)
        if "_gemmsmith" not in state:
            precision, *_ = [vars(self).pop(name) for name in _ATTRIBUTES_OF_0_1]
            weight: Any = self._parameters["weight"]
            if not isinstance(weight, PackedWeight):
                weight = PackedWeight.following(
                    weight, pack_weight(weight, self.axes, precision), self.axes, precision
                )
            weight.precision = precision
            self.adopt(self, weight)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    enabled = x.dtype in FLOATS and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


@cache
def _warn_once(kind: str, reason: str) -> None:
    log.warning("gemmsmith leaves calls of an accelerated %s to torch while %s", kind, reason)


_classes: dict[tuple[type, type], type[Accelerated]] = {}


def _class_for(base: type[Accelerated], original: type) -> type[Accelerated]:
    if original is not base.original and (base, original) not in _classes:
        _classes[base, original] = type(
            original.__name__, (base, original), {"original": original, "_base": base}
        )
    return _classes.get((base, original), base)


def _new_instance(base: type[Accelerated], original: type) -> Accelerated:
    """For pickles, which cannot name a class that was made at run time."""
    return object.__new__(_class_for(base, original))
