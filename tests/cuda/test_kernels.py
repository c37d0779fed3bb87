"""The table's kernels against the reference: on the card if there is one, else in the interpreter."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import cuda, reference, verify
from gemmsmith.core.activation import NAMES
from gemmsmith.core.arrays import as_array
from gemmsmith.cuda import device
from gemmsmith.cuda.cost import Option
from gemmsmith.cuda.table import TABLE
from gemmsmith.cuda.tiles import Cut
from gemmsmith.verify import probes
from gemmsmith.verify.case import ROUNDINGS
from tests.support import assert_right, assert_same_bits

each_kernel = pytest.mark.parametrize("kernel", TABLE, ids=lambda kernel: kernel.name)
SMALLEST = {
    (kernel.method.value, kernel.family): kernel
    for kernel in sorted(TABLE, key=lambda kernel: -kernel.tile[0] * kernel.tile[1])
}


def require(kernel, place):
    if kernel not in gs.kernels(place.device):
        pytest.skip("not a kernel for this card")


def typed_case(kernel, place, **changes):
    require(kernel, place)
    case = next(iter(probes.pairings(kernel, kernel.types[0], place.device)))
    return verify.legal(case.but(bias="row", **changes))


@pytest.mark.usual("*masked_f32_4x*")
@each_kernel
def test_all_that_a_kernel_declares(kernel, place, exhaustive):
    require(kernel, place)
    level: verify.Level = "full" if cuda.devices() and exhaustive else "smoke"
    report = verify.check_kernel(kernel, place.device, level, place.memory)
    assert report.ok, report


@pytest.mark.usual("*wgmma*_64x*", "*wgmma_f16w_*", "*_16x*", "*_4x128*", "*_32x32*", "*gemv*", "*e4m3b*")
@each_kernel
def test_ragged_tiles(kernel, place):
    rows, columns, depth = kernel.tile
    case = typed_case(kernel, place, entry="layer", m=rows + 1, n=columns + 3, k=depth + 5)
    assert verify.check(case, place.memory) is None, case


@pytest.mark.usual("*wgmma_s8*", "*masked_s8*", "*persistent_f16_*", "*decoding_f16w_*")
@pytest.mark.parametrize(
    "kernel",
    [k for k in SMALLEST.values() if k.method.value not in ("pingpong", "depthwise", "gemv")],
    ids=lambda kernel: kernel.name,
)
def test_k_cut_into_uneven_parts(kernel, place, monkeypatch):
    monkeypatch.setattr(device, "cheapest", lambda *_: Option(1.0, Cut(3, 48)))
    sizes = {"m": 3, "n": 16, "k": 4 * kernel.tile[2] + 7}
    case = typed_case(kernel, place, entry="layer", batch="both", accumulate=True, **sizes)
    assert verify.check(case, place.memory) is None, case


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_requantised_bits_are_the_cpus(rounding, place, rng):
    a = rng.integers(0, 256, (9, 70), np.uint8)
    b = gs.Quantized(
        rng.integers(-128, 128, (70, 33), np.int8), rng.uniform(0.5, 2, 33), rng.integers(-9, 9, 33)
    )
    options = {"bias": rng.integers(-9999, 9999, 33), "requantize": gs.Requantize(1500, 3, rounding=rounding)}
    result = gs.Gemm(b, device=place.device, **options)(gs.Quantized(place.array(a), 1.25, 130))
    assert_same_bits(
        place.memory.download(result.data), gs.matmul(gs.Quantized(a, 1.25, 130), b, **options).data
    )


def test_int32_sums_wrap(place):
    a, b = np.full((1, 33_280), 255, np.uint8), np.full((33_280, 2), 255, np.uint8)
    assert_same_bits(gs.matmul(a, b, device=place.device), (a.astype(np.int64) @ b).astype(np.int32))


@pytest.mark.parametrize("name", NAMES)
def test_activations_over_their_range(name, place):
    sizes = np.concatenate([np.linspace(0, 9, 150), np.geomspace(1e-6, 1e18, 40), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)[None]
    activation = gs.Activation(name, *{"clamp": (-1, 2), "elu": (300,), "linear": (2, 1)}.get(name, ()))
    one = np.ones((1, 1), np.float32)
    result = gs.matmul(one, x, activation=activation, device=place.device)
    assert_right(result, reference.matmul(one, x, activation=activation))


@pytest.mark.parametrize(
    "stage", [gs.Requantize.integer_scale(77, 9, -5), gs.Requantize.float_scale(0.25, 3)]
)
def test_stages_with_an_offset(stage, place, rng):
    a, b = (rng.integers(-9, 9, shape, np.int8) for shape in ((9, 7), (7, 20)))
    expected = reference.matmul(a, b, requantize=stage)
    assert_right(gs.matmul(a, b, requantize=stage, device=place.device), expected)
    assert_right(as_array(stage.apply(place.array(a.astype(np.int32) @ b)), "out").numpy(), expected)


@pytest.mark.parametrize("activation", [gs.Activation("silu", -2), gs.Activation("tanh", 2, 0.5)], ids=repr)
def test_out_as_its_own_residual_and_a_gate(activation, place, rng):
    a, b, start, gate = (rng.normal(size=s).astype(np.float32) for s in ((9, 7), (7, 20), (9, 20), (9, 1)))
    out = place.array(start)
    gs.matmul(
        place.array(a), place.array(b), out, residual=out, gate=place.array(gate), activation=activation
    )
    expected = reference.matmul(a, b, residual=start, gate=gate, activation=activation)
    assert_right(as_array(out, "out").numpy(), expected)


@pytest.mark.parametrize("a", ["float16", "bfloat16"])
@pytest.mark.parametrize("b", ["int8", "uint8", "int4", "uint4"])
def test_every_level_is_decoded(a, b, place):
    limits = ml_dtypes.iinfo(b)
    levels = np.resize(np.arange(limits.min, limits.max + 1), (33, 40)).T.astype(b)
    layer = gs.Gemm(gs.Quantized(levels, 1.0, 3), out_dtype="float32", device=place.device)
    np.testing.assert_array_equal(layer(np.eye(40).astype(a)), levels.astype(np.float32) - 3)


@pytest.mark.usual("matmul-*", "layer-float*")
@pytest.mark.parametrize(
    "fields",
    [
        {"a": "float16", "b": "int8", "b_scale": "column", "b_zero": "column", "quantize_input": "row"},
        {"a": "float32", "b": "uint4", "b_scale": "block", "b_zero": "block", "quantize_input": "block"},
        {
            "a": "bfloat16",
            "b": "int4",
            "b_scale": "block",
            "block": 64,
            "quantize_input": "row",
            "values": "nan",
        },
        {"a": "uint8", "b": "int8", "a_scale": "row", "a_zero": "row", "b_scale": "block", "b_zero": "block"},
        {"a": "uint8", "b": "int4", "a_scale": "tensor", "a_zero": "tensor", "b_zero": "column"},
        {"a": "bfloat16", "b": "float8_e4m3fn", "b_scale": "block"},
        {"a": "float32", "b": "uint8", "b_scale": "block", "b_zero": "block"},
        {
            "a": "float16",
            "b": "float16",
            "a_layout": "reversed",
            "b_layout": "strided",
            "out_layout": "reversed",
        },
    ],
    ids=lambda fields: " ".join(map(str, fields.values())),
)
@pytest.mark.parametrize("entry", ["matmul", "layer"])
def test_passes_before_the_product(fields, entry, place):
    place.check(entry=entry, k=70, **fields)


@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        (
            "masked_s8_16x64x256",
            {"a": "uint8", "b": "int8", "a_zero": "tensor", "b_zero": "column", "rounding": "ruy"},
        ),
        ("decoding_f16w_16x64x128", {"a": "float16", "b": "int4"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_convolutions_through_pointers(kernel, fields, place):
    common = {
        "entry": "conv",
        "m": 6,
        "n": 9,
        "k": 5,
        "a_scale": "tensor",
        "b_scale": "column",
        "bias": "row",
    }
    for window in ("dilated", "lopsided"):
        place.check(kernel=f"cuda_{kernel}", window=window, **common | fields)


@pytest.mark.parametrize("a", ["float16", "bfloat16", "float32"])
def test_every_float8_weight_is_decoded(a, place):
    weights = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)[None]
    layer = gs.Gemm(gs.Quantized(weights, 1.0), out_dtype="float32", device=place.device)
    np.testing.assert_array_equal(layer(np.ones((1, 1), a)), weights.astype(np.float32))


@pytest.mark.usual("depthwise_f32*", "masked*")
@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        (
            "depthwise_s8_32x32x1",
            {"a": "uint8", "b": "int8", "a_zero": "tensor", "b_zero": "column", "k": 1, "n": 35},
        ),
        ("depthwise_f32_32x32x1", {"a": "float16", "b": "float16", "k": 2, "n": 70}),
        ("masked_f16_16x64x128", {"a": "float16", "b": "float16", "k": 8, "n": 6, "groups": 3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_groups(kernel, fields, place):
    common = {"entry": "conv", "m": 3, "groups": 35, "a_scale": "tensor", "b_scale": "column", "bias": "row"}
    place.check(kernel=f"cuda_{kernel}", window="strided", **common | fields)


def test_random_cases(place, exhaustive):
    report = verify.check_random(range(0, 4000, 7 if exhaustive else 400), place.device, place.memory)
    assert report.ok, report
