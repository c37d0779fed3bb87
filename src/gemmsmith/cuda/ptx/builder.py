"""A small builder of PTX text: typed registers with operators, loops and branches."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...core.dtypes import FLOAT8, FLOAT32, INT32, INT64, UINT32, DType
from ...core.sizes import reciprocal

_REGISTER_TYPES = {"p": "pred", "h": "b16", "r": "b32", "d": "b64"}
_FLOAT8_FIELDS = 0x87F00000


def suffix(dtype: DType) -> str:
    """The type of arithmetic on `dtype`. Narrower integers are held extended to 32 bits."""
    return "s32" if not dtype.is_float and dtype.bits < 32 else dtype.tag


def memory_suffix(dtype: DType) -> str:
    return f"b{dtype.bits}" if dtype.is_float else dtype.tag


def literal(number: float, dtype: DType) -> str:
    if not dtype.is_float or dtype.bits < 32:  # the only narrow float that is ever written is 0
        return str(int(number))
    with np.errstate(over="ignore"):
        return f"0f{struct.pack('>f', np.float32(number)).hex()}"


def vector(values: Any) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def at(address: Value, offset: int = 0) -> str:
    return f"[{address}+{offset}]"


def _arithmetic(integer: str, real: str = "", reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        operands = [self, self.text_of(other)]
        name = (real if self.dtype.is_float else integer).format(
            type=suffix(self.dtype), bits=max(self.dtype.bits, 32)
        )
        return self.ptx.compute(name, self.dtype, *(reversed(operands) if reflected else operands))

    return apply


def _shift(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        shifted, count = (other, self) if reflected else (self, other)
        count = count.to(INT32) if isinstance(count, Value) else count
        instruction = name.format(type=suffix(self.dtype), bits=max(self.dtype.bits, 32))
        return self.ptx.compute(instruction, self.dtype, shifted, count)

    return apply


def _comparison(name: str) -> Callable[[Value, Any], Predicate]:
    def apply(self: Value, other: Any) -> Predicate:
        unordered = "u" if name == "ne" and self.dtype.is_float else ""
        return self.ptx.test(f"setp.{name}{unordered}.{suffix(self.dtype)}", self, self.text_of(other))

    return apply


class Predicate:
    def __init__(self, ptx: Ptx, name: str) -> None:
        self.ptx, self._name = ptx, name

    def __str__(self) -> str:
        return self._name

    def __and__(self, other: Predicate) -> Predicate:
        return self.ptx.test("and.pred", self, other)


class Value:
    """A register. Integers wrap, and `//` and `%` are for values that are not negative."""

    multiple = 1  # a factor that it is known to have
    constant: float | None = None

    def __init__(self, ptx: Ptx, name: str, dtype: DType) -> None:
        self.ptx, self._name, self.dtype = ptx, name, dtype

    def __str__(self) -> str:
        return self._name

    def text_of(self, other: Any) -> str:
        """`other` as an operand beside this value, whose type a number or a narrower integer takes."""
        if not isinstance(other, Value):
            return literal(other, self.dtype)
        return str(other.to(INT64) if self.dtype.bits == 64 > other.dtype.bits else other)

    def to(self, dtype: DType) -> Value:
        """Integers wrap, and floats round to the nearest. Floats do not become integers."""
        source = self.dtype
        if dtype is source:
            return self
        if source.bits == dtype.bits == 32 and not source.is_float and not dtype.is_float:
            return self.retyped(dtype)
        if source.is_float and FLOAT32 not in (source, dtype):
            return self.to(FLOAT32).to(dtype)
        if source is FLOAT8:  # Ampere cannot convert it, so its fields are moved into a float32's
            value = (self.retyped(INT32) << 24 >> 4 & _FLOAT8_FIELDS).retyped(FLOAT32) * 2.0**120
            return self.ptx.select(self.retyped(INT32) & 127 == 127, self.ptx.constant(math.nan), value)
        if dtype.is_float and not source.is_float and dtype is not FLOAT32:
            return self.to(FLOAT32).to(dtype)
        rounding = ".rn" if dtype.is_float and (not source.is_float or dtype.bits < source.bits) else ""
        return self.ptx.compute(f"cvt{rounding}.{dtype.tag}.{suffix(source)}", dtype, self)

    def retyped(self, dtype: DType) -> Value:
        return Value(self.ptx, self._name, dtype)

    def set(self, other: Any, when: Predicate | None = None) -> None:
        self.ptx.emit(f"mov.b{_register_bits(self.dtype)}", self, self.text_of(other), when=when)

    # Naming the rounding keeps the assembler from contracting a product and a sum.
    __add__ = __radd__ = _arithmetic("add.{type}", "add.rn.f32")
    _multiply = _arithmetic("mul.lo.{type}", "mul.rn.f32")
    __sub__ = _arithmetic("sub.{type}", "sub.rn.f32")
    __rsub__ = _arithmetic("sub.{type}", "sub.rn.f32", reflected=True)
    _divide = _arithmetic("div.u{bits}")
    __and__ = __rand__ = _arithmetic("and.b{bits}")
    __xor__ = _arithmetic("xor.b{bits}")
    __lshift__, __rlshift__ = _shift("shl.b{bits}"), _shift("shl.b{bits}", reflected=True)
    __rshift__, __rrshift__ = _shift("shr.{type}"), _shift("shr.{type}", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_comparison, ("eq", "ne"))  # type: ignore[assignment]

    def __mul__(self, other: Any) -> Value:
        return self if known(other) == 1 else self._multiply(other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Value:
        """ptxas divides in full even by a constant, which takes hundreds of cycles."""
        if isinstance(other, Value) or (self.dtype.bits == 64 and other.bit_count() > 1):
            return self._divide(other)
        return (
            self >> other.bit_length() - 1
            if other.bit_count() == 1
            else self.times_reciprocal(reciprocal(other))
        )

    def __mod__(self, other: Any) -> Value:
        if known(other) == 1:
            return self.ptx.variable(0, self.dtype)
        remainder: Value = self - self // other * other
        return remainder

    def times_reciprocal(self, factor: Any) -> Value:
        """The quotient, given the divisor's `reciprocal`."""
        return self.ptx.compute("mul.hi.u64", INT64, self.to(UINT32).to(INT64) << 2, factor).to(INT32)

    def __truediv__(self, other: Any) -> Value:
        return self.ptx.divide(self, other if isinstance(other, Value) else self.ptx.constant(other))

    def __rtruediv__(self, other: float) -> Value:
        return self.ptx.divide(self.ptx.constant(other), self)


