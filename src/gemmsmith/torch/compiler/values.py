"""What torch's graph says of its values: their types, their layouts, and sizes that may be formulas."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor, fx

from gemmsmith.core.dtypes import ALL, BOOLEAN, NIBBLES, DType
from gemmsmith.core.sizes import Int, largest, smallest
from gemmsmith.graph.ir import Declined

SYMBOLIC = (SymInt, torch.SymFloat, torch.SymBool)
TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in (*ALL - NIBBLES, BOOLEAN)}
_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
_GUESS = 64  # for a size that depends on a tensor's values
_COMBINERS: dict[str, Callable[[Int, Int], Int]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": largest,
    "Min": smallest,
}


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in _TYPES:
        raise Declined(f"it has the type {dtype}")
    return _TYPES[dtype]


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that a step can read."""
    return (
        isinstance(value, Tensor)
        and (value.device.type, value.layout) == ("cpu", torch.strided)
        and value.dtype in _TYPES
        and not (value.is_nested or value.is_neg())
    )


def has_fixed_shape(tensor: Tensor) -> bool:
    return not any(formula_of(size).free_symbols for size in tensor.shape)


def is_view(node: fx.Node) -> bool:
    """Whether it is its first argument's memory, or a list of parts of that."""
    if node.target is operator.getitem:
        return is_view(node.args[0])  # type: ignore[arg-type]
    return node.target is torch.ops.aten._unsafe_view.default or getattr(node.target, "is_view", False)


def is_arithmetic_on_sizes(node: fx.Node) -> bool:
    if node.op != "call_function" or not isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.__name__.startswith("sym_")
    return node.target is not operator.getitem and not isinstance(node.target, torch._ops.OperatorBase)


def formula_of(size: Any) -> sympy.Expr:
    """Comparing a `SymInt` itself would make Dynamo guard on the answer, and compile again for another."""
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def is_exact(formula: sympy.Expr) -> bool:
    """Whether a `Size` can stand for it."""
    if formula.is_Pow:
        return bool(formula.exp.is_Integer and formula.exp > 0 and is_exact(formula.base))
    combines = type(formula).__name__ in _COMBINERS and all(map(is_exact, formula.args))
    return bool(combines or formula.is_Integer or (formula.is_Symbol and formula.is_integer))


def size_of(formula: sympy.Expr, symbols: Mapping[sympy.Symbol, Int]) -> Any:
    """One that is not exact gives a number or a truth value, and the graph then serves those sizes alone."""
    if not all(symbol in symbols for symbol in formula.free_symbols):
        raise Declined(f"{formula} is not known from sizes")
    if not is_exact(formula):
        value = formula.xreplace(
            {symbol: sympy.Integer(int(symbols[symbol])) for symbol in formula.free_symbols}
        )
        return bool(value) if value.is_Boolean else int(value) if value.is_Integer else float(value)
    if formula.is_Pow:
        return math.prod([size_of(formula.base, symbols)] * int(formula.exp))
    if not formula.args:
        return symbols[formula] if formula.is_Symbol else int(formula)
    parts = [size_of(part, symbols) for part in formula.args]
    return functools.reduce(_COMBINERS[type(formula).__name__], parts)


def samples_of(sizes: Iterable[Any]) -> list[int]:
    """Their values when the graph was traced."""
    sizes = list(sizes)
    hints = [size.node.hint if isinstance(size, SymInt) else size for size in sizes]
    if None not in hints:
        return [int(hint) for hint in hints]
    formulas = list(map(formula_of, sizes))
    return [int(each.xreplace(dict.fromkeys(each.free_symbols, sympy.Integer(_GUESS)))) for each in formulas]


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Its axes, from the outermost in memory."""
    samples = samples_of((*tensor.shape, *tensor.stride()))
    shape, strides = samples[: tensor.ndim], samples[tensor.ndim :]
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride]
    if steps == sorted(steps, reverse=True):
        return tuple(range(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], -shape[axis])))


def is_dense(tensor: Tensor) -> bool:
    offset, *samples = samples_of((tensor.storage_offset(), *tensor.shape, *tensor.stride()))
    pairs = list(zip(samples[: tensor.ndim], samples[tensor.ndim :], strict=True))
    span = 1 + sum((size - 1) * stride for size, stride in pairs)
    return not offset and span == math.prod(size for size, _ in pairs)
