"""Activations that exporters spell out, in whichever order they multiply."""

from __future__ import annotations

import math

from ...core.activation import Activation
from ..arithmetic import activate
from ..ir import Node, number_of, same_shape
from .table import rewrite

Polynomial = dict[int, float]  # the coefficient of each power
_DEEPEST = 6
_TANH_GAIN = math.sqrt(2 / math.pi)


def scaled(node: Node) -> tuple[float, Node]:
    """A number and a node whose product this is."""
    factor = 1.0
    for _ in range(_DEEPEST):
        if (step := scaled_once(node)) is None:
            break
        factor, node = factor * step[0], step[1]
    return factor, node


def scaled_once(node: Node) -> tuple[float, Node] | None:
    if node.op not in ("mul", "div") or not node.dtype.is_float:
        return None
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "mul")]:
        number = number_of(other)
        if number and 2**-30 < abs(number) < 2**30 and same_shape(x.shape, node.shape):
            return (float(number) if node.op == "mul" else 1 / float(number)), x
    return None


def _polynomial(node: Node, x: Node, depth: int = _DEEPEST) -> Polynomial | None:
    if node is x:
        return {1: 1.0}
    if (number := number_of(node)) is not None:
        return {0: float(number)}
    if depth and (step := scaled_once(node)):
        inner = _polynomial(step[1], x, depth - 1)
        return inner and {power: step[0] * value for power, value in inner.items()}
    if not depth or node.op not in ("add", "mul"):
        return None
    left = _polynomial(node.inputs[0], x, depth - 1)
    right = left and _polynomial(node.inputs[1], x, depth - 1)
    if not left or not right:
        return None
    terms = [*left.items(), *right.items()]
    if node.op == "mul":
        terms = [(i + j, a * b) for i, a in left.items() for j, b in right.items()]
    return {power: sum(value for each, value in terms if each == power) for power, _ in terms}


def _close(value: float, wanted: float, node: Node) -> bool:
    """As near as a constant that was typed with six digits, or stored in the node's type."""
    return math.isclose(value, wanted, rel_tol=1e-5 if node.dtype.bits > 16 else 5e-3)


def _is(node: Node, x: Node, wanted: Polynomial) -> bool:
    found = _polynomial(node, x) or {}
    return found.keys() == wanted.keys() and all(_close(found[power], wanted[power], x) for power in wanted)


def _gates(node: Node) -> list[tuple[float, Node, Node]]:
    """The ways to read a node as number · x · gate."""
    factor, product = scaled(node)
    if product.op != "mul" or not node.dtype.is_float:
        return []
    (first, left), (second, right) = map(scaled, product.inputs)
    ways = [(factor * first * second, left, right), (factor * first * second, right, left)]
    return [way for way in ways if same_shape(way[1].shape, node.shape)]


def _activation_of(node: Node) -> Activation | None:
    return node.attributes["activation"] if node.op == "activation" else None


@rewrite("simplify", "mul", "div")
def gelu(node: Node) -> Node | None:
    """x/2 · (1 + erf(x/√2)), or the same with tanh."""
    for factor, x, gate in _gates(node):
        if gate.op != "add" or not _close(factor, 0.5, x):
            continue
        for curve, one in (gate.inputs, gate.inputs[::-1]):
            if number_of(one) != 1:
                continue
            if curve.op == "erf" and _is(curve.inputs[0], x, {1: math.sqrt(0.5)}):
                return activate(x, Activation("gelu"))
            cubic = {1: _TANH_GAIN, 3: _TANH_GAIN * 0.044715}
            if _activation_of(curve) == Activation("tanh") and _is(curve.inputs[0], x, cubic):
                return activate(x, Activation("gelu_tanh"))
    return None


@rewrite("simplify", "mul")
def silu(node: Node) -> Node | None:
    """x · sigmoid(a·x)."""
    for factor, x, gate in _gates(node):
        if factor == 1 and _activation_of(gate) == Activation("sigmoid"):
            gain, source = scaled(gate.inputs[0])
            if source is x and gain >= 0.1:  # the kernel counts on the gate closing as x falls
                return activate(x, Activation("silu", gain))
    return None


@rewrite("simplify", "mul", "div")
def hardswish(node: Node) -> Node | None:
    """x · hardsigmoid(x), or x · relu6(x + 3) / 6."""
    for factor, x, gate in _gates(node):
        activation = _activation_of(gate)
        if activation and activation.name == "hardsigmoid" and gate.inputs[0] is x:
            slope, offset = activation.parameters or (1 / 6, 0.5)
            if factor == 1 and _close(slope, 1 / 6, x) and offset == 0.5:
                return activate(x, Activation("hardswish"))
        if (
            activation == Activation("clamp", 0, 6)
            and _close(factor, 1 / 6, x)
            and _is(gate.inputs[0], x, {0: 3, 1: 1})
        ):
            return activate(x, Activation("hardswish"))
    return None
