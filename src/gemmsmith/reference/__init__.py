"""The formula in plain NumPy, with the error that a correct kernel may make.

It works in float64 and exact integers, and shares no arithmetic with the kernels: it reads the fields of
`Quantized`, `Requantize` and `Activation`, and calls none of their methods.

    expected = reference.matmul(a, b, bias=bias, activation="gelu")
    assert expected.mismatch(gs.matmul(a, b, bias=bias, activation="gelu")) is None
"""

from gemmsmith.reference.attention import attention
from gemmsmith.reference.convolution import conv2d
from gemmsmith.reference.expected import Expected
from gemmsmith.reference.formula import matmul
from gemmsmith.reference.operand import Parts
from gemmsmith.reference.routing import experts

__all__ = ["Expected", "Parts", "attention", "conv2d", "experts", "matmul"]
