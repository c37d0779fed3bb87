"""The operands that join the epilogue element by element."""

import tracemalloc

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import reference
from gemmsmith.operators.product import Site
from tests.support import able_kernels, assert_right, assert_same_bits


@pytest.fixture
def slow_calls(monkeypatch):
    """The calls that found no shortcut."""
    calls, run = [], Site.run
    monkeypatch.setattr(Site, "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


@pytest.mark.parametrize("shape", [(), (37,), (5, 1), (5, 37), (3, 1, 37), (3, 5, 37)])
@pytest.mark.parametrize("b_batch", [(), (3,)])
def test_any_shape_that_broadcasts(shape, b_batch, normal):
    a, b, out = normal(3, 5, 9), normal(*b_batch, 9, 37), normal(3, 5, 37)
    options = {"residual": normal(*shape), "gate": normal(*shape), "bias": normal(37), "alpha": 0.5}
    assert_right(
        gs.matmul(a, b, activation="relu", **options), reference.matmul(a, b, activation="relu", **options)
    )
    expected = reference.matmul(a, b, previous=out, **options)
    assert_right(gs.matmul(a, b, out, accumulate=True, **options), expected)


@pytest.mark.parametrize("shapes", [((21, 35), (21, 35)), ((35,), (21, 1))])
def test_on_each_device(shapes, normal, device):
    a, b = normal(21, 19), normal(19, 35)
    options = {
        "residual": normal(*shapes[0], dtype="float16"),
        "gate": normal(*shapes[1]),
        "activation": "silu",
    }
    assert_right(gs.matmul(a, b, device=device, **options), reference.matmul(a, b, **options))


def test_in_registers_or_not_the_bits_are_the_same(normal):
    a, residual, gate = normal(29, 70), normal(29, 83), normal(29, 83)
    layer = gs.Gemm(normal(70, 83), bias=normal(83), alpha=0.3, activation="relu6")
    scattered = {"residual": np.asfortranarray(residual), "gate": gate.astype(">f8")[::-1].copy()[::-1]}
    assert_same_bits(layer(a, residual=residual, gate=gate), layer(a, **scattered))


@pytest.mark.parametrize("name", ["residual", "gate"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_out_itself_is_not_copied(name, activation, normal, slow_calls):
    a, w, start = normal(300, 700), normal(700, 260), normal(300, 260)
    layer = gs.Gemm(w, activation=activation)
    expected = reference.matmul(a, w, activation=activation, **{name: start})
    out = start.copy()
    assert layer(a, out=out, **{name: out}) is out
    assert_right(out, expected)
    out[...] = start
    tracemalloc.start()
    layer(a, out=out, **{name: out[:]})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_right(out, expected)
    assert peak < out.nbytes / 4 and len(slow_calls) == 1


@pytest.mark.exhaustive
def test_out_itself_in_every_kernel(normal):
    a, b, start = normal(23, 600), normal(600, 75), normal(23, 75)
    expected = reference.matmul(a, b, residual=start, gate=start)
    for kernel in able_kernels(a, b, residual=start, gate=start):
        out = start.copy()
        assert_right(gs.matmul(a, b, out, residual=out, gate=out, kernel=kernel), expected)


def test_an_out_with_its_rows_split_may_be_the_residual(normal):
    a, b, out = normal(12, 9), normal(9, 20), normal(3, 5, 20)[:, :4]
    expected = reference.matmul(a, b, residual=out.reshape(12, 20))
    assert_right(gs.matmul(a, b, out, residual=out), expected)


def test_a_residual_that_only_overlaps_out_is_read_first(normal):
    a, w, memory = normal(40, 9), normal(9, 40), normal(41, 40)
    layer = gs.Gemm(w)
    layer(a, out=normal(40, 40), residual=normal(40, 40))
    for residual in (memory[:-1], memory[1:].T, memory[1]):
        expected = reference.matmul(a, w, residual=residual)
        assert_right(layer(a, out=memory[1:], residual=residual), expected)


def test_they_are_read_at_each_call_of_a_size_class(normal, slow_calls):
    w = normal(9, 20)
    layer = gs.Gemm(w)
    for m in (9, 13, 16):
        for name in ("residual", "gate"):
            a, given = normal(m, 9), {name: normal(m, 20)}
            assert_right(layer(a, **given), reference.matmul(a, w, **given))
    assert len(slow_calls) == 2
    with pytest.raises(ValueError, match=r"residual has shape \(12, 20\), which does not broadcast"):
        layer(normal(13, 9), residual=normal(12, 20))


def test_many_tiny_products(normal):
    a, b, residual, gate = normal(50, 8, 8), normal(50, 8, 8), normal(50, 8, 8), normal(8, 8)
    expected = reference.matmul(a, b, residual=residual, gate=gate)
    assert_right(gs.matmul(a, b, residual=residual, gate=gate), expected)


def test_a_matrix_times_a_vector(normal):
    a, b, residual = normal(50, 31), normal(31), normal(50)
    assert_right(
        gs.matmul(a, b, residual=residual, gate=2), reference.matmul(a, b, residual=residual, gate=2)
    )


def test_in_a_convolution(normal):
    x, w, residual, gate = normal(2, 6, 7, 5), normal(3, 3, 5, 18), normal(2, 6, 7, 18), normal(2, 1, 1, 18)
    fixed, given = {"padding": 1, "activation": "relu"}, {"residual": residual, "gate": gate}
    assert_right(gs.Conv2d(w, **fixed)(x, **given), reference.conv2d(x, w, **fixed, **given))


def test_requantising_leaves_the_exact_path(normal):
    a, b, residual = (
        gs.quantize(normal(5, 40), "int8"),
        gs.quantize(normal(40, 20), "int8"),
        normal(5, 20),
    )
    options = {"residual": residual, "requantize": gs.Requantize(0.2, 3)}
    assert_right(gs.matmul(a, b, **options), reference.matmul(a, b, **options))
    with pytest.raises(ValueError, match="exact sums only; with a residual"):
        gs.matmul(a, b, residual=residual, requantize=gs.Requantize(0.2, rounding="ruy"))


@pytest.mark.parametrize("name", ["residual", "gate"])
def test_they_and_the_result_must_be_floats(name, normal):
    a, out = np.ones((2, 2), np.int8), np.full((2, 2), 7, np.float32)
    with pytest.raises(TypeError, match=f"{name} needs a float result"):
        gs.explain(a, a, **{name: normal(2, 2)})
    with pytest.raises(TypeError, match=f"{name} has type int8"):
        gs.matmul(a, a, out, **{name: a})
    assert (out == 7).all()
