"""Warnings. Dynamo compiles the same code again for other shapes, which should not repeat them."""

import warnings
from collections.abc import Hashable, Iterable

from torch import fx

_given: set[Hashable] = set()
forget = _given.clear


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warnings.warn(message, stacklevel=1)


def left_to_torch(nodes: Iterable[fx.Node]) -> None:
    """Name the operators of these nodes, except at lines of the model that have been reported."""
    places = {(_name_of(node), node.meta.get("stack_trace")) for node in nodes} - _given
    _given.update(places)
    if places:
        names = ", ".join(sorted({name for name, _ in places}))
        warnings.warn(f"gemmsmith has no native step for this use of {names}; torch runs it", stacklevel=1)


def _name_of(node: fx.Node) -> str:
    operator = getattr(node.target, "overloadpacket", None)
    return str(operator or getattr(node.target, "__name__", node.target))
