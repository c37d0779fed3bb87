"""Running launches on host memory, in Triton's interpreter, with its gaps filled.

It lacks inline PTX and unsigned products, and gets bfloat16 wrong. `fma` there rounds twice, as allowed.
"""

import contextlib
import dataclasses
import functools
import re

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from gemmsmith.cuda.compiler import as_constant, find_function
from gemmsmith.cuda.launch import Descriptor, Integer, Pointer, Real, map_leaves

_HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
_NUMPY_TYPES = {
    name: interpreter._get_np_dtype(tl.dtype(name))
    for name in tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES + tl.dtype.STANDARD_FP_TYPES
}


def interpret(launch, addresses):
    builder = interpreter.interpreter_builder
    with _interpreting(launch.signs), np.errstate(all="ignore"):
        arguments = map_leaves(functools.partial(_argument, addresses), launch.arguments)
        builder.set_grid_dim(launch.programs, 1, 1)
        for program in range(launch.programs):
            builder.set_grid_idx(program, 0, 0)
            find_function(launch.kernel)(*arguments)


def _scalar(value, carrier, dtype):
    return tl.tensor(TensorHandle(np.array([value], carrier), dtype), dtype)


def _argument(addresses, leaf):
    match leaf:
        case Pointer(buffer, offset, dtype, aligned):
            address = addresses[buffer] + offset
            assert not aligned or address % 16 == 0, f"{buffer} is not aligned as promised"
            return _scalar(address, np.uint64, tl.pointer_type(as_constant(dtype)))
        case Descriptor(buffer, offset, dtype, shape, strides, box):
            assert min(shape) > 0
            return interpreter.interpreter_semantic.make_tensor_descriptor(
                _argument(addresses, Pointer(buffer, offset, dtype, True)),
                [_scalar(size, np.int32, tl.int32) for size in shape],
                [
                    *(_scalar(stride, np.int64, tl.int64) for stride in strides[:-1]),
                    tl.constexpr(strides[-1]),
                ],
                list(map(tl.constexpr, box)),
            )
        case Integer(value, wide, multiple):
            assert value % multiple == 0
            return _scalar(value, np.int64, tl.int64) if wide else _scalar(value, np.int32, tl.int32)
        case Real(value):
            return _scalar(value, np.float32, tl.float32)
    return as_constant(leaf)


@contextlib.contextmanager
def _interpreting(signs):
    scope = interpreter._LangPatchScope()
    for owner, name, replacement in _patches():
        scope.set_attr(owner, name, replacement)
    scope.set_attr(interpreter.interpreter_builder, "create_dot", functools.partial(_dot, signs))
    try:
        yield
    finally:
        scope.restore()


@functools.cache
def _patches():
    """Triton works these out again at every call of a function, which takes most of its time."""
    scope = interpreter._patch_lang(type("Both", (), {"__globals__": {"tl": tl, "core": tl.core}}))
    patches = [(owner, name, getattr(owner, name)) for owner, name, _ in scope._changes]
    scope.restore()
    rewritten = functools.cache(lambda function: interpreter.InterpretedFunction(function).rewrite())
    builder = interpreter.interpreter_builder
    return [
        *patches,
        (JITFunction, "__call__", lambda self, *given, **named: rewritten(self.fn)(*given, **named)),
        (tl.tensor, "__index__", lambda self: self.handle.data.item()),
        (interpreter, "_get_np_dtype", _numpy_type),
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        (builder, "cast_impl", lambda source, kind: _handle(_values(source), kind.scalar)),
        (builder, "create_fp_to_fp", lambda source, kind, _: _handle(_values(source), kind.scalar)),
        (builder, "binary_op", _binary),
        (builder, "create_inline_asm", _Instruction),
        (builder, "get_bf16", lambda value: _handle(np.array([value]), tl.bfloat16)),
    ]


def _numpy_type(dtype):
    if dtype.scalar.is_ptr():
        return np.dtype(np.uint64)
    return _NUMPY_TYPES[dtype.scalar.name]


def _values(handle):
    return handle.data.view(ml_dtypes.bfloat16) if handle.dtype.scalar.name == "bf16" else handle.data


def _handle(values, dtype):
    if dtype.name == "bf16":
        return TensorHandle(values.astype(ml_dtypes.bfloat16).view(np.uint16), dtype)
    return TensorHandle(values.astype(_numpy_type(dtype)), dtype)


def _binary(left, right, operation):
    values = operation(_values(left), _values(right))
    return TensorHandle(values, tl.int1) if values.dtype == bool else _handle(values, left.dtype.scalar)


def _dot(signs, left, right, sums, precision, _):
    sides = [_values(side) for side in (left, right)]
    if signs:
        sides = [side.view(sign.numpy) for side, sign in zip(sides, signs, strict=True)]
    elif left.dtype.scalar == tl.float32 and precision.name == "TF32":
        sides = [(side.view(np.uint32) & 0xFFFFE000).view(np.float32) for side in sides]
    product = np.matmul(*(side.astype(np.float64) for side in sides))
    return _handle(sums.data + (product.astype(np.int64) if signs else product), sums.dtype.scalar)


class _Instruction:
    """The few PTX instructions that the kernels spell out."""

    def __init__(self, text, constraints, operands, types, pure, pack):
        self._bits = self._execute(text, *(np.ascontiguousarray(x.data).view(np.uint32) for x in operands))
        self._type = types[0].scalar

    def get_result(self, _):
        return TensorHandle(self._bits.view(_numpy_type(self._type)), self._type)

    @staticmethod
    def _execute(text, *operands):
        if text.startswith(("griddepcontrol", "prefetch")):
            return np.zeros(1, np.uint32)
        if text == "prmt.b32 $0, $1, $2, $3;":
            sources = np.stack(operands[:2], -1).view(np.uint8)
            picks = operands[2][..., None] >> np.arange(0, 16, 4) & 7
            return np.take_along_axis(sources, picks, -1).view(np.uint32)[..., 0]
        if text == "mov.b32 $0, $1;":
            return operands[0]
        if text.startswith("rcp.approx"):
            return np.reciprocal(operands[0].view(np.float32))
        if text == "lop3.b32 $0, $1, $2, $3, 0xEA;":
            return operands[0] & operands[1] | operands[2]
        if found := re.fullmatch(r"fma\.rn\.(\w+)x2 \$0, \$1, \$2, \$3;", text):
            x, y, z = (pairs.view(_HALVES[found[1]]).astype(np.float64) for pairs in operands)
            return (x * y + z).astype(_HALVES[found[1]]).view(np.uint32)
        if found := re.fullmatch(r"cvt\.rn\.(\w+)x2\.f32 \$0, \$1, \$1;", text):
            return operands[0].view(np.float32).astype(_HALVES[found[1]]).repeat(2, -1).view(np.uint32)
        if "e4m3x2" in text:
            return (
                operands[0].astype(np.uint16).view(ml_dtypes.float8_e4m3fn).astype(np.float16).view(np.uint32)
            )
        if text == "cvt.rn.bf16x2.f32 $0, $2, $1;":
            return np.stack(operands, -1).view(np.float32).astype(ml_dtypes.bfloat16).view(np.uint32)[..., 0]
        if found := re.search(r"mov\.b32 \{(\S+), (\S+)\}, \$1;", text):
            return (operands[0] >> 16 * found.groups().index("$0")).astype(np.uint16)
        raise NotImplementedError(text)
