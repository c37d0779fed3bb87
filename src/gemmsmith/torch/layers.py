"""The accelerated modules.

A module is converted by changing its class to a subclass, so its hooks and every reference to it stay.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import nn

import gemmsmith as gs
from gemmsmith.core.arrays import as_array
from gemmsmith.core.quantized import BLOCK_UNIT
from gemmsmith.operators.window import Convolution
from gemmsmith.torch import custom_op
from gemmsmith.torch.packed_weight import PackedWeight
from gemmsmith.torch.threads import run_on_torch_threads

Operator = gs.Gemm | gs.Conv2d

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_OWN_ATTRIBUTES = ("_precision", "_tied", "_prepared", "_handle", "_result_dtype", "_channels_last")


class Precision(NamedTuple):
    weights: str | None = None
    quantize_input: str | None = None


class _Prepared(NamedTuple):
    """What was built from a module's parameters, and how to tell that they have changed since."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    stamps: list[tuple[torch.Tensor, int, int]]
    """The version and address of each parameter that can be written to."""
    packed: gs.Packed
    operators: dict[gs.Activation | None, Operator]


def is_recording() -> bool:
    """Whether the compiler or the tracer is building a graph."""
    return torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None


class Accelerated(nn.Module):
    original: ClassVar[type[nn.Module]]
    axes: ClassVar[tuple[int, ...]]
    """The permutation that turns the weight as gemmsmith takes it into the weight as the module holds it."""
    device_types: ClassVar[tuple[str, ...]] = ("cpu", "cuda")

    _precision: Precision
    _tied: bool
    """Another module uses the same weight, which therefore stays."""
    _prepared: _Prepared | None
    _handle: torch.Tensor
    _result_dtype: torch.dtype
    _channels_last: bool

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        """Why `module` has to stay as it is."""
        if isinstance(module, Accelerated):
            return "it is accelerated already"
        if type(module) is not cls.original or "forward" in vars(module):
            return f"this {type(module).__name__} may not be computed as a plain {cls.original.__name__}"
        if type(module._parameters.get("weight")) is not nn.Parameter or "bias" not in module._parameters:
            return "its weight or bias is not a plain parameter"
        return cls._weight_objection(module.get_parameter("weight"))

    @classmethod
    def _weight_objection(cls, weight: torch.Tensor) -> str | None:
        if weight.dtype not in _FLOATS or weight.layout is not torch.strided or not weight.numel():
            return f"its weight is not a dense float32, float16 or bfloat16 tensor ({weight.dtype})"
        return None if weight.device.type in cls.device_types else f"it is on the device {weight.device}"

    @classmethod
    def pack(cls, module: nn.Module, precision: Precision) -> gs.Packed:
        weight = module.get_parameter("weight").detach()
        b: Any = weight.permute([cls.axes.index(axis) for axis in range(weight.ndim)]).flatten(0, -2)
        if precision.weights == "bfloat16":
            b = b.to(torch.bfloat16)
        elif precision.weights == "int8":
            b = gs.quantize(as_array(b, "weight").numpy(), "int8", per="column")
        elif precision.weights:
            b = gs.quantize(as_array(b, "weight").numpy(), precision.weights, block=BLOCK_UNIT)
        return gs.pack(b, device=str(weight.device))

    @classmethod
    def adopt(cls, module: nn.Module, precision: Precision, packed: gs.Packed, tied: bool) -> None:
        module.__class__ = cls
        assert isinstance(module, cls)
        module._precision, module._tied, module._handle = precision, tied, custom_op.register(module)
        module._hold(packed)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.training and torch.is_grad_enabled():
            raise RuntimeError("an accelerated model cannot be trained; call model.eval()")
        if is_recording():
            if not torch.compiler.is_compiling():
                raise RuntimeError("torch.jit.trace cannot record an accelerated model; use torch.compile")
            shape, channels_last = self._result_layout(input)
            result: torch.Tensor = custom_op.run_layer(
                input, self._handle, shape, self._result_dtype, channels_last
            )
            return result
        return self.run(input)

    def run(self, x: torch.Tensor, activation: gs.Activation | None = None) -> torch.Tensor:
        prepared = self._current()
        operator = prepared.operators.get(activation)
        if operator is None:
            operator = prepared.operators[activation] = self._operator(prepared, activation)
        if x.requires_grad and torch.is_grad_enabled():
            guarded: Callable[..., torch.Tensor] = custom_op.WithoutGradient.apply
            return guarded(x, partial(self._call, operator))
        return self._call(operator, x)

    def extra_repr(self) -> str:
        settings = [f"{name}={value}" for name, value in self._precision._asdict().items() if value]
        return ", ".join(filter(None, [super().extra_repr(), "gemmsmith", *settings]))

    def _operator(self, prepared: _Prepared, activation: gs.Activation | None) -> Operator:
        return gs.Gemm(
            prepared.packed,
            bias=prepared.bias,
            activation=activation,
            out_dtype=self._result_dtype,
            quantize_input=self._precision.quantize_input,
        )

    def _call(self, operator: Operator, x: torch.Tensor) -> torch.Tensor:
        return run_on_torch_threads(operator, x)

    def _result_layout(self, x: torch.Tensor) -> tuple[list[int], bool]:
        """The result's shape, and whether it has its channels last."""
        raise NotImplementedError

    def _current(self) -> _Prepared:
        prepared, parameters = self._prepared, self._parameters
        if prepared and parameters["weight"] is prepared.weight and parameters["bias"] is prepared.bias:
            for tensor, version, address in prepared.stamps:
                if tensor._version != version or tensor.data_ptr() != address:
                    break
            else:
                return prepared
        weight = parameters["weight"]
        if isinstance(weight, PackedWeight):
            return self._hold(weight.packed)
        # A weight that was assigned later may be tied to anything.
        self._tied = True
        return self._hold(self.pack(self, self._precision))

    def _hold(self, packed: gs.Packed) -> _Prepared:
        weight, bias = self.get_parameter("weight"), self._parameters["bias"]
        if not self._tied and not isinstance(weight, PackedWeight):
            strides = torch.empty_like(weight, device="meta").stride()
            stand_in = PackedWeight(packed, self.axes, weight.shape, strides, weight.dtype, weight.device)
            weight = self._parameters["weight"] = stand_in  # type: ignore[assignment]
        self._result_dtype = weight.dtype
        self._channels_last = _has_channels_last(weight)
        # Tensors made in inference mode keep no version.
        watched = [each for each in (weight, bias) if type(each) is nn.Parameter and not each.is_inference()]
        stamps = [(tensor, tensor._version, tensor.data_ptr()) for tensor in watched]
        self._prepared = _Prepared(weight, bias, stamps, packed, {})  # type: ignore[arg-type]
        return self._prepared

    def _unpack(self) -> None:
        weight = self._parameters["weight"]
        if isinstance(weight, PackedWeight):
            self._parameters["weight"] = nn.Parameter(weight.unpack(), requires_grad=False)

    def _repack(self) -> None:
        """Pack the plain weight that the module now holds, or else become the original module again."""
        if self._weight_objection(self.get_parameter("weight")):
            for name in _OWN_ATTRIBUTES:
                delattr(self, name)
            self.__class__ = self.original  # type: ignore[assignment]
        else:
            self._hold(self.pack(self, self._precision))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `.to()`, `.half()` and their kin."""
        weight = self.get_parameter("weight")
        memory_format = torch.channels_last if self._channels_last else torch.contiguous_format
        probe = torch.empty(
            [2] * weight.ndim, dtype=self._result_dtype, device=weight.device, memory_format=memory_format
        )
        if fn(probe) is probe and not self._tied:
            return self
        self._unpack()
        try:
            self.original._apply(self, fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._repack()
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *others: Any, **named: Any
    ) -> None:
        has_weight = f"{prefix}weight" in state_dict
        if has_weight:
            self._unpack()
        self._prepared = None
        super()._load_from_state_dict(state_dict, prefix, *others, **named)
        if has_weight:
            self._repack()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prepared": None, "_handle": None}  # type: ignore[no-untyped-call,no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._handle = custom_op.register(self)


def _has_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()


class Linear(Accelerated, nn.Linear):
    original = nn.Linear
    axes = (1, 0)

    def _result_layout(self, x: torch.Tensor) -> tuple[list[int], bool]:
        return [*x.shape[:-1], self.out_features], False


class Conv2d(Accelerated, nn.Conv2d):
    original = nn.Conv2d
    axes = (3, 2, 0, 1)
    device_types = ("cpu",)

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        if module.groups != 1:
            return f"it has {module.groups} groups"
        if module.padding_mode != "zeros":
            return f"its padding mode is {module.padding_mode!r}"
        return super().objection(module)

    def _operator(self, prepared: _Prepared, activation: gs.Activation | None) -> Operator:
        left, right, top, bottom = self._reversed_padding_repeated_twice
        padding = (top, bottom), (left, right)
        height, width = self.kernel_size
        # The constructor would pack the filter again, for each activation.
        layer = gs.Conv2d.__new__(gs.Conv2d)
        layer._convolution = Convolution.read((height, width), self.stride, padding, self.dilation)
        layer._hold(prepared.packed, super()._operator(prepared, activation)._options)
        return layer

    def _call(self, operator: Operator, x: torch.Tensor) -> torch.Tensor:
        if x.ndim == 3:
            return self._call(operator, x[None])[0].contiguous()
        if x.ndim != 4:
            raise ValueError(f"x has shape {tuple(x.shape)}; a convolution takes (N, C, H, W) or (C, H, W)")
        result = run_on_torch_threads(operator, x.permute(0, 2, 3, 1).contiguous()).permute(0, 3, 1, 2)
        # Like torch, keep the usual order unless asked: later code may call `.view`.
        return result if self._channels_last or _has_channels_last(x) else result.contiguous()

    def _result_layout(self, x: torch.Tensor) -> tuple[list[int], bool]:
        left, right, top, bottom = self._reversed_padding_repeated_twice
        padded = x.shape[-2] + top + bottom, x.shape[-1] + left + right
        axes = zip(padded, self.kernel_size, self.stride, self.dilation, strict=True)
        sizes = [(size - dilation * (taps - 1) - 1) // stride + 1 for size, taps, stride, dilation in axes]
        channels_last = x.ndim == 4 and (self._channels_last or _has_channels_last(x))
        return [*x.shape[:-3], self.out_channels, *sizes], channels_last
