"""Every kernel compiles for Ampere and Hopper, to the instructions that it is meant to use."""

import re

import numpy as np
import pytest

from gemmsmith import verify
from gemmsmith.core.dtypes import INT8, UINT8
from gemmsmith.core.errors import UnsupportedError
from gemmsmith.cuda import compiler
from gemmsmith.cuda.gpu import build_to_fit
from gemmsmith.cuda.launch import Descriptor, Integer, Pointer, Real, leaves
from gemmsmith.cuda.schedule import schedule
from gemmsmith.cuda.table import TABLE, Method, kernels_for
from gemmsmith.cuda.tiles import Cut
from gemmsmith.verify import probes
from tests.cuda.emulation import A100, H100

pytestmark = pytest.mark.usefixtures("triton")


def launches(kernel, card, parts=1, **changes):
    case = next(iter(probes.pairings(kernel, kernel.types[0], "cpu")))
    case = verify.legal(case.but(m=64, n=64, k=512, b_layout="transposed", bias="row").but(**changes))
    cut = Cut(parts, kernel.tile[1] if kernel.block else 0)
    return schedule(verify.Trial(case).problem(), kernel, card, cut).launches


def translated(launch, card):
    binary, stages = compiler.translate(compiler.variant_of(launch, card.capability))
    return binary, stages["ptx"]


def first(method, family):
    return next(kernel for kernel in TABLE if (kernel.method, kernel.family) == (method, family))


@pytest.mark.usual(
    "*A100*-cuda_masked_s8_64*",
    "*H100*_wgmma_f16_64*",
    "*H100*_wgmma_f16w_*",
    "*H100*_pingpong_s8_64*",
    "*H100*_persistent_f16_64x64x64",
    "*H100*_decoding_f16w_16*",
    "*H100*_depthwise_s8*",
)
@pytest.mark.parametrize(
    ("card", "kernel"),
    [(card, kernel) for card in (A100, H100) for kernel in kernels_for(card)],
    ids=lambda value: value.name,
)
def test_each_kernel(card, kernel):
    *passes, launch = launches(kernel, card)
    assert all(translated(each, card) for each in passes)
    binary, stages = compiler.translate(compiler.variant_of(launch, card.capability))
    ptx = stages["ptx"]
    if kernel.block:  # ptxas says when it spills, and when it makes each product wait for the one before
        assert (
            " 0 bytes spill stores" in stages["report"]
            and "Potential Performance Loss" not in stages["report"]
        )
    assert binary.shared_bytes <= card.shared_bytes
    assert ("mma" in ptx) is not (
        kernel.family.startswith("f32") or kernel.method in (Method.DEPTHWISE, Method.GEMV)
    )
    assert ("cp.async.bulk.tensor" in ptx) is kernel.method.uses_descriptors
    assert ("griddepcontrol.wait" in ptx) is (card is H100)
    assert "satfinite" not in ptx
    if re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx):  # the left operand is in registers
        assert set(re.findall(r"wgmma\.wait_group\S* (\d+)", ptx)) == {"0"}

    sizes = {Pointer: lambda _: 1, Integer: lambda _: 1, Real: lambda _: 1}
    sizes[Descriptor] = lambda leaf: 1 + 2 * len(leaf.shape)
    passed = sum(sizes[type(leaf)](leaf) for _, leaf in leaves(launch.arguments) if type(leaf) in sizes)
    assert binary.parameters == passed + 2 * kernel.method.in_triton  # Triton's own two kinds of scratch


@pytest.mark.usual("*H100*")
@pytest.mark.parametrize("card", [A100, H100], ids=lambda card: card.name)
def test_passes_and_parts(card):
    zero_points = {"b_scale": "column", "b_zero": "column"}
    blocks = first(Method.DECODING, "s8b")
    every = [
        *launches(first(Method.MASKED, "s8"), card, 2, a="float16", quantize_input="row", **zero_points),
        *launches(blocks, card, a="float32", b="int4", quantize_input="block"),
        *launches(blocks, card, a="uint8", a_zero="row"),
    ]
    by_name = {launch.kernel: launch for launch in every if "multiply" not in launch.kernel}
    assert len(by_name) == 6
    for launch in by_name.values():
        assert translated(launch, card)[0].code.startswith(b"\x7fELF")


def test_requantising_is_not_contracted_and_signs_reach_the_instruction():
    [launch] = launches(
        first(Method.PERSISTENT, "s8"), H100, a="uint8", rounding="nearest_even", b_scale="column"
    )
    _, ptx = translated(launch, H100)
    assert set(re.findall(r"mma\S*\.s32\.(\w8\.\w8)", ptx)) == {"u8.s8"}
    assert "mul.rn.f32" in ptx and not re.search(r"fma\S*\.f32|(mul|add)\.f32|approx", ptx)


def test_an_unknown_8_bit_instruction_is_refused():
    with pytest.raises(UnsupportedError, match="unknown 8-bit instruction"):
        compiler._with_signs("tcgen05.mma.kind::i8", UINT8, INT8)


def test_sizes_share_their_code():
    kernel = first(Method.PERSISTENT, "f16")
    variants = {
        compiler.variant_of(launches(kernel, H100, m=m, n=n, k=k)[-1], 90)
        for m, n, k in ((2, 16, 16), (77, 48, 512), (300, 256, 64))
    }
    assert len(variants) == 1


def test_the_cache_spares_compiling_and_a_small_card_gives_up_stages(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    kernel = min(
        (k for k in TABLE if k.family == "f16" and k in kernels_for(A100)), key=lambda k: np.prod(k.tile)
    )
    variant = compiler.variant_of(launches(kernel, A100)[-1], 80)
    whole = build_to_fit(variant, A100)
    assert (
        build_to_fit(variant, A100._replace(shared_bytes=whole.shared_bytes - 1)).shared_bytes
        < whole.shared_bytes
    )
    monkeypatch.delattr(compiler, "translate")
    assert compiler.build(variant) == whole
