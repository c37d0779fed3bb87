"""Writes to a graph's inputs. Torch has turned each into a new tensor, and a `copy_` of it at the end."""

import torch
from torch import fx

from gemmsmith.torch.compiler.values import is_view

_ATEN = torch.ops.aten
IN_PLACE = {
    _ATEN.index_copy.default: _ATEN.index_copy_.default,
    _ATEN.index_put.default: _ATEN.index_put_.default,
}


def writes(node: fx.Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def written_inputs(graph: fx.Graph) -> set[object]:
    return {node.args[0] for node in graph.nodes if writes(node) and node.args}


def keep_in_place(graph: fx.Graph) -> None:
    """Undo that for a write to a few places, as to a static cache, which would copy all of it twice."""
    for copy in graph.find_nodes(op="call_function", target=_ATEN.copy_.default):
        target, change = copy.args[:2]
        if (
            change.target in IN_PLACE
            and change.args[0] is target
            and target.users.keys() == {change, copy}
            and not _is_returned(change)
        ):
            change.target = IN_PLACE[change.target]
            copy.replace_all_uses_with(change)
            graph.erase_node(copy)


def _is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" or (is_view(user) and _is_returned(user)) for user in node.users)
