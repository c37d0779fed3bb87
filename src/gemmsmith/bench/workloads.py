"""What the CPU benchmark can measure: each workload's operands, peers and speed targets."""

from dataclasses import dataclass, replace

from gemmsmith.bench.results import Target
from gemmsmith.bench.shapes import SUITES


@dataclass(frozen=True)
class Recipe:
    """The types and options of one contender's call."""

    a: str = "float32"
    b: str = "float32"
    """A dtype's name. "int4" stands for blocks of 32, and 8-bit weights under float input have scales."""
    packed: bool = True
    transposed: bool = False
    """B is held as N×K."""
    bias: bool = False
    gelu: bool = False
    requantize: bool = False
    quantize_input: str | None = None
    winograd: bool = False
    fast_math: str | None = None
    elementwise: str | None = None
    """The name of a further operand of each call: a residual or a gate."""
    dense: bool = False
    """Experts run as a plain batch, each on its own block of rows."""


@dataclass(frozen=True)
class Contender:
    name: str
    library: str
    """The module of `libraries` that runs it."""
    recipe: Recipe


@dataclass(frozen=True)
class Workload:
    title: str
    recipe: Recipe
    peers: tuple[Contender, ...]
    suites: tuple[str, ...] = ("layers",)
    """The default shapes, and the ones that the targets are set for."""
    targets: tuple[Target, ...] = ()
    arithmetic: str = "float32"
    """Whose multiply-add peak is the ceiling."""
    one_row_bandwidth_share: float | None = None
    """The least share of the read bandwidth at which one row should stream its weights, on all cores."""

    @property
    def is_convolution(self) -> bool:
        return SUITES[self.suites[0]][0].window is not None


def _numpy(recipe: Recipe) -> Contender:
    return Contender("NumPy", "numpy", recipe)


def _torch(recipe: Recipe, name: str = "torch") -> Contender:
    # `linear` takes its weights as N×K.
    return Contender(name, "torch", replace(recipe, transposed=True) if recipe.packed else recipe)


def _onnxruntime(recipe: Recipe, name: str = "ORT") -> Contender:
    return Contender(name, "onnxruntime", recipe)


def _onnxruntime_8_bit(recipe: Recipe) -> tuple[Contender, ...]:
    return _onnxruntime(recipe, "ORT u8×s8"), _onnxruntime(replace(recipe, b="uint8"), "ORT u8×u8")


def _stretch(geometric_mean: float, worst: float | None = None, from_operations: int = 0) -> Target:
    return Target(geometric_mean, worst, from_operations, name="stretch target")


def _one_off(title: str, recipe: Recipe) -> Workload:
    from_64_cubed = 2 * 64**3
    targets = Target(1.0, 0.85, from_64_cubed), _stretch(1.15, 0.9, from_64_cubed)
    return Workload(title, recipe, (_numpy(recipe), _torch(recipe)), ("layers", "square", "batched"), targets)


def _sixteen_bit(dtype: str, arithmetic: str, *more_targets: Target) -> Workload:
    recipe = Recipe(dtype, dtype)
    peers = _torch(recipe, f"torch {dtype}"), _torch(_FLOAT32, "torch float32")
    targets = Target(1.2, 0.9), *more_targets
    return Workload(f"Packed {dtype}", recipe, peers, targets=targets, arithmetic=arithmetic)


def _attention(dtype: str) -> Workload:
    recipe = Recipe(dtype, dtype, packed=False)
    return Workload(
        f"Attention in {dtype}", recipe, (_torch(recipe),), ("attention",), (Target(1.3, 1.0),), dtype
    )


def _experts(dtype: str) -> Workload:
    recipe = Recipe(dtype, dtype)
    return Workload(
        f"Experts in {dtype}", recipe, (_torch(recipe),), ("experts",), (Target(1.3, 1.0),), dtype
    )


def _elementwise(name: str) -> Workload:
    recipe, peers = Recipe(elementwise=name), (Contender("own without", "gemmsmith", _FLOAT32),)
    return Workload(f"Packed float32 with a {name}", recipe, peers, targets=(Target(1 / 1.05),))


def _sixteen_bit_row(dtype: str) -> Workload:
    peers = (Contender("own float32", "gemmsmith", _FLOAT32),)
    return Workload(f"One row of {dtype}", Recipe(dtype, dtype), peers, ("one-row",), (Target(1.7),))


def _four_bit(title: str, quantize_input: str | None, arithmetic: str, target: Target) -> Workload:
    recipe = Recipe(b="int4", quantize_input=quantize_input)
    return Workload(title, recipe, (_onnxruntime(recipe),), ("decode",), (target,), arithmetic, 0.7)


_FLOAT32 = Recipe()
_BIASED = Recipe(bias=True)
_GELU = Recipe(bias=True, gelu=True)
_ONE_OFF = Recipe(packed=False)
_INT8 = Recipe("uint8", "int8")
_REQUANTIZED = Recipe("uint8", "int8", requantize=True)

