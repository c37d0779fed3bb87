"""What the GPU benchmark can measure: each workload's operands, default shapes and speed targets."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gemmsmith.bench.results import Target
from gemmsmith.core.dtypes import INT8, UINT8
from gemmsmith.tuning.samples import KINDS, Kind

ONE_OFF = "-one-off"
"""After a workload's name: `matmul` on a plain b, instead of a layer."""
CALL = "call"
"""The one workload that times the host, on CUDA."""
DEFAULTS = {
    "cuda": ("float16", "bfloat16", "int8", "int4", CALL),
    "opencl": ("float32", f"float32{ONE_OFF}", "float16", "int8"),
}
TARGET_CARDS = ("H100", "H200")


@dataclass(frozen=True)
class Workload:
    title: str
    kind: Kind
    suite: str = "gpu"
    """The default shapes."""
    targets: Mapping[tuple[str, str, str], Target] = field(default_factory=dict)
    """For the target cards, untuned; by the kind of device, the suite and the peer."""
    one_row_share: float | None = None
    """The least share of the bandwidth at which one row should stream its weights through OpenCL."""
    tera_operations: float | None = None
    """The least rate of 4096³ through OpenCL."""


def _on_cuda(target: Target, *suites: str) -> dict[tuple[str, str, str], Target]:
    return {("cuda", suite, "cublas"): target for suite in suites or ("gpu", "gpu-layers")}


def _layer(name: str, activation: str = "relu", gated: bool = False) -> Kind:
    return KINDS[name]._replace(activation=activation, gated=gated)


_SIXTEEN_BIT, _EIGHT_BIT = _on_cuda(Target(1.0, 0.9)), _on_cuda(Target(1.3, 1.0))
_HALVES = ("float16", "bfloat16")

WORKLOADS = {
    **{
        name: Workload(f"{name} with bias and relu", _layer(name), "gpu", _SIXTEEN_BIT, 0.7, 250)
        for name in _HALVES
    },
    **{
        f"{name}-gelu": Workload(
            f"{name} with bias and gelu_tanh", _layer(name, "gelu_tanh"), "gpu", _SIXTEEN_BIT
        )
        for name in _HALVES
    },
    "float16-gated": Workload(
        "float16 with bias, residual, relu and gate",
        _layer("float16", gated=True),
        "gpu",
        _on_cuda(Target(1.15)),
    ),
    "int8": Workload("int8 × int8 with bias, requantised", KINDS["int8"], "gpu", _EIGHT_BIT, 0.7, 450),
    "uint8": Workload(
        "uint8 with a zero point × int8, with bias, requantised", Kind(UINT8, INT8), "gpu", _EIGHT_BIT
    ),
    "int4": Workload(
        "4-bit weights in blocks of 32",
        KINDS["int4"],
        "gpu-rows",
        _on_cuda(Target(2.0, 2.0), "gpu-rows"),
        0.6,
    ),
    "int8-weights": Workload("int8 weights", KINDS["int8-weights"], "gpu-rows", one_row_share=0.75),
    "float8": Workload("float8 with row and column scales", KINDS["float8"], "gpu", _on_cuda(Target(1.0))),
    "float8-fast": Workload("float8 with fast sums", KINDS["float8-fast"], "gpu", _on_cuda(Target(1.0))),
    "float8-weights": Workload("float8 weights", KINDS["float8-weights"], "gpu-rows"),
    "float32": Workload(
        "float32 with bias and relu",
        _layer("float32"),
        "gpu",
        {("opencl", "gpu", "clblast"): Target(1.3)},
        0.7,
    ),
    "fast-math": Workload("TF32 with bias and relu", _layer("fast-math")),
    "conv": Workload(
        "Convolution in float16 with bias and relu",
        _layer("float16"),
        "gpu-resnet50",
        _on_cuda(Target(0.9), "gpu-resnet50") | {("opencl", "gpu-resnet50", "clblast"): Target(1.5)},
    ),
    "conv-float32": Workload("Convolution in float32 with bias and relu", _layer("float32"), "gpu-resnet50"),
    "conv-int8": Workload("Convolution in int8, requantised", KINDS["int8"], "gpu-resnet50"),
}
