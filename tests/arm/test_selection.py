"""Which kernel each Arm CPU gets. Selection depends only on a CPU's description, so nothing is emulated."""

import functools
from dataclasses import replace
from typing import Any

import pytest

from benchmarks.arm_pipelines import microkernels
from gemmsmith.core.backend import Purpose
from gemmsmith.core.selection import select
from gemmsmith.cpu.compiler import jit
from gemmsmith.cpu.host import machine, system
from gemmsmith.cpu.planning.table import CpuTable
from gemmsmith.verify import Case, Trial, legal
from gemmsmith.verify.case import BYTES, FLOATS, NIBBLES
from tests.arm import models
from tests.cpu.test_system import RecordedMac

PRODUCTS: dict[str, dict[str, Any]] = {
    "float32": {},
    "fast_math": {"fast_math": True},
    "int8": {"a": "int8", "b": "int8"},
    "int8 weights": {"b": "int8", "b_scale": "column"},
    "int4 by blocks": {"b": "int4", "b_scale": "block", "quantize_input": "block"},
}
table_of = functools.cache(lambda model: CpuTable(model.cpu))


def chosen(model, case):
    table, problem = table_of(model), Trial(case).problem()
    if problem.packed:
        home = table.home_of(problem.b.dtype, problem.k, problem.n, Purpose(case.fast_math))
        problem = replace(problem, layout=home.layout)
    return select(table, problem, threads=1)[0].name


def for_layer(model, m, n, **options):
    return chosen(model, legal(Case(entry="layer", m=m, n=n, k=512, **options)))


# For each of PRODUCTS: the kernel for many rows, and the kernel for one.
NEON = {
    "float32": ("neon_hybrid_f32", "neon_gemv_f32"),
    "fast_math": ("neon_interleaved_bf16", "neon_gemv_bf16"),
    "int8": ("neon_interleaved_s8", "neon_gemv_s8"),
    "int8 weights": ("neon_interleaved_f32s8", "neon_gemv_f32s8"),
    "int4 by blocks": ("neon_hybrid_q8s4", "neon_hybrid_q8s4"),
}
DOT = NEON | {
    "int8": ("neondot_hybrid_s8", "neondot_gemv_s8"),
    "int4 by blocks": ("neondot_hybrid_q8s4", "neondot_gemv_q8s4"),
}
SVE = {
    "float32": ("sve_hybrid_f32", "sve_gemv_f32"),
    "int8": ("sve_hybrid_s8", "sve_gemv_s8"),
    "int8 weights": ("sve_interleaved_f32s8", "sve_gemv_f32s8"),
}
MATRIX = {
    "fast_math": ("bf16_interleaved_bf16bf16", "bf16_gemv_bf16bf16"),
    "int8": ("i8mm_interleaved_s8", "i8mm_gemv_s8"),
    "int8 weights": ("i8mm_interleaved_f32s8", "i8mm_gemv_f32s8"),
}
SME = {
    "float32": ("sme2_interleaved_f32", "sme2_gemv_f32"),
    "fast_math": ("sme2_interleaved_bf16bf16", "sme2_gemv_bf16bf16"),
    "int8": ("sme2_interleaved_s8", "sme2_gemv_s8"),
    "int8 weights": ("sme2_interleaved_f32s8", "sme2_gemv_f32s8"),
}
WITH_SME = [model for model in models.ALL if model.has("sme2")]
EXPECTED = {
    models.CORTEX_A53: NEON,
    models.NEOVERSE_N1: DOT,
    models.A64FX: NEON | SVE,
    **dict.fromkeys((models.GRAVITON_3, models.NEOVERSE_N2, models.SVE_2048), DOT | SVE | MATRIX),
    **dict.fromkeys(WITH_SME, DOT | SME),
    # So short an outer product does less than NEON's sdot, which reads the same layout.
    models.SME_128: DOT | SME | {"int8": DOT["int8"]},
}


