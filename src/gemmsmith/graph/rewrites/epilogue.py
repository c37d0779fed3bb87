"""What follows a product joins its epilogue, in the order scale, bias, residual, activation, gate."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.dtypes import FLOAT32, FLOAT64
from ...core.sizes import same
from ..arithmetic import apply, cast, is_row
from ..ir import Node, same_shape
from ..products import revised
from ..views import expand, reshape
from .activations import scaled_once
from .table import rewrite

_ORDER = ("residual", "activation", "gate", "end")


def is_open(product: Node, user: Node, part: str) -> bool:
    """Whether only `user` reads this product, which has nothing in its epilogue from `part` on."""
    if product.op != "product" or not product.used_once or not same_shape(product.shape, user.shape):
        return False
    present = (*product.roles, *["activation"] * (product.attributes["form"].activation is not None))
    return product.dtype.is_float and not any(later in present for later in _ORDER[_ORDER.index(part) :])


def _products_in(node: Node, part: str) -> Iterator[tuple[Node, Node]]:
    """Each operand that is an open product, with the other operand."""
    return (pair for pair in (node.inputs, node.inputs[::-1]) if is_open(pair[0], node, part))  # type: ignore[misc]


def constant_row(node: Node, product: Node) -> Node | None:
    """As a row of the product's working type, if it is one."""
    columns = product.shape[-1]
    if not node.constant or type(columns) is not int or not (node.is_scalar or is_row(node, columns)):
        return None
    row = expand(reshape(node, () if node.is_scalar else (columns,)), (columns,))
    return cast(row, FLOAT64 if product.dtype is FLOAT64 else FLOAT32)


def _bias_times(product: Node, factor: Node | float) -> Node | None:
    bias = product.operands.get("bias")
    return bias and apply("mul", bias, factor)


@rewrite("epilogue", "mul", "div")
def scale(node: Node) -> Node | None:
    factor, product = scaled_once(node) or (1.0, node)
    if not is_open(product, node, "residual"):
        return None
    alpha = product.attributes["form"].alpha * factor
    return (
        revised(product, alpha=alpha, bias=_bias_times(product, factor))
        if 2**-30 < abs(alpha) < 2**30
        else None
    )


@rewrite("epilogue", "mul")
def scale_columns(node: Node) -> Node | None:
    """A constant factor for each column, as in batch norm, goes into the weights."""
    for product, other in _products_in(node, "residual"):
        row, operands = constant_row(other, product), product.operands
        b, b_scale = operands["b"], operands.get("b_scale")
        if row is None or not b.constant:
            continue
        if b.dtype is row.dtype:
            return revised(product, b=apply("mul", b, row), bias=_bias_times(product, row))
        if b.dtype.bits == 8 and (b_scale is None or b_scale.constant):
            b_scale = apply("mul", b_scale, row) if b_scale else row
            return revised(product, b_scale=b_scale, bias=_bias_times(product, row))
    return None


@rewrite("epilogue", "add", "sub")
def bias(node: Node) -> Node | None:
    for product, other in _products_in(node, "activation"):
        if (row := constant_row(other, product)) is not None and (
            node.op == "add" or product is node.inputs[0]
        ):
            row = apply("mul", row, -1) if node.op == "sub" else row
            return revised(
                product, bias=apply("add", product.operands["bias"], row) if "bias" in product.roles else row
            )
    return None


@rewrite("epilogue", "add")
def residual(node: Node) -> Node | None:
    return next((revised(product, residual=other) for product, other in _products_in(node, "residual")), None)


@rewrite("epilogue", "activation")
def activation(node: Node) -> Node | None:
    (product,) = node.inputs
    return revised(product, **node.attributes) if is_open(product, node, "activation") else None


@rewrite("epilogue", "mul")
def gate(node: Node) -> Node | None:
    pairs = sorted(
        _products_in(node, "gate"), key=lambda pair: pair[0].attributes["form"].activation is not None
    )
    return next((revised(product, gate=other) for product, other in pairs), None)


@rewrite("epilogue", "reshape")
def regroup_rows(node: Node) -> Node | None:
    """A product takes rows in any shape, so that what follows the reshape can join it too."""
    (product,) = node.inputs
    if (
        product.op != "product"
        or not product.used_once
        or product.attributes["form"].convolution
        or node.rank < 2
    ):
        return None
    a, b = product.operands["a"], product.operands["b"]
    by_row = [
        each for role, each in product.operands.items() if role in ("residual", "gate", "a_scale", "a_zero")
    ]
    if b.rank != 2 or not same(node.shape[-1], b.shape[1]) or any(each.rank for each in by_row):
        return None
    return revised(product, shape=node.shape, a=reshape(a, (*node.shape[:-1], a.shape[-1])))
