"""Fusing a layer with the activation that follows it.

The fusion belongs to the parent's `forward`, not to the two modules: called in any other way, or watched by a
hook, each still gives its own result. Nothing is remembered: each call reads the modules as they are.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from gemmsmith.torch.accelerated import Accelerated, Activation
from gemmsmith.torch.activations import read_activation
from gemmsmith.torch.dataflow import exclusive_pairs
from gemmsmith.torch.modes import is_recording

_IN_SEQUENCE = nn.Sequential.forward, nn.Sequential.__iter__


class _Pair(tuple[Any, ...]):
    """Pickles of 0.1 hold these, and nothing reads them."""

    def __new__(cls, *fields: Any) -> "_Pair":
        return super().__new__(cls)


def _fusible(layer: Any, follower: Any) -> Activation:
    """The activation that `layer` can compute in place of `follower`, with nobody the wiser."""
    if not isinstance(layer, Accelerated) or follower is None:
        return None
    if layer.training or "forward" in layer.__dict__ or type(layer).forward is not Accelerated.forward:
        return None
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
        return None
    if follower._forward_hooks or follower._forward_pre_hooks:
        return None
    return read_activation(follower)


def _run_pair(layer: Any, follower: Any, activation: Activation, x: torch.Tensor) -> Any:
    result = layer.run(x, activation)
    return follower(layer.original.forward(layer, x)) if result is None else result


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


class _StandIn:
    """Passes for the parent in its own `forward`, with each layer doing the work of its activation too."""

    def __init__(self, parent: nn.Module, pairs: tuple[tuple[str, str], ...]) -> None:
        own, children = self.__dict__, parent._modules
        own.update(children)
        self.__parent = parent
        for first, second in pairs:
            layer, follower = children.get(first), children.get(second)
            if activation := _fusible(layer, follower):
                own[first], own[second] = partial(_run_pair, layer, follower, activation), _unchanged

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__parent, name)


def _run_sequence(parent: nn.Module, input: Any) -> Any:
    children = [*parent._modules.values(), None]
    done = False
    for child, follower in pairwise(children):
        if done:
            done = False
        elif activation := _fusible(child, follower):
            input, done = _run_pair(child, follower, activation, input), True
        else:
            input = child(input)  # type: ignore[misc]
    return input


def _is_sequence(kind: Any) -> bool:
    return kind.forward is _IN_SEQUENCE[0] and kind.__iter__ is _IN_SEQUENCE[1]


class _FusedForward:
    def __init__(self, parent: nn.Module) -> None:
        self._parent = parent

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        parent: Any = self._parent
        kind = type(parent)
        if is_recording() or hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
            return kind.forward(parent, *arguments, **named)
        if _is_sequence(kind):
            return _run_sequence(parent, *arguments, **named)
        pairs = exclusive_pairs(kind.forward)
        return kind.forward(_StandIn(parent, pairs) if pairs else parent, *arguments, **named)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`, which transformers applies to `forward`."""
        return type(self._parent).forward.__get__(self._parent)

    @property
    def __code__(self) -> Any:
        """For `torch.export`, on its way to our refusal."""
        return type(self._parent).forward.__code__


def fuse_activations(parent: nn.Module) -> list[tuple[str, str]]:
    """Fuse what `parent.forward` provably allows; return the names of each layer and its activation."""
    children, kind = parent._modules, type(parent)
    overridden = not isinstance(vars(parent).get("forward"), _FusedForward | None)
    if overridden or not any(isinstance(child, Accelerated) for child in children.values()):
        return []
    fused = []
    for first, second in pairwise(children) if _is_sequence(kind) else exclusive_pairs(kind.forward):
        layer, follower = children.get(first), children.get(second)
        if (
            isinstance(layer, Accelerated)
            and follower is not None
            and (activation := read_activation(follower))
        ):
            fused.append((first, activation[0]))
    if fused:
        parent.forward = _FusedForward(parent)
    return fused