def each(some):
    return pytest.mark.parametrize("model", some, ids=lambda model: model.name)


@each(models.ALL)
def test_a_layer_gets_the_best_instructions_that_the_cpu_has(model):
    families = {
        product: tuple(for_layer(model, m, 768, **options).rpartition("_")[0] for m in (256, 1))
        for product, options in PRODUCTS.items()
    }
    assert families == EXPECTED[model]


@pytest.mark.parametrize(
    ("model", "product"),
    [
        pytest.param(model, product, id=f"{model.name}-{product}")
        for model in WITH_SME
        for product in ("float32", "fast_math", "int8")
        if EXPECTED[model][product] == SME[product]
    ],
)
@pytest.mark.parametrize("accumulate", [False, True])
def test_sme_takes_the_tile_that_wastes_least(model, product, accumulate):
    vl = model.streaming_bytes // 4
    shapes = {(vl, 768): "1vlx4vl", (256, vl): "4vlx1vl", (256, 256): "2vlx2vl", (1, 768): "1x16vl"}
    tiles = {
        shape: for_layer(model, *shape, accumulate=accumulate, **PRODUCTS[product]).rpartition("_")[2]
        for shape in shapes
    }
    assert tiles == shapes


@each([models.NEOVERSE_N1])
def test_a_one_off_unsigned_product_keeps_its_sign(model):
    assert chosen(model, Case(a="uint8", b="uint8", m=64, n=64, k=64)).startswith("neondot_hybrid_u8")


@each(models.ALL)
def test_every_use_of_packed_weights_has_an_arm_kernel_for_their_layout(model):
    uses = [
        {"a": a, "b": b, "fast_math": fast_math}
        for a in FLOATS
        for b in FLOATS
        for fast_math in (False, True)
    ] + [
        {"a": a, "b": b, "a_scale": "tensor", "b_scale": scale, "quantize_input": quantize_input}
        for a, quantize_input in [("uint8", None), *(("float32", way) for way in (None, "row", "block"))]
        for b in BYTES + NIBBLES
        for scale in ("column", "block")
    ]
    names = {chosen(model, legal(Case(entry="layer", m=40, n=64, k=64, **use))) for use in uses}
    assert not {name for name in names if name.startswith("generic")}


@pytest.mark.parametrize(
    ("newest", "expected"),
    [
        ("neon", "neon generic"),
        ("sve", "sve neondot neon generic"),
        (None, "sme2 bf16 i8mm sve neondot neon generic"),
    ],
)
def test_max_isa(newest, expected):
    assert CpuTable(models.SME_256.cpu, newest).instruction_sets == expected.split()


def test_compiled_code_is_keyed_by_the_vector_length():
    short, long = (next(microkernels(model.kernels()[0])) for model in (models.SME_256, models.SME_512))
    assert repr(short.isa) != repr(long.isa)


def detected(monkeypatch, host):
    monkeypatch.setattr(jit, "architecture", lambda: "aarch64")
    monkeypatch.setattr(system, "running", lambda: host)
    return machine.detect()


def test_a_vector_length_without_kernels_is_passed_over(monkeypatch):
    host = RecordedMac({})
    host.arm_features = lambda: {"neon", "dotprod", "sve", "sme2"}
    host.arm_vector_bytes = lambda: (48, 128)
    assert detected(monkeypatch, host).features == {"neon", "dotprod"}


def test_macos_settings_are_read_as_features(monkeypatch):
    names = (f"optional.arm.FEAT_{feature}" for feature in ("DotProd", "I8MM", "BF16", "SME2"))
    cpu = detected(monkeypatch, RecordedMac(dict.fromkeys(names, 1) | {"optional.arm.sme_max_svl_b": 64}))
    assert CpuTable(cpu).instruction_sets == ["sme2", "bf16", "i8mm", "neondot", "neon", "generic"]
    assert cpu.streaming_bytes == 64