WORKLOADS: dict[str, Workload] = {
    "float32": Workload(
        "Packed float32",
        _FLOAT32,
        (_numpy(_FLOAT32), _torch(_FLOAT32), _onnxruntime(_FLOAT32)),
        targets=(Target(1.0, 0.85), _stretch(1.15, 0.95)),
    ),
    "split": Workload(
        'Packed float32 with fast_math="split"',
        Recipe(fast_math="split"),
        (_numpy(_FLOAT32), _torch(_FLOAT32), _onnxruntime(_FLOAT32)),
        ("tall",),
    ),
    "gelu": Workload(
        "Packed float32 with bias and gelu",
        _GELU,
        (_torch(_GELU), _onnxruntime(_GELU)),
        targets=(_stretch(1.25),),
    ),
    "matmul": _one_off("One-off float32", _ONE_OFF),
    "matmul-transposed": _one_off("One-off float32, B transposed", replace(_ONE_OFF, transposed=True)),
    "int8": Workload(
        "Packed 8-bit to int32",
        _INT8,
        (*_onnxruntime_8_bit(_INT8), Contender("torch s8×s8", "torch", Recipe("int8", "int8"))),
        targets=(Target(1.1, 0.9), _stretch(1.3, 0.95)),
        arithmetic="int8",
    ),
    "requantized": Workload(
        "Packed 8-bit, requantised",
        _REQUANTIZED,
        _onnxruntime_8_bit(_REQUANTIZED),
        targets=(Target(1.1, 0.9),),
        arithmetic="int8",
    ),
    "float16": _sixteen_bit("float16", "float32"),
    "bfloat16": _sixteen_bit("bfloat16", "bfloat16", _stretch(1.5, 1.0)),
    "float16-row": _sixteen_bit_row("float16"),
    "bfloat16-row": _sixteen_bit_row("bfloat16"),
    "int8-weights": Workload(
        "int8 weights, float input", Recipe(b="int8"), (_torch(_FLOAT32, "torch float32"),)
    ),
    "int8-weights-quantized-input": Workload(
        "int8 weights, input quantised per row",
        Recipe(b="int8", quantize_input="row"),
        (_torch(_FLOAT32, "torch float32"),),
        arithmetic="int8",
    ),
    "int4": _four_bit("4-bit weights, float input", None, "float32", Target(1.5, 0.9)),
    "int4-quantized-input": _four_bit("4-bit weights, quantised input", "block", "int8", Target(1.1, 0.9)),
    "conv": Workload(
        "Convolution in float32",
        _BIASED,
        (_torch(_BIASED), _onnxruntime(_BIASED)),
        ("resnet18",),
        (Target(1.0),),
    ),
    "conv-int8": Workload(
        "Convolution in 8-bit, requantised",
        _REQUANTIZED,
        (*_onnxruntime_8_bit(_REQUANTIZED), _torch(_REQUANTIZED, "torch u8×s8")),
        ("resnet18",),
        (Target(1.1),),
        "int8",
    ),
    "conv-winograd": Workload(
        "3×3 convolution in float32 with winograd=True",
        replace(_BIASED, winograd=True),
        (_torch(_BIASED), _onnxruntime(_BIASED)),
        ("resnet-3x3",),
        (Target(1.7, 1.2),),
    ),
    "depthwise": Workload(
        "Depthwise convolution in float32",
        _BIASED,
        (_torch(_BIASED), _onnxruntime(_BIASED)),
        ("mobilenet",),
        (Target(1.2, 1.0),),
    ),
    "depthwise-int8": Workload(
        "Depthwise convolution in 8-bit, requantised",
        _REQUANTIZED,
        (*_onnxruntime_8_bit(_REQUANTIZED), _torch(_REQUANTIZED, "torch u8×s8")),
        ("mobilenet",),
        (Target(1.2, 1.0),),
        "int8",
    ),
    "attention": _attention("float32"),
    "attention-bfloat16": _attention("bfloat16"),
    "experts": _experts("float32"),
    "experts-bfloat16": _experts("bfloat16"),
    "routing": Workload(
        "Experts against the same weights as a batch",
        _FLOAT32,
        (Contender("own batch", "gemmsmith", Recipe(dense=True)),),
        ("routing",),
        (Target(0.75, 0.75),),
    ),
    "residual": _elementwise("residual"),
    "gate": _elementwise("gate"),
    "call": Workload(
        "A small call of a layer", _FLOAT32, (_numpy(_FLOAT32),), ("tiny",), (Target(1 / 1.25),)
    ),
    "call-matmul": Workload(
        "A small call of matmul", _ONE_OFF, (_numpy(_ONE_OFF),), ("tiny",), (Target(1 / 3),)
    ),
}

STARTUP = "startup"
"""The one workload that times whole processes instead of calls."""
