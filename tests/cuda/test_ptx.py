"""Each way that the PTX kernels cut a problem: on the card if there is one, else in the emulator."""

import pytest

from gemmsmith.core.sizes import reciprocal
from gemmsmith.cuda import compiler, device, steps
from gemmsmith.cuda.cost import Option
from gemmsmith.cuda.tiles import Cut
from gemmsmith.verify.case import WINDOWS

HALVES = {"a": "float16", "b": "float16", "entry": "layer", "bias": "row", "activation": "relu"}
BYTES = HALVES | {
    "a": "uint8",
    "b": "int8",
    "a_scale": "tensor",
    "b_scale": "column",
    "rounding": "nearest_even",
}


@pytest.fixture
def check(place, monkeypatch):
    def run(start, cut, fields, **changes):
        names = [kernel.name for kernel in place.backend.kernels() if kernel.name.startswith(f"cuda_{start}")]
        if not names:
            pytest.skip("not a kernel for this card")
        monkeypatch.setattr(device, "cheapest", lambda *_: Option(1.0, cut))
        place.check(kernel=names[0], **fields | changes)
        for launch in getattr(place.backend.memory.gpu, "launched", ()):  # the emulator is laxer than ptxas
            compiler.build(compiler.variant_of(launch, 90))

    return run


def test_few_rows_and_more_steps_than_stages(check):
    check("wgmma_f16_64", Cut(1, 32), HALVES, m=5, n=200, k=1200)


def test_a_pair_shares_b_past_the_last_row(check):
    check("wgmma_f16_128", Cut(1, 64, down=2), HALVES, m=300, n=136, k=200, accumulate=True)


def test_a_pair_shares_a_and_stores_ragged_rows(check):
    check("wgmma_f16_256", Cut(1, 48, across=2), HALVES, m=260, n=99, k=72, batch="both")


def test_a_cluster_splits_k(check):
    check("wgmma_f16_128", Cut(3, 48), HALVES, m=100, n=56, k=500)
    check("wgmma_s8_64", Cut(2, 32), BYTES, m=30, n=33, k=300, rounding="gemmlowp", b_zero="column")


def test_a_cluster_shares_both_operands_and_splits_k(check):
    check("wgmma_f16_64", Cut(2, 32, down=2, across=2, height=48), HALVES, m=100, n=72, k=200)


def test_short_tiles_in_a_row_of_four(check):
    check("pingpong_f16_128", Cut(1, 16, across=4, height=80), HALVES, m=200, n=72, k=72, accumulate=True)


def test_warpgroups_take_tiles_in_turn(check):
    check("pingpong_f16_128", Cut(1, 32, down=2), HALVES, m=400, n=72, k=400, activation="gelu")
    check("pingpong_s8_64", Cut(1, 48), BYTES, m=130, n=256, k=300, a_zero="tensor")


def test_large_terms_pass_through_shared_memory(check):
    """The last tiles are moved back, and must not add to the same element twice."""
    check("pingpong_f16_128", Cut(1, 160), HALVES, m=150, n=200, k=64, accumulate=True, bias="matrix")
    check("wgmma_f16_64", Cut(2, 64), HALVES, m=70, n=100, k=128, accumulate=True, out="float32")
    check("pingpong_f16_64", Cut(1, 96), HALVES, m=70, n=200, k=64, residual="out", gate="full")


@pytest.mark.parametrize("family", ["e4m3_256", "e4m3fast_64"])
def test_float8_with_a_scale_for_each_row_and_column(family, check):
    types = {
        "a": "float8_e4m3fn",
        "b": "float8_e4m3fn",
        "a_scale": "row",
        "b_scale": "column",
        "out": "bfloat16",
    }
    check(f"wgmma_{family}", Cut(1, 32), types, m=70, n=40, k=300, fast_math="fast" in family)


def test_b_with_n_contiguous(check):
    check("pingpong_f16_192", Cut(1, 128, down=2), HALVES, m=200, n=136, k=136, entry="matmul")


def test_tiles_run_down_bands(check):
    check("wgmma_f16_256", Cut(1, 16), HALVES, m=2400, n=24, k=8)


@pytest.mark.usual("same", "dilated", "lopsided")
@pytest.mark.parametrize("window", WINDOWS)
def test_the_copy_engine_gathers_patches(window, check):
    parts = 2 if window == "same" else 1
    check("wgmma_f16_64", Cut(parts, 48), HALVES, entry="conv", window=window, m=9, n=40, k=72)


def test_rows_on_several_axes_are_read_as_pixels(check):
    check(
        "wgmma_f16_64", Cut(1, 64), HALVES, entry="matmul", view="a", batch="a", a_layout="pitched", m=9, k=72
    )


@pytest.mark.parametrize("layout", ["padded", "transposed"])
def test_passes_with_too_many_threads_for_reciprocals(layout, check, monkeypatch):
    monkeypatch.setattr(steps, "LARGEST_NARROW", 0)
    check("wgmma_f16_64", Cut(1, 16), HALVES, m=9, n=7, k=37, a_layout=layout, batch="both")


def test_division_by_multiplying(rng):
    for divisor in (1, 2, 3, 7, 2**31 - 1, *rng.integers(1, 2**31, 50).tolist()):
        for x in (0, divisor - 1, divisor, 2**31 - 1, (2**31 - 1) // divisor * divisor - 1):
            assert 4 * x * reciprocal(divisor) >> 64 == x // divisor
