"""Fast matrix multiplication, in every precision that neural networks use.

The public names are those in `__all__` here, in `gemmsmith.torch` and in `gemmsmith.onnx`.
"""

from .core.activation import Activation
from .core.errors import UnsupportedError
from .core.quantized import Quantized
from .core.requantize import Requantize
from .cpu.host import threadpoolctl_plugin as _threadpoolctl_plugin
from .cpu.host.threads import get_num_threads, num_threads, set_num_threads
from .operators import output_stage as _output_stage  # noqa: F401 (it supplies `Requantize.apply`)
from .operators.attention import attention
from .operators.convolution import Conv2d
from .operators.devices import devices, kernels
from .operators.layers import Gemm
from .operators.matmul import explain, matmul
from .operators.packed import Packed, pack
from .operators.quantize import quantize
from .operators.saving import load, save

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "Conv2d",
    "Gemm",
    "Packed",
    "Quantized",
    "Requantize",
    "UnsupportedError",
    "attention",
    "devices",
    "explain",
    "get_num_threads",
    "kernels",
    "load",
    "matmul",
    "num_threads",
    "pack",
    "quantize",
    "save",
    "set_num_threads",
]

_threadpoolctl_plugin.register(__version__)
