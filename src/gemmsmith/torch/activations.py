"""The activation modules that gemmsmith can compute while it stores a product."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn

from gemmsmith.torch.accelerated import Activation

Reader = Callable[[Any], Activation]


def _named(name: str) -> Reader:
    return lambda module: (name,)


def _finite(name: str, *parameters: Any) -> Activation:
    """None for parameters that torch would treat in its own way, or refuse."""
    for parameter in parameters:
        if type(parameter) not in (int, float) or not math.fabs(parameter) < 1e38:
            return None
    return name, *parameters


def _read_gelu(module: Any) -> Activation:
    """transformers' GELU modules keep their function in an attribute."""
    function = module.act
    if isinstance(function, partial) and function.func is nn.functional.gelu and not function.args:
        return _GELUS.get(function.keywords.get("approximate", "none"))
    return ("gelu",) if function is nn.functional.gelu else None


def _read_clamp(module: Any) -> Activation:
    clamp = _finite("clamp", module.min_val, module.max_val)
    return clamp if clamp and module.min_val <= module.max_val else None


_GELUS = {"none": ("gelu",), "tanh": ("gelu_tanh",)}
_TORCH: dict[type, Reader] = {
    nn.ReLU: _named("relu"),
    nn.ReLU6: _read_clamp,
    nn.SiLU: _named("silu"),
    nn.Sigmoid: _named("sigmoid"),
    nn.Tanh: _named("tanh"),
    nn.Hardswish: _named("hardswish"),
    nn.GELU: lambda module: _GELUS.get(module.approximate),
    nn.LeakyReLU: lambda module: _finite("leaky_relu", module.negative_slope),
    nn.ELU: lambda module: _finite("elu", module.alpha),
    nn.Hardtanh: _read_clamp,
    nn.Softplus: lambda module: ("softplus",) if module.beta == 1 and module.threshold >= 20 else None,
}
_TRANSFORMERS: dict[str, Reader] = {
    "GELUActivation": _read_gelu,
    "GELUTanh": _read_gelu,
    "NewGELUActivation": _named("gelu_tanh"),
    "PytorchGELUTanh": _named("gelu_tanh"),
    "SiLUActivation": _named("silu"),
}


@cache
def _reader(kind: Any, forward: Any) -> Reader | None:
    if forward.__module__ not in ("transformers.activations", "torch.nn.modules.activation"):
        return None
    return (
        _TRANSFORMERS.get(kind.__name__)
        if kind.__module__ == "transformers.activations"
        else _TORCH.get(kind)
    )


def read_activation(module: nn.Module) -> Activation:
    """What `module` computes just now, if it is exactly one of the known classes."""
    kind: Any = type(module)
    reader = _reader(kind, kind.forward)
    return None if reader is None or "forward" in module.__dict__ else reader(module)
