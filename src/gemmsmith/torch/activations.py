"""The activation modules that gemmsmith can compute while it stores a product."""

from collections.abc import Callable
from typing import Any

from torch import nn

import gemmsmith as gs

Reader = Callable[[Any], gs.Activation | None]


def _named(name: str) -> Reader:
    return lambda module: gs.Activation(name)


_TORCH: dict[type, Reader] = {
    nn.ReLU: _named("relu"),
    nn.ReLU6: _named("relu6"),
    nn.SiLU: _named("silu"),
    nn.Sigmoid: _named("sigmoid"),
    nn.Tanh: _named("tanh"),
    nn.Hardswish: _named("hardswish"),
    nn.GELU: lambda module: gs.Activation("gelu" if module.approximate == "none" else "gelu_tanh"),
    nn.LeakyReLU: lambda module: gs.Activation("leaky_relu", module.negative_slope),
    nn.ELU: lambda module: gs.Activation("elu", module.alpha),
    nn.Hardtanh: lambda module: gs.Activation("clamp", module.min_val, module.max_val),
    nn.Softplus: lambda module: (
        gs.Activation("softplus") if module.beta == 1 and module.threshold >= 20 else None
    ),
}
_TRANSFORMERS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "SiLUActivation": "silu",
}


def read_activation(module: nn.Module) -> gs.Activation | None:
    """What `module` computes, if it is exactly one of the known classes."""
    kind = type(module)
    if "forward" in vars(module):
        return None
    if kind.__module__ == "transformers.activations" and kind.__name__ in _TRANSFORMERS:
        return gs.Activation(_TRANSFORMERS[kind.__name__])
    return _TORCH[kind](module) if kind in _TORCH else None
