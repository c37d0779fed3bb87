"""Reading from the source of a `forward` method which submodule feeds only which other."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any


@cache
def exclusive_pairs(forward: Callable[..., Any]) -> tuple[tuple[str, str], ...]:
    """The attributes (first, second) that `forward` uses only for `self.second(self.first(x))`.

    That may also be spelled `y = self.first(x)` and then `y = self.second(y)`.
    """
    function = _parse(forward)
    if function is None:
        return ()
    self_name = function.args.args[0].arg
    nodes = list(ast.walk(function))
    names = Counter(node.id for node in nodes if isinstance(node, ast.Name))
    reads = Counter(filter(None, (_attribute(node, self_name) for node in nodes)))
    parameters = [node.arg for node in nodes if isinstance(node, ast.arg)]
    # A stand-in takes the place of `self`, which is only sound if nothing but its attributes is read.
    if names[self_name] != reads.total() or names["super"] or parameters.count(self_name) != 1:
        return ()
    pairs = Counter(pair for node in nodes for pair in _pairs(node, self_name))
    return tuple(pair for pair, count in pairs.items() if reads[pair[0]] == reads[pair[1]] == count)


def _parse(forward: Callable[..., Any]) -> ast.FunctionDef | None:
    if not inspect.isfunction(forward) or hasattr(forward, "__wrapped__"):
        return None
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except (OSError, SyntaxError):
        return None
    is_plain = isinstance(function, ast.FunctionDef) and not function.decorator_list and function.args.args
    return function if is_plain and isinstance(function, ast.FunctionDef) else None


def _attribute(node: ast.AST, self_name: str) -> str | None:
    match node:
        case ast.Attribute(ast.Name(owner), name, ast.Load()) if owner == self_name:
            return name
    return None


def _pairs(node: ast.AST, self_name: str) -> Iterator[tuple[str, str]]:
    calls = []
    match node:
        case ast.Call(second, [ast.Call(first, [_], [])], []):
            calls.append((first, second))
    body = getattr(node, "body", None)
    for statements in pairwise(body if isinstance(body, list) else ()):
        match statements:
            case (
                ast.Assign([ast.Name(produced)], ast.Call(first, [_], [])),
                ast.Assign([ast.Name(overwritten)], ast.Call(second, [ast.Name(consumed)], [])),
            ) if produced == consumed == overwritten:
                calls.append((first, second))
    for first, second in calls:
        if (producer := _attribute(first, self_name)) and (consumer := _attribute(second, self_name)):
            yield producer, consumer
