"""Values with operators. Numbers become constants, and a scalar beside a vector is spread over its lanes."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any, Union

from .text import body
from .types import BOOL, I32, I64, PTR, VOID, Type

Operand = Union["Value", int, float]

# For floats, signed integers and unsigned integers.
_ARITHMETIC = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
}
_COMPARISONS = {
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


def _binary(symbol: str, reflected: bool = False) -> Any:
    def method(self: Value, other: Operand) -> Value:
        if self.type is PTR and symbol in "+-" and not (isinstance(other, Value) and other.type is PTR):
            offset = other if symbol == "+" else 0 - other
            return emit(PTR, f"getelementptr i8, {self}, {coerce(offset, I64)}")
        left, right = _agree(other, self) if reflected else _agree(self, other)
        column = 0 if left.type.is_float else 1 if left.type.kind == "signed" else 2
        if symbol in _COMPARISONS:
            return emit(BOOL.like(left.type), f"{_COMPARISONS[symbol][column]} {left}, {right.name}")
        return emit(left.type, f"{_ARITHMETIC[symbol][column]} {left}, {right.name}")

    return method


class Value:
    """The result of an instruction. Adding an integer to a pointer moves it by bytes."""

    __slots__ = ("name", "type")

    def __init__(self, type: Type, name: str) -> None:
        self.type = type
        self.name = name

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is known only at run time; use `when` or `select`")

    __add__, __radd__ = _binary("+"), _binary("+", True)
    __sub__, __rsub__ = _binary("-"), _binary("-", True)
    __mul__, __rmul__ = _binary("*"), _binary("*", True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", True)
    __floordiv__, __mod__ = _binary("/"), _binary("%")  # both truncate, so keep the operands non-negative
    __lshift__, __rlshift__, __rshift__ = _binary("<<"), _binary("<<", True), _binary(">>")
    __and__, __or__, __xor__ = _binary("&"), _binary("|"), _binary("^")
    __lt__, __le__, __gt__, __ge__ = (_binary(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _binary("=="), _binary("!=")

    def __invert__(self) -> Value:
        result: Value = self ^ -1
        return result

    def to(self, element: Type) -> Value:
        """Convert each lane as C would. Narrow floats need `vectors.convert`."""
        source, target = self.type, element.like(self.type)
        sign = "s" if (target if source.is_float else source).kind == "signed" else "u"
        if source.text == target.text:
            return Value(target, self.name)
        if source.is_float and target.is_float:
            operation = "fpext" if target.bits > source.bits else "fptrunc"
        elif source.is_float or target.is_float:
            operation = f"fpto{sign}i" if source.is_float else f"{sign}itofp"
        elif "pointer" in (source.kind, target.kind):
            operation, target = ("ptrtoint", target) if source.kind == "pointer" else ("inttoptr", PTR)
        else:
            operation = "trunc" if target.bits < source.bits else "sext" if sign == "s" else "zext"
        return emit(target, f"{operation} {self} to {target.text}")

    def view(self, target: Type) -> Value:
        """The same bits as another type; a scalar type stands for as many lanes as the bits fill."""
        if self.type.lanes and not target.lanes:
            target = target.like(self.type) * (self.type.lanes * self.type.bits // target.bits)
        if target.text == self.type.text:
            return Value(target, self.name)
        return emit(target, f"bitcast {self} to {target.text}")

    def splat(self, lanes: int | Type) -> Value:
        """A scalar in every one of `lanes` lanes, or in as many as that type has."""
        vector = self.type.like(lanes) if isinstance(lanes, Type) else self.type * lanes
        first = emit(vector, f"insertelement {vector.text} poison, {self}, i32 0")
        return emit(
            vector, f"shufflevector {first}, {vector.text} poison, {I32.like(vector).text} zeroinitializer"
        )

    def lane(self, index: Operand) -> Value:
        return emit(self.type.element, f"extractelement {self}, {coerce(index, I64)}")

    def with_lane(self, index: Operand, value: Value) -> Value:
        return emit(self.type, f"insertelement {self}, {value}, {coerce(index, I64)}")

    def load(self, type: Type, *, fixed: bool = False, again: bool = False) -> Value:
        """Read at any alignment. `fixed` memory never changes; `again` forbids reuse of an earlier read."""
        invariant = ", !invariant.load !{}" if fixed else ""
        return emit(type, f"load {'volatile ' if again else ''}{type.text}, {self}, align 1{invariant}")

    def store(self, value: Value) -> None:
        body().lines.append(f"store {value}, {self}, align 1")

    def prefetch(self, level: int = 1) -> None:
        """Ask for this address in the cache of `level`; it never faults."""
        call("llvm.prefetch.p0", VOID, self, constant(I32, 0), constant(I32, 4 - level), constant(I32, 1))

    def acquire(self) -> Value:
        return emit(I64, f"load atomic i64, {self} acquire, align 8")

    def release(self, value: Operand) -> None:
        body().lines.append(f"store atomic {coerce(value, I64)}, {self} release, align 8")

    def fetch_add(self, amount: Operand) -> Value:
        return emit(I64, f"atomicrmw add {self}, {coerce(amount, I64)} acq_rel")

    def replace_if(self, expected: Operand, wanted: Operand) -> Value:
        """Compare and swap; true if it swapped."""
        pair = body().assign(
            f"cmpxchg {self}, {coerce(expected, I64)}, {coerce(wanted, I64)} acq_rel acquire"
        )
        return emit(BOOL, f"extractvalue {{i64, i1}} {pair}, 1")


def emit(type: Type, instruction: str) -> Value:
    return Value(type, body().assign(instruction))


def constant(type: Type, value: float | Sequence[float]) -> Value:
    """One number in every lane, or a number for each."""
    if isinstance(value, Sequence):
        return Value(type, f"<{', '.join(str(constant(type.element, lane)) for lane in value)}>")
    if type.lanes:
        return Value(type, f"splat ({constant(type.element, value)})")
    if type is PTR:
        return Value(PTR, "null")
    if type.is_float:
        exact = struct.unpack("f", struct.pack("f", value))[0] if type.bits == 32 else value
        return Value(type, f"0x{struct.pack('>d', exact).hex()}")
    return Value(type, str(int(value) & ((1 << type.bits) - 1)))


def coerce(value: Operand, type: Type) -> Value:
    if not isinstance(value, Value):
        return constant(type, value)
    if type.lanes and not value.type.lanes:
        value = value.splat(type)
    if value.type != type:
        raise TypeError(f"expected {type}, got {value.type}")
    return value


def _agree(left: Operand, right: Operand) -> tuple[Value, Value]:
    types = [side.type for side in (left, right) if isinstance(side, Value)] or [I64]
    widest = max(types, key=lambda type: type.lanes)
    return coerce(left, widest), coerce(right, widest)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    first, second = _agree(if_true, if_false)
    if condition.type.lanes and not first.type.lanes:
        first, second = first.splat(condition.type), second.splat(condition.type)
    return emit(first.type, f"select {condition}, {first}, {second}")


def minimum(x: Operand, limit: Operand) -> Value:
    """NaN in `x` stays NaN."""
    x, limit = _agree(x, limit)
    return select(limit < x, limit, x)


def maximum(x: Operand, limit: Operand) -> Value:
    """NaN in `x` stays NaN."""
    x, limit = _agree(x, limit)
    return select(limit > x, limit, x)


def shuffle(first: Value, second: Value | None, lanes: Iterable[int]) -> Value:
    """Pick lanes from the two vectors laid end to end."""
    order = list(lanes)
    other = second if second is not None else Value(first.type, "poison")
    return emit(
        first.type * len(order), f"shufflevector {first}, {other}, {constant(I32 * len(order), order)}"
    )


def call(callee: str | Value, result: Type, *arguments: Value) -> Value:
    """Call a function pointer, or a symbol of this module, of the process or of LLVM."""
    if isinstance(callee, str):
        arguments = _as_llvm_20_takes(callee, arguments)
        parameters = ", ".join(argument.type.text for argument in arguments)
        body().declarations.setdefault(callee, f"declare {result.text} @{callee}({parameters})")
    target = f"@{callee}" if isinstance(callee, str) else callee.name
    return _perform(result, f"call {result.text} {target}({', '.join(map(str, arguments))})")


def _as_llvm_20_takes(callee: str, arguments: tuple[Value, ...]) -> tuple[Value, ...]:
    """LLVM 22 changed these intrinsics, but still reads their older forms."""
    if callee.startswith(("llvm.masked.load", "llvm.masked.store")):
        address_at, alignment = int("store" in callee), constant(I32, 1)
        return (*arguments[: address_at + 1], alignment, *arguments[address_at + 1 :])
    if ".vpdp" in callee:
        return tuple(argument.view(I32) for argument in arguments)
    return arguments


def intrinsic(name: str, first: Value, *rest: Operand) -> Value:
    """An intrinsic such as `fma` whose arguments and result share one type."""
    type = max((value.type for value in (first, *rest) if isinstance(value, Value)), key=lambda t: t.lanes)
    return call(f"llvm.{name}.{type.suffix}", type, *(coerce(value, type) for value in (first, *rest)))


def assembly(template: str, constraints: str, result: Type, *arguments: Value) -> Value:
    """Inline assembly. LLVM keeps such statements in their order."""
    text = template.replace("\n", "\\0A")
    listed = ", ".join(map(str, arguments))
    return _perform(result, f'call {result.text} asm sideeffect "{text}", "{constraints}"({listed})')


def fence() -> None:
    body().lines.append("fence seq_cst")


def give(value: Value | None = None) -> None:
    """Return from the function."""
    body().end("ret void" if value is None else f"ret {value}")


def _perform(result: Type, instruction: str) -> Value:
    if result is not VOID:
        return emit(result, instruction)
    body().lines.append(instruction)
    return Value(VOID, "")