def known(x: Any) -> float | None:
    return x.constant if isinstance(x, Value) else x


def _register_bits(dtype: DType) -> int:
    return 16 if dtype.is_float and dtype.bits == 16 else max(dtype.bits, 32)


class Ptx:
    """One kernel in the making."""

    def __init__(self) -> None:
        self.parameters: list[str] = []
        self.directives: list[str] = []
        self.threads, self.shared_bytes = 128, 0
        self.exact_division = True
        self._lines: list[str] = []
        self._count = 0

    def text(self, name: str, target: str) -> str:
        registers = [
            f".reg .{kind} %{prefix}<{self._count + 1}>;" for prefix, kind in _REGISTER_TYPES.items()
        ]
        header = ".version 8.4", f".target {target}", ".address_size 64"
        entry = f".visible .entry {name}({', '.join(self.parameters)})"
        directives = f".reqntid {self.threads}", *self.directives
        shared = ".extern .shared .align 1024 .b8 shared[];"
        return "\n".join(
            [*header, shared, entry, *directives, "{", *registers, *self._lines, "exit;", "}", ""]
        )

    def parameter(self, dtype: DType) -> Value:
        name = f"parameter{len(self.parameters)}"
        self.parameters.append(f".param .{dtype.tag} {name}")
        return self.compute(f"ld.param.{dtype.tag}", dtype, f"[{name}]")

    def tensor_map(self) -> Value:
        """The address of a parameter that holds one."""
        name = f"parameter{len(self.parameters)}"
        self.parameters.append(f".param .align 64 .b8 {name}[128]")
        return self.compute("cvta.param.u64", INT64, self.compute("mov.b64", INT64, name))

    def emit(self, instruction: str, *operands: Any, when: Predicate | None = None) -> None:
        guard = "" if when is None else f"@{when} "
        self._lines.append(f"{guard}{instruction} {', '.join(map(str, operands))};")

    def register(self, dtype: DType) -> Value:
        return Value(self, self._name({16: "%h", 32: "%r", 64: "%d"}[_register_bits(dtype)]), dtype)

    def variable(self, initial: Any, dtype: DType = INT32) -> Value:
        """A register of its own, for `Value.set` to change."""
        value = self.register(dtype)
        value.set(initial)
        return value

    def constant(self, number: float) -> Value:
        value = self.variable(number, FLOAT32)
        value.constant = number
        return value

    def special(self, name: str) -> Value:
        return self.compute("mov.u32", INT32, name)

    def compute(self, instruction: str, dtype: DType, *operands: Any) -> Value:
        result = self.register(dtype)
        self.emit(instruction, result, *operands)
        return result

    def test(self, instruction: str, *operands: Any) -> Predicate:
        result = Predicate(self, self._name("%p"))
        self.emit(instruction, result, *operands)
        return result

    def halves(self, word: Value, dtype: DType) -> tuple[Value, Value]:
        low, high = self.register(dtype), self.register(dtype)
        self.emit("mov.b32", vector([low, high]), word)
        return low, high

    def short(self, value: Value) -> str:
        """An integer in a 16-bit register, for the few instructions that want one."""
        name = self._name("%h")
        self.emit("cvt.u16.u32", name, value)
        return name

    def minimum(self, x: Value, y: Any) -> Value:
        return self.compute(f"min.{suffix(x.dtype)}", x.dtype, x, y)

    def maximum(self, x: Value, y: Any) -> Value:
        return self.compute(f"max.{suffix(x.dtype)}", x.dtype, x, y)

    def select(self, condition: Predicate, if_true: Any, if_false: Any) -> Value:
        model = if_true if isinstance(if_true, Value) else if_false
        choices = map(model.text_of, (if_true, if_false))
        return self.compute(f"selp.{suffix(model.dtype)}", model.dtype, *choices, condition)

    def divide(self, x: Value, y: Value) -> Value:
        if self.exact_division:
            return self.compute("div.rn.f32", FLOAT32, x, y)
        return x * self.compute("rcp.approx.ftz.f32", FLOAT32, y)

    def uniform(self, value: Value) -> Value:
        """The first lane's, which tells the assembler that the whole warp agrees."""
        return self.compute("shfl.sync.idx.b32", value.dtype, value, 0, 31, UINT32.highest)

    def elect(self) -> Predicate:
        """True in one lane of the warp, always the same one."""
        chosen = Predicate(self, self._name("%p"))
        self.emit("elect.sync", f"_|{chosen}", UINT32.highest)
        return chosen

    @contextmanager
    def when(self, condition: Predicate) -> Iterator[None]:
        end = self._name("skip")
        self._lines.append(f"@!{condition} bra {end};")
        yield
        self._lines.append(f"{end}:")

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """It runs at least once: if it might not, ptxas makes every wgmma wait for the one before."""
        index, top = (
            self.variable(start, start.dtype if isinstance(start, Value) else INT32),
            self._name("loop"),
        )
        self._lines += [f"{top}:", '.pragma "nounroll";']
        yield index
        index.set(index + step)
        self.emit("bra", top, when=index < stop)

    def spin(self, attempt: Callable[[], Predicate]) -> None:
        top = self._name("spin")
        self._lines.append(f"{top}:")
        self._lines.append(f"@!{attempt()} bra {top};")

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"
