"""Fusing a layer with the activation that follows it.

The fusion belongs to the parent's `forward`, not to the two modules: called in any other way, or watched by a
hook, each still gives its own result.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as hooks

import gemmsmith as gs
from gemmsmith.torch.activations import read_activation
from gemmsmith.torch.dataflow import exclusive_pairs
from gemmsmith.torch.layers import Accelerated, is_recording


class _Pair(NamedTuple):
    layer_name: str
    activation_name: str
    layer: Accelerated
    activation_module: nn.Module
    activation: gs.Activation

    def holds_in(self, parent: nn.Module) -> bool:
        children, layer, follower = parent._modules, self.layer, self.activation_module
        return (
            children.get(self.layer_name) is layer
            and children.get(self.activation_name) is follower
            and isinstance(layer, Accelerated)
            and not (layer.training or layer._forward_hooks or layer._forward_pre_hooks)
            and not (follower._forward_hooks or follower._forward_pre_hooks)
        )

    def __call__(self, x: torch.Tensor) -> Any:
        return self.layer.run(x, self.activation)


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


class _StandIn:
    """Passes for the parent in its own `forward`, with each layer doing the work of its activation too."""

    def __init__(self, parent: nn.Module, pairs: list[_Pair]) -> None:
        self.__parent = parent
        for pair in pairs:
            vars(self).update({pair.layer_name: pair, pair.activation_name: _unchanged})

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__parent, name)

    def __iter__(self) -> Any:
        return (vars(self).get(name, child) for name, child in self.__parent._modules.items())


class _FusedForward:
    def __init__(self, parent: nn.Module, pairs: list[_Pair]) -> None:
        self._parent, self._pairs = parent, pairs

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        parent: Any = self._parent
        forward = type(parent).forward
        if is_recording() or hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
            return forward(parent, *arguments, **named)
        pairs = [pair for pair in self._pairs if pair.holds_in(parent)]
        return forward(_StandIn(parent, pairs), *arguments, **named)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`, which transformers applies to `forward`."""
        return type(self._parent).forward.__get__(self._parent)


def fuse_activations(parent: nn.Module) -> list[tuple[str, str]]:
    """Fuse what `parent.forward` provably allows; return the names of each layer and its activation."""
    children = parent._modules
    overridden = not isinstance(vars(parent).get("forward"), _FusedForward | None)
    if overridden or not any(isinstance(child, Accelerated) for child in children.values()):
        return []
    kind: Any = type(parent)
    is_sequence = kind.forward is nn.Sequential.forward and kind.__iter__ is nn.Sequential.__iter__
    pairs = []
    for first, second in pairwise(children) if is_sequence else exclusive_pairs(kind.forward):
        layer, follower = children.get(first), children.get(second)
        if (
            isinstance(layer, Accelerated)
            and follower is not None
            and (activation := read_activation(follower))
        ):
            pairs.append(_Pair(first, second, layer, follower, activation))
    if pairs:
        parent.forward = _FusedForward(parent, pairs)
    return [(pair.layer_name, pair.activation.name) for pair in pairs]
