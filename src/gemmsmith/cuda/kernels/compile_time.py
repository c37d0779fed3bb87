"""Plain Python that kernels call while they are compiled."""

import triton.language as tl


def at_compile_time(function):
    """Triton runs such a function instead of translating it, and passes `_semantic` if it takes that."""
    setattr(function, tl.core.TRITON_BUILTIN, True)
    return function


@at_compile_time
def given(argument):
    """`argument is not None`, which Triton cannot evaluate for a tuple that holds a None."""
    return tl.constexpr((argument.value if isinstance(argument, tl.constexpr) else argument) is not None)


@at_compile_time
def assemble(instruction, result, *operands, _semantic=None):
    """One PTX instruction on each element of 32-bit `operands`, which are $1 onwards; $0 is the result."""
    dtype = getattr(result, "value", result)
    constraints = ",".join(["=h" if dtype.primitive_bitwidth == 16 else "=r", *"r" * len(operands)])
    return tl.inline_asm_elementwise(instruction, constraints, operands, dtype, True, 1, _semantic=_semantic)
